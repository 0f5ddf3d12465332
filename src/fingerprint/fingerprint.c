/* A large tensor is summed in pieces. They depend on its layout alone and are added in order, so
 * that the rounding is the same with any number of threads. */
#include "firstdiff/fingerprint.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "fingerprint/dispatch.h"
#include "fingerprint/dtype.h"
#include "fingerprint/keys.h"
#include "fingerprint/signs.h"
#include "fingerprint/walk.h"

enum {
    PIECE_BYTES = 1 << 20,
    FEWEST_PIECES = 4, /* with less work, waking threads costs more than it saves */
    ENOUGH_PIECES = 8,
    MOST_PIECES = 64,
    TILE_SIDE = 256
};

/* While the largest magnitude is in this range, the squares that matter fit a float. */
static const float SMALLEST_ORDINARY = 0x1p-40F;
static const float LARGEST_ORDINARY = 0x1p50F;
/* Above this, whether a sum of floats overflows would depend on the order of its terms. */
static const float LARGEST_SKETCHED = 0x1p112F;

typedef struct split {
    const fd_element_order *layout;
    fd_detail detail;
    int axis;
    size_t step;
    fd_sums pieces[MOST_PIECES];
} split;

static void sum_piece(const fd_element_order *layout, fd_detail detail, fd_sums *sums) {
    static const fd_sums nothing;
    const fd_kernels *kernels = fd_active_kernels();
    *sums = nothing;
    if (layout->bytes == 0) {
        return;
    }
    fd_walk(layout, kernels, detail == FD_FULL ? FD_PASS_FULL : FD_PASS_DIGEST, sums);
    if (sums->max_abs == 0 && isfinite(sums->squares)) {
        sums->squares = 0; /* the vector kernels start their sums just above 0 */
    } else if (!isfinite(sums->squares) || sums->max_abs < SMALLEST_ORDINARY ||
               sums->max_abs > LARGEST_ORDINARY) {
        sums->squares = 0;
        sums->max_abs = 0;
        fd_walk(layout, kernels, FD_PASS_EXTREMES, sums);
    }
}

void fd_sum_run(const fd_element_order *layout, const uint8_t *data, uint64_t index, size_t count,
                fd_detail detail, fd_sums *sums) {
    fd_element_order run; /* no initialiser, which would clear all the axes */
    memcpy(&run, layout, offsetof(fd_element_order, axes));
    run.data = data;
    run.index = index;
    run.bytes = count * run.size;
    run.is_large = false;
    run.axis_count = 1;
    run.axes[0] = (fd_axis){count, (ptrdiff_t)run.size, 1};
    sum_piece(&run, detail, sums);
}

static void sum_numbered_piece(void *context, size_t number) {
    split *job = context;
    fd_element_order piece = *job->layout;
    fd_axis *axis = &piece.axes[job->axis];
    const size_t start = number * job->step;
    const size_t length = axis->length - start < job->step ? axis->length - start : job->step;
    piece.data += (ptrdiff_t)start * axis->stride;
    piece.index += start * axis->index_stride;
    piece.bytes = piece.bytes / axis->length * length;
    axis->length = length;
    fd_sums sums; /* local, since neighbouring pieces share cache lines */
    sum_piece(&piece, job->detail, &sums);
    job->pieces[number] = sums;
}

static size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

/* Cuts fall on multiples of this, which leaves blocks, or at least tiles, whole. */
static size_t cut_unit(const fd_element_order *layout, int axis) {
    const bool is_dense = layout->axes[axis].stride == (ptrdiff_t)layout->size;
    if (axis == 0) {
        return is_dense || layout->axes[0].length % FD_BLOCK == 0 ? FD_BLOCK : TILE_SIDE;
    }
    return is_dense ? TILE_SIDE : 1;
}

/* Of the axes that give enough pieces, the one whose pieces lie furthest apart, or repeat. If none
 * does, the one that gives most. */
static int axis_to_cut(const fd_element_order *layout, size_t wanted) {
    const size_t enough = wanted < ENOUGH_PIECES ? wanted : ENOUGH_PIECES;
    int best = 0;
    for (int i = 1; i < layout->axis_count; i++) {
        const fd_axis *axis = &layout->axes[i];
        const fd_axis *rival = &layout->axes[best];
        const size_t pieces = axis->length / cut_unit(layout, i);
        const size_t rival_pieces = rival->length / cut_unit(layout, best);
        const bool is_further = axis->stride == 0 || labs(axis->stride) >= labs(rival->stride);
        if (pieces >= enough && rival_pieces >= enough ? is_further : pieces > rival_pieces) {
            best = i;
        }
    }
    return best;
}

void fd_add_sums(fd_sums *sums, const fd_sums *piece) {
    for (int lane = 0; lane < FD_SKETCH_LANES; lane++) {
        sums->sketch[lane] += piece->sketch[lane];
    }
    sums->digest += piece->digest;
    sums->squares += piece->squares;
    sums->max_abs = fmaxf(sums->max_abs, piece->max_abs);
    sums->flags |= piece->flags;
}

/* Not inlined, so that small tensors do not pay for its stack frame. */
__attribute__((noinline)) static void sum_in_pieces(const fd_element_order *layout,
                                                    fd_detail detail, const fd_parallel *parallel,
                                                    fd_sums *sums) {
    const size_t by_size = layout->bytes / PIECE_BYTES;
    const size_t wanted = by_size < MOST_PIECES ? by_size : MOST_PIECES;
    split job = {.layout = layout, .detail = detail, .axis = axis_to_cut(layout, wanted)};
    const size_t length = layout->axes[job.axis].length;
    const size_t unit = cut_unit(layout, job.axis);
    job.step = divide_up(length, wanted * unit) * unit;
    const size_t count = divide_up(length, job.step);
    if (parallel != NULL) {
        parallel->run(count, sum_numbered_piece, &job);
    }
    *sums = (fd_sums){0};
    for (size_t i = 0; i < count; i++) {
        if (parallel == NULL) {
            sum_numbered_piece(&job, i);
        }
        fd_add_sums(sums, &job.pieces[i]);
    }
}

void fd_store_statistics(const fd_sums *sums, fd_fingerprint *out) {
    const bool has_sketch = sums->flags == 0 && sums->max_abs <= LARGEST_SKETCHED;
    for (int lane = 0; lane < FD_SKETCH_LANES; lane++) {
        out->sketch[lane] = (float)sums->sketch[lane];
    }
    for (int lane = 0; !has_sketch && lane < FD_SKETCH_LANES; lane++) {
        out->sketch[lane] = NAN;
    }
    out->norm = (float)sqrt(sums->squares);
    out->max_abs = sums->max_abs;
    out->flags = sums->flags | FD_HAS_STATISTICS;
}

static fd_status check_request(const fd_tensor *tensor, fd_detail detail, const fd_fingerprint *out,
                               fd_error *error) {
    if (tensor == NULL || out == NULL) {
        return FD_FAIL(error, FD_INVALID, "the tensor or the result is NULL; pass both");
    }
    if (detail != FD_DIGEST_ONLY && detail != FD_FULL) {
        return FD_FAIL(error, FD_INVALID, "detail %d is unknown; pass FD_DIGEST_ONLY or FD_FULL",
                       (int)detail);
    }
    return FD_OK;
}

/* All but the bytes of a tiny tensor, which are left 0. */
static void store_sums(const fd_element_order *layout, fd_detail detail, const fd_sums *sums,
                       fd_fingerprint *out) {
    static const fd_fingerprint blank;
    memcpy(out, &blank, sizeof blank); /* the padding too, so that results compare as bytes */
    out->digest = sums->digest;
    if (detail == FD_FULL) {
        fd_store_statistics(sums, out);
    }
    if (layout->is_whole && layout->bytes <= FD_EXACT_BYTES) {
        out->flags |= FD_HAS_BYTES;
        out->byte_count = (uint8_t)layout->bytes;
    }
}

fd_status fd_fingerprint_with_signs(const fd_tensor *tensor, uint32_t signs, fd_detail detail,
                                    const fd_parallel *parallel, fd_fingerprint *out,
                                    fd_error *error) {
    FD_TRY(check_request(tensor, detail, out, error));
    if (parallel != NULL && parallel->run == NULL) {
        return FD_FAIL(
            error, FD_INVALID,
            "`parallel` has no `run` function; give it one, or pass NULL for one thread");
    }
    fd_element_order layout;
    FD_TRY(fd_element_order_of(tensor, &layout, error));
    layout.signs = layout.dtype == tensor->dtype ? signs & FD_NEGATED : signs;

    fd_sums sums;
    const bool has_pieces = layout.bytes / PIECE_BYTES >= FEWEST_PIECES;
    const int repeating = has_pieces ? fd_repeating_axis(&layout) : -1;
    if (repeating >= 0) {
        fd_sum_repeats(&layout, repeating, detail, &sums);
    } else if (has_pieces && (detail == FD_FULL || parallel != NULL)) {
        /* A digest is exact, so without threads it has no use for pieces. */
        sum_in_pieces(&layout, detail, parallel, &sums);
    } else {
        sum_piece(&layout, detail, &sums);
    }

    store_sums(&layout, detail, &sums, out);
    if (out->byte_count > 0) {
        fd_layout_copy_out(&layout, out->bytes);
    }
    return FD_OK;
}

fd_status fd_fingerprint_tensor(const fd_tensor *tensor, fd_detail detail,
                                const fd_parallel *parallel, fd_fingerprint *out, fd_error *error) {
    return fd_fingerprint_with_signs(tensor, 0, detail, parallel, out, error);
}

static bool runs_fit(const fd_sparse *sparse, int64_t elements) {
    int64_t end = 0;
    for (int64_t run = 0; run < sparse->count; run++) {
        if (sparse->starts[run] < end || sparse->starts[run] > elements - sparse->length) {
            return false;
        }
        end = sparse->starts[run] + sparse->length;
    }
    return true;
}

/* Zeros add nothing to any sum, so the runs are shards that add up to the whole. */
fd_status fd_fingerprint_sparse(const fd_tensor *tensor, const fd_sparse *sparse, fd_detail detail,
                                fd_fingerprint *out, fd_error *error) {
    FD_TRY(check_request(tensor, detail, out, error));
    if (!sparse || sparse->count < 0 || sparse->length < 0 || (sparse->count && !sparse->starts) ||
        tensor->strides || tensor->global_shape) {
        return FD_FAIL(error, FD_INVALID,
                       "a sparse tensor needs its runs, and has no strides or global shape");
    }
    const int64_t count = sparse->length ? sparse->count : 0;
    fd_tensor dense = *tensor;
    dense.data = count ? tensor->data : "";
    fd_element_order layout;
    FD_TRY(fd_element_order_of(&dense, &layout, error));
    const size_t width = fd_dtypes[tensor->dtype].size;
    if (!runs_fit(sparse, (int64_t)(layout.bytes / width))) {
        return FD_FAIL(error, FD_INVALID,
                       "a sparse tensor's runs must rise, and lie apart and inside its shape");
    }

    const size_t numbers = width / layout.size;
    const size_t run_bytes = (size_t)sparse->length * width;
    fd_sums sums = {0};
    for (int64_t run = 0; run < count; run++) {
        fd_sums piece;
        fd_sum_run(&layout, layout.data + (size_t)run * run_bytes,
                   (uint64_t)sparse->starts[run] * numbers, (size_t)sparse->length * numbers,
                   detail, &piece);
        fd_add_sums(&sums, &piece);
    }
    store_sums(&layout, detail, &sums, out);
    for (int64_t run = 0; out->byte_count && run < count; run++) {
        memcpy(out->bytes + (size_t)sparse->starts[run] * width,
               layout.data + (size_t)run * run_bytes, run_bytes);
    }
    return FD_OK;
}
