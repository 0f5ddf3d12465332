/* AVX2 with FMA and F16C: a group takes two vectors. */
#include <immintrin.h>

#include "fingerprint/pack.h"

#define VECTOR_BYTES 32
#define NARROWER_KERNELS fd_portable_kernels
#include "fingerprint/vector_types.h"

FD_SPECIALISED void pad_group(uint8_t *group, size_t group_bytes, size_t offset,
                              const uint8_t *from, size_t count) {
    memset(group, 0, group_bytes);
    fd_copy_short(group + offset, from, count);
}

FD_SPECIALISED u32s load_widened(const uint8_t *from, size_t size) {
    return (u32s)(size == 1 ? _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from))
                            : _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from)));
}

FD_SPECIALISED f32s load_float16(const uint8_t *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
}

FD_SPECIALISED f32s permute(f32s values, u32s sources) {
    return _mm256_permutevar8x32_ps(values, (__m256i)sources);
}

FD_SPECIALISED f32s load_bfloat16_permuted(const uint8_t *from, u32s sources) {
    return permute((f32s)(load_widened(from, 2) << 16), sources);
}

FD_SPECIALISED u64s load_odd_words(const uint32_t *from) {
    return (u64s)_mm256_movehdup_ps((f32s)load(from));
}

FD_SPECIALISED u64s multiply_low(u64s a, u64s b) {
    return (u64s)_mm256_mul_epu32((__m256i)a, (__m256i)b);
}

FD_SPECIALISED u64s add_products(u64s sums, u32s words, const uint32_t *keys) {
    return sums + (multiply_low((u64s)words, (u64s)load(keys)) +
                   multiply_low((u64s)words >> 32, load_odd_words(keys)));
}

FD_SPECIALISED f32s multiply_add(f32s a, f32s b, f32s addend) {
    return _mm256_fmadd_ps(a, b, addend);
}

FD_SPECIALISED f32s keep_largest(f32s largest, f32s values) {
    return (f32s)_mm256_max_epi32((__m256i)largest, (__m256i)((i32s)values & INT32_MAX));
}

FD_SPECIALISED float largest_lane(f32s values) {
    const __m128 four =
        _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
    const __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}

FD_SPECIALISED uint64_t sum_of_integers(u64s values) {
    return (values[0] + values[2]) + (values[1] + values[3]);
}

FD_SPECIALISED double sum_of_doubles(f64s values) {
    return (values[0] + values[2]) + (values[1] + values[3]);
}

FD_SPECIALISED f64s half_as_doubles(f32s values, int half) {
    return _mm256_cvtps_pd(half ? _mm256_extractf128_ps(values, 1)
                                : _mm256_castps256_ps128(values));
}

FD_SPECIALISED u32s interleave(u32s a, u32s b, size_t size, int half) {
    const __m256i x = (__m256i)a;
    const __m256i y = (__m256i)b;
    switch (size) {
    case 1:
        return (u32s)(half ? _mm256_unpackhi_epi8(x, y) : _mm256_unpacklo_epi8(x, y));
    case 2:
        return (u32s)(half ? _mm256_unpackhi_epi16(x, y) : _mm256_unpacklo_epi16(x, y));
    case 4:
        return (u32s)(half ? _mm256_unpackhi_epi32(x, y) : _mm256_unpacklo_epi32(x, y));
    default:
        return (u32s)(half ? _mm256_unpackhi_epi64(x, y) : _mm256_unpacklo_epi64(x, y));
    }
}

FD_SPECIALISED void transpose_cells(u32s *rows) {
    enum { LOW_CELLS = 0x20, HIGH_CELLS = 0x31 };
    const __m256i first = (__m256i)rows[0];
    const __m256i second = (__m256i)rows[1];
    rows[0] = (u32s)_mm256_permute2x128_si256(first, second, LOW_CELLS);
    rows[1] = (u32s)_mm256_permute2x128_si256(first, second, HIGH_CELLS);
}

#include "fingerprint/avx2_blocks.h"
#include "fingerprint/vector_columns.h"
#include "fingerprint/vector_lanes.h"
#include "fingerprint/vector_transpose.h"

const fd_kernels fd_avx2_kernels = {"avx2", add_runs_in_blocks, transpose, digest_columns,
                                    add_columns};

const fd_kernels *fd_start_avx2_kernels(void) {
    fill_halves();
    return &fd_avx2_kernels;
}
