/* AVX-512 F, BW, DQ and VL: one vector holds a whole group. */
#ifndef FD_FINGERPRINT_AVX512_OPERATIONS_H
#define FD_FINGERPRINT_AVX512_OPERATIONS_H

#include <immintrin.h>

#define VECTOR_BYTES 64
#include "fingerprint/vector_types.h"

/* A mask of the first `count` bytes of a vector, for a count of any sign and size. */
FD_SPECIALISED uint64_t first_bytes(ptrdiff_t count) {
    return count <= 0 ? 0 : count >= VECTOR_BYTES ? UINT64_MAX : ((uint64_t)1 << count) - 1;
}

FD_SPECIALISED void pad_group(uint8_t *group, size_t group_bytes, size_t offset,
                              const uint8_t *from, size_t count) {
    UNROLLED for (size_t done = 0; done < group_bytes; done += VECTOR_BYTES) {
        const ptrdiff_t first = (ptrdiff_t)offset - (ptrdiff_t)done;
        const uint64_t mask = first_bytes(first + (ptrdiff_t)count) & ~first_bytes(first);
        /* This may start before the tensor, but masked bytes are never read. */
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        const void *window = (const void *)((uintptr_t)from - (uintptr_t)first);
        store(group + done, (u32s)_mm512_maskz_loadu_epi8(mask, window));
    }
}

FD_SPECIALISED u32s load_widened(const uint8_t *from, size_t size) {
    return (u32s)(size == 1 ? _mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from))
                            : _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from)));
}

FD_SPECIALISED f32s load_float16(const uint8_t *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from));
}

FD_SPECIALISED f32s permute(f32s values, u32s sources) {
    return _mm512_permutexvar_ps((__m512i)sources, values);
}

FD_SPECIALISED f32s load_bfloat16_permuted(const uint8_t *from, u32s sources) {
    const __mmask32 upper_halves = 0xaaaaaaaa;
    const __m512i codes = _mm512_castsi256_si512(_mm256_loadu_si256((const void *)from));
    return (f32s)_mm512_maskz_permutexvar_epi16(upper_halves, (__m512i)sources, codes);
}

FD_SPECIALISED u64s load_odd_words(const uint32_t *from) {
    return (u64s)_mm512_movehdup_ps((f32s)load(from));
}

FD_SPECIALISED u64s multiply_low(u64s a, u64s b) {
    return (u64s)_mm512_mul_epu32((__m512i)a, (__m512i)b);
}

FD_SPECIALISED u64s add_products(u64s sums, u32s words, const uint32_t *keys) {
    return sums + (multiply_low((u64s)words, (u64s)load(keys)) +
                   multiply_low((u64s)words >> 32, load_odd_words(keys)));
}

FD_SPECIALISED f32s multiply_add(f32s a, f32s b, f32s addend) {
    return _mm512_fmadd_ps(a, b, addend);
}

FD_SPECIALISED f32s keep_largest(f32s largest, f32s values) {
    enum { LARGER_MAGNITUDE_WITHOUT_SIGN = 0xb };
    return _mm512_range_ps(largest, values, LARGER_MAGNITUDE_WITHOUT_SIGN);
}

FD_SPECIALISED float largest_lane(f32s values) { return _mm512_reduce_max_ps(values); }

/* Not _mm512_reduce_add_epi64, whose last step is a signed addition that overflows. */
FD_SPECIALISED uint64_t sum_of_integers(u64s values) {
    const __m256i four = _mm256_add_epi64(_mm512_castsi512_si256((__m512i)values),
                                          _mm512_extracti64x4_epi64((__m512i)values, 1));
    const __m128i two =
        _mm_add_epi64(_mm256_castsi256_si128(four), _mm256_extracti128_si256(four, 1));
    return (uint64_t)two[0] + (uint64_t)two[1];
}

FD_SPECIALISED double sum_of_doubles(f64s values) { return _mm512_reduce_add_pd(values); }

FD_SPECIALISED f64s half_as_doubles(f32s values, int half) {
    return _mm512_cvtps_pd(half ? _mm512_extractf32x8_ps(values, 1)
                                : _mm512_castps512_ps256(values));
}

FD_SPECIALISED u32s interleave(u32s a, u32s b, size_t size, int half) {
    const __m512i x = (__m512i)a;
    const __m512i y = (__m512i)b;
    switch (size) {
    case 1:
        return (u32s)(half ? _mm512_unpackhi_epi8(x, y) : _mm512_unpacklo_epi8(x, y));
    case 2:
        return (u32s)(half ? _mm512_unpackhi_epi16(x, y) : _mm512_unpacklo_epi16(x, y));
    case 4:
        return (u32s)(half ? _mm512_unpackhi_epi32(x, y) : _mm512_unpacklo_epi32(x, y));
    default:
        return (u32s)(half ? _mm512_unpackhi_epi64(x, y) : _mm512_unpacklo_epi64(x, y));
    }
}

FD_SPECIALISED void transpose_cells(u32s *rows) {
    enum { EVEN_CELLS = 0x88, ODD_CELLS = 0xdd };
    UNROLLED for (int round = 0; round < 2; round++) {
        const __m512i old[] = {(__m512i)rows[0], (__m512i)rows[1], (__m512i)rows[2],
                               (__m512i)rows[3]};
        rows[0] = (u32s)_mm512_shuffle_i32x4(old[0], old[1], EVEN_CELLS);
        rows[1] = (u32s)_mm512_shuffle_i32x4(old[2], old[3], EVEN_CELLS);
        rows[2] = (u32s)_mm512_shuffle_i32x4(old[0], old[1], ODD_CELLS);
        rows[3] = (u32s)_mm512_shuffle_i32x4(old[2], old[3], ODD_CELLS);
    }
}

#endif
