/* Turns any layout into the dense runs that the kernels read.
 *
 * A tensor is cut into planes of two axes: the innermost one, along which logical indices are
 * consecutive, and one other. A plane is read in the first of these ways that suits it:
 *   in place    its runs are dense in memory, and fill whole vectors;
 *   transposed  the other axis is the dense one, so tiles are turned in a small buffer, unless the
 *               kernels can take the columns where they lie;
 *   packed      its numbers are copied to that buffer in logical order, where their signs can be
 * changed. */
#include "fingerprint/walk.h"

#include <stdalign.h>

#include "fingerprint/keys.h"
#include "fingerprint/pack.h"
#include "fingerprint/signs.h"

enum {
    BUFFER_BYTES = 16384,
    /* Leaves room for the key tables in the first-level cache. Only tiles that wait for memory
     * anyway gain from the whole buffer. */
    CACHED_BYTES = 8192,
    LONG_RUN = 256,               /* from here on, a run's ragged ends cost less than copying it */
    SMALLEST_DIGESTED_SIDE = 128, /* in a smaller matrix, turning the keys does not pay */
    SMALLEST_TILE_SIDE = 8        /* narrower tiles are no quicker than packing */
};

_Static_assert(CACHED_BYTES + FD_PACK_SLACK <= BUFFER_BYTES, "packing must stay in the buffer");

typedef struct walker {
    const fd_element_order *layout;
    const fd_kernels *kernels;
    fd_pass pass;
    fd_sums *sums;
    fd_axis inner;
    fd_axis outer;
    uint64_t packed_index; /* of the first number that waits in the buffer */
    size_t packed_count;
    alignas(FD_CACHE_LINE) uint8_t buffer[BUFFER_BYTES];
} walker;

typedef void plane_reader(walker *walk, const uint8_t *data, uint64_t index);

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static void add_runs(const walker *walk, fd_runs runs) {
    walk->kernels->add_runs(walk->sums, &runs, walk->layout->dtype, walk->pass);
}

static void read_in_place(walker *walk, const uint8_t *data, uint64_t index) {
    add_runs(walk, (fd_runs){data, index, walk->inner.length, walk->outer.length,
                             walk->outer.stride, walk->outer.index_stride});
}

static void read_tile(walker *walk, const fd_matrix *tile, uint64_t index) {
    const size_t size = walk->layout->size;
    walk->kernels->transpose(walk->buffer, tile, size);
    fd_runs runs = {walk->buffer,
                    index,
                    tile->rows,
                    tile->columns,
                    (ptrdiff_t)(tile->rows * size),
                    walk->outer.index_stride};
    if (runs.index_stride == runs.length) {
        runs.length *= runs.count;
        runs.count = 1;
    }
    add_runs(walk, runs);
}

/* Adds what columns it can where they lie, and returns how many. */
static size_t add_columns(const walker *walk, const uint8_t *data, uint64_t index) {
    const size_t size = walk->layout->size;
    const fd_dtype dtype = walk->layout->dtype;
    const size_t columns = walk->outer.length * size / FD_CACHE_LINE * FD_CACHE_LINE / size;
    const uint64_t index_stride = walk->outer.index_stride;
    const uint64_t edges = index | index_stride | walk->inner.length;
    const fd_matrix matrix = {data, walk->inner.length, columns, walk->inner.stride,
                              walk->layout->is_large};
    if (walk->kernels->digest_columns == NULL || columns < SMALLEST_DIGESTED_SIDE ||
        walk->inner.length < SMALLEST_DIGESTED_SIDE) {
        return 0;
    }
    if (walk->pass == FD_PASS_DIGEST && (size == 2 || size == 4) && edges % FD_GROUP == 0) {
        walk->sums->digest += walk->kernels->digest_columns(&matrix, index, index_stride, size);
        return columns;
    }
    if (walk->pass == FD_PASS_FULL && edges % FD_BLOCK == 0 &&
        (dtype == FD_FLOAT32 || dtype == FD_FLOAT16 || dtype == FD_BFLOAT16)) {
        walk->kernels->add_columns(walk->sums, &matrix, index, index_stride, dtype);
        return columns;
    }
    return 0;
}

static void read_transposed(walker *walk, const uint8_t *data, uint64_t index) {
    const size_t size = walk->layout->size;
    const size_t rows = walk->inner.length;
    const size_t columns = walk->outer.length;
    const size_t lines = (walk->layout->is_large ? BUFFER_BYTES : CACHED_BYTES) / FD_CACHE_LINE;
    const size_t tile_rows = smaller(rows, lines);
    const size_t tile_columns = lines / tile_rows * (FD_CACHE_LINE / size);
    const size_t digested = add_columns(walk, data, index);
    for (size_t row = 0; row < rows; row += tile_rows) {
        for (size_t column = digested; column < columns; column += tile_columns) {
            const fd_matrix tile = {data + (ptrdiff_t)row * walk->inner.stride + column * size,
                                    smaller(tile_rows, rows - row),
                                    smaller(tile_columns, columns - column), walk->inner.stride,
                                    walk->layout->is_large};
            read_tile(walk, &tile, index + row + column * walk->outer.index_stride);
        }
    }
}

static void flush_packed(walker *walk) {
    if (walk->packed_count > 0) {
        if (walk->layout->signs) {
            fd_apply_signs(walk->buffer, walk->packed_index, walk->packed_count,
                           walk->layout->dtype, walk->layout->signs);
        }
        add_runs(walk, (fd_runs){walk->buffer, walk->packed_index, walk->packed_count, 1, 0, 0});
        walk->packed_count = 0;
    }
}

/* Appends runs that are consecutive in logical index and fit the buffer together. */
static void pack(walker *walk, const uint8_t *data, uint64_t index, size_t length, size_t count) {
    const size_t size = walk->layout->size;
    if (index != walk->packed_index + walk->packed_count ||
        (walk->packed_count + length * count) * size > CACHED_BYTES) {
        flush_packed(walk);
        walk->packed_index = index;
    }
    const fd_axis inner = {.length = length, .stride = walk->inner.stride};
    const fd_axis outer = {.length = count, .stride = walk->outer.stride};
    fd_pack(walk->buffer + walk->packed_count * size, data, &inner, &outer, size);
    walk->packed_count += length * count;
}

static void read_packed(walker *walk, const uint8_t *data, uint64_t index) {
    const fd_axis inner = walk->inner;
    const fd_axis outer = walk->outer;
    const size_t capacity = CACHED_BYTES / walk->layout->size;
    const size_t length = smaller(inner.length, capacity);
    // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): no axis is empty
    const size_t count = outer.index_stride == inner.length ? capacity / length : 1;
    for (size_t run = 0; run < outer.length; run += count) {
        for (size_t i = 0; i < inner.length; i += length) {
            pack(walk, data + (ptrdiff_t)run * outer.stride + (ptrdiff_t)i * inner.stride,
                 index + run * outer.index_stride + i, smaller(length, inner.length - i),
                 smaller(count, outer.length - run));
        }
    }
}

/* Also picks the plane's second axis. */
static plane_reader *choose_reader(const fd_element_order *layout, int *outer) {
    const fd_axis *axes = layout->axes;
    const ptrdiff_t dense = (ptrdiff_t)layout->size;
    *outer = 1;
    if (axes[0].stride == dense) {
        const bool can_join_runs = axes[1].index_stride == axes[0].length;
        const bool is_ragged = axes[0].length % FD_GROUP != 0 && axes[0].length < LONG_RUN;
        return is_ragged && can_join_runs ? read_packed : read_in_place;
    }
    for (int i = 1; i < layout->axis_count && axes[0].stride != 0; i++) {
        if (axes[i].stride == dense && axes[i].length >= SMALLEST_TILE_SIDE &&
            axes[0].length >= SMALLEST_TILE_SIDE) {
            *outer = i;
            return read_transposed;
        }
    }
    return read_packed;
}

/* Reads the planes that axes up to `axis` span. */
static void read_planes(walker *walk, plane_reader *read, int outer, int axis, const uint8_t *data,
                        uint64_t index) {
    axis -= axis == outer;
    if (axis <= 0) {
        read(walk, data, index);
        return;
    }
    // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): it counts down from the last axis
    const fd_axis along = walk->layout->axes[axis];
    for (size_t i = 0; i < along.length; i++) {
        read_planes(walk, read, outer, axis - 1, data + (ptrdiff_t)i * along.stride,
                    index + i * along.index_stride);
    }
}

static void walk_strided(const fd_element_order *layout, const fd_kernels *kernels, fd_pass pass,
                         fd_sums *sums) {
    int outer = 1;
    plane_reader *read =
        layout->axis_count > 1 && !layout->signs ? choose_reader(layout, &outer) : read_packed;
    walker walk; /* no initialiser, which would clear the buffer */
    walk.layout = layout;
    walk.kernels = kernels;
    walk.pass = pass;
    walk.sums = sums;
    walk.inner = layout->axes[0];
    walk.outer = layout->axis_count > 1 ? layout->axes[outer] : (fd_axis){1, 0, 0};
    walk.packed_index = layout->index;
    walk.packed_count = 0;
    read_planes(&walk, read, outer, layout->axis_count - 1, layout->data, layout->index);
    flush_packed(&walk);
}

void fd_walk(const fd_element_order *layout, const fd_kernels *kernels, fd_pass pass,
             fd_sums *sums) {
    if (layout->axis_count == 1 && layout->axes[0].stride == (ptrdiff_t)layout->size &&
        !layout->signs) {
        const fd_runs run = {layout->data, layout->index, layout->axes[0].length, 1, 0, 0};
        kernels->add_runs(sums, &run, layout->dtype, pass);
    } else {
        walk_strided(layout, kernels, pass, sums);
    }
}
