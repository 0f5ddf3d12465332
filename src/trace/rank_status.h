/* What `show` says of a job that died or hangs: where each rank was last, and whom it waits for. */
#ifndef FD_TRACE_RANK_STATUS_H
#define FD_TRACE_RANK_STATUS_H

#include "trace/model.h"

/* Reads a position file: where a process was when it died, or is while it hangs. */

/* An op, as far as a position knows it. */
typedef struct fd_position_op {
    fd_site site; /* its kind, role, phase, name, module and defining stack */
    int64_t step;
    uint64_t order;
    bool is_running;
    fd_collective collective; /* its pattern, group, size, peer and sequence; size 0 for none */
} fd_position_op;

typedef FD_VECTOR(fd_position_op) fd_position_ops;

typedef struct fd_last_position {
    const fd_position_op *op;    /* NULL if unknown. One that is running comes before a later one */
    fd_position_ops in_flight;   /* oldest first */
    fd_position_ops latest;      /* each group's last collective */
    fd_facts facts;              /* the trace's, and those that it does not have yet */
    bool has_trace;              /* some of its names are in one */
    const char *stopped_because; /* if not NULL, the process went on and nothing else is known */
    int64_t stopped_step;
} fd_last_position;

/* `process` is as much of the trace as there is, and lends its names. NULL if `folder` has no such
 * file, or nothing in it can be used. Call it under fd_catch_oom. */
const fd_last_position *fd_read_position(fd_arena *arena, fd_arena *scratch, const char *folder,
                                         const fd_process *process);

/* The processes of a run with their last positions, and the collectives that hang. Call these under
 * fd_catch_oom. */

typedef struct fd_rank_status {
    const fd_process *process;        /* with no steps if it died or hangs in its first */
    const fd_last_position *position; /* or NULL */
} fd_rank_status;

typedef FD_VECTOR(fd_rank_status) fd_rank_statuses; /* by attempt, then rank */
typedef FD_VECTOR(int64_t) fd_rank_list;

/* A collective that some of its group have in flight, and others have not launched. */
typedef struct fd_hang {
    int64_t attempt;
    const fd_position_op *launch;
    const fd_position_op *other_launch; /* another op that was launched in its place, or NULL */
    fd_rank_list launched;
    fd_rank_list absent;
    fd_rank_list otherwise; /* those that launched another op */
    fd_rank_list unknown;
} fd_hang;

typedef FD_VECTOR(fd_hang) fd_hangs;

/* Includes processes that have only a position file. It frees `scratch` as it goes. */
fd_rank_statuses fd_read_rank_statuses(fd_run *run, fd_arena *scratch);
fd_hangs fd_find_hangs(fd_arena *arena, const fd_rank_statuses *statuses);

#endif
