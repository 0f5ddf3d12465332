/* The job's processes do their ops again and log what they measure. This puts that part into the
 * job, and reports on the logs when it has ended. */
#include "driver/audit.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "cli/analysis.h"
#include "cli/recording.h"
#include "model/audit.h"

static const char help[] =
    "Usage: firstdiff audit [OPTIONS] -- COMMAND...\n"
    "\n"
    "Runs a job once, unchanged, and checks its ops against themselves. Each distinct op of the\n"
    "first steps is done again, on contiguous copies, and in float64. Hand-written backward\n"
    "functions are held against their forward, and short dtypes against what they must hold.\n"
    "The job's own output goes to standard error. On several machines, run it on each.\n"
    "\n"
    "Options:\n"
    "  --steps A:B       check the steps from A up to but not including B (default: 0:3)\n"
    "  --sample RATE     in all other steps, repeat this share of the ops, such as 0.01 or 1%,\n"
    "                    as a live check for bad hardware\n"
    "  --keep DIR        keep the logs, and the scripts that run a faulty call alone, in DIR,\n"
    "                    which must be new or empty\n" FD_HELP_JSON
        FD_HELP_CATALOGUE FD_HELP_OUTPUTS "\n"
    "Exit status: 0 no fault, 1 a fault, 2 inconclusive, a failed job or other trouble.\n"
    "\n"
    "Examples:\n"
    "  firstdiff audit -- python train.py --max-steps 3\n"
    "  firstdiff audit --sample 1% --keep audit -- torchrun --nproc-per-node 8 train.py\n";

static const fd_option accepted_options[] = {
    FD_OPTION("steps", FD_TAKES_STEPS, steps),
    FD_OPTION("sample", FD_TAKES_TEXT, sample),
    FD_OPTION("keep", FD_TAKES_TEXT, keep),
    FD_OPTION("json", FD_TAKES_NOTHING, json),
    FD_OPTION("catalogue", FD_TAKES_LIST, catalogues),
    FD_OUTPUT_OPTIONS,
    {0},
};

static fd_status pass_options(fd_cli *cli, const fd_request *request, fd_job *job,
                              fd_error *error) {
    double rate = 0;
    if (request->sample) {
        char *end = NULL;
        rate = strtod(request->sample, &end);
        rate /= *end == '%' ? 100 : 1;
        if (end[*end == '%'] || !(rate > 0 && rate <= 1)) {
            return fd_usage_error(cli, error,
                                  "--sample takes a share above 0 and up to 1, such as 0.01 or "
                                  "1%%; got '%s'",
                                  request->sample);
        }
    }
    fd_set_variable(cli, job, "FIRSTDIFF_AUDIT_SAMPLE", fd_format(&cli->arena, "%.17g", rate));
    fd_set_variable(cli, job, "FIRSTDIFF_AUDIT_STEPS",
                    request->steps.text ? request->steps.text : "0:3");
    return fd_set_python_path(cli, job, error);
}

static fd_status make_folder(fd_cli *cli, const char *keep, const char **absolute,
                             fd_error *error) {
    const char *folder = NULL;
    FD_TRY(fd_work_folder(cli, keep, &folder, error));
    char path[PATH_MAX];
    if ((mkdir(folder, 0777) != 0 && errno != EEXIST) || !realpath(folder, path)) {
        return FD_FAIL(error, FD_IO, "cannot make '%s': %s; give --keep another folder", folder,
                       strerror(errno));
    }
    *absolute = fd_format(&cli->arena, "%s", path);
    return FD_OK;
}

/* The report names the scripts, so they must outlast it. */
static void keep_scripts(fd_cli *cli) {
    for (size_t i = 0; cli->scratch && i < cli->report->findings.count; i++) {
        if (cli->report->findings.items[i].details.audit->script) {
            fd_print_message(cli, FD_NOTICE, "the faulty calls and their inputs are kept in '%s'",
                             cli->scratch);
            cli->scratch = NULL;
            fd_release_signals(cli);
        }
    }
    fd_remove_scratch(cli);
}

static fd_status audit(fd_cli *cli, const fd_request *request, fd_error *error) {
    fd_job job = {.command = (const char *const *)request->words, .output = FD_TO_STDERR};
    FD_TRY(pass_options(cli, request, &job, error));
    FD_TRY(fd_prepare_analysis(cli, request, "judging", error));
    const char *folder = NULL;
    FD_TRY(make_folder(cli, request->keep, &folder, error));
    fd_set_variable(cli, &job, "FIRSTDIFF_AUDIT", folder);

    fd_outcome outcome = {0};
    FD_TRY(fd_run_job(cli, &job, &outcome, error));
    if (outcome.start_errno) {
        fd_print_start_failure(cli, job.command[0], outcome.start_errno);
        return FD_FAIL(error, FD_INVALID, "the job did not start, so nothing was checked");
    }
    /* A long job is often stopped by hand, and what was found until then still counts. */
    const char *failure = outcome.status ? fd_outcome_text(&cli->arena, &outcome) : NULL;
    cli->fatal_signal = outcome.stop_signal;
    FD_TRY(fd_report_audit(folder, "the job", failure, cli->options, &cli->report, error));
    keep_scripts(cli);
    return fd_output_report(cli, request, error);
}

const fd_command fd_audit_command = {
    .name = "audit",
    .summary = "Run a command once, and check its ops against themselves",
    .help = help,
    .options = accepted_options,
    .takes_command = true,
    .run = audit,
};
