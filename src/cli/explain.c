#include "firstdiff/explain.h"

#include "cli/analysis.h"

static const char help[] =
    "Usage: firstdiff explain FILE [--json] [--catalogue FILE]...\n"
    "\n"
    "Diagnoses two runs from evidence alone, with no PyTorch. FILE is an evidence packet, "
    "OpGuard's\n"
    "or ours, its bare observations, or an OpGuard timeline; - is standard input. It may be\n"
    "gzipped, saved as UTF-16, or pasted without its line breaks.\n"
    "\n"
    "Options:\n" FD_HELP_JSON FD_HELP_CATALOGUE FD_HELP_OUTPUTS "\n"
    "Exit status: 0 identical, 1 diverged, 2 inconclusive or trouble.\n"
    "\n"
    "Example:\n"
    "  firstdiff diff good bad --evidence packet.txt\n"
    "  firstdiff explain packet.txt\n";

static const fd_option accepted_options[] = {
    FD_OPTION("json", FD_TAKES_NOTHING, json),
    FD_OPTION("catalogue", FD_TAKES_LIST, catalogues),
    FD_OUTPUT_OPTIONS,
    {0},
};

static fd_status explain(fd_cli *cli, const fd_request *request, fd_error *error) {
    FD_TRY(
        fd_expect_words(cli, request, 1, "one file of evidence, or - for standard input", error));
    FD_TRY(fd_prepare_analysis(cli, request, "reading the evidence", error));
    FD_TRY(fd_explain(request->words[0], cli->options, &cli->report, error));
    return fd_output_report(cli, request, error);
}

const fd_command fd_explain_command = {
    .name = "explain",
    .summary = "Diagnose from an evidence packet or an OpGuard timeline",
    .help = help,
    .options = accepted_options,
    .run = explain,
};
