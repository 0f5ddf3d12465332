#include "cli/analysis.h"

static const char help[] =
    "Usage: firstdiff rollouts RUN [OPTIONS]\n"
    "\n"
    "Finds the tokens of one run that went through a sampler and then through the trainer, and "
    "says\n"
    "whether the two differ by rounding or by a fault: at which token, layer and op, and why.\n"
    "\n"
    "Options:\n" FD_HELP_JSON FD_HELP_OUTPUTS "\n"
    "Exit status: 0 no more than rounding, 1 a fault, 2 inconclusive or trouble.\n"
    "\n"
    "Example:\n"
    "  firstdiff record -o run -- python grpo.py\n"
    "  firstdiff rollouts run\n";

static const fd_option accepted_options[] = {
    FD_OPTION("json", FD_TAKES_NOTHING, json),
    FD_OUTPUT_OPTIONS,
    {0},
};

static fd_status rollouts(fd_cli *cli, const fd_request *request, fd_error *error) {
    FD_TRY(fd_expect_words(cli, request, 1, "the folder of one run", error));
    FD_TRY(fd_prepare_analysis(cli, request, "lining up tokens", error));
    FD_TRY(fd_rollouts(request->words[0], cli->options, &cli->report, error));
    return fd_output_report(cli, request, error);
}

const fd_command fd_rollouts_command = {
    .name = "rollouts",
    .summary = "Say why an RL job's sampler and trainer disagree, token by token",
    .help = help,
    .options = accepted_options,
    .run = rollouts,
};
