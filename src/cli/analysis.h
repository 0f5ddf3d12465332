/* Asking the library a question about runs, and printing its report. */
#ifndef FD_CLI_ANALYSIS_H
#define FD_CLI_ANALYSIS_H

#include "cli/options.h"

#define FD_HELP_JSON "  --json            print one JSON document instead of text\n"
#define FD_HELP_TOLERANCE                                       \
    "  --tolerance auto  let rounding pass, and nothing else\n" \
    "  --tolerance X     count training state within the relative error X as the same\n"
#define FD_HELP_OFFSET                                                                         \
    "  --offset N        step s of B is step s + N of A; without it, a resumed run's offset\n" \
    "                    is found from the parameters\n"
#define FD_HELP_IGNORE                                                                         \
    "  --ignore PATTERN  leave out state, modules, ops and file:line places that match this\n" \
    "                    shell pattern; may be repeated\n"
#define FD_HELP_CATALOGUE \
    "  --catalogue FILE  also look for the known issues in this file; may be repeated\n"

/* Makes `cli->options`, and checks the outputs' paths. `activity` is what the progress line will
 * say. */
fd_status fd_prepare_analysis(fd_cli *cli, const fd_request *request, const char *activity,
                              fd_error *error);

fd_status fd_apply_rule(fd_options *options, const fd_rule_option *rule, fd_error *error);

/* Compares two runs of a work folder into `cli->report`. If the folder is temporary, it is removed,
 * and the report calls the runs by their `descriptions`. */
fd_status fd_diff_own_runs(fd_cli *cli, const char *const folders[2],
                           const char *const descriptions[2], fd_error *error);

/* Prints `cli->report`, and makes its verdict the exit status. */
fd_status fd_print_report(fd_cli *cli, bool json, fd_error *error);
/* Writes the files that were asked for. */
fd_status fd_write_outputs(fd_cli *cli, const fd_request *request, fd_error *error);
/* Both of those. */
fd_status fd_output_report(fd_cli *cli, const fd_request *request, fd_error *error);

/* --html, --perfetto and --evidence. A command puts these rows in its table; fd_prepare_analysis
 * and fd_output_report do the rest. */

#define FD_OUTPUT_OPTIONS                                                       \
    FD_OPTION("html", FD_TAKES_TEXT, output_paths[FD_OUTPUT_HTML]),             \
        FD_OPTION("perfetto", FD_TAKES_TEXT, output_paths[FD_OUTPUT_PERFETTO]), \
        FD_OPTION("evidence", FD_TAKES_TEXT, output_paths[FD_OUTPUT_EVIDENCE])
#define FD_HELP_OUTPUTS                                                              \
    "  --html FILE       also write a self-contained page, with charts and source\n" \
    "  --perfetto FILE   also write a timeline of the ops, to open in Perfetto\n"    \
    "  --evidence FILE   also write a packet for a ticket, which `firstdiff explain` reads\n"

#endif
