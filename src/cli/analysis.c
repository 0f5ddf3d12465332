/* What the commands that give a report share: the options for the library, and the files that the
 * report is written to. Their paths are checked before the analysis, which may take long. */
#include "cli/analysis.h"
#include "base/assert.h"
#include "base/text.h"
#include "catalogue/catalogue.h"
#include "cli/cli.h"
#include "cli/job.h"
#include "firstdiff/catalogue.h"
#include "firstdiff/outputs.h"
#include "firstdiff/replicas.h"
#include "model/report.h"
#include <sys/stat.h>
#include <unistd.h>

static const char *const option_names[] = {[FD_OUTPUT_HTML] = "html",
                                           [FD_OUTPUT_PERFETTO] = "perfetto",
                                           [FD_OUTPUT_EVIDENCE] = "evidence"};

static bool same_node(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static bool same_existing(const char *a, const char *b) {
    struct stat x;
    struct stat y;
    return stat(a, &x) == 0 && stat(b, &y) == 0 && same_node(&x, &y);
}

static const char *folder_of(fd_cli *cli, const char *path) {
    return fd_format(&cli->arena, "%.*s.", (int)(fd_base_name(path) - path), path);
}

static bool same_file(fd_cli *cli, const char *a, const char *b) {
    return fd_equal(a, b) || same_existing(a, b) ||
           (fd_equal(fd_base_name(a), fd_base_name(b)) &&
            same_existing(folder_of(cli, a), folder_of(cli, b)));
}

static bool is_redirected(const char *path) {
    struct stat file;
    struct stat stream;
    for (int number = STDIN_FILENO; number <= STDERR_FILENO; number++) {
        if (stat(path, &file) == 0 && S_ISREG(file.st_mode) && fstat(number, &stream) == 0 &&
            same_node(&file, &stream)) {
            return true;
        }
    }
    return false;
}

/* What else the command line uses the path for, or NULL. */
static const char *other_use(fd_cli *cli, const fd_request *request, size_t kind,
                             const char *path) {
    for (size_t other = 0; other < kind; other++) {
        const char *taken = request->output_paths[other];
        if (taken && same_file(cli, path, taken)) {
            return fd_format(&cli->arena, "the file of --%s", option_names[other]);
        }
    }
    for (int i = 0; i < request->word_count; i++) {
        if (same_existing(path, request->words[i])) {
            return "an input of this command";
        }
    }
    if (request->map && same_existing(path, request->map)) {
        return "the file of --map";
    }
    if (request->keep && same_file(cli, path, request->keep)) {
        return "the folder of --keep";
    }
    return is_redirected(path) ? "where standard input, output or error is redirected" : NULL;
}

/* The folder of --keep is made later, and is then empty. */
static bool is_in_future_folder(const fd_request *request, const char *path) {
    if (!request->keep || access(request->keep, F_OK) == 0 ||
        !fd_starts_with(path, request->keep)) {
        return false;
    }
    const char *rest = path + strlen(request->keep);
    const char *name = rest + strspn(rest, "/");
    return name == fd_base_name(path) && *name && !fd_is_one_of(name, "a b . ..");
}

/* Refuses paths that could not be written, and has `cli->options` gather what the files need. */
static fd_status prepare_outputs(fd_cli *cli, const fd_request *request, fd_error *error) {
    for (size_t kind = 0; kind < FD_COUNT(option_names); kind++) {
        const char *option = option_names[kind];
        const char *path = request->output_paths[kind];
        if (!path) {
            continue;
        }
        if (*path == '-') {
            return fd_usage_error(
                cli, error,
                "--%s takes the name of a file; got '%s'. If that is its name, write "
                "./%s",
                option, path, path);
        }
        const char *use = other_use(cli, request, kind, path);
        if (use) {
            return FD_FAIL(error, FD_INVALID, "'%s' is also %s; give --%s a file of its own", path,
                           use, option);
        }
        if (!is_in_future_folder(request, path)) {
            FD_TRY(fd_output_check((fd_output_kind)kind, path, error));
        }
        fd_options_output(cli->options, (fd_output_kind)kind);
    }
    return FD_OK;
}

static fd_status save(fd_cli *cli, fd_output_kind kind, const char *path, fd_error *error) {
    struct stat status;
    /* A pipe may keep us waiting for ever, and has no draft that a signal would leave behind. */
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode)) {
        return fd_report_save(cli->report, kind, path, error);
    }
    fd_hold_signals(cli);
    const fd_status saved = fd_report_save(cli->report, kind, path, error);
    fd_release_signals(cli);
    return saved;
}

/* A file that fails does not keep the others from being written. */
fd_status fd_write_outputs(fd_cli *cli, const fd_request *request, fd_error *error) {
    fd_status first_failure = FD_OK;
    for (size_t kind = 0; kind < FD_COUNT(option_names); kind++) {
        const char *path = request->output_paths[kind];
        if (!path) {
            continue;
        }
        fd_error problem;
        const fd_status status = save(cli, (fd_output_kind)kind, path, &problem);
        if (status == FD_OK) {
            fd_print_message(cli, FD_NOTICE, "wrote %s", path);
        } else if (first_failure == FD_OK) {
            first_failure = FD_FAIL(error, status, "%s", problem.message);
        } else {
            fd_print_message(cli, FD_ERROR, "%s", problem.message);
        }
    }
    return first_failure;
}

static void on_progress(void *context, uint64_t done, uint64_t total) {
    fd_cli *cli = context;
    /* Signals are held while there are temporary runs, and Ctrl-C should not have to wait. */
    const int number = cli->scratch ? fd_take_signal(cli) : 0;
    if (number) {
        fd_clear_progress(cli);
        fd_remove_scratch(cli);
        fd_exit_by_signal(number);
    }
    fd_draw_progress(cli, done, total);
}

fd_status fd_prepare_analysis(fd_cli *cli, const fd_request *request, const char *activity,
                              fd_error *error) {
    cli->options = fd_options_new();
    if (!cli->options) {
        return FD_OUT_OF_MEMORY(error);
    }
    if (request->tolerance.is_auto) {
        fd_options_auto_tolerance(cli->options);
    } else if (request->tolerance.is_given) {
        FD_TRY(fd_options_tolerance(cli->options, request->tolerance.value, error));
    }
    if (request->offset.is_given) {
        fd_options_offset(cli->options, request->offset.value);
    }
    for (size_t i = 0; i < request->ignore.count; i++) {
        FD_TRY(fd_options_ignore(cli->options, request->ignore.items[i], error));
    }

    for (size_t i = 0; i < request->catalogues.count; i++) {
        FD_TRY(fd_options_catalogue(cli->options, request->catalogues.items[i], error));
    }
    FD_TRY(fd_check_catalogue_variable(error));
    FD_TRY(prepare_outputs(cli, request, error));
    fd_options_progress(cli->options, on_progress, cli);
    fd_begin_progress(cli, activity);
    return FD_OK;
}

fd_status fd_apply_rule(fd_options *options, const fd_rule_option *rule, fd_error *error) {
    if (fd_equal(rule->name, "replicated")) {
        return fd_options_replicated(options, rule->value, error);
    }
    if (fd_equal(rule->name, "sharded")) {
        return fd_options_sharded(options, rule->value, error);
    }
    FD_ASSERT(fd_equal(rule->name, "tied"));
    return fd_options_tied(options, rule->value, error);
}

fd_status fd_diff_own_runs(fd_cli *cli, const char *const folders[2],
                           const char *const descriptions[2], fd_error *error) {
    FD_TRY(fd_diff(folders[0], folders[1], cli->options, &cli->report, error));
    if (cli->scratch) {
        cli->report->runs[0] = descriptions[0];
        cli->report->runs[1] = descriptions[1];
        fd_remove_scratch(cli);
    }
    return FD_OK;
}

fd_status fd_print_report(fd_cli *cli, bool json, fd_error *error) {
    fd_clear_progress(cli);
    cli->exit_status = (int)fd_report_verdict(cli->report);
    return fd_check_stdout(json
                               ? fd_report_write_json(cli->report, stdout, error)
                               : fd_report_write_text(cli->report, stdout, cli->out.colour, error));
}

fd_status fd_output_report(fd_cli *cli, const fd_request *request, fd_error *error) {
    const fd_status printed = fd_print_report(cli, request->json, error);
    FD_TRY(fd_write_outputs(cli, request, error));
    return printed;
}
