/* Broadcast, conjugated, negated and sparse tensors have the fingerprints of their dense copies. */
#include "fingerprint/signs.h"
#include "fingerprint/walk.h"
#include "support/fingerprint_support.h"

static void check_broadcast(fd_dtype dtype, const int64_t shape[3], const int64_t strides[3]) {
    const size_t size = fd_dtype_size(dtype);
    int64_t stored = 1;
    for (int dim = 0; dim < 3; dim++) {
        stored += (shape[dim] - 1) * strides[dim];
    }
    uint8_t *data = random_finite((size_t)stored * size, dtype);
    uint8_t *copy = allocate((size_t)(shape[0] * shape[1] * shape[2]) * size);
    for (int64_t i = 0; i < shape[0] * shape[1] * shape[2]; i++) {
        const int64_t offset = i / shape[2] / shape[1] * strides[0] +
                               i / shape[2] % shape[1] * strides[1] + i % shape[2] * strides[2];
        memcpy(copy + (size_t)i * size, data + (size_t)offset * size, size);
    }
    /* As a shard too, whose stretches start inside a block. */
    const int64_t whole[] = {shape[0] + 1, shape[1] + 3, shape[2]};
    const int64_t start[] = {1, 3, 0};
    for (int is_shard = 0; is_shard < 2; is_shard++) {
        fd_tensor view = {
            data, dtype, 3, shape, strides, is_shard ? whole : NULL, is_shard ? start : NULL};
        fd_element_order layout;
        CHECK(fd_element_order_of(&view, &layout, NULL) == FD_OK &&
              fd_repeating_axis(&layout) >= 0);
        const fd_fingerprint found = fingerprint_of(view, FD_FULL);
        CHECK(fingerprint_of(view, FD_DIGEST_ONLY).digest == found.digest);
        view.data = copy;
        view.strides = NULL;
        const fd_fingerprint expected = fingerprint_of(view, FD_FULL);
        check_agree(&expected, &found);
    }
    free(copy);
    free(data);
}

static void test_long_repeats(void) {
    check_broadcast(FD_FLOAT32, DIMS(1, 1100, 1001), DIMS(0, 0, 0));
    check_broadcast(FD_FLOAT32, DIMS(2, 3, 200003), DIMS(1, 2, 0));
    check_broadcast(FD_BFLOAT16, DIMS(3, 1001, 768), DIMS(768, 0, 1));
    check_broadcast(FD_COMPLEX64, DIMS(1, 110001, 5), DIMS(0, 0, 3));
    check_broadcast(FD_INT64, DIMS(2, 200, 1536), DIMS(1, 0, 2));
}

static fd_fingerprint of_huge_square(const float *data, const int64_t *strides) {
    return fingerprint_of(
        (fd_tensor){data, FD_FLOAT32, 2, DIMS(1 << 18, 1 << 18), strides, NULL, NULL}, FD_FULL);
}

static void test_a_huge_broadcast_depends_on_its_values_and_on_where_it_repeats(void) {
    float *line = allocate(sizeof(float) << 19);
    line[0] = 1;
    const uint64_t rows = of_huge_square(line, DIMS(0, 1)).digest;
    CHECK(rows == of_huge_square(line, DIMS(0, 2)).digest);
    CHECK(rows != of_huge_square(line, DIMS(1, 0)).digest);
    CHECK(rows != of_huge_square(line, DIMS(0, 0)).digest);
    CHECK(!(of_huge_square(line, DIMS(0, 0)).flags & FD_HAS_BYTES));
    line[(1 << 18) - 1] = 1;
    CHECK(rows != of_huge_square(line, DIMS(0, 1)).digest);
    free(line);
}

static void test_signs(void) {
    const int64_t lengths[] = {2, 1501, 600001};
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        const size_t numbers = 2 * (size_t)lengths[i];
        float *stored = random_floats(numbers);
        float *values = allocate(numbers * sizeof *values);
        for (uint32_t signs = 1; signs <= (FD_CONJUGATED | FD_NEGATED); signs++) {
            for (size_t k = 0; k < numbers; k++) {
                const float value = signs & FD_CONJUGATED && k % 2 ? -stored[k] : stored[k];
                values[k] = signs & FD_NEGATED ? -value : value;
            }
            const fd_tensor view = dense(stored, FD_COMPLEX64, 1, &lengths[i]);
            const fd_fingerprint expected = of_array(values, FD_COMPLEX64, (size_t)lengths[i]);
            fd_fingerprint found;
            CHECK(fd_fingerprint_with_signs(&view, signs, FD_FULL, NULL, &found, NULL) == FD_OK);
            check_agree(&expected, &found);
            CHECK(!memcmp(found.bytes, expected.bytes, FD_EXACT_BYTES));
        }
        free(values);
        free(stored);
    }
}

static void test_sparse_runs(void) {
    enum { LENGTH = 700, ELEMENTS = 5000 };
    const int64_t starts[] = {3, 703, ELEMENTS - LENGTH};
    float *runs = random_floats(COUNT_OF(starts) * LENGTH);
    float *whole = allocate(ELEMENTS * sizeof *whole);
    for (size_t i = 0; i < COUNT_OF(starts); i++) {
        memcpy(whole + starts[i], runs + i * LENGTH, LENGTH * sizeof *runs);
    }
    const fd_tensor tensor = dense(runs, FD_FLOAT32, 1, DIMS(ELEMENTS));
    const fd_fingerprint expected = of_array(whole, FD_FLOAT32, ELEMENTS);
    fd_fingerprint found;
    CHECK(fd_fingerprint_sparse(&tensor, &(fd_sparse){starts, 3, LENGTH}, FD_FULL, &found, NULL) ==
          FD_OK);
    check_agree(&expected, &found);
    const fd_sparse refused[] = {{DIMS(3, 702), 2, LENGTH},
                                 {DIMS(-1), 1, LENGTH},
                                 {DIMS(ELEMENTS - LENGTH + 1), 1, LENGTH},
                                 {NULL, 1, LENGTH}};
    for (size_t i = 0; i < COUNT_OF(refused); i++) {
        CHECK(fd_fingerprint_sparse(&tensor, &refused[i], FD_FULL, &found, NULL) == FD_INVALID);
    }
    free(whole);
    free(runs);
}

int main(void) {
    RUN(test_long_repeats);
    RUN(test_a_huge_broadcast_depends_on_its_values_and_on_where_it_repeats);
    RUN(test_signs);
    RUN(test_sparse_runs);
    return finish();
}
