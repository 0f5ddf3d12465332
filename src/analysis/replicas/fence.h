/* Two ranks of one run differ in ways that two runs do not: in their batches and in their shards.
 * The walk must not look for an origin behind those, nor behind drift that has one already. */
#ifndef FD_ANALYSIS_REPLICAS_FENCE_H
#define FD_ANALYSIS_REPLICAS_FENCE_H

#include "analysis/replicas/roster.h"

typedef enum fd_plot { FD_OPEN, FD_OWN_DATA, FD_OWN_SHARD, FD_ACCOUNTED_FOR } fd_plot;

typedef struct fd_post {
    fd_span bytes;
    fd_plot plot;
    size_t next; /* of the same storage, from 1 */
} fd_post;

typedef struct fd_fence {
    fd_roster *roster;
    const fd_birth *births; /* those being explained; their own parameters stay open */
    size_t birth_count;
    bool data_differs;
    FD_VECTOR(fd_post) posts;
    fd_map by_storage;
    fd_map fenced_traces;

    /* Where the walk first met a batch or a shard since these were cleared. */
    fd_plot met;
    fd_value *met_from;
} fd_fence;

/* For a tensor of the first side. */
void fd_fence_off(fd_fence *fence, const fd_value *value, fd_plot plot);
/* For fd_walk.stops_at. */
bool fd_is_fenced_off(void *context, fd_value *const values[2], const fd_query *why);

#endif
