#include "firstdiff/replicas.h"

#include "base/text.h"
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

/* In the order given, since the last pattern that matches a name counts. */
static fd_status add_rules(fd_options *options, const fd_request *request, fd_error *error) {
    for (size_t i = 0; i < request->own.count; i++) {
        const fd_given *given = &request->own.items[i];
        if (fd_equal(given->name, "replicated")) {
            FD_TRY(fd_options_replicated(options, given->value, error));
        } else if (fd_equal(given->name, "sharded")) {
            FD_TRY(fd_options_sharded(options, given->value, error));
        } else if (fd_equal(given->name, "tied")) {
            FD_TRY(fd_options_tied(options, given->value, error));
        }
    }
    return FD_OK;
}

static fd_status replicas(fd_cli *cli, fd_error *error) {
    fd_request request;
    FD_TRY(fd_parse_request(cli,
                            "json ignore catalogue= replicated= sharded= tied=" FD_OUTPUT_OPTIONS,
                            FD_OPTIONS_ANYWHERE, &request, error));
    if (request.answered) {
        return FD_OK;
    }
    FD_TRY(fd_expect_words(cli, &request, 1, "the folder of one run", error));
    FD_TRY(fd_prepare_analysis(cli, &request, "comparing replicas", error));
    FD_TRY(add_rules(cli->options, &request, error));
    FD_TRY(fd_replicas(request.words[0], cli->options, &cli->report, error));
    return fd_deliver_report(cli, &request, error);
}

const fd_command fd_replicas_command = {
    "replicas", "Find parameters that drift apart between the ranks of one run", help, replicas};
