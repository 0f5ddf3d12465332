/* A wrong fingerprint would be taken for a fault of the job's. So before a GPU is trusted, its
 * kernel must agree with the CPU's on every dtype, in layouts that between them take each of its
 * paths. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "fingerprint/keys.h"
#include "gpu/gpu.h"

typedef struct trial {
    const char *name;
    size_t first; /* element */
    int64_t shape[2];
    int64_t strides[2];
    bool is_shard;
    bool has_any_bits; /* NaN, infinities and extremes among them */
} trial;

/* Each fits its part of the memory even in elements of 16 bytes. */
static const trial trials[] = {{"dense", 0, {1, 8211}, {1, 1}, false, false},
                               {"transposed", 0, {37, 80}, {1, 37}, false, false},
                               {"sliced", 3, {21, 53}, {61, 1}, true, false},
                               {"tiny", 5, {1, 2}, {1, 3}, false, false},
                               {"extreme", 0, {1, 1500}, {1, 1}, false, true}};

enum {
    TRIALS = FD_COUNT(trials) * (FD_DTYPE_COUNT - 1),
    ANY_BITS_START = FD_GPU_TEST_BYTES / 8 * 7
};

/* Clearing bit 6 of each byte and setting bit 0 keeps the floats of every dtype finite. */
static const uint8_t *make_data(fd_arena *arena) {
    uint8_t *data = FD_NEW(arena, uint8_t, FD_GPU_TEST_BYTES);
    for (size_t i = 0; i < FD_GPU_TEST_BYTES; i++) {
        data[i] = i < ANY_BITS_START ? (fd_random(i) & 0xbf) | 1 : fd_random(i) & 0xff;
    }
    return data;
}

static const trial *trial_of(size_t number) { return &trials[number % FD_COUNT(trials)]; }

static fd_tensor tensor_of(size_t number, const uint8_t *memory) {
    static const int64_t global_shape[] = {1000, 1001};
    static const int64_t global_offset[] = {7, 11};
    const trial *kind = trial_of(number);
    const fd_dtype dtype = 1 + number / FD_COUNT(trials);
    const size_t start = kind->has_any_bits ? ANY_BITS_START : 0;
    return (fd_tensor){.data = memory + start + kind->first * fd_dtype_size(dtype),
                       .dtype = dtype,
                       .ndim = 2,
                       .shape = kind->shape,
                       .strides = kind->strides,
                       .global_shape = kind->is_shard ? global_shape : NULL,
                       .global_offset = kind->is_shard ? global_offset : NULL};
}

static bool is_near(float a, float b, float scale) {
    return a == b || (isnan(a) && isnan(b)) || fabsf(a - b) <= 1e-4F * scale + 1e-30F;
}

/* The CPU's largest magnitude is 0 for subnormals, if the job has told it to flush them. */
static bool agree(const fd_fingerprint *a, const fd_fingerprint *b) {
    bool same = a->digest == b->digest && a->flags == b->flags &&
                !memcmp(a->bytes, b->bytes, sizeof a->bytes) &&
                is_near(a->max_abs, b->max_abs, 0) && is_near(a->norm, b->norm, a->norm);
    for (int lane = 0; lane < FD_SKETCH_LANES; lane++) {
        same &= is_near(a->sketch[lane], b->sketch[lane], a->norm);
    }
    return same;
}

static fd_status judge(size_t number, const uint8_t *data, fd_detail detail,
                       const fd_fingerprint *found, fd_error *error) {
    const fd_tensor tensor = tensor_of(number, data);
    fd_fingerprint expected;
    FD_TRY(fd_fingerprint_tensor(&tensor, detail, NULL, &expected, error));
    if (agree(&expected, found)) {
        return FD_OK;
    }
    return FD_FAIL(error, FD_DAMAGED,
                   "the GPU's kernel disagrees with the CPU's in its start-up test, on a %s %s "
                   "tensor (digest %016" PRIx64 " against %016" PRIx64 ", norm %g against %g); try "
                   "another GPU, and if that fails too, report this as a bug in firstdiff",
                   trial_of(number)->name, fd_dtype_name(tensor.dtype), found->digest,
                   expected.digest, found->norm, expected.norm);
}

fd_status fd_gpu_self_test(fd_gpu *gpu, fd_arena *arena, fd_cu_stream stream, fd_cu_pointer scratch,
                           fd_error *error) {
    const uint8_t *data = make_data(arena);
    FD_CU(&gpu->driver, cuMemcpyHtoDAsync_v2, scratch, data, FD_GPU_TEST_BYTES, stream);
    fd_tensor *tensors = FD_NEW(arena, fd_tensor, TRIALS);
    fd_fingerprint *found = FD_NEW(arena, fd_fingerprint, TRIALS);
    for (size_t i = 0; i < TRIALS; i++) {
        tensors[i] = tensor_of(i, fd_cu_address(scratch));
    }
    /* The second list is short, and is given the slots that the first has left. */
    for (int detail = FD_FULL; detail >= FD_DIGEST_ONLY; detail--) {
        const size_t count = detail == FD_FULL ? TRIALS : FD_COUNT(trials);
        FD_TRY(fd_gpu_fingerprint(gpu, arena, stream, tensors, count, detail, found, error));
        for (size_t i = 0; i < count; i++) {
            FD_TRY(judge(i, data, detail, &found[i], error));
        }
    }
    return FD_OK;
}
