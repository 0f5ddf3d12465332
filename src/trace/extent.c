#include "trace/extent.h"

#include <string.h>

enum { MOST_SPANS = 1 << 14 };

typedef struct axis {
    int64_t size;
    int64_t stride; /* in bytes, positive */
} axis;

fd_span fd_tensor_hull(const fd_tensor *tensor, int64_t offset) {
    for (int dim = 0; dim < tensor->ndim; dim++) {
        if (!tensor->shape[dim]) {
            return (fd_span){offset, offset};
        }
    }
    const int64_t width = (int64_t)fd_dtype_size(tensor->dtype);
    fd_span hull = {offset, offset + width};
    int64_t row_major = 1;
    for (int dim = tensor->ndim; dim-- > 0;) {
        const int64_t stride = tensor->strides ? tensor->strides[dim] : row_major;
        const int64_t reach = (tensor->shape[dim] - 1) * stride * width;
        *(reach < 0 ? &hull.start : &hull.end) += reach;
        row_major *= tensor->shape[dim];
    }
    return hull;
}

/* The dimensions that move through memory, from the smallest stride up. */
static int sorted_axes(const fd_layout *layout, axis *axes) {
    int count = 0;
    for (int dim = 0; dim < layout->ndim; dim++) {
        if (layout->shape[dim] < 2 || !layout->strides[dim]) {
            continue;
        }
        const int64_t stride = layout->strides[dim] * (int64_t)fd_dtype_size(layout->dtype);
        const axis added = {layout->shape[dim], stride < 0 ? -stride : stride};
        int at = count++;
        for (; at > 0 && axes[at - 1].stride > added.stride; at--) {
            axes[at] = axes[at - 1];
        }
        axes[at] = added;
    }
    return count;
}

/* The bytes in one piece, which takes up the first `*joined` axes. */
static int64_t run_of(const fd_layout *layout, const axis *axes, int count, int *joined) {
    int64_t run = (int64_t)fd_dtype_size(layout->dtype);
    for (*joined = 0; *joined < count && axes[*joined].stride <= run; ++*joined) {
        run += (axes[*joined].size - 1) * axes[*joined].stride;
    }
    return run;
}

void fd_measure_layout(fd_layout *layout) {
    const fd_span hull = fd_tensor_hull(&(fd_tensor){.dtype = layout->dtype,
                                                     .ndim = layout->ndim,
                                                     .shape = layout->shape,
                                                     .strides = layout->strides},
                                        0);
    layout->low = hull.start;
    layout->high = hull.end;
    layout->is_dense = false;
    if (hull.start < hull.end) {
        axis axes[FD_MAX_DIMS];
        const int count = sorted_axes(layout, axes);
        int joined = 0;
        run_of(layout, axes, count, &joined);
        layout->is_dense = joined == count;
    }
}

bool fd_access_spans(fd_arena *arena, const fd_access *access, fd_spans *out) {
    out->count = 0;
    const fd_span hull = fd_access_hull(access);
    if (hull.start == hull.end) {
        return true;
    }
    if (access->layout->is_dense) {
        FD_PUSH(arena, *out, hull);
        return true;
    }
    axis axes[FD_MAX_DIMS];
    const int count = sorted_axes(access->layout, axes);
    int next = 0;
    const int64_t run = run_of(access->layout, axes, count, &next);
    FD_PUSH(arena, *out, (fd_span){hull.start, hull.start + run});
    for (; next < count; next++) {
        const size_t pattern = out->count;
        const bool interleaves = axes[next].stride < out->items[pattern - 1].end - hull.start;
        if (interleaves || axes[next].size > (int64_t)(MOST_SPANS / pattern)) {
            out->items[0] = hull;
            out->count = 1;
            return false;
        }
        for (int64_t copy = 1; copy < axes[next].size; copy++) {
            for (size_t i = 0; i < pattern; i++) {
                const int64_t start = out->items[i].start + copy * axes[next].stride;
                FD_PUSH(arena, *out, (fd_span){start, start + run});
            }
        }
    }
    return true;
}

bool fd_spans_overlap(const fd_spans *a, const fd_spans *b) {
    for (size_t i = 0, j = 0; i < a->count && j < b->count;) {
        if (fd_span_overlaps(a->items[i], b->items[j])) {
            return true;
        }
        ++*(a->items[i].end < b->items[j].end ? &i : &j);
    }
    return false;
}

void fd_spans_subtract(fd_arena *arena, const fd_spans *from, const fd_spans *taken,
                       fd_spans *out) {
    out->count = 0;
    size_t first = 0;
    for (size_t i = 0; i < from->count; i++) {
        fd_span rest = from->items[i];
        while (first < taken->count && taken->items[first].end <= rest.start) {
            first++;
        }
        for (size_t j = first; j < taken->count && taken->items[j].start < rest.end; j++) {
            if (taken->items[j].start > rest.start) {
                FD_PUSH(arena, *out, (fd_span){rest.start, taken->items[j].start});
            }
            rest.start = taken->items[j].end;
        }
        if (rest.start < rest.end) {
            FD_PUSH(arena, *out, rest);
        }
    }
}

bool fd_same_arrangement(const fd_layout *a, const fd_layout *b) {
    if (a->dtype != b->dtype || a->ndim != b->ndim || a->signs != b->signs) {
        return false;
    }
    for (int dim = 0; dim < a->ndim; dim++) {
        if (a->shape[dim] != b->shape[dim] ||
            (a->shape[dim] > 1 && a->strides[dim] != b->strides[dim])) {
            return false;
        }
    }
    return true;
}

/* The digest counts elements in row-major order, so a reshape keeps it. */
static bool is_row_major(const fd_layout *layout) {
    int64_t expected = 1;
    for (int dim = layout->ndim; layout->elements && dim-- > 0;) {
        if (layout->shape[dim] > 1 && layout->strides[dim] != expected) {
            return false;
        }
        expected *= layout->shape[dim];
    }
    return true;
}

bool fd_same_view(const fd_access *a, const fd_access *b) {
    const fd_layout *x = a->layout;
    const fd_layout *y = b->layout;
    if (a->storage != b->storage || a->offset != b->offset) {
        return false;
    }
    if (x == y || x->global_shape || y->global_shape) {
        return x == y;
    }
    return fd_same_arrangement(x, y) ||
           (x->dtype == y->dtype && x->elements == y->elements && x->signs == y->signs &&
            is_row_major(x) && is_row_major(y));
}
