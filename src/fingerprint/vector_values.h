/* Loads WIDTH numbers of any real dtype but e8m0 as floats. */
#ifndef FD_FINGERPRINT_VECTOR_VALUES_H
#define FD_FINGERPRINT_VECTOR_VALUES_H

#include "fingerprint/dtype.h"
#include "fingerprint/vector_types.h"

static const uint32_t INFINITY_BITS = 0x7f800000U;
static const uint32_t NAN_BITS = 0x7fc00000U;

FD_SPECIALISED u32s choose(i32s condition, u32s if_true, u32s if_false) {
    return ((u32s)condition & if_true) | (~(u32s)condition & if_false);
}

/* Subnormal codes are converted as integers, so that flush-to-zero mode cannot lose them. */
FD_SPECIALISED f32s float8_values(u32s codes, const fd_small_float *format) {
    const u32s zero = {0};
    const u32s magnitude = codes & 0x7f;
    const float step = 1.0F / (float)(1U << (format->bias + format->mantissa_bits - 1));
    const f32s subnormal = __builtin_convertvector((i32s)magnitude, f32s) * step;
    const u32s normal = (magnitude << (23 - format->mantissa_bits)) + ((127 - format->bias) << 23);
    const u32s special =
        choose(magnitude == format->infinity, zero + INFINITY_BITS, zero + NAN_BITS);
    const uint32_t lone_nan = format->minus_zero_is_nan ? 0x80 : UINT32_MAX;
    u32s bits = choose(magnitude >> format->mantissa_bits == 0, (u32s)subnormal, normal);
    bits = choose((i32s)magnitude > (int32_t)format->largest_finite, special, bits);
    bits |= (u32s)(codes == lone_nan) & NAN_BITS;
    return (f32s)(bits | (codes << 24 & SIGN_BIT));
}

#define RETURN_NARROWED(type)                                     \
    do {                                                          \
        type wide __attribute__((vector_size(2 * VECTOR_BYTES))); \
        memcpy(&wide, from, sizeof wide);                         \
        return __builtin_convertvector(wide, f32s);               \
    } while (0)

FD_SPECIALISED f32s load_values(const uint8_t *from, fd_dtype dtype, size_t size) {
    if (size == 8) {
        switch (dtype) {
        case FD_FLOAT64:
            RETURN_NARROWED(double);
        case FD_INT64:
            RETURN_NARROWED(int64_t);
        default:
            RETURN_NARROWED(uint64_t);
        }
    }
    const u32s words = size == 4 ? load_once(from) : load_widened(from, size);
    const int spare_bits = 32 - 8 * (int)size;
    switch (dtype) {
    case FD_FLOAT32:
    case FD_BFLOAT16:
        return (f32s)(words << spare_bits);
    case FD_FLOAT16:
        return load_float16(from);
    case FD_BOOL:
        return __builtin_convertvector(-(words != 0), f32s);
    case FD_INT8:
    case FD_INT16:
    case FD_INT32:
        return __builtin_convertvector((i32s)(words << spare_bits) >> spare_bits, f32s);
    case FD_UINT8:
    case FD_UINT16:
    case FD_UINT32:
        return __builtin_convertvector(words, f32s);
    default:
        return float8_values(words, &fd_dtypes[dtype].small);
    }
}

#endif
