/* Which bytes of its storage a tensor occupies. */
#ifndef FD_TRACE_EXTENT_H
#define FD_TRACE_EXTENT_H

#include "trace/model.h"

typedef struct fd_span {
    int64_t start;
    int64_t end;
} fd_span;

/* Sorted, with gaps between them. */
typedef FD_VECTOR(fd_span) fd_spans;

/* From the first byte to the last; empty for a tensor with no elements. */
fd_span fd_tensor_hull(const fd_tensor *tensor, int64_t offset);

/* Sets a layout's `low`, `high` and `is_dense` from the rest. */
void fd_measure_layout(fd_layout *layout);

static inline fd_span fd_access_hull(const fd_access *access) {
    return (fd_span){access->offset + access->layout->low, access->offset + access->layout->high};
}

static inline bool fd_span_overlaps(fd_span a, fd_span b) {
    return a.start < b.end && b.start < a.end && a.start < a.end && b.start < b.end;
}

/* Sets `out` to the access's bytes. If they lie in too many pieces, it gives the hull and false. */
bool fd_access_spans(fd_arena *arena, const fd_access *access, fd_spans *out);
bool fd_spans_overlap(const fd_spans *a, const fd_spans *b);
/* `out` must be neither of the others. */
void fd_spans_subtract(fd_arena *arena, const fd_spans *from, const fd_spans *taken, fd_spans *out);

/* Same dtype, shape, strides and signs, so that only the offsets are left to compare. */
bool fd_same_arrangement(const fd_layout *a, const fd_layout *b);
/* Whether two accesses of one process look at the same elements in the same order. */
bool fd_same_view(const fd_access *a, const fd_access *b);

#endif
