#include "firstdiff/replicas.h"

#include "cli/analysis.h"

static const char help[] =
    "Usage: firstdiff replicas RUN [OPTIONS]\n"
    "\n"
    "Works out which ranks of one run must agree on each parameter, says which parameters and\n"
    "optimizer state have drifted apart, and finds the op where that starts.\n"
    "\n"
    "Options:\n"
    "  --replicated RULE PATTERN: all ranks that hold such a parameter must agree on it;\n"
    "                    PATTERN@0,1/2,3: the ranks of each of these groups must\n"
    "  --sharded PATTERN no two ranks need agree on these parameters\n"
    "  --tied NAME,NAME  pipeline stages hold one weight under these names\n" FD_HELP_JSON
        FD_HELP_IGNORE FD_HELP_CATALOGUE FD_HELP_OUTPUTS "\n"
    "Exit status: 0 the replicas agree, 1 they drift, 2 inconclusive or trouble.\n"
    "\n"
    "Examples:\n"
    "  firstdiff record -o run -- torchrun --nproc-per-node 4 train.py\n"
    "  firstdiff replicas run\n"
    "  firstdiff replicas run --sharded '*.experts.*' --replicated '*norm*@0,1/2,3'\n";

static const fd_option accepted_options[] = {
    FD_OPTION("json", FD_TAKES_NOTHING, json),
    FD_OPTION("ignore", FD_TAKES_LIST, ignore),
    FD_OPTION("catalogue", FD_TAKES_LIST, catalogues),
    FD_OPTION("replicated", FD_TAKES_RULE, rules),
    FD_OPTION("sharded", FD_TAKES_RULE, rules),
    FD_OPTION("tied", FD_TAKES_RULE, rules),
    FD_OUTPUT_OPTIONS,
    {0},
};

static fd_status replicas(fd_cli *cli, const fd_request *request, fd_error *error) {
    FD_TRY(fd_expect_words(cli, request, 1, "the folder of one run", error));
    FD_TRY(fd_prepare_analysis(cli, request, "comparing replicas", error));
    for (size_t i = 0; i < request->rules.count; i++) {
        FD_TRY(fd_apply_rule(cli->options, &request->rules.items[i], error));
    }
    FD_TRY(fd_replicas(request->words[0], cli->options, &cli->report, error));
    return fd_output_report(cli, request, error);
}

const fd_command fd_replicas_command = {
    .name = "replicas",
    .summary = "Find parameters that drift apart between the ranks of one run",
    .help = help,
    .options = accepted_options,
    .run = replicas,
};
