/* Reads the tables of a trace: its strings, frames, layouts, sites and facts. */
#ifndef FD_TRACE_DEFINITIONS_H
#define FD_TRACE_DEFINITIONS_H

#include "trace/bytes.h"
#include "trace/model.h"
#include "trace/pool.h"

typedef struct fd_definitions {
    fd_process *process;
    fd_pool *pool;
    fd_arena *drafts; /* holds the process's tables while they grow */
} fd_definitions;

void fd_definitions_start(const fd_definitions *tables);
/* Adds those of one chunk. False if they make no sense. */
bool fd_definitions_read(const fd_definitions *tables, fd_cursor *payload);
/* Moves the tables out of `drafts`. Ranks with equal ones then have the very same. */
void fd_definitions_finish(const fd_definitions *tables);

#endif
