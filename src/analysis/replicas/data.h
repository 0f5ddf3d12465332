/* What one rank trained on in one step: the model's inputs, and the targets that its outputs met on
 * their way to a loss. */
#ifndef FD_ANALYSIS_REPLICAS_DATA_H
#define FD_ANALYSIS_REPLICAS_DATA_H

#include "analysis/replicas/census.h"

typedef struct fd_batches {
    fd_values reads;
    size_t losses;
    uint64_t inputs; /* these three are hashes */
    uint64_t targets;
    uint64_t first; /* of both, for the first loss alone */
} fd_batches;

fd_batches fd_batches_of(fd_arena *scratch, const fd_step_graph *graph, const fd_sightings *seen);

#endif
