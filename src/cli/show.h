/* The listings of `firstdiff show`. Each reads `cli->run`, and writes text if `json` is NULL, or
 * else members of the document that is open. */
#ifndef FD_CLI_SHOW_H
#define FD_CLI_SHOW_H

#include "base/json_writer.h"
#include "cli/options.h"
#include "trace/rank_status.h"

typedef struct fd_listing {
    fd_cli *cli;
    const fd_request *request;
    fd_rank_statuses statuses;
    fd_rank_statuses selected; /* by --rank */
    fd_json *json;
} fd_listing;

fd_status fd_list_overview(const fd_listing *listing, fd_error *error);
void fd_list_environment(const fd_listing *listing);
fd_status fd_list_ops(const fd_listing *listing, fd_error *error);

void fd_write_position(fd_printer *printer, const fd_last_position *position, size_t column);
void fd_add_position(fd_json *json, const fd_last_position *position);
/* What the overview says of `cli->report`, which has the run's spikes and its first NaN, or is
 * NULL. */
bool fd_is_flagged(const fd_listing *listing, int64_t step);
void fd_write_flags(const fd_listing *listing, int64_t step);
void fd_write_spikes(const fd_listing *listing);
void fd_add_spikes(const fd_listing *listing);

void fd_write_hangs(const fd_listing *listing);
void fd_add_hangs(const fd_listing *listing);

/* Replaces `cli->step`, with no ops if they are dropped or damaged. The first damage is told of,
 * and sets the exit status. */
fd_status fd_listing_load(fd_cli *cli, const fd_process *process, const fd_step_entry *entry,
                          fd_error *error);
/* "[view] " or "[loss] ", and nothing for an op that computes. */
void fd_write_kind(fd_printer *printer, const fd_site *site);
void fd_write_user_line(fd_printer *printer, const fd_site *site);
/* Its kind, role, phase, module and op. */
void fd_add_site(fd_json *json, const fd_site *site);
void fd_add_user_line(fd_json *json, const fd_site *site);
/* "rank 0", or "rank 0 (attempt 1)" for a process that was started again. */
void fd_write_process_name(fd_printer *printer, fd_style style, const fd_process *process);
/* The values of a tensor so small that the trace holds them whole; returns how many. */
size_t fd_listing_values(const fd_access *access, double values[FD_EXACT_BYTES]);

#endif
