/* For 16-bit numbers on CPUs with AVX-512 VNNI and BF16, whose dot products take two groups at
 * once. That halves the work, which otherwise cannot keep up with memory.
 *
 * The integer dot product is signed and sums in 32 bits. So each key is cut into limbs small enough
 * that a block cannot overflow, each word is lowered by 2^15, and the keys' sum puts that back. */
#include "fingerprint/avx512_operations.h"
#include "fingerprint/dtype.h"
#include "fingerprint/vector_blocks.h"

enum { PAIR = 2 * FD_GROUP, SHORTEST_RUN = 64, FEWEST_NUMBERS = 256 };

/* Separate arrays: one array of structs read memory at half the speed on Zen 4. In `sources` and
 * `signs` a pair's two groups alternate, since neighbours are summed into one lane. */
static struct {
    alignas(VECTOR_BYTES) int16_t limbs[FD_LIMBS][FD_BLOCK];
    uint16_t sources[FD_BLOCK];
    uint16_t signs[FD_BLOCK];
    uint64_t keys_before[FD_BLOCK / PAIR + 1];
} tables;

typedef struct pair_sums {
    __m512i limbs[FD_LIMBS];
    __m512i largest; /* 16-bit magnitudes */
    uint64_t keys;
} pair_sums;

FD_SPECIALISED void add_pairs(level *open, pair_sums *pairs, const uint8_t *data, size_t first,
                              size_t end, bool is_stream, fd_pass pass) {
    const __m512i sign_bits = _mm512_set1_epi16(INT16_MIN);
#pragma GCC unroll 4
    for (size_t place = first; place < end; place += PAIR) {
        const __m512i words = (__m512i)load_once(data);
        if (is_stream) {
            prefetch(data, STREAM_AHEAD_BYTES);
        }
        data += VECTOR_BYTES;
        UNROLLED for (int i = 0; i < FD_LIMBS; i++) {
            pairs->limbs[i] = _mm512_dpwssd_epi32(pairs->limbs[i], words ^ sign_bits,
                                                  (__m512i)load(&tables.limbs[i][place]));
        }
        if (pass == FD_PASS_FULL) {
            const __m512bh values =
                (__m512bh)_mm512_permutexvar_epi16((__m512i)load(&tables.sources[place]), words);
            open->sketch[0] =
                _mm512_dpbf16_ps(open->sketch[0], values, (__m512bh)load(&tables.signs[place]));
            open->squares[0] = _mm512_dpbf16_ps(open->squares[0], values, values);
            pairs->largest = _mm512_max_epu16(pairs->largest, words & ~sign_bits);
        }
    }
    pairs->keys += tables.keys_before[end / PAIR] - tables.keys_before[first / PAIR];
}

FD_SPECIALISED void close_pairs(accumulators *sums, pair_sums *pairs, uint64_t block, fd_sums *out,
                                fd_pass pass) {
    sums->open.digest = (u64s){pairs->keys << 15};
    pairs->keys = 0;
    UNROLLED for (int i = 0; i < FD_LIMBS; i++) {
        const __m512i weight = _mm512_set1_epi32(1 << (i * FD_LIMB_BITS));
        const __m512i odd_lanes = _mm512_srli_epi64(pairs->limbs[i], 32);
        sums->open.digest += (u64s)_mm512_mul_epi32(pairs->limbs[i], weight) +
                             (u64s)_mm512_mul_epi32(odd_lanes, weight);
        pairs->limbs[i] = _mm512_setzero_si512();
    }
    close_block(sums, block, out, pass);
    open_block(&sums->open);
}

FD_SPECIALISED void add_paired_runs(fd_sums *out, fd_runs runs, fd_pass pass) {
    const bool is_stream = should_prefetch(runs.length * sizeof(uint16_t), pass);
    accumulators sums = {0};
    pair_sums pairs = {0};
    uint64_t block = runs.index / FD_BLOCK;
    open_block(&sums.open);
    for (size_t run = 0; run < runs.count; run++) {
        const uint8_t *data = runs.data + (ptrdiff_t)run * runs.stride;
        uint64_t index = runs.index + run * runs.index_stride;
        for (size_t left = runs.length; left > 0;) {
            if (index / FD_BLOCK != block) {
                close_pairs(&sums, &pairs, block, out, pass);
                block = index / FD_BLOCK;
            }
            const size_t place = index % FD_BLOCK;
            const size_t count = left < FD_BLOCK - place ? left : FD_BLOCK - place;
            add_pairs(&sums.open, &pairs, data, place, place + count, is_stream, pass);
            data += count * sizeof(uint16_t);
            index += count;
            left -= count;
        }
    }
    close_pairs(&sums, &pairs, block, out, pass);
    const u32s largest = (u32s)pairs.largest;
    sums.largest[0] =
        (f32s)_mm512_max_epu32((__m512i)(largest << 16), (__m512i)(largest >> 16 << 16));
    hand_over(&sums, out, pass);
}

__attribute__((noinline)) static void add_pairs_and_rest(fd_sums *out, const fd_runs *runs,
                                                         fd_dtype dtype, fd_pass pass) {
    fd_runs paired = *runs;
    paired.length -= runs->length % PAIR;
    if (pass == FD_PASS_FULL) {
        add_paired_runs(out, paired, FD_PASS_FULL);
    } else {
        add_paired_runs(out, paired, FD_PASS_DIGEST);
    }
    if (paired.length < runs->length) {
        fd_runs rest = *runs;
        fd_skip_numbers(&rest, paired.length, sizeof(uint16_t));
        fd_avx512_kernels.add_runs(out, &rest, dtype, pass);
    }
}

static void add_runs(fd_sums *out, const fd_runs *runs, fd_dtype dtype, fd_pass pass) {
    const bool suits_dtype = pass == FD_PASS_DIGEST ? fd_dtypes[dtype].size == 2
                                                    : pass == FD_PASS_FULL && dtype == FD_BFLOAT16;
    if (suits_dtype && (runs->index | runs->index_stride) % PAIR == 0 &&
        runs->length >= SHORTEST_RUN && runs->length * runs->count >= FEWEST_NUMBERS) {
        add_pairs_and_rest(out, runs, dtype, pass);
    } else {
        fd_avx512_kernels.add_runs(out, runs, dtype, pass);
    }
}

static void fill_constants(size_t place) {
    enum { BFLOAT16_ONE = 0x3f80, BFLOAT16_MINUS_ONE = 0xbf80 };
    int16_t limbs[FD_LIMBS];
    fd_cut_key(fd_tables.keys[place], limbs);
    for (int i = 0; i < FD_LIMBS; i++) {
        tables.limbs[i][place] = limbs[i];
    }

    const size_t group = place % PAIR / FD_GROUP;
    const size_t slot = place - place % PAIR + place % FD_GROUP * 2 + group;
    tables.sources[slot] = (uint16_t)(group * FD_GROUP + fd_tables.sources[place] % FD_GROUP);
    tables.signs[slot] = fd_tables.signs[place] < 0 ? BFLOAT16_MINUS_ONE : BFLOAT16_ONE;
}

const fd_kernels *fd_start_avx512_dot_kernels(void) {
    static fd_kernels kernels;
    uint64_t key_sum = 0;
    for (size_t place = 0; place < FD_BLOCK; place++) {
        fill_constants(place);
        key_sum += fd_tables.keys[place];
        tables.keys_before[place / PAIR + 1] = key_sum;
    }
    kernels = fd_avx512_kernels;
    kernels.add_runs = add_runs;
    return &kernels;
}
