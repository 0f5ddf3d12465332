/* Links a read to the writes that it sees, by the bytes that they share in a storage. That sees
 * through views, in-place ops and flat buckets with no knowledge of any of them. */
#ifndef FD_GRAPH_DATAFLOW_H
#define FD_GRAPH_DATAFLOW_H

#include "graph/collectives.h"
#include "trace/extent.h"

typedef struct fd_sources {
    fd_values writes;     /* the latest first */
    fd_value *allocation; /* if some of the bytes were never written, where they were allocated */
    bool has_gap;         /* some were there before anything that we know of */
    bool is_lost;         /* the search gave up */
    bool is_cut_off;      /* it did so at a step that is damaged or dropped */
} fd_sources;

typedef struct fd_flow {
    fd_arena *arena; /* for the results */
    fd_spans wanted;
    fd_spans written;
    fd_spans rest;
} fd_flow;

/* Whether a write is sure to hold all the bytes of a read of its storage. */
static inline bool fd_covers(const fd_access *write, const fd_access *read) {
    const fd_span written = fd_access_hull(write);
    const fd_span wanted = fd_access_hull(read);
    return wanted.start < wanted.end && written.start <= wanted.start &&
           wanted.end <= written.end && (write->layout->is_dense || fd_same_view(read, write));
}

/* A write is its own source. */
fd_sources fd_sources_of(fd_flow *flow, fd_value *read);

/* NULL unless the read sees just one write. */
static inline fd_value *fd_only_source(fd_flow *flow, fd_value *read) {
    const fd_values writes = fd_sources_of(flow, read).writes;
    return writes.count == 1 ? writes.items[0] : NULL;
}

/* The reads that a write was computed from. In a `_foreach` op they are those of its own index. */
fd_values fd_inputs_of(fd_arena *arena, const fd_value *write);
/* Whether the op treats each tensor of its lists on its own. */
static inline bool fd_is_list_op(const fd_node *node) { return fd_node_is(node, FD_OP_PER_TENSOR); }

/* If the write is an exact copy of one of its op's reads, that read; else NULL. */
fd_value *fd_copied_from(const fd_value *write);

/* Whether an access is a write. A kernel's tensors are all recorded as written where nothing says
 * which are, so this is false for one that came out as it went in. */
bool fd_changes_memory(const fd_op *op, const fd_access *access);

/* Whether work may follow this site of which the trace has nothing. */
static inline bool fd_hides_work(const fd_site *site) {
    return site->kind == FD_REGION && !(site->traits & FD_SEEN_THROUGH);
}

/* The launch that a wait ends, or the forward op of a backward op; else NULL. */
fd_node *fd_linked(const fd_node *node);

#endif
