/* Compiled graphs, Triton kernels and extensions: ops that were seen from the outside only. */
#ifndef FD_ANALYSIS_OPS_KERNELS_H
#define FD_ANALYSIS_OPS_KERNELS_H

#include "graph/graph.h"

struct fd_candidate;
struct fd_walk;

/* Whether work may follow this site of which the trace has nothing. */
static inline bool fd_hides_work(const fd_site *site) {
    return site->kind == FD_REGION && !(site->traits & FD_SEEN_THROUGH);
}

/* A kernel's tensors are all recorded as written where nothing says which are. False for one that
 * came out as it went in, and for a read. */
bool fd_changes_memory(const fd_op *op, const fd_access *access);

/* Corrects the cause and the words of a candidate that lies at a kernel, or behind unseen work. */
void fd_mind_kernels(struct fd_walk *walk, struct fd_candidate *candidate);

#endif
