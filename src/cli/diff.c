#include "cli/analysis.h"

static const char help[] =
    "Usage: firstdiff diff A B [OPTIONS]\n"
    "\n"
    "Says where two recorded runs first differ, why, and whether that is rounding or a fault. "
    "Only\n"
    "what reaches a result counts: training state, final models, and what is saved, read out or\n"
    "watched.\n"
    "\n"
    "Options:\n" FD_HELP_JSON FD_HELP_TOLERANCE
    "  --boundaries      compare modules' outputs and training state, and pair no ops; runs\n"
    "                    with different ranks or sharding are always compared so\n"
    "  --map FILE        pair these parameters or modules: run A's and run B's on each "
    "line\n" FD_HELP_OFFSET FD_HELP_IGNORE FD_HELP_CATALOGUE FD_HELP_OUTPUTS "\n"
    "Exit status: 0 identical, 1 diverged, 2 inconclusive or trouble.\n"
    "\n"
    "Examples:\n"
    "  firstdiff diff good bad --html report.html\n"
    "  firstdiff diff plain fused --tolerance auto --ignore 'ema.*'\n";

static const fd_option accepted_options[] = {
    FD_OPTION("json", FD_TAKES_NOTHING, json),
    FD_OPTION("tolerance", FD_TAKES_TOLERANCE, tolerance),
    FD_OPTION("offset", FD_TAKES_OFFSET, offset),
    FD_OPTION("ignore", FD_TAKES_LIST, ignore),
    FD_OPTION("boundaries", FD_TAKES_NOTHING, boundaries),
    FD_OPTION("map", FD_TAKES_TEXT, map),
    FD_OPTION("catalogue", FD_TAKES_LIST, catalogues),
    FD_OUTPUT_OPTIONS,
    {0},
};

static fd_status diff(fd_cli *cli, const fd_request *request, fd_error *error) {
    FD_TRY(fd_expect_words(cli, request, 2, "the folders of two runs", error));
    FD_TRY(fd_prepare_analysis(cli, request, "comparing", error));
    if (request->boundaries) {
        fd_options_boundaries(cli->options);
    }
    if (request->map) {
        FD_TRY(fd_options_map(cli->options, request->map, error));
    }
    FD_TRY(fd_diff(request->words[0], request->words[1], cli->options, &cli->report, error));
    return fd_output_report(cli, request, error);
}

const fd_command fd_diff_command = {
    .name = "diff",
    .summary = "Say where two runs first differ, and why",
    .help = help,
    .options = accepted_options,
    .run = diff,
};
