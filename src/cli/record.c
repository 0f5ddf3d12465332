#include "cli/cli.h"
#include "cli/recording.h"

static const char help[] =
    "Usage: firstdiff record -o RUN [OPTIONS] -- COMMAND...\n"
    "\n"
    "Runs any command unchanged (python, torchrun, accelerate, a shell script), and records every\n"
    "training process that it starts. Its output, signals and exit status are passed through.\n"
    "\n"
    "Options:\n"
    "  -o, --output RUN  the folder to record into; it must be new or empty, but the nodes of\n"
    "                    one job may share it\n"
    "  --deterministic   seed every generator, and pin what PyTorch and its libraries let us pin\n"
    "  --steps A:B       record only the steps from A up to but not including B; steps count\n"
    "                    optimizer steps from 0, and either end may be left out\n" FD_HELP_LEVEL
    "  --gpu-tokens      on a GPU too, record tokens and their rows, which `rollouts` needs; the\n"
    "                    host then waits for the GPU after each module\n"
    "  --dump PATTERN    also save, in RUN/tensors, the real tensors of the ops, modules and\n"
    "                    state that match this shell pattern; may be repeated. At most 1G is\n"
    "                    saved, or what --dump-limit gives, such as 500M\n"
    "\n"
    "Examples:\n"
    "  firstdiff record -o good -- python train.py\n"
    "  firstdiff record -o late --steps 100:105 -- torchrun --nproc-per-node 2 train.py\n"
    "  firstdiff record -o long --level light -- python train.py\n"
    "  firstdiff record -o close --steps 3:4 --dump blocks.0.mlp -- python train.py\n";

static const fd_option accepted_options[] = {
    {"output", FD_TAKES_TEXT, FD_FIELD(output), 'o'},
    FD_OPTION("deterministic", FD_TAKES_NOTHING, deterministic),
    FD_OPTION("steps", FD_TAKES_STEPS, steps),
    FD_OPTION("dump", FD_TAKES_LIST, dump_patterns),
    FD_OPTION("dump-limit", FD_TAKES_TEXT, dump_limit),
    FD_OPTION("gpu-tokens", FD_TAKES_NOTHING, gpu_tokens),
    FD_OPTION("level", FD_TAKES_TEXT, level),
    FD_OPTION("ranks", FD_TAKES_TEXT, ranks),
    FD_OPTION("last", FD_TAKES_TEXT, last),
    {0},
};

static fd_status record(fd_cli *cli, const fd_request *request, fd_error *error) {
    if (!request->output) {
        return fd_usage_error(cli, error,
                              "record needs a folder to record into: give -o RUN before --");
    }
    FD_TRY(fd_export_level(cli, request, error));
    FD_TRY(fd_export_dumps(cli, request, error));
    const fd_recording recording = {.folder = request->output,
                                    .command = (const char *const *)request->words,
                                    .deterministic = request->deterministic,
                                    .steps = request->steps.text};
    fd_outcome outcome = {0};
    FD_TRY(fd_record_job(cli, &recording, &outcome, error));
    cli->exit_status = outcome.status;
    cli->fatal_signal = outcome.signal;
    /* Whatever became of the trace, the status is the job's. */
    if (!outcome.start_errno && fd_summarize_run(cli, &recording, &outcome, error) != FD_OK) {
        fd_print_message(cli, FD_WARNING, "%s", error->message);
    }
    if (!outcome.start_errno) {
        fd_summarize_dumps(cli, request);
    }
    return FD_OK;
}

const fd_command fd_record_command = {
    .name = "record",
    .summary = "Run a command, and record its training",
    .help = help,
    .options = accepted_options,
    .takes_command = true,
    .run = record,
};
