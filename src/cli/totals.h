/* How much a run holds, from its steps' summaries alone. */
#ifndef FD_CLI_TOTALS_H
#define FD_CLI_TOTALS_H

#include "report/printer.h"
#include "trace/model.h"

typedef struct fd_totals {
    uint64_t steps; /* that an optimizer ended; for a run, the most in one process */
    uint64_t ops;
    uint64_t unfingerprinted;
    uint64_t bytes;
} fd_totals;

/* Without views, allocations and marks, except in a step that was cut before its summary. */
uint64_t fd_step_total(const fd_step_entry *entry);
fd_totals fd_process_totals(const fd_process *process);
fd_totals fd_run_totals(const fd_run *run);

/* "6 steps, 5,318 ops, 1.2 MB" */
void fd_write_totals(fd_printer *printer, const fd_totals *totals);

#endif
