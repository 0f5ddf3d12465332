/* The first pass over a trace file: its tables, its facts and where its steps lie. */
#ifndef FD_TRACE_SCAN_H
#define FD_TRACE_SCAN_H

#include "trace/model.h"
#include "trace/pool.h"

/* Fills a process whose `path` is set. Unless memory ran out, what was filled is usable even after
 * a failure. */
fd_status fd_scan_process(fd_pool *pool, fd_process *process, fd_error *error);
/* The same for a file that has nothing to share. */
fd_status fd_scan_alone(fd_arena *arena, fd_process *process, fd_error *error);

/* Whether this is the name of a trace file with that prefix. */
bool fd_is_trace_name(const char *name, const char *prefix);

#endif
