#include <inttypes.h>
#include <unistd.h>

#include "base/text.h"
#include "cli/analysis.h"
#include "cli/cli.h"
#include "cli/recording.h"
#include "trace/reader.h"

static const char help[] =
    "Usage: firstdiff check [OPTIONS] -- COMMAND...\n"
    "\n"
    "Records a command twice and compares the runs: does this job repeat itself? With --against,\n"
    "records it once: does it still train as a stored run did? The job's own output goes to\n"
    "standard error, so that standard output holds only the report.\n"
    "\n"
    "Options:\n"
    "  --against RUN     compare with this run, and take --deterministic, --steps and --level\n"
    "                    from it unless they are given\n"
    "  --bisect          exit with 125 in place of 2, so that `git bisect run` skips a commit\n"
    "                    that cannot be judged\n"
    "  --keep DIR        keep the runs, as DIR/a and DIR/b; DIR must be new or empty\n"
    "  --deterministic   seed every generator, and pin what PyTorch and its libraries let us pin\n"
    "  --steps A:B       record only the steps from A up to but not including B\n" FD_HELP_LEVEL
        FD_HELP_JSON FD_HELP_TOLERANCE FD_HELP_OFFSET FD_HELP_IGNORE
            FD_HELP_CATALOGUE FD_HELP_OUTPUTS "\n"
    "Exit status: 0 identical, 1 diverged, 2 inconclusive, a failed job or other trouble.\n"
    "\n"
    "Examples:\n"
    "  firstdiff check -- python train.py --max-steps 10\n"
    "  firstdiff check --deterministic --keep runs -- torchrun --nproc-per-node 2 train.py\n"
    "  git bisect run firstdiff check --against ../good --bisect -- python train.py\n";

static const fd_option accepted_options[] = {
    FD_OPTION("against", FD_TAKES_TEXT, against),
    FD_OPTION("bisect", FD_TAKES_NOTHING, bisect),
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

/* The value of --steps with which a process was recorded, or NULL. */
static const char *recorded_steps(fd_cli *cli, const fd_process *process) {
    const int64_t first = process->steps.items[0].number;
    const fd_step_entry *last = &process->steps.items[process->steps.count - 1];
    if (fd_fact_at(&process->facts, "record.reached_end", INT64_MAX)) {
        return fd_format(&cli->arena, "%" PRId64 ":%" PRId64, first,
                         last->number + (last->summary.ending == FD_STEPPED));
    }
    return first ? fd_format(&cli->arena, "%" PRId64 ":", first) : NULL;
}

/* A job that is recorded otherwise than the stored run would differ for that reason alone. */
static fd_status follow_stored_run(fd_cli *cli, fd_request *request, fd_error *error) {
    FD_TRY(fd_run_open(request->against, &cli->run, error));
    if (!cli->run.processes.count) {
        return FD_FAIL(
            error, FD_INVALID,
            "'%s' recorded nothing, so there is nothing to compare with; record it again",
            request->against);
    }
    const fd_process *process = cli->run.processes.items[0];
    fd_text taken = {.arena = &cli->arena};
    if (!request->deterministic && fd_fact_at(&process->facts, "setting.pinned", INT64_MAX)) {
        request->deterministic = true;
        fd_append(&taken, " --deterministic");
    }
    const char *steps = request->steps.text ? NULL : recorded_steps(cli, process);
    if (steps) {
        request->steps.text = steps;
        fd_append(&taken, " --steps %s", steps);
    }
    if (!request->level && fd_fact_at(&process->facts, "record.level", INT64_MAX)) {
        request->level = "light";
        fd_append(&taken, " --level light");
    }
    if (taken.chars.count) {
        fd_print_message(cli, FD_NOTICE, "using%s, as '%s' did", fd_text_string(&taken),
                         request->against);
    }
    return FD_OK;
}

static fd_status check(fd_cli *cli, const fd_request *given, fd_error *error) {
    fd_request completed = *given;
    const fd_request *request = &completed;
    const char *stored = request->against;
    const char *const descriptions[] = {stored ? stored : "the first run",
                                        stored ? "the new run" : "the second run"};
    if (stored) {
        FD_TRY(follow_stored_run(cli, &completed, error));
    }
    FD_TRY(fd_export_level(cli, request, error));
    FD_TRY(fd_prepare_analysis(cli, request, "comparing", error));
    const char *work = NULL;
    FD_TRY(fd_work_folder(cli, request->keep, &work, error));
    const char *const folders[] = {stored ? stored : fd_format(&cli->arena, "%s/a", work),
                                   fd_format(&cli->arena, "%s/b", work)};
    const off_t input_start = lseek(STDIN_FILENO, 0, SEEK_CUR);
    for (size_t i = stored ? 1 : 0; i < FD_COUNT(folders); i++) {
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
    .summary = "Does a command repeat itself, or still train as a stored run did?",
    .help = help,
    .options = accepted_options,
    .takes_command = true,
    .run = check,
};
