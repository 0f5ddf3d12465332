#include <unistd.h>

#include "cli/analysis.h"
#include "cli/cli.h"
#include "cli/recording.h"

static const char help[] =
    "Usage: firstdiff check [OPTIONS] -- COMMAND...\n"
    "\n"
    "Records a command twice and compares the runs: does this job repeat itself? The job's own\n"
    "output goes to standard error, so that standard output holds only the report.\n"
    "\n"
    "Options:\n"
    "  --keep DIR        keep the runs, as DIR/a and DIR/b; DIR must be new or empty\n"
    "  --deterministic   seed every generator, and pin what PyTorch and its libraries let us pin\n"
    "  --steps A:B       record only the steps from A up to but not including B\n" FD_HELP_LEVEL
        FD_HELP_JSON FD_HELP_TOLERANCE FD_HELP_OFFSET FD_HELP_IGNORE
            FD_HELP_CATALOGUE FD_HELP_OUTPUTS "\n"
    "Exit status: 0 identical, 1 diverged, 2 inconclusive, a failed job or other trouble.\n"
    "\n"
    "Examples:\n"
    "  firstdiff check -- python train.py --max-steps 10\n"
    "  firstdiff check --deterministic --keep runs -- torchrun --nproc-per-node 2 train.py\n";

static const fd_option accepted_options[] = {
    FD_OPTION("keep", FD_TAKES_TEXT, keep),
    FD_OPTION("deterministic", FD_TAKES_NOTHING, deterministic),
    FD_OPTION("steps", FD_TAKES_STEPS, steps),
    FD_OPTION("json", FD_TAKES_NOTHING, json),
    FD_OPTION("tolerance", FD_TAKES_TOLERANCE, tolerance),
    FD_OPTION("offset", FD_TAKES_OFFSET, offset),
    FD_OPTION("ignore", FD_TAKES_LIST, ignore),
    FD_OPTION("catalogue", FD_TAKES_LIST, catalogues),
    FD_OPTION("level", FD_TAKES_TEXT, level),
    FD_OPTION("ranks", FD_TAKES_TEXT, ranks),
    FD_OPTION("last", FD_TAKES_TEXT, last),
    FD_OUTPUT_OPTIONS,
    {0},
};

static fd_status check(fd_cli *cli, const fd_request *request, fd_error *error) {
    static const char *const descriptions[] = {"the first run", "the second run"};
    FD_TRY(fd_export_level(cli, request, error));
    FD_TRY(fd_prepare_analysis(cli, request, "comparing", error));
    const char *work = NULL;
    FD_TRY(fd_work_folder(cli, request->keep, &work, error));
    const char *const folders[] = {fd_format(&cli->arena, "%s/a", work),
                                   fd_format(&cli->arena, "%s/b", work)};
    const off_t input_start = lseek(STDIN_FILENO, 0, SEEK_CUR);
    for (size_t i = 0; i < FD_COUNT(folders); i++) {
        /* If the input is a file, both runs get all of it. */
        if (input_start >= 0) {
            lseek(STDIN_FILENO, input_start, SEEK_SET);
        }
        const fd_recording recording = {.folder = folders[i],
                                        .command = (const char *const *)request->words,
                                        .deterministic = request->deterministic,
                                        .steps = request->steps.text,
                                        .output = FD_TO_STDERR};
        fd_print_message(cli, FD_NOTICE, "recording %s", descriptions[i]);
        FD_TRY(fd_record_checked(cli, &recording, error));
    }
    FD_TRY(fd_diff_own_runs(cli, folders, descriptions, error));
    return fd_output_report(cli, request, error);
}

const fd_command fd_check_command = {
    .name = "check",
    .summary = "Record a command twice and compare: does it repeat itself?",
    .help = help,
    .options = accepted_options,
    .takes_command = true,
    .run = check,
};
