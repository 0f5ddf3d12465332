/* What the forward pass does with each parameter. That tells a shard from a replica where both
 * start with equal values. */
#ifndef FD_ANALYSIS_REPLICAS_USAGE_H
#define FD_ANALYSIS_REPLICAS_USAGE_H

#include "analysis/replicas/census.h"

/* Sets `usage`, `follows` and `route` of the sighted holdings that have no usage yet. */
void fd_note_usage(fd_arena *scratch, const fd_step_graph *graph, const fd_sightings *seen);

#endif
