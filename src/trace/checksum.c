/* CRC-32, as zlib defines it. zlib's tables take several times as long as reading the file, so
 * where the processor multiplies without carries, all but the end is folded with that. The method
 * and its constants are from Gopal et al., "Fast CRC Computation for Generic Polynomials Using
 * PCLMULQDQ Instruction" (Intel, 2009). */
#include <zlib.h>

#include "trace/chunk.h"

#ifdef __x86_64__
#include <immintrin.h>

enum { LANES = 4, LANE_BYTES = 16, ROUND_BYTES = LANES * LANE_BYTES };

/* Leaves a state with the same checksum as all the rounds. */
__attribute__((target("pclmul"))) static void fold(const uint8_t *bytes, size_t rounds,
                                                   uint8_t state[ROUND_BYTES]) {
    /* x^544 and x^480 modulo the polynomial, reflected. */
    const __m128i shifts = _mm_set_epi64x(0x1c6e41596, 0x154442bd4);
    __m128i lanes[LANES];
    memcpy(lanes, bytes, sizeof lanes);
    lanes[0] = _mm_xor_si128(lanes[0], _mm_cvtsi32_si128(-1));
    for (size_t at = ROUND_BYTES; at < rounds * ROUND_BYTES; at += ROUND_BYTES) {
        for (size_t i = 0; i < LANES; i++) {
            const __m128i moved = _mm_xor_si128(_mm_clmulepi64_si128(lanes[i], shifts, 0x00),
                                                _mm_clmulepi64_si128(lanes[i], shifts, 0x11));
            lanes[i] =
                _mm_xor_si128(moved, _mm_loadu_si128((const void *)(bytes + at + i * LANE_BYTES)));
        }
    }
    /* zlib will invert these bits again. */
    lanes[0] = _mm_xor_si128(lanes[0], _mm_cvtsi32_si128(-1));
    memcpy(state, lanes, sizeof lanes);
}
#endif

uint32_t fd_checksum(const void *bytes, size_t size) {
#ifdef __x86_64__
    const size_t rounds = size / ROUND_BYTES;
    if (rounds > 1 && __builtin_cpu_supports("pclmul")) {
        uint8_t state[ROUND_BYTES];
        fold(bytes, rounds, state);
        return crc32(crc32(0, state, sizeof state), (const uint8_t *)bytes + rounds * ROUND_BYTES,
                     size % ROUND_BYTES);
    }
#endif
    return crc32(0, bytes, size);
}
