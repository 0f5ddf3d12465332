/* Two sketches tell how far apart their tensors are. */
#include "support/fingerprint_support.h"

typedef enum change { NOISE, SHIFT, ONE_ROW, ONE_COLUMN, SWAPPED_ROWS, CHANGE_COUNT } change;

/* Fills `gap` with the direction in which b differs from a. */
static void describe_change(change kind, const float *a, size_t rows, size_t width, float *gap) {
    const size_t row = random_below(rows);
    const size_t other_row = (row + 1 + random_below(rows - 1)) % rows;
    const size_t column = random_below(width);
    memset(gap, 0, rows * width * sizeof *gap);
    for (size_t i = 0; kind <= SHIFT && i < rows * width; i++) {
        gap[i] = kind == NOISE ? random_value() : 1;
    }
    for (size_t i = 0; kind == ONE_ROW && i < width; i++) {
        gap[row * width + i] = random_value();
    }
    for (size_t i = 0; kind == ONE_COLUMN && i < rows; i++) {
        gap[i * width + column] = random_value();
    }
    for (size_t i = 0; kind == SWAPPED_ROWS && i < width; i++) {
        gap[row * width + i] = a[other_row * width + i] - a[row * width + i];
        gap[other_row * width + i] = -gap[row * width + i];
    }
}

static double norm_of(const float *values, size_t count) {
    double squares = 0;
    for (size_t i = 0; i < count; i++) {
        squares += (double)values[i] * values[i];
    }
    return sqrt(squares);
}

static void check_estimates(size_t rows, size_t width) {
    enum { TRIALS = 42 };
    const size_t count = rows * width;
    float *a = random_floats(count);
    float *b = allocate(count * sizeof *b);
    float *gap = allocate(count * sizeof *gap);
    const fd_fingerprint of_a = of_array(a, FD_FLOAT32, count);
    for (change kind = NOISE; kind < CHANGE_COUNT; kind++) {
        int hits = 0;
        for (int trial = 0; trial < TRIALS; trial++) {
            const double relative_error = pow(10, trial % 7 - 6);
            describe_change(kind, a, rows, width, gap);
            const bool is_true_swap = kind == SWAPPED_ROWS && relative_error == 1;
            const double scale =
                is_true_swap ? 1 : relative_error * of_a.norm / norm_of(gap, count);
            for (size_t i = 0; i < count; i++) {
                b[i] = (float)(a[i] + scale * gap[i]);
                gap[i] = b[i] - a[i];
            }
            const fd_fingerprint of_b = of_array(b, FD_FLOAT32, count);
            const double ratio =
                fd_fingerprint_distance(&of_a, FD_FLOAT32, &of_b, FD_FLOAT32) / norm_of(gap, count);
            hits += ratio >= 0.5 && ratio <= 2;
        }
        CHECK(hits >= 0.95 * TRIALS);
    }
    free(a);
    free(b);
    free(gap);
}

static void test_estimates_are_within_a_factor_of_two(void) {
    static const size_t shapes[][2] = {{8, 16}, {32, 32}, {64, 64}, {37, 50}, {16, 256}, {8, 1024}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        check_estimates(shapes[i][0], shapes[i][1]);
    }
}

/* Rounding in the sums must not grow with the tensor. */
static void test_small_error_in_a_large_tensor(void) {
    enum { COUNT = 1 << 20 };
    float *values = random_floats(COUNT);
    const fd_fingerprint before = of_array(values, FD_FLOAT32, COUNT);
    for (size_t i = 0; i < COUNT; i++) {
        values[i] += 1e-6F * random_value();
    }
    const fd_fingerprint after = of_array(values, FD_FLOAT32, COUNT);
    const double estimate = fd_fingerprint_distance(&before, FD_FLOAT32, &after, FD_FLOAT32);
    CHECK(estimate / before.norm > 0.5e-6 && estimate / before.norm < 2e-6);
    CHECK(is_near(after.norm, norm_of(values, COUNT)));
    free(values);
}

static void test_dtypes_are_comparable(void) {
    enum { COUNT = 5000 };
    uint16_t *narrow = (uint16_t *)random_finite(COUNT * sizeof *narrow, FD_BFLOAT16);
    double *wide = allocate(COUNT * sizeof *wide);
    for (size_t i = 0; i < COUNT; i++) {
        wide[i] = fd_dtype_value(FD_BFLOAT16, &narrow[i]);
    }
    const fd_fingerprint a = of_array(narrow, FD_BFLOAT16, COUNT);
    fd_fingerprint b = of_array(wide, FD_FLOAT64, COUNT);
    CHECK(fd_fingerprint_distance(&a, FD_BFLOAT16, &b, FD_FLOAT64) < 3e-7 * a.norm);
    wide[1234] += 3;
    b = of_array(wide, FD_FLOAT64, COUNT);
    CHECK(is_near(fd_fingerprint_distance(&a, FD_BFLOAT16, &b, FD_FLOAT64), 3));
    free(narrow);
    free(wide);
}

static double distance_of(const void *a, fd_dtype a_dtype, const void *b, fd_dtype b_dtype,
                          size_t count) {
    const fd_fingerprint of_a = of_array(a, a_dtype, count);
    const fd_fingerprint of_b = of_array(b, b_dtype, count);
    return fd_fingerprint_distance(&of_a, a_dtype, &of_b, b_dtype);
}

static void test_tiny_tensors_are_exact(void) {
    CHECK(distance_of((float[]){1, 2}, FD_FLOAT32, (int8_t[]){4, -2}, FD_INT8, 2) == 5);
    CHECK(distance_of((float[]){1, 2}, FD_COMPLEX64, (double[]){4, 6}, FD_COMPLEX128, 1) == 5);
    CHECK(distance_of((double[]){1}, FD_FLOAT64, (double[]){1 + 0x1p-52}, FD_FLOAT64, 1) ==
          0x1p-52);
    CHECK(distance_of(DIMS(INT64_MAX), FD_INT64, DIMS(INT64_MAX - 1), FD_INT64, 1) == 1);
    CHECK(distance_of((float[]){NAN, INFINITY, 1}, FD_FLOAT32, (float[]){NAN, INFINITY, 3},
                      FD_FLOAT32, 3) == 2);
}

static void test_no_estimate(void) {
    static const float zeros[40];
    static const float spoilers[] = {NAN, INFINITY, -0x1.fffffep127F};
    float values[20] = {0};
    for (size_t i = 0; i < COUNT_OF(spoilers); i++) {
        values[7] = spoilers[i];
        CHECK(isnan(distance_of(zeros, FD_FLOAT32, values, FD_FLOAT32, 20)));
        CHECK(distance_of(values, FD_FLOAT32, values, FD_FLOAT32, 20) == 0);
    }
    CHECK(isnan(distance_of(zeros, FD_FLOAT32, (float[]){NAN}, FD_FLOAT32, 1)));
    CHECK(isnan(distance_of(zeros, FD_FLOAT32, zeros, FD_COMPLEX64, 20)));

    const fd_fingerprint full = of_array(zeros, FD_FLOAT32, 20);
    fd_fingerprint bare = fingerprint_of(dense(values, FD_FLOAT32, 1, DIMS(20)), FD_DIGEST_ONLY);
    CHECK(isnan(fd_fingerprint_distance(&full, FD_FLOAT32, &bare, FD_FLOAT32)));
    CHECK(isnan(fd_fingerprint_distance(&full, FD_FLOAT32, &full, FD_DTYPE_UNKNOWN)));
    fd_fingerprint_add(&bare, &full);
    CHECK(bare.flags == 0);
}

int main(void) {
    RUN_ON_EVERY_PATH(test_estimates_are_within_a_factor_of_two);
    RUN_ON_EVERY_PATH(test_small_error_in_a_large_tensor);
    RUN_ON_EVERY_PATH(test_dtypes_are_comparable);
    RUN_ON_EVERY_PATH(test_no_estimate);
    RUN(test_tiny_tensors_are_exact);
    return finish();
}
