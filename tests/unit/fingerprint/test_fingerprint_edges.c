/* Extreme values, extreme shapes and bad arguments. */
#include <float.h>

#include "support/fingerprint_support.h"

enum { COUNT = 2500 };

static void test_norm_over_the_whole_range(void) {
    static float floats[COUNT];
    static uint16_t halves[COUNT];
    for (int exponent = -128; exponent <= 120; exponent += 4) {
        const float magnitude = ldexpf(1.5F, exponent);
        for (size_t i = 0; i < COUNT; i++) {
            uint32_t bits;
            floats[i] = i % 3 ? -magnitude : magnitude;
            memcpy(&bits, &floats[i], sizeof bits);
            halves[i] = (uint16_t)(bits >> 16);
        }
        const fd_fingerprint results[] = {of_array(floats, FD_FLOAT32, COUNT),
                                          of_array(halves, FD_BFLOAT16, COUNT)};
        for (size_t i = 0; i < COUNT_OF(results); i++) {
            CHECK(is_near(results[i].norm, sqrt(COUNT) * magnitude));
            CHECK(results[i].max_abs == magnitude);
            CHECK(results[i].flags == FD_HAS_STATISTICS);
            CHECK(!isnan(results[i].sketch[0]) == (exponent < 112));
        }
    }
}

static void test_zeros(void) {
    static const float zeros[COUNT];
    const fd_fingerprint result = of_array(zeros, FD_FLOAT32, COUNT);
    CHECK(result.digest == 0 && result.norm == 0 && result.max_abs == 0);
}

static void test_norm_skips_nan_and_inf(void) {
    for (size_t place = 0; place < 37; place++) {
        float values[40] = {[38] = 3, [39] = -4};
        values[place] = NAN;
        fd_fingerprint result = of_array(values, FD_FLOAT32, 40);
        CHECK(result.flags == (FD_HAS_STATISTICS | FD_HAS_NAN));
        values[place] = -INFINITY;
        result = of_array(values, FD_FLOAT32, 40);
        CHECK(result.flags == (FD_HAS_STATISTICS | FD_HAS_INF));
        values[place + 1] = NAN;
        result = of_array(values, FD_FLOAT32, 40);
        CHECK(result.flags == (FD_HAS_STATISTICS | FD_HAS_INF | FD_HAS_NAN));
        CHECK(result.norm == 5 && result.max_abs == 4);
    }
}

static void test_huge_doubles_are_not_inf(void) {
    const double values[20] = {1, -DBL_MAX};
    const fd_fingerprint result = of_array(values, FD_FLOAT64, 20);
    CHECK(result.flags == FD_HAS_STATISTICS && isinf(result.norm) && isinf(result.max_abs));
}

/* The vector paths decode these apart from fd_dtype_value. */
static void test_every_one_byte_code(void) {
    for (fd_dtype dtype = FD_FLOAT32; dtype < FD_DTYPE_COUNT; dtype++) {
        for (int code = 0; fd_dtype_size(dtype) == 1 && code < 256; code++) {
            const uint8_t byte = (uint8_t)code;
            const double value = fd_dtype_value(dtype, &byte);
            const fd_fingerprint result = of_array(&byte, dtype, 1);
            CHECK(!(result.flags & FD_HAS_NAN) == !isnan(value));
            CHECK(!(result.flags & FD_HAS_INF) == !isinf(value));
            CHECK(result.max_abs == (isfinite(value) ? fabs(value) : 0));
        }
    }
}

static void test_scalar_and_empty_tensors(void) {
    const float value = -2;
    fd_fingerprint result = fingerprint_of(dense(&value, FD_FLOAT32, 0, NULL), FD_DIGEST_ONLY);
    CHECK(result.digest == digest_of(&value, FD_FLOAT32, 1));
    CHECK(result.flags == FD_HAS_BYTES && result.byte_count == sizeof value);
    CHECK(fd_dtype_value(FD_FLOAT32, result.bytes) == value);

    result = fingerprint_of(dense(NULL, FD_FLOAT32, 3, DIMS(INT64_MAX, 0, INT64_MAX)), FD_FULL);
    CHECK(result.flags == (FD_HAS_BYTES | FD_HAS_STATISTICS));
    CHECK(result.digest == 0 && result.norm == 0 && result.byte_count == 0);

    const fd_tensor past_the_end = {NULL, FD_FLOAT32, 1, DIMS(0), NULL, DIMS(3), DIMS(4)};
    CHECK(fingerprint_of(past_the_end, FD_FULL).digest == 0);
}

static void test_bytes_stop_at_sixteen(void) {
    static const uint8_t data[17] = "sixteen or more!";
    const fd_fingerprint tiny = of_array(data, FD_UINT8, 16);
    CHECK(tiny.flags & FD_HAS_BYTES && tiny.byte_count == 16 && memcmp(tiny.bytes, data, 16) == 0);
    CHECK(!(of_array(data, FD_UINT8, 17).flags & FD_HAS_BYTES));
}

static void check_refused(fd_tensor tensor, const char *reason) {
    fd_fingerprint result;
    fd_error error;
    CHECK(fd_fingerprint_tensor(&tensor, FD_FULL, NULL, &result, NULL) == FD_INVALID);
    CHECK(fd_fingerprint_tensor(&tensor, FD_FULL, NULL, &result, &error) == FD_INVALID);
    CHECK(strstr(error.message, reason) != NULL);
}

static void test_bad_arguments(void) {
    static const float data[4];
    const int64_t *four = DIMS(4);
    check_refused(dense(data, FD_DTYPE_UNKNOWN, 1, four), "dtype 0");
    check_refused(dense(data, FD_DTYPE_COUNT, 1, four), "unknown");
    check_refused(dense(data, FD_FLOAT32, -1, four), "-1 dimensions");
    check_refused(dense(data, FD_FLOAT32, FD_MAX_DIMS + 1, four), "65 dimensions");
    check_refused(dense(data, FD_FLOAT32, 1, NULL), "shape is NULL");
    check_refused(dense(NULL, FD_FLOAT32, 1, four), "data is NULL");
    check_refused(dense(data, FD_FLOAT32, 2, DIMS(0, -4)), "size -4");
    check_refused(dense(data, FD_FLOAT32, 2, DIMS(INT64_MAX, 4)), "63 bits");
    check_refused((fd_tensor){data, FD_FLOAT32, 1, four, DIMS(INT64_MIN), NULL, NULL}, "63 bits");
    check_refused((fd_tensor){data, FD_FLOAT32, 1, four, NULL, four, NULL}, "both or neither");
    check_refused((fd_tensor){data, FD_FLOAT32, 1, four, NULL, four, DIMS(1)}, "does not fit");
    check_refused((fd_tensor){data, FD_FLOAT32, 1, four, NULL, four, DIMS(-1)}, "does not fit");
    check_refused(
        (fd_tensor){data, FD_FLOAT32, 2, DIMS(2, 2), NULL, DIMS(INT64_MAX, 2), DIMS(0, 0)},
        "63 bits");

    const fd_tensor good = dense(data, FD_FLOAT32, 1, four);
    fd_fingerprint result;
    CHECK(fd_fingerprint_tensor(NULL, FD_FULL, NULL, &result, NULL) == FD_INVALID);
    CHECK(fd_fingerprint_tensor(&good, FD_FULL, NULL, NULL, NULL) == FD_INVALID);
    CHECK(fd_fingerprint_tensor(&good, FD_FULL, &(fd_parallel){NULL}, &result, NULL) == FD_INVALID);
    // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange)
    CHECK(fd_fingerprint_tensor(&good, (fd_detail)2, NULL, &result, NULL) == FD_INVALID);
}

static void test_unknown_dtype(void) {
    CHECK(fd_dtype_size(FD_DTYPE_COUNT) == 0 && !fd_dtype_is_float(FD_DTYPE_COUNT));
    CHECK(strcmp(fd_dtype_name(FD_DTYPE_COUNT), "unknown") == 0);
    CHECK(isnan(fd_dtype_value(FD_DTYPE_UNKNOWN, "")));
}

int main(void) {
    RUN_ON_EVERY_PATH(test_norm_over_the_whole_range);
    RUN_ON_EVERY_PATH(test_zeros);
    RUN_ON_EVERY_PATH(test_norm_skips_nan_and_inf);
    RUN_ON_EVERY_PATH(test_huge_doubles_are_not_inf);
    RUN_ON_EVERY_PATH(test_every_one_byte_code);
    RUN(test_scalar_and_empty_tensors);
    RUN(test_bytes_stop_at_sixteen);
    RUN(test_bad_arguments);
    RUN(test_unknown_dtype);
    return finish();
}
