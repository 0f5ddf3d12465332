#include <math.h>

#include "base/text.h"
#include "confirm/elements.h"
#include "support/check.h"

enum { ROWS = 6, COLUMNS = 10, ELEMENTS = ROWS * COLUMNS, WIDEST = 16 };

static fd_arena arena;
static const int64_t matrix[] = {ROWS, COLUMNS};

static fd_discrepancy compare(fd_dtype dtype, const void *a, const void *b, int64_t count) {
    return fd_compare_elements(&arena,
                               &(fd_tensor){.data = a, .dtype = dtype, .ndim = 1, .shape = &count},
                               &(fd_tensor){.data = b, .dtype = dtype, .ndim = 1, .shape = &count});
}

static fd_discrepancy compare_matrices(fd_dtype dtype, const void *a, const void *b) {
    return fd_compare_elements(&arena,
                               &(fd_tensor){.data = a, .dtype = dtype, .ndim = 2, .shape = matrix},
                               &(fd_tensor){.data = b, .dtype = dtype, .ndim = 2, .shape = matrix});
}

static void finds_any_flipped_bit_of_any_dtype(void) {
    uint64_t seed = 1;
    for (int round = 0; round < 2000; round++) {
        const fd_dtype dtype = (fd_dtype)(1 + round % (FD_DTYPE_COUNT - 1));
        const size_t width = fd_dtype_size(dtype);
        uint8_t a[ELEMENTS * WIDEST];
        uint8_t b[sizeof a];
        for (size_t i = 0; i < sizeof a; i++) {
            a[i] = b[i] = (uint8_t)next_random(&seed);
        }
        CHECK(!compare_matrices(dtype, a, b).differing);
        const uint64_t position = next_random(&seed) % ELEMENTS;
        const int bit = (int)(next_random(&seed) % (8 * width));
        b[position * width + (size_t)bit / 8] ^= 1U << bit % 8;
        const fd_discrepancy found = compare_matrices(dtype, a, b);
        CHECK(found.differing == 1 && found.samples[0] == position && found.only_bit == bit);
        CHECK(found.axes[0].count == 1 && found.axes[0].last == (int64_t)position / COLUMNS);
        CHECK(found.axes[1].count == 1 && found.axes[1].first[0] == (int64_t)position % COLUMNS);
        CHECK(!found.is_permutation);
        if (!found.not_finite && fd_equal(fd_bit_field(dtype, bit), "mantissa") &&
            dtype < FD_COMPLEX32) {
            CHECK(found.ulps == (uint64_t)1 << bit);
        }
    }
}

static void counts_ulps_as_nextafter_does(void) {
    uint64_t seed = 2;
    for (int round = 0; round < 200; round++) {
        /* Half of them start among the smallest values, and so cross zero. */
        const float a = -ldexpf((float)(next_random(&seed) % 50), round % 2 ? -149 : 3);
        const uint64_t steps = 1 + next_random(&seed) % 100;
        float b = a;
        for (uint64_t i = 0; i < steps; i++) {
            b = nextafterf(b, INFINITY);
        }
        const fd_discrepancy found = compare(FD_FLOAT32, &a, &b, 1);
        CHECK(found.has_ulps && found.ulps == steps && found.absolute == (double)b - a);
    }
}

static void measures_only_what_is_finite(void) {
    const double a[] = {NAN, 1, 0, 0, 4, INFINITY, 3};
    const double b[] = {NAN, NAN, -0.0, 2, 5, INFINITY, 3};
    const fd_discrepancy found = compare(FD_FLOAT64, a, b, FD_COUNT(a));
    CHECK(found.differing == 4 && found.not_finite == 1 && found.signed_zeros == 1);
    CHECK(found.absolute == 2 && found.worst == 3 && found.relative == 0.25);
    CHECK(fabs(found.relative_l2 - sqrt(5.0 / 25)) < 1e-15 && found.only_bit < 0);
    CHECK(isnan(compare(FD_FLOAT64, a + 1, b + 1, 1).absolute));
}

static void keeps_every_digit_of_large_integers(void) {
    const int64_t a[] = {INT64_MAX, INT64_MIN};
    const int64_t b[] = {INT64_MAX - 1, INT64_MIN};
    const fd_discrepancy found = compare(FD_INT64, a, b, 2);
    CHECK(found.absolute == 1 && !found.has_ulps && !found.signed_zeros);
    const fd_tensor tensor = {.data = b, .dtype = FD_INT64};
    CHECK(fd_equal(fd_element_text(&arena, &tensor, 0), "9223372036854775806"));
    CHECK(fd_equal(fd_element_text(&arena, &tensor, 1), "-9223372036854775808"));
    const float pair[] = {1.5F, -2};
    CHECK(fd_equal(fd_element_text(&arena, &(fd_tensor){.data = pair, .dtype = FD_COMPLEX64}, 0),
                   "1.5-2j"));
}

static void tells_shuffled_rows_columns_and_elements_apart(void) {
    int32_t a[ELEMENTS];
    int32_t rows[ELEMENTS];
    int32_t columns[ELEMENTS];
    int32_t elements[ELEMENTS];
    for (int32_t i = 0; i < ELEMENTS; i++) {
        a[i] = i;
        rows[i] = (i + COLUMNS) % ELEMENTS;
        columns[i] = i - i % COLUMNS + (i + 3) % COLUMNS;
        elements[i] = (i + 1) % ELEMENTS;
    }
    CHECK(compare_matrices(FD_INT32, a, rows).permuted_axis == 0);
    CHECK(compare_matrices(FD_INT32, a, columns).permuted_axis == 1);
    const fd_discrepancy found = compare_matrices(FD_INT32, a, elements);
    CHECK(found.is_permutation && found.permuted_axis < 0 && found.differing == ELEMENTS);
    elements[0] = elements[1];
    CHECK(!compare_matrices(FD_INT32, a, elements).is_permutation);
}

static void compares_other_dtypes_by_value_and_other_shapes_not_at_all(void) {
    const float singles[] = {0.5F, 0.1F, NAN};
    const double doubles[] = {0.5, 0.1, NAN};
    const int64_t sizes[] = {3, 2};
    const fd_tensor a = {.data = singles, .dtype = FD_FLOAT32, .ndim = 1, .shape = sizes};
    fd_tensor b = {.data = doubles, .dtype = FD_FLOAT64, .ndim = 1, .shape = sizes};
    fd_discrepancy found = fd_compare_elements(&arena, &a, &b);
    CHECK(found.differing == 1 && found.samples[0] == 1 && !found.has_ulps && found.only_bit < 0);
    b.shape = sizes + 1;
    found = fd_compare_elements(&arena, &a, &b);
    CHECK(!found.same_shape && !found.differing && fd_is_discrepant(&found));
}

int main(void) {
    RUN(finds_any_flipped_bit_of_any_dtype);
    RUN(counts_ulps_as_nextafter_does);
    RUN(measures_only_what_is_finite);
    RUN(keeps_every_digit_of_large_integers);
    RUN(tells_shuffled_rows_columns_and_elements_apart);
    RUN(compares_other_dtypes_by_value_and_other_shapes_not_at_all);
    fd_arena_free(&arena);
    return finish();
}
