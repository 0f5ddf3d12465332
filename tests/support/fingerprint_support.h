/* What the fingerprint's test programs share. */
#ifndef FD_TESTS_FINGERPRINT_SUPPORT_H
#define FD_TESTS_FINGERPRINT_SUPPORT_H

#include <math.h>
#include <string.h>

#include "fingerprint/dispatch.h"
#include "support/check.h"

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define DIMS(...) ((const int64_t[]){__VA_ARGS__})

#define RUN_ON_EVERY_PATH(test)                                      \
    for (size_t path = 0; fd_fingerprint_force_path(path); path++) { \
        printf("%zu %-9s", path, fd_fingerprint_path());             \
        fflush(stdout);                                              \
        seed = 1;                                                    \
        RUN(test);                                                   \
    }

static uint64_t seed = 1;

static inline size_t random_below(size_t limit) { return next_random(&seed) % limit; }

/* Uniform between -1 and 1. */
static inline float random_value(void) { return (float)(next_random(&seed) >> 40) * 0x1p-23F - 1; }

/* Exactly as large as asked, so that AddressSanitizer sees any read past it. */
static inline void *allocate(size_t bytes) {
    void *memory = calloc(bytes, 1);
    CHECK(memory != NULL);
    return memory;
}

static inline float *random_floats(size_t count) {
    float *values = allocate(count * sizeof *values);
    for (size_t i = 0; i < count; i++) {
        values[i] = random_value();
    }
    return values;
}

/* Random bits. Clearing bit 6 of each byte keeps the floats of every dtype finite and below 2. */
static inline uint8_t *random_finite(size_t bytes, fd_dtype dtype) {
    const uint64_t mask = fd_dtype_is_float(dtype) ? 0xbfbfbfbfbfbfbfbfU : UINT64_MAX;
    const bool minus_zero_is_nan = dtype == FD_FLOAT8_E4M3FNUZ || dtype == FD_FLOAT8_E5M2FNUZ;
    uint8_t *data = allocate(bytes);
    for (size_t i = 0; i < bytes; i += 8) {
        const uint64_t bits =
            (next_random(&seed) & mask) | (minus_zero_is_nan ? UINT64_MAX / 255 : 0);
        memcpy(data + i, &bits, bytes - i < 8 ? bytes - i : 8);
    }
    return data;
}

static inline fd_tensor dense(const void *data, fd_dtype dtype, int ndim, const int64_t *shape) {
    return (fd_tensor){.data = data, .dtype = dtype, .ndim = ndim, .shape = shape};
}

static inline fd_fingerprint fingerprint_of(fd_tensor tensor, fd_detail detail) {
    fd_fingerprint result;
    CHECK(fd_fingerprint_tensor(&tensor, detail, NULL, &result, NULL) == FD_OK);
    return result;
}

static inline fd_fingerprint of_array(const void *data, fd_dtype dtype, size_t count) {
    return fingerprint_of(dense(data, dtype, 1, DIMS((int64_t)count)), FD_FULL);
}

static inline uint64_t digest_of(const void *data, fd_dtype dtype, size_t count) {
    return fingerprint_of(dense(data, dtype, 1, DIMS((int64_t)count)), FD_DIGEST_ONLY).digest;
}

static inline bool is_near(double value, double expected) {
    return value == expected || fabs(value - expected) <= 1e-5 * fabs(expected);
}

/* Equal, but for rounding. The absolute term allows for subnormal floats. */
static inline void check_agree(const fd_fingerprint *a, const fd_fingerprint *b) {
    CHECK(a->digest == b->digest);
    CHECK((a->flags & ~FD_HAS_BYTES) == (b->flags & ~FD_HAS_BYTES));
    CHECK(a->max_abs == b->max_abs);
    CHECK(is_near(a->norm, b->norm) || fabsf(a->norm - b->norm) < 1e-43F);
    for (int lane = 0; lane < FD_SKETCH_LANES; lane++) {
        CHECK((isnan(a->sketch[lane]) && isnan(b->sketch[lane])) ||
              fabsf(a->sketch[lane] - b->sketch[lane]) <= 1e-6 * a->norm + 1e-37);
    }
}

#endif
