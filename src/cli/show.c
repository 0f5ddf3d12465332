#include "cli/show.h"

#include <inttypes.h>
#include <sys/stat.h>

#include "cli/analysis.h"
#include "cli/cli.h"
#include "model/options.h"
#include "trace/describe.h"
#include "trace/reader.h"
#include "trace/segments.h"

static const char help[] =
    "Usage: firstdiff show RUN [--rank N] [--json] [--html FILE]\n"
    "       firstdiff show RUN --ops [--step A[:B]] [--module PATTERN] [--op PATTERN] [--all]\n"
    "       firstdiff show RUN --environment\n"
    "       firstdiff show RUN --spikes|--nan [--ignore PATTERN]... [--html FILE]\n"
    "\n"
    "Lists what a run holds: by default its command, processes, steps and losses, with any\n"
    "spike or NaN. For a job that died or hangs, also each rank's last op and the collectives\n"
    "that it waits in.\n"
    "\n"
    "Options:\n"
    "  --ops             list ops, one on each line; the next four options imply it\n"
    "  --step A[:B]      only step A, or the steps from A up to but not including B\n"
    "  --module PATTERN  only ops in modules that match this shell pattern, and in their children\n"
    "  --op PATTERN      only ops that match, with or without a prefix such as aten::\n"
    "  --all             also views, allocations, and marks such as the parameters after a step\n"
    "  --environment     list versions, hardware, settings and variables\n"
    "  --rank N          only this rank\n"
    "  --spikes          follow each spike in the loss or the gradients back to the first tensor\n"
    "                    that left its own history, and do what --nan does\n"
    "  --nan             say where the first NaN or Inf that reaches training state is made\n"
    "  --html FILE       also write the run's page, with its loss, gradients, spikes and "
    "ops\n" FD_HELP_IGNORE FD_HELP_JSON "\n"
    "Exit status with --spikes or --nan: 0 none, 1 found, 2 inconclusive or trouble.\n"
    "\n"
    "Examples:\n"
    "  firstdiff show run\n"
    "  firstdiff show run --spikes --html run.html\n"
    "  firstdiff show run --step 3 --module blocks.0 --op '*mm'\n";

static const fd_option accepted_options[] = {
    FD_OPTION("ops", FD_TAKES_NOTHING, ops),
    FD_OPTION("step", FD_TAKES_STEP, steps),
    FD_OPTION("module", FD_TAKES_TEXT, module),
    FD_OPTION("op", FD_TAKES_TEXT, op),
    FD_OPTION("all", FD_TAKES_NOTHING, all),
    FD_OPTION("environment", FD_TAKES_NOTHING, environment),
    FD_OPTION("rank", FD_TAKES_RANK, rank),
    FD_OPTION("nan", FD_TAKES_NOTHING, nan),
    FD_OPTION("spikes", FD_TAKES_NOTHING, spikes),
    FD_OPTION("html", FD_TAKES_TEXT, output_paths[FD_OUTPUT_HTML]),
    FD_OPTION("ignore", FD_TAKES_LIST, ignore),
    FD_OPTION("json", FD_TAKES_NOTHING, json),
    {0},
};

/* The overview reads so many ops in search of spikes, which takes a second or two. */
enum { LISTING_FORMAT = 1, MOST_OVERVIEW_OPS = 3000000 };

fd_status fd_listing_load(fd_cli *cli, const fd_process *process, const fd_step_entry *entry,
                          fd_error *error) {
    fd_arena_free(&cli->step.arena);
    cli->step = (fd_step){0};
    const fd_status status = fd_step_load(process, entry, &cli->step, error);
    if (status == FD_OK || status == FD_NO_MEMORY) {
        return status;
    }
    cli->step.op_count = 0;
    if (!cli->exit_status && !fd_is_dropped_now(process, entry)) {
        fd_print_message(cli, FD_WARNING, "%s", error->message);
        cli->exit_status = FD_EXIT_TROUBLE;
    }
    return FD_OK;
}

void fd_write_process_name(fd_printer *printer, fd_style style, const fd_process *process) {
    fd_write(printer, style, "rank %" PRId64, process->rank);
    if (process->attempt > 0) {
        fd_write(printer, style, " (attempt %" PRId64 ")", process->attempt);
    }
}

size_t fd_listing_values(const fd_access *access, double values[FD_EXACT_BYTES]) {
    const fd_dtype dtype = access->layout->dtype;
    const size_t size = fd_dtype_size(dtype);
    const bool is_complex =
        dtype == FD_COMPLEX32 || dtype == FD_COMPLEX64 || dtype == FD_COMPLEX128;
    fd_fingerprint fingerprint;
    if (size == 0 || is_complex || !fd_access_fingerprint(access, &fingerprint) ||
        !(fingerprint.flags & FD_HAS_BYTES)) {
        return 0;
    }
    size_t count = 0;
    for (; (count + 1) * size <= fingerprint.byte_count; count++) {
        values[count] = fd_dtype_value(dtype, fingerprint.bytes + (count * size));
    }
    return count;
}

static bool wants_ops(const fd_request *request) {
    return request->ops || request->all || request->steps.text || request->module || request->op;
}

static fd_status check_combination(fd_cli *cli, const fd_request *request, fd_error *error) {
    const bool searches = request->nan || request->spikes;
    if (wants_ops(request) + request->environment + request->nan + request->spikes > 1) {
        return fd_usage_error(
            cli, error, "choose one of --ops (with its filters), --environment, --spikes, --nan");
    }
    if (searches && request->rank.is_given) {
        return fd_usage_error(cli, error, "--%s follows values across ranks, so leave out --rank",
                              request->nan ? "nan" : "spikes");
    }
    if (!searches && request->ignore.count > 0) {
        return fd_usage_error(cli, error,
                              "--ignore goes with --nan or --spikes; filter with --module or --op");
    }
    if (request->output_paths[FD_OUTPUT_HTML] &&
        (wants_ops(request) || request->environment || request->rank.is_given)) {
        return fd_usage_error(cli, error,
                              "--html gives the page of the whole run, so leave out --ops, "
                              "its filters, --environment and --rank");
    }
    return FD_OK;
}

static fd_status select_processes(fd_listing *listing, fd_error *error) {
    fd_cli *cli = listing->cli;
    const fd_request *request = listing->request;
    listing->statuses = fd_read_rank_statuses(&cli->run, &cli->step.arena);
    for (size_t i = 0; i < listing->statuses.count; i++) {
        if (!request->rank.is_given ||
            listing->statuses.items[i].process->rank == request->rank.value) {
            FD_PUSH(&cli->arena, listing->selected, listing->statuses.items[i]);
        }
    }
    if (request->rank.is_given && listing->selected.count == 0) {
        return FD_FAIL(error, FD_MISSING,
                       "'%s' has no rank %" PRId64 "; without --rank, show lists those that it has",
                       request->words[0], request->rank.value);
    }
    return FD_OK;
}

static fd_status list(void *context, fd_error *error) {
    const fd_listing *listing = context;
    if (listing->request->environment) {
        fd_list_environment(listing);
        return FD_OK;
    }
    return wants_ops(listing->request) ? fd_list_ops(listing, error)
                                       : fd_list_overview(listing, error);
}

static fd_status list_as_json(fd_listing listing, fd_error *error) {
    fd_json json = {.out = stdout};
    listing.json = &json;
    fd_json_object(&json, NULL, FD_JSON_LINES);
    fd_json_integer(&json, "format", LISTING_FORMAT);
    fd_json_string(&json, "run", listing.request->words[0]);
    fd_json_strings(&json, "warnings", &listing.cli->run.problems, FD_JSON_LINES);
    /* An fd_catch_oom of its own, so that the document is closed even if memory runs out. */
    const fd_status status = fd_catch_oom(list, &listing, error);
    fd_json_finish(&json);
    return status;
}

static bool writes_to_file(void) {
    struct stat output;
    return fstat(fileno(stdout), &output) == 0 && S_ISREG(output.st_mode);
}

static fd_status search(fd_cli *cli, const fd_request *request, fd_error *error) {
    FD_TRY(fd_prepare_analysis(
        cli, request, request->nan ? "looking for NaN and Inf" : "looking for spikes", error));
    const bool is_aside =
        !request->nan && !request->spikes && !request->output_paths[FD_OUTPUT_HTML];
    cli->options->most_searched_ops = is_aside ? MOST_OVERVIEW_OPS : 0;
    return (request->nan ? fd_first_nan : fd_spikes)(request->words[0], cli->options, &cli->report,
                                                     error);
}

/* Only the page needs the search: a listing is of use without it. */
static fd_status search_for_overview(fd_cli *cli, const fd_request *request, fd_error *error) {
    const fd_status status = search(cli, request, error);
    fd_clear_progress(cli);
    if (status == FD_OK || request->output_paths[FD_OUTPUT_HTML]) {
        return status;
    }
    fd_print_message(cli, FD_WARNING, "spikes were not looked for: %s", error->message);
    return FD_OK;
}

static fd_status show(fd_cli *cli, const fd_request *request, fd_error *error) {
    FD_TRY(fd_expect_words(cli, request, 1, "the folder of one run", error));
    FD_TRY(check_combination(cli, request, error));
    if (request->nan || request->spikes) {
        FD_TRY(search(cli, request, error));
        return fd_output_report(cli, request, error);
    }
    FD_TRY(fd_run_open(request->words[0], &cli->run, error));
    for (size_t i = 0; i < cli->run.problems.count; i++) {
        fd_print_message(cli, FD_WARNING, "%s", cli->run.problems.items[i]);
    }
    fd_listing listing = {.cli = cli, .request = request};
    FD_TRY(select_processes(&listing, error));
    if (!wants_ops(request) && !request->environment) {
        FD_TRY(search_for_overview(cli, request, error));
    }
    /* Unless the listing goes to a file, it is on the screen, where progress would garble it. */
    fd_begin_progress(cli, writes_to_file() ? "reading" : NULL);
    FD_TRY(request->json ? list_as_json(listing, error) : list(&listing, error));
    return fd_write_outputs(cli, request, error);
}

const fd_command fd_show_command = {
    .name = "show",
    .summary = "List a run's steps, ops or environment, or explain its spikes and NaNs",
    .help = help,
    .options = accepted_options,
    .run = show,
};
