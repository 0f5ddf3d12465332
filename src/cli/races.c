#include "cli/analysis.h"

static const char help[] =
    "Usage: firstdiff races RUN [OPTIONS]\n"
    "\n"
    "Says where one run used a tensor that a collective, or another CUDA stream, could still be\n"
    "using: both accesses, and the wait. It finds a race even if the values came out right.\n"
    "\n"
    "Options:\n" FD_HELP_JSON FD_HELP_IGNORE FD_HELP_OUTPUTS "\n"
    "Exit status: 0 no race, 1 a race was found, 2 inconclusive or trouble.\n"
    "\n"
    "Example:\n"
    "  firstdiff record -o run -- torchrun --nproc-per-node 2 train.py\n"
    "  firstdiff races run\n";

static const fd_option accepted_options[] = {
    FD_OPTION("json", FD_TAKES_NOTHING, json),
    FD_OPTION("ignore", FD_TAKES_LIST, ignore),
    FD_OUTPUT_OPTIONS,
    {0},
};

static fd_status races(fd_cli *cli, const fd_request *request, fd_error *error) {
    FD_TRY(fd_expect_words(cli, request, 1, "the folder of one run", error));
    FD_TRY(fd_prepare_analysis(cli, request, "looking for races", error));
    FD_TRY(fd_races(request->words[0], cli->options, &cli->report, error));
    return fd_output_report(cli, request, error);
}

const fd_command fd_races_command = {
    .name = "races",
    .summary = "Find tensors used while a collective or another stream still had them",
    .help = help,
    .options = accepted_options,
    .run = races,
};
