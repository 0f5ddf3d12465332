/* The processes of a run with their last positions, and the collectives over which they stand
 * still. Call these under fd_catch_oom. */
#ifndef FD_TRACE_ROLL_H
#define FD_TRACE_ROLL_H

#include "trace/positions.h"

typedef struct fd_attendee {
    const fd_process *process;        /* with no steps if it died or hangs in its first */
    const fd_last_position *position; /* or NULL */
} fd_attendee;

typedef FD_VECTOR(fd_attendee) fd_roll; /* by attempt, then rank */
typedef FD_VECTOR(int64_t) fd_rank_list;

/* A collective that some of its group have in flight, and others have not launched. */
typedef struct fd_standoff {
    int64_t attempt;
    const fd_moment *launch;
    const fd_moment *rival; /* another op that was launched in its place, or NULL */
    fd_rank_list launched;
    fd_rank_list absent;
    fd_rank_list otherwise; /* those that launched another op */
    fd_rank_list unknown;
} fd_standoff;

typedef FD_VECTOR(fd_standoff) fd_standoffs;

/* It frees `scratch` as it goes. */
fd_roll fd_call_roll(fd_run *run, fd_arena *scratch);
fd_standoffs fd_find_standoffs(fd_arena *arena, const fd_roll *roll);

#endif
