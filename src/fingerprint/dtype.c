#include "fingerprint/dtype.h"

#include <math.h>
#include <string.h>

#include "fingerprint/signs.h"

const fd_dtype_traits fd_dtypes[FD_DTYPE_COUNT] = {
    [FD_DTYPE_UNKNOWN] = {.name = "unknown"},
    [FD_FLOAT32] = {"float32", 4, FD_FLOAT32, .epsilon = 0x1p-23},
    [FD_FLOAT64] = {"float64", 8, FD_FLOAT64, .epsilon = 0x1p-52},
    [FD_FLOAT16] = {"float16", 2, FD_FLOAT16, 0x1p-10, {0x7bff, 0x7c00, 10, 15, false}},
    [FD_BFLOAT16] = {"bfloat16", 2, FD_BFLOAT16, .epsilon = 0x1p-7},
    [FD_FLOAT8_E4M3FN] = {"float8_e4m3fn", 1, FD_FLOAT8_E4M3FN, 0x1p-3, {0x7e, 0, 3, 7, false}},
    [FD_FLOAT8_E4M3FNUZ] =
        {"float8_e4m3fnuz", 1, FD_FLOAT8_E4M3FNUZ, 0x1p-3, {0x7f, 0, 3, 8, true}},
    [FD_FLOAT8_E5M2] = {"float8_e5m2", 1, FD_FLOAT8_E5M2, 0x1p-2, {0x7b, 0x7c, 2, 15, false}},
    [FD_FLOAT8_E5M2FNUZ] =
        {"float8_e5m2fnuz", 1, FD_FLOAT8_E5M2FNUZ, 0x1p-2, {0x7f, 0, 2, 16, true}},
    [FD_FLOAT8_E8M0FNU] = {"float8_e8m0fnu", 1, FD_FLOAT8_E8M0FNU, .epsilon = 1},
    [FD_BOOL] = {"bool", 1, .part = FD_BOOL},
    [FD_INT8] = {"int8", 1, .part = FD_INT8},
    [FD_INT16] = {"int16", 2, .part = FD_INT16},
    [FD_INT32] = {"int32", 4, .part = FD_INT32},
    [FD_INT64] = {"int64", 8, .part = FD_INT64},
    [FD_UINT8] = {"uint8", 1, .part = FD_UINT8},
    [FD_UINT16] = {"uint16", 2, .part = FD_UINT16},
    [FD_UINT32] = {"uint32", 4, .part = FD_UINT32},
    [FD_UINT64] = {"uint64", 8, .part = FD_UINT64},
    [FD_COMPLEX32] = {"complex32", 4, FD_FLOAT16, .epsilon = 0x1p-10},
    [FD_COMPLEX64] = {"complex64", 8, FD_FLOAT32, .epsilon = 0x1p-23},
    [FD_COMPLEX128] = {"complex128", 16, FD_FLOAT64, .epsilon = 0x1p-52},
};

static const fd_dtype_traits *traits_of(fd_dtype dtype) {
    return &fd_dtypes[fd_dtype_is_known(dtype) ? dtype : FD_DTYPE_UNKNOWN];
}

size_t fd_dtype_size(fd_dtype dtype) { return traits_of(dtype)->size; }

const char *fd_dtype_name(fd_dtype dtype) { return traits_of(dtype)->name; }

bool fd_dtype_is_float(fd_dtype dtype) { return traits_of(dtype)->epsilon > 0; }

double fd_dtype_epsilon(fd_dtype dtype) { return traits_of(dtype)->epsilon; }

static double small_float_value(uint32_t code, const fd_dtype_traits *traits) {
    const fd_small_float *format = &traits->small;
    const uint32_t sign_bit = traits->size == 1 ? 0x80 : 0x8000;
    const uint32_t magnitude = code & (sign_bit - 1);
    const double sign = code & sign_bit ? -1 : 1;
    if (code == sign_bit && format->minus_zero_is_nan) {
        return NAN;
    }
    if (magnitude > format->largest_finite) {
        return magnitude == format->infinity ? sign * INFINITY : NAN;
    }
    const uint32_t leading_one = 1U << format->mantissa_bits;
    const uint32_t exponent = magnitude >> format->mantissa_bits;
    const uint64_t steps = exponent == 0 ? magnitude
                                         : (uint64_t)(leading_one + magnitude % leading_one)
                                               << (exponent - 1);
    return sign * (double)steps / (double)(1U << (format->bias + format->mantissa_bits - 1));
}

#define RETURN_STORED(type)                    \
    do {                                       \
        type stored;                           \
        memcpy(&stored, bytes, sizeof stored); \
        return (double)stored;                 \
    } while (0)

static double float_from_bits(uint32_t bits) {
    const void *bytes = &bits;
    RETURN_STORED(float);
}

static uint32_t two_bytes(const void *bytes) {
    uint16_t stored;
    memcpy(&stored, bytes, sizeof stored);
    return stored;
}

double fd_dtype_value(fd_dtype dtype, const void *bytes) {
    const fd_dtype part = traits_of(dtype)->part;
    const uint8_t *first = bytes;
    switch (part) {
    case FD_FLOAT32:
        RETURN_STORED(float);
    case FD_FLOAT64:
        RETURN_STORED(double);
    case FD_FLOAT16:
        return small_float_value(two_bytes(bytes), &fd_dtypes[part]);
    case FD_BFLOAT16:
        return float_from_bits(two_bytes(bytes) << 16);
    case FD_FLOAT8_E4M3FN:
    case FD_FLOAT8_E4M3FNUZ:
    case FD_FLOAT8_E5M2:
    case FD_FLOAT8_E5M2FNUZ:
        return small_float_value(*first, &fd_dtypes[part]);
    case FD_FLOAT8_E8M0FNU:
        return *first == 0xff ? NAN : ldexp(1, *first - 127);
    case FD_BOOL:
        return *first != 0;
    case FD_INT8:
        RETURN_STORED(int8_t);
    case FD_INT16:
        RETURN_STORED(int16_t);
    case FD_INT32:
        RETURN_STORED(int32_t);
    case FD_INT64:
        RETURN_STORED(int64_t);
    case FD_UINT8:
        return *first;
    case FD_UINT16:
        return two_bytes(bytes);
    case FD_UINT32:
        RETURN_STORED(uint32_t);
    case FD_UINT64:
        RETURN_STORED(uint64_t);
    default:
        return NAN;
    }
}

void fd_apply_signs(uint8_t *numbers, uint64_t index, size_t count, fd_dtype dtype,
                    uint32_t signs) {
    const size_t size = fd_dtypes[dtype].size;
    const bool is_float = fd_dtype_is_float(dtype);
    /* Conjugating flips the imaginary parts, negating all, and the two together the real parts. */
    const size_t step = signs & FD_CONJUGATED ? 2 : 1;
    const size_t first = signs & FD_CONJUGATED ? (index + !(signs & FD_NEGATED)) % 2 : 0;
    for (size_t i = first; signs && i < count; i += step) {
        uint8_t *number = numbers + i * size;
        if (is_float) {
            number[size - 1] ^= 0x80;
        } else {
            uint64_t integer = 0;
            memcpy(&integer, number, size);
            integer = -integer;
            memcpy(number, &integer, size);
        }
    }
}
