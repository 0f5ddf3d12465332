/* Which job a launch is part of, going by what its launcher has put in its command and environment.
 * docs/clusters.md lists the launchers. */
#ifndef FD_TRACE_MEMBERSHIP_H
#define FD_TRACE_MEMBERSHIP_H

#include <stdbool.h>

#include "base/arena.h"

typedef struct fd_membership {
    /* The same in all launches of the job. NULL if there can be no other launch. */
    const char *key;
    /* Whether the job, run again, would have the same key: then it must be seen to be going on. */
    bool is_reusable;
    /* This launch's place in the job, which no other has. NULL if there is no telling. */
    const char *seat;
    /* Without a seat, how many launches the job has; 0 if that may change. */
    long seat_count;
    /* For the launch's facts; each may be NULL. */
    const char *job;
    const char *step;
    const char *requeue;
} fd_membership;

/* `command` ends with NULL. */
fd_membership fd_find_membership(fd_arena *arena, const char *const *command);

#endif
