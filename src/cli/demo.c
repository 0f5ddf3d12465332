#include "cli/analysis.h"
#include "cli/cli.h"
#include "cli/recording.h"
#include "model/report.h"

static const char help[] =
    "Usage: firstdiff demo [--python PATH] [--keep DIR]\n"
    "\n"
    "Trains a small transformer twice. The second run also prints a sample of its text midway,\n"
    "which should change nothing, and does. firstdiff records both runs and says why.\n"
    "\n"
    "Options:\n" FD_HELP_PYTHON
    "  --keep DIR        keep the runs, as DIR/good and DIR/bad; DIR must be new or empty\n"
    "\n"
    "Exit status: 0 the planted bug was found, 1 it was not, 2 trouble.\n"
    "\n"
    "Example:\n"
    "  firstdiff demo --keep runs && firstdiff show runs/bad\n";

static const fd_option accepted_options[] = {
    FD_OPTION("python", FD_TAKES_TEXT, python),
    FD_OPTION("keep", FD_TAKES_TEXT, keep),
    {0},
};

static fd_status record_both(fd_cli *cli, const char *python, const char *const folders[2],
                             fd_error *error) {
    static const char *const plans[] = {"recording a small transformer as it trains",
                                        "recording it again, printing a sample after 4 steps"};
    const char *script = NULL;
    FD_TRY(fd_package_path(cli, "demo/train.py", &script, error));
    const char *const commands[2][5] = {{python, script}, {python, script, "--sample-at", "4"}};
    for (size_t i = 0; i < FD_COUNT(commands); i++) {
        fd_print_message(cli, FD_NOTICE, "%s", plans[i]);
        const fd_recording recording = {
            .folder = folders[i], .command = commands[i], .output = FD_TO_STDERR};
        FD_TRY(fd_record_checked(cli, &recording, error));
    }
    return FD_OK;
}

static fd_status demo(fd_cli *cli, const fd_request *request, fd_error *error) {
    static const char *const descriptions[] = {"the plain run", "the run that samples"};
    FD_TRY(fd_expect_words(cli, request, 0, "only options", error));
    fd_python python;
    FD_TRY(fd_choose_python(cli, request->python, &python, error));
    if (python.problem) {
        return FD_FAIL(error, FD_INVALID, "%s", python.problem);
    }
    const char *work = NULL;
    FD_TRY(fd_work_folder(cli, request->keep, &work, error));
    const char *const folders[] = {fd_format(&cli->arena, "%s/good", work),
                                   fd_format(&cli->arena, "%s/bad", work)};
    fd_print_message(cli, FD_NOTICE, "using %s (%s)", python.program, python.reason);
    FD_TRY(record_both(cli, python.program, folders, error));
    FD_TRY(fd_prepare_analysis(cli, request, "comparing", error));
    FD_TRY(fd_diff_own_runs(cli, folders, descriptions, error));
    fd_end_line(&cli->err);
    FD_TRY(fd_print_report(cli, false, error));

    const bool found =
        cli->report->findings.count > 0 && cli->report->findings.items[0].cause == FD_CAUSE_RANDOM;
    cli->exit_status = !found;
    fd_end_line(&cli->out);
    fd_write(&cli->out, found ? FD_GREEN : FD_RED, "The planted bug was %s",
             found ? "found" : "missed");
    fd_write(&cli->out, FD_PLAIN, ": sampling draws from the generator that dropout uses.");
    fd_end_line(&cli->out);
    fd_write(&cli->out, FD_PLAIN, "Tensors were fingerprinted on the %s code path.",
             fd_fingerprint_path());
    fd_end_line(&cli->out);
    return FD_OK;
}

const fd_command fd_demo_command = {
    .name = "demo",
    .summary = "Record and diagnose a small training job with a planted bug",
    .help = help,
    .options = accepted_options,
    .run = demo,
};
