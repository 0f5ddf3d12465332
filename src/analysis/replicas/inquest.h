/* Why two ranks parted in one step. They stand in for the two runs of `diff`. */
#ifndef FD_ANALYSIS_REPLICAS_INQUEST_H
#define FD_ANALYSIS_REPLICAS_INQUEST_H

#include "analysis/ops/origins.h"
#include "analysis/replicas/data.h"
#include "analysis/replicas/fence.h"
#include "analysis/replicas/gradient.h"

/* One birth, with its marks on both ranks. Any of those may be NULL. */
typedef struct fd_drift_case {
    const fd_birth *birth;
    fd_pair state; /* what differs */
    fd_pair gradient;
    fd_route routes[2]; /* of the gradient, back to a collective that has both ranks */
} fd_drift_case;

typedef FD_VECTOR(fd_drift_case *) fd_drift_cases;

typedef struct fd_inquest {
    fd_roster *roster;
    fd_walk *walk;
    fd_step_graph *graphs[2];
    fd_sightings seen[2];
    fd_batches batches[2];
    fd_fence fence;
} fd_inquest;

/* Adds the origins of all the roster's births. */
void fd_hold_inquests(fd_roster *roster, int64_t attempt, fd_origins *origins);

/* unsynced.c: the gradients of these parameters rightly differ by rank, and nothing reduces them.
 */
void fd_blame_missing_sync(fd_inquest *inquest, const fd_drift_cases *cases);
/* Equal gradients meet a number that is made from the batch or the shards that the fence met. */
void fd_blame_local_factor(fd_inquest *inquest);

/* lone.c: these return whether the ranks' steps are too unlike to be walked side by side. */
bool fd_blame_lone_step(fd_inquest *inquest, const fd_drift_case *first);
bool fd_blame_lone_state(fd_inquest *inquest);

#endif
