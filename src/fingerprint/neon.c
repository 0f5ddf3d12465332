/* AArch64 NEON: a group takes four vectors. */
#include <arm_neon.h>

#include "fingerprint/pack.h"

#define VECTOR_BYTES 16
#define NARROWER_KERNELS fd_portable_kernels
#include "fingerprint/vector_types.h"

FD_SPECIALISED void pad_group(uint8_t *group, size_t group_bytes, size_t offset,
                              const uint8_t *from, size_t count) {
    memset(group, 0, group_bytes);
    fd_copy_short(group + offset, from, count);
}

FD_SPECIALISED u32s load_widened(const uint8_t *from, size_t size) {
    if (size == 2) {
        return (u32s)vmovl_u16(vreinterpret_u16_u8(vld1_u8(from)));
    }
    uint32_t four_bytes;
    memcpy(&four_bytes, from, sizeof four_bytes);
    return (u32s)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four_bytes))));
}

FD_SPECIALISED f32s load_float16(const uint8_t *from) {
    return (f32s)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}

FD_SPECIALISED f32s permute(f32s values, u32s sources) {
    const u32s byte_sources = sources % WIDTH * 0x04040404 + 0x03020100;
    return (f32s)vqtbl1q_u8((uint8x16_t)values, (uint8x16_t)byte_sources);
}

FD_SPECIALISED f32s load_bfloat16_permuted(const uint8_t *from, u32s sources) {
    return permute((f32s)vshll_n_u16(vreinterpret_u16_u8(vld1_u8(from)), 16), sources);
}

FD_SPECIALISED u64s load_odd_words(const uint32_t *from) { return (u64s)load(from) >> 32; }

FD_SPECIALISED u64s multiply_low(u64s a, u64s b) {
    return (u64s)vmull_u32(vmovn_u64((uint64x2_t)a), vmovn_u64((uint64x2_t)b));
}

FD_SPECIALISED u64s add_products(u64s sums, u32s words, const uint32_t *keys) {
    const uint32x4_t factors = vld1q_u32(keys);
    const uint64x2_t low = vmull_u32(vget_low_u32((uint32x4_t)words), vget_low_u32(factors));
    return sums + (u64s)vmlal_high_u32(low, (uint32x4_t)words, factors);
}

FD_SPECIALISED f32s multiply_add(f32s a, f32s b, f32s addend) {
    return (f32s)vfmaq_f32((float32x4_t)addend, (float32x4_t)a, (float32x4_t)b);
}

FD_SPECIALISED f32s keep_largest(f32s largest, f32s values) {
    return (f32s)vmaxq_f32((float32x4_t)largest, vabsq_f32((float32x4_t)values));
}

FD_SPECIALISED float largest_lane(f32s values) { return vmaxvq_f32((float32x4_t)values); }

FD_SPECIALISED uint64_t sum_of_integers(u64s values) { return values[0] + values[1]; }

FD_SPECIALISED double sum_of_doubles(f64s values) { return values[0] + values[1]; }

FD_SPECIALISED f64s half_as_doubles(f32s values, int half) {
    const float32x4_t all = (float32x4_t)values;
    return (f64s)(half ? vcvt_high_f64_f32(all) : vcvt_f64_f32(vget_low_f32(all)));
}

#define ZIP(type, suffix) \
    (u32s)(half ? vzip2q_##suffix((type)a, (type)b) : vzip1q_##suffix((type)a, (type)b))

FD_SPECIALISED u32s interleave(u32s a, u32s b, size_t size, int half) {
    switch (size) {
    case 1:
        return ZIP(uint8x16_t, u8);
    case 2:
        return ZIP(uint16x8_t, u16);
    case 4:
        return ZIP(uint32x4_t, u32);
    default:
        return ZIP(uint64x2_t, u64);
    }
}

/* A vector is one cell, which is its own transpose. */
FD_SPECIALISED void transpose_cells(u32s *rows) { (void)rows; }

#include "fingerprint/vector_columns.h"
#include "fingerprint/vector_lanes.h"
#include "fingerprint/vector_sums.h"
#include "fingerprint/vector_transpose.h"

const fd_kernels fd_neon_kernels = {"neon", add_runs, transpose, digest_columns, add_columns};
