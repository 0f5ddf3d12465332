/* The first pass over a trace file: its tables, its facts and where its steps lie. */
#ifndef FD_TRACE_SCAN_H
#define FD_TRACE_SCAN_H

#include "base/map.h"
#include "trace/bytes.h"
#include "trace/model.h"

/* Keeps one copy of what the ranks of a run repeat: their strings, frames, layouts and sites. */

typedef struct fd_pool_item {
    const void *bytes;
    size_t size;
} fd_pool_item;

/* One thread's. With `arena` set and the rest zeros, it is empty. */
typedef struct fd_pool {
    fd_arena *arena; /* for the copies */
    fd_arena index;  /* for the rest; free it when nothing more is to be added */
    fd_map by_hash;
    FD_VECTOR(fd_pool_item) items;
    fd_map op_names; /* by address; indices into `op_classes`, from 1 */
    FD_VECTOR(fd_op_classes) op_classes;
} fd_pool;

/* Reads the tables of a trace: its strings, frames, layouts, sites and facts. */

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

/* Fills a process whose `path` is set. Unless memory ran out, what was filled is usable even after
 * a failure. */
fd_status fd_scan_process(fd_pool *pool, fd_process *process, fd_error *error);
/* The same for a file that has nothing to share. */
fd_status fd_scan_alone(fd_arena *arena, fd_process *process, fd_error *error);

/* Whether this is the name of a trace file with that prefix. */
bool fd_is_trace_name(const char *name, const char *prefix);

#endif
