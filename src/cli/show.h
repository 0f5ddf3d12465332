/* The listings of `firstdiff show`. Each reads `cli->run`, and writes text if `json` is NULL, or
 * else members of the document that is open. */
#ifndef FD_CLI_SHOW_H
#define FD_CLI_SHOW_H

#include "base/json_writer.h"
#include "cli/options.h"

typedef struct fd_listing {
    fd_cli *cli;
    const fd_request *request;
    FD_VECTOR(const fd_process *) processes; /* those that --rank admits */
    fd_json *json;
} fd_listing;

fd_status fd_list_overview(const fd_listing *listing, fd_error *error);
void fd_list_environment(const fd_listing *listing);
fd_status fd_list_ops(const fd_listing *listing, fd_error *error);

/* Replaces `cli->step`. */
fd_status fd_listing_load(fd_cli *cli, const fd_process *process, const fd_step_entry *entry,
                          fd_error *error);
/* "rank 0", or "rank 0 (attempt 1)" for a process that was started again. */
void fd_write_process_name(fd_pen *pen, fd_style style, const fd_process *process);
/* The values of a tensor so small that the trace holds them whole; returns how many. */
size_t fd_listing_values(const fd_access *access, double values[FD_EXACT_BYTES]);

#endif
