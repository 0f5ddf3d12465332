#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"
#include "base/text.h"
#include "cli/analysis.h"
#include "cli/cli.h"
#include "cli/recording.h"
#include "confirm/confirmation.h"
#include "model/scope.h"
#include "report/wording/wording.h"

#define DEFAULT_FOLDER "firstdiff-confirm"

enum { DEFAULT_REPLAYS = 10, MOST_REPLAYS = 10000, MOST_CHANGED_FILES = 5 };

static const char help[] =
    "Usage: firstdiff confirm A B [OPTIONS]\n"
    "\n"
    "Runs the commands of two recorded runs again, up to their first finding, saves the op's real\n"
    "tensors as safetensors, kills the jobs, and compares the tensors element by element. For the\n"
    "cause `operator` it also replays the op, and writes a script that does. The jobs' own output\n"
    "goes to standard error.\n"
    "\n"
    "Options:\n"
    "  --finding N       confirm the Nth finding of `firstdiff diff`, from 1\n"
    "  -o, --output DIR  a new or empty folder for the files; by default a new ./" DEFAULT_FOLDER
    "\n"
    "  --dry-run         say what would be run, and run nothing\n"
    "  --force           go on with a run from another machine or user, or with masked secrets\n"
    "  --command-a TEXT  a shell command to run in place of the one recorded in A\n"
    "  --command-b TEXT  the same for B\n"
    "  --replays N       how often to replay the op in each run; the default is 10\n"
    "  --dump-limit N    the most bytes to save of one op, such as 4G; the default is "
    "1G\n" FD_HELP_JSON FD_HELP_TOLERANCE FD_HELP_OFFSET FD_HELP_IGNORE "\n"
    "Exit status: 0 the runs are identical, 1 the real tensors differ, 2 inconclusive or trouble.\n"
    "\n"
    "Examples:\n"
    "  firstdiff confirm good bad\n"
    "  firstdiff confirm good bad --finding 2 -o proof --command-b 'FUSED=1 python train.py'\n";

static const fd_option accepted_options[] = {
    FD_OPTION("finding", FD_TAKES_TEXT, finding),
    {"output", FD_TAKES_TEXT, FD_FIELD(output), 'o'},
    FD_OPTION("dry-run", FD_TAKES_NOTHING, dry_run),
    FD_OPTION("force", FD_TAKES_NOTHING, force),
    FD_OPTION("command-a", FD_TAKES_TEXT, commands[0]),
    FD_OPTION("command-b", FD_TAKES_TEXT, commands[1]),
    FD_OPTION("replays", FD_TAKES_TEXT, replays),
    FD_OPTION("dump-limit", FD_TAKES_TEXT, dump_limit),
    FD_OPTION("json", FD_TAKES_NOTHING, json),
    FD_OPTION("tolerance", FD_TAKES_TOLERANCE, tolerance),
    FD_OPTION("offset", FD_TAKES_OFFSET, offset),
    FD_OPTION("ignore", FD_TAKES_LIST, ignore),
    {0},
};

typedef struct session {
    fd_cli *cli;
    const fd_request *request;
    int64_t finding;
    int64_t replays;
    uint64_t limit;
    fd_confirmation confirmation;
} session;

static bool is_within_a_run(const session *state, const char *folder) {
    char path[PATH_MAX];
    char run[PATH_MAX];
    const bool exists = realpath(folder, path);
    for (int side = 0; exists && side < 2; side++) {
        if (realpath(state->request->words[side], run) && fd_starts_with(path, run) &&
            strchr("/", path[strlen(run)])) {
            return true;
        }
    }
    return false;
}

static fd_status check_output(const session *state, fd_error *error) {
    fd_arena *arena = &state->cli->arena;
    const char *folder = state->request->output;
    fd_strings names = {0};
    const int failure = fd_list_folder(arena, folder, &names);
    if (failure && failure != ENOENT) {
        return FD_FAIL(error, FD_IO, "cannot save into '%s': %s; give -o a new folder", folder,
                       strerror(failure));
    }
    if (names.count) {
        return FD_FAIL(error, FD_EXISTS,
                       "'%s' is not empty, and nothing is overwritten; give -o a new folder",
                       folder);
    }
    return FD_OK;
}

/* Makes what is missing of the path, one folder at a time, unless that would be inside a run. */
static fd_status make_output(const session *state, fd_error *error) {
    char *path = fd_format(&state->cli->arena, "%s%s/", *state->request->output == '/' ? "/" : "./",
                           state->request->output);
    bool is_within = false;
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        const bool exists = access(path, F_OK) == 0;
        if (!exists && is_within) {
            break;
        }
        if (!exists && mkdir(path, 0777) != 0) {
            return FD_FAIL(error, FD_IO,
                           "cannot create '%s': %s; give -o a folder that you may write",
                           state->request->output, strerror(errno));
        }
        is_within = is_within_a_run(state, path);
        *slash = '/';
    }
    return is_within ? FD_FAIL(error, FD_INVALID,
                               "'%s' is inside a run, and runs are never changed; give -o another "
                               "folder",
                               state->request->output)
                     : FD_OK;
}

static fd_status make_default_folder(const session *state, const char **folder, fd_error *error) {
    fd_arena *arena = &state->cli->arena;
    *folder = DEFAULT_FOLDER;
    for (int number = 2; !is_within_a_run(state, "."); number++) {
        if (mkdir(*folder, 0777) == 0) {
            return FD_OK;
        }
        if (errno != EEXIST) {
            break;
        }
        *folder = fd_format(arena, DEFAULT_FOLDER "-%d", number);
    }
    const char *parent = getenv("TMPDIR");
    *folder = mkdtemp(
        fd_format(arena, "%s/" DEFAULT_FOLDER "-XXXXXX", parent && *parent ? parent : "/tmp"));
    return *folder
               ? FD_OK
               : FD_FAIL(error, FD_IO, "cannot make a folder for the tensors: %s; name one with -o",
                         strerror(errno));
}

static fd_status make_folder(session *state, fd_error *error) {
    const char *folder = state->request->output;
    FD_TRY(folder ? make_output(state, error) : make_default_folder(state, &folder, error));
    /* Absolute, since the jobs run elsewhere. */
    char *path = FD_NEW(&state->cli->arena, char, PATH_MAX);
    if (!realpath(folder, path) || access(path, W_OK) != 0) {
        return FD_FAIL(error, FD_IO, "cannot save into '%s': %s; give -o another folder", folder,
                       strerror(errno));
    }
    state->confirmation.folder = path;
    return FD_OK;
}

static void announce_changes(fd_printer *printer, const fd_rerun_command *command) {
    for (size_t i = 0; i < command->changes.count; i++) {
        const fd_fact *change = &command->changes.items[i];
        const char *now = getenv(change->key);
        if (change->value && now && *now && fd_equal(change->key, "PATH")) {
            fd_write(printer, FD_PLAIN, "  with PATH=%.*s$PATH",
                     (int)(strlen(change->value) - strlen(now)), change->value);
        } else if (change->value) {
            fd_write(printer, FD_PLAIN, "  with %s=%s", change->key, change->value);
        } else {
            fd_write(printer, FD_PLAIN, "  without %s", change->key);
        }
        fd_end_line(printer);
    }
}

/* In pieces, since a printer cuts a long one, and nothing that will run may be hidden. */
static void announce_command(fd_printer *printer, const char *text) {
    enum { PIECE = 2048 };
    fd_write(printer, FD_PLAIN, "  $ ");
    for (size_t length = 0; *text; text += length) {
        length = strnlen(text, PIECE);
        fd_write(printer, FD_BOLD, "%.*s", (int)length, text);
    }
    fd_end_line(printer);
}

static void announce(fd_cli *cli, const fd_confirmation *confirmation, const fd_rerun *rerun) {
    const fd_rerun_command *command = &rerun->launch;
    const char letter = fd_rerun_letter(confirmation, rerun);
    int64_t last_step = 0;
    for (int part = 0; part < FD_PART_COUNT; part++) {
        last_step =
            rerun->saved_ops[part].step > last_step ? rerun->saved_ops[part].step : last_step;
    }
    fd_print_message(
        cli, FD_NOTICE, "run %c is to run again%s, into step %" PRId64 ", in '%s':", letter,
        command->deterministic ? " with --deterministic" : "", last_step, command->directory);
    announce_command(&cli->err, command->text);
    announce_changes(&cli->err, command);
    for (size_t i = 0; i < command->changed_files.count && i < MOST_CHANGED_FILES; i++) {
        fd_print_message(cli, FD_WARNING, "%s has changed since run %c was recorded",
                         command->changed_files.items[i], letter);
    }
}

static fd_status prepare(session *state, fd_error *error) {
    fd_confirmation *confirmation = &state->confirmation;
    FD_TRY(fd_plan_reruns(confirmation, (uint64_t)state->replays, error));
    for (int side = 0; side < 2; side++) {
        fd_rerun *rerun = &confirmation->reruns[side];
        const fd_command_source request = {.process = rerun->process,
                                           .side = "ab"[side],
                                           .replacement = state->request->commands[side],
                                           .force = state->request->force};
        rerun->dump_request.limit = state->limit;
        if (fd_is_planned(rerun)) {
            FD_TRY(fd_make_rerun_command(&confirmation->arena, &request, &rerun->launch, error));
        }
    }
    return FD_OK;
}

static fd_status rerun_and_judge(session *state, fd_error *error) {
    fd_cli *cli = state->cli;
    fd_confirmation *confirmation = &state->confirmation;
    FD_TRY(make_folder(state, error));
    for (int side = 0; side < 2; side++) {
        fd_rerun *rerun = &confirmation->reruns[side];
        if (fd_is_planned(rerun)) {
            rerun->folder = fd_format(&cli->arena, "%s/%c", confirmation->folder, "ab"[side]);
            fd_print_message(cli, FD_NOTICE, "rerunning %c", fd_rerun_letter(confirmation, rerun));
            FD_TRY(fd_rerun_job(cli, rerun, error));
        }
    }
    FD_TRY(fd_judge_reruns(confirmation, error));
    const char *template = NULL;
    FD_TRY(fd_package_path(cli, "_reproduce.py", &template, error));
    return fd_write_script(confirmation, template, error);
}

static fd_status confirm_finding(session *state, fd_error *error) {
    fd_confirmation *confirmation = &state->confirmation;
    const size_t count = confirmation->report->findings.count;
    if ((uint64_t)state->finding > count) {
        return fd_usage_error(state->cli, error,
                              "there is no finding %" PRId64 ": these runs have %zu",
                              state->finding, count);
    }
    confirmation->finding = &confirmation->report->findings.items[state->finding - 1];
    const fd_finding *finding = confirmation->finding;
    const bool lacks_ops =
        fd_is_light(confirmation->report) &&
        (!confirmation->report->levels->has_full_ranks || finding->cause == FD_CAUSE_UPSTREAM);
    if (lacks_ops || !(finding->locations[0] || finding->locations[1])) {
        return FD_FAIL(error, FD_INVALID,
                       "the ops of step %" PRId64 " are not in these runs, so none can be "
                       "confirmed. %s",
                       finding->step, finding->text.next);
    }
    FD_TRY(prepare(state, error));
    for (int side = 0; side < 2; side++) {
        if (fd_is_planned(&confirmation->reruns[side])) {
            announce(state->cli, confirmation, &confirmation->reruns[side]);
        }
    }
    if (state->request->dry_run) {
        confirmation->verdict = FD_INCONCLUSIVE;
        confirmation->summary = "nothing was run, because of --dry-run";
        return FD_OK;
    }
    return rerun_and_judge(state, error);
}

static fd_status confirm_runs(void *context, fd_error *error) {
    session *state = context;
    fd_cli *cli = state->cli;
    fd_confirmation *confirmation = &state->confirmation;
    const fd_report worded = fd_worded_report(&cli->arena, cli->report);
    confirmation->report = fd_copy(&cli->arena, &worded, sizeof worded);
    if (cli->report->verdict == FD_DIVERGED && cli->report->findings.count) {
        FD_TRY(confirm_finding(state, error));
    } else {
        confirmation->verdict =
            cli->report->verdict == FD_IDENTICAL ? FD_IDENTICAL : FD_INCONCLUSIVE;
        confirmation->summary = "there is no finding to confirm, so nothing was run";
        confirmation->notes = cli->report->lacking;
    }
    cli->exit_status = (int)confirmation->verdict;
    if (state->request->json) {
        fd_write_confirmation_json(confirmation, &cli->arena, stdout);
    } else {
        fd_write_confirmation_text(confirmation, &cli->arena, stdout, cli->out.colour);
    }
    return FD_OK;
}

static fd_status read_options(session *state, fd_error *error) {
    fd_cli *cli = state->cli;
    const fd_request *request = state->request;
    FD_TRY(fd_expect_words(cli, request, 2, "the folders of two runs", error));
    FD_TRY(fd_option_number(cli, "finding", request->finding, 1, &state->finding, error));
    FD_TRY(fd_option_number(cli, "replays", request->replays, 2, &state->replays, error));
    if (state->replays > MOST_REPLAYS) {
        return fd_usage_error(cli, error, "--replays takes at most %d", MOST_REPLAYS);
    }
    FD_TRY(fd_dump_limit(cli, request, &state->limit, error));
    return request->output ? check_output(state, error) : FD_OK;
}

static fd_status confirm(fd_cli *cli, const fd_request *request, fd_error *error) {
    session state = {.cli = cli, .request = request, .finding = 1, .replays = DEFAULT_REPLAYS};
    FD_TRY(read_options(&state, error));
    FD_TRY(fd_prepare_analysis(cli, request, "comparing", error));
    char *const *runs = request->words;
    FD_TRY(fd_diff(runs[0], runs[1], cli->options, &cli->report, error));
    fd_clear_progress(cli);
    const fd_status status = fd_catch_oom(confirm_runs, &state, error);
    fd_confirmation_free(&state.confirmation);
    return status;
}

const fd_command fd_confirm_command = {
    .name = "confirm",
    .summary = "Rerun two runs to a finding, and compare the real tensors",
    .help = help,
    .options = accepted_options,
    .run = confirm,
};
