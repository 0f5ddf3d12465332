/* The search for why two ranks began to differ in one step. diagnose.c explains it. */
#ifndef FD_ANALYSIS_REPLICAS_DIAGNOSE_H
#define FD_ANALYSIS_REPLICAS_DIAGNOSE_H

#include "analysis/ops/origins.h"
#include "analysis/replicas/gradient_path.h"
#include "analysis/replicas/param_table.h"

/* What one rank trained on in one step: the model's inputs, and the targets that its outputs met on
 * their way to a loss. */
typedef struct fd_batches {
    fd_values reads;
    size_t losses;
    uint64_t inputs; /* these three are hashes */
    uint64_t targets;
    uint64_t first; /* of both, for the first loss alone */
} fd_batches;

typedef enum fd_stop_reason {
    FD_NO_STOP,
    FD_STOP_OWN_BATCH,
    FD_STOP_OWN_SHARD,
    FD_STOP_EXPLAINED /* a replica, whose drift has an origin elsewhere */
} fd_stop_reason;

typedef struct fd_stop_region {
    fd_span bytes;
    fd_stop_reason reason;
    size_t next; /* of the same storage, from 1 */
} fd_stop_region;

/* The memory behind which the walk must not look for an origin. */
typedef struct fd_stop_set {
    fd_param_table *table;
    const fd_drift_event *events; /* those being explained, whose own parameters are no stops */
    size_t event_count;
    bool data_differs;
    FD_VECTOR(fd_stop_region) regions;
    fd_map by_storage;   /* indices into `regions`, from 1 */
    fd_map added_traces; /* the ranks whose state is in the set */

    /* The first batch or shard that the walk hit since `first_hit` was cleared. */
    fd_stop_reason first_hit;
    fd_value *first_hit_reader; /* the result of the op that read it */
} fd_stop_set;

/* One drift event, with its marks on both ranks. Any of those may be NULL. */
typedef struct fd_drift_case {
    const fd_drift_event *event;
    fd_pair state; /* what differs */
    fd_pair gradient;
    fd_gradient_path paths[2]; /* of the gradient, back to a collective that has both ranks */
} fd_drift_case;

typedef FD_VECTOR(fd_drift_case *) fd_drift_cases;

/* The state of the search, for one step and one pair of ranks. */
typedef struct fd_drift_diagnosis {
    fd_param_table *table;
    fd_walk *walk;
    fd_step_graph *graphs[2];
    fd_param_marks param_marks[2];
    fd_batches batches[2];
    fd_stop_set stop_set;
} fd_drift_diagnosis;

/* diagnose.c */

/* Adds the origins of the table's drift events. */
void fd_diagnose_drift(fd_param_table *table, int64_t attempt, fd_origins *origins);

/* stop_set.c */

fd_batches fd_batches_of(fd_arena *scratch, const fd_step_graph *graph,
                         const fd_param_marks *param_marks);
/* For a tensor of the first side. */
void fd_add_stop(fd_stop_set *stop_set, const fd_value *value, fd_stop_reason reason);
/* For fd_walk.stops_at, with an fd_stop_set as the context. */
bool fd_is_in_stop_set(void *context, fd_value *const values[2], const fd_query *query);

/* rank_rules.c */

/* The gradients of these parameters rightly differ by rank, and nothing reduces them. */
void fd_blame_missing_sync(fd_drift_diagnosis *diagnosis, const fd_drift_cases *cases);
/* Equal gradients meet a number that is made from the batch or the shards that the walk hit. */
void fd_blame_local_factor(fd_drift_diagnosis *diagnosis);
/* These two return whether the ranks' steps are too unlike to be walked side by side. */
bool fd_blame_one_rank_step(fd_drift_diagnosis *diagnosis, const fd_drift_case *first);
bool fd_blame_one_rank_state(fd_drift_diagnosis *diagnosis);

#endif
