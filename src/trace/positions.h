/* Reads a position file: where a process was when it died, or is while it hangs. */
#ifndef FD_TRACE_POSITIONS_H
#define FD_TRACE_POSITIONS_H

#include "trace/model.h"

/* An op, as far as a position knows it. */
typedef struct fd_moment {
    fd_site site; /* its kind, role, phase, name, module and defining stack */
    int64_t step;
    uint64_t order;
    bool is_running;
    fd_collective collective; /* its pattern, group, size, peer and sequence; size 0 for none */
} fd_moment;

typedef FD_VECTOR(fd_moment) fd_moments;

typedef struct fd_last_position {
    const fd_moment *op;         /* NULL if unknown. One that is running comes before a later one */
    fd_moments in_flight;        /* oldest first */
    fd_moments latest;           /* each group's last collective */
    fd_facts facts;              /* the trace's, and those that it does not have yet */
    bool has_trace;              /* some of its names are in one */
    const char *stopped_because; /* if not NULL, the process went on and nothing else is known */
    int64_t stopped_step;
} fd_last_position;

/* `process` is as much of the trace as there is, and lends its names. NULL if `folder` has no such
 * file, or nothing in it can be used. Call it under fd_catch_oom. */
const fd_last_position *fd_read_position(fd_arena *arena, fd_arena *scratch, const char *folder,
                                         const fd_process *process);

#endif
