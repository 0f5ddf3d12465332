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

static fd_status explain(fd_cli *cli, fd_error *error) {
    fd_request request;
    FD_TRY(fd_parse_request(cli, "json catalogue=" FD_OUTPUT_OPTIONS, FD_OPTIONS_ANYWHERE, &request,
                            error));
    if (request.answered) {
        return FD_OK;
    }
    FD_TRY(
        fd_expect_words(cli, &request, 1, "one file of evidence, or - for standard input", error));
    FD_TRY(fd_prepare_analysis(cli, &request, "reading the evidence", error));
    FD_TRY(fd_explain(request.words[0], cli->options, &cli->report, error));
    return fd_deliver_report(cli, &request, error);
}

const fd_command fd_explain_command = {
    "explain", "Diagnose from an evidence packet or an OpGuard timeline", help, explain};
