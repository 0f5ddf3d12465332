/* Finds a write to given bytes of a storage that is written in many pieces, such as a bucket. */
#ifndef FD_GRAPH_WRITE_INDEX_H
#define FD_GRAPH_WRITE_INDEX_H

#include "graph/graph.h"
#include "trace/extent.h"

/* The latest of `write` and the writes before it, to its storage and in its step, whose hull
 * overlaps `wanted`; NULL if none does. Each test takes one from `*tries`, and it gives NULL too if
 * they run out. */
fd_value *fd_latest_overlap(fd_value *write, fd_span wanted, int *tries);

#endif
