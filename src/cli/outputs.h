/* --html, --perfetto and --evidence. A command adds FD_OUTPUT_OPTIONS to those that it accepts;
 * fd_prepare_analysis and fd_deliver_report do the rest. */
#ifndef FD_CLI_OUTPUTS_H
#define FD_CLI_OUTPUTS_H

#include "cli/options.h"

#define FD_OUTPUT_OPTIONS " html= perfetto= evidence="
#define FD_HELP_OUTPUTS                                                              \
    "  --html FILE       also write a self-contained page, with charts and source\n" \
    "  --perfetto FILE   also write a timeline of the ops, to open in Perfetto\n"    \
    "  --evidence FILE   also write a packet for a ticket, which `firstdiff explain` reads\n"

/* Refuses paths that could not be written, and has `cli->options` gather what the files need. */
fd_status fd_prepare_outputs(fd_cli *cli, const fd_request *request, fd_error *error);
/* Writes `cli->report` to each file. One that fails does not keep the others from being written. */
fd_status fd_write_outputs(fd_cli *cli, const fd_request *request, fd_error *error);

#endif
