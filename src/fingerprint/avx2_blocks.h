/* Long runs of float32 and bfloat16 with AVX2, a few blocks side by side.
 *
 * With vectors this narrow, loading keys takes as long as using them, so the blocks share each
 * load. They lie far apart, since a core reads several places in memory faster than one. */
#ifndef FD_FINGERPRINT_AVX2_BLOCKS_H
#define FD_FINGERPRINT_AVX2_BLOCKS_H

#include "fingerprint/vector_sums.h"

enum { MOST_STREAMS = 4, AHEAD_BYTES = 1024 };

/* For 16-bit numbers. Their dot product is signed, so each is lowered by 2^15, and `lowered` puts
 * that back. */
static struct {
    alignas(VECTOR_BYTES) int16_t limbs[FD_BLOCK / FD_GROUP][FD_LIMBS][FD_GROUP];
    uint8_t widenings[FD_GROUP][VECTOR_BYTES]; /* for each lane shuffle, as vpshufb takes it */
    uint64_t lowered;
} halves;

typedef struct streams {
    const uint8_t *data;
    size_t stride; /* in bytes */
    level open[MOST_STREAMS];
    __m256i limbs[MOST_STREAMS][FD_LIMBS];
    f32s squares[2];
    f32s largest;
} streams;

static void fill_halves(void) {
    for (size_t place = 0; place < FD_BLOCK; place++) {
        int16_t limbs[FD_LIMBS];
        fd_cut_key(fd_tables.keys[place], limbs);
        for (int i = 0; i < FD_LIMBS; i++) {
            halves.limbs[place / FD_GROUP][i][place % FD_GROUP] = limbs[i];
        }
        halves.lowered += (uint64_t)fd_tables.keys[place] << 15;
    }
    memset(halves.widenings, 0x80, sizeof halves.widenings);
    for (size_t shuffle = 0; shuffle < FD_GROUP; shuffle++) {
        for (size_t lane = 0; lane < WIDTH; lane++) {
            halves.widenings[shuffle][4 * lane + 2] = (uint8_t)((lane ^ shuffle) % WIDTH * 2);
            halves.widenings[shuffle][4 * lane + 3] = (uint8_t)((lane ^ shuffle) % WIDTH * 2 + 1);
        }
    }
}

FD_SPECIALISED void add_words(streams *all, size_t count, size_t place, fd_pass pass) {
    const size_t swap = pass == FD_PASS_FULL ? fd_tables.sources[place] & WIDTH : 0;
    UNROLLED for (size_t part = 0; part < PARTS; part++) {
        const size_t from = place + (part * WIDTH ^ swap);
        const u64s even_keys = (u64s)load_once(&fd_tables.keys[from]);
        const u64s odd_keys = load_odd_words(&fd_tables.keys[from]);
        UNROLLED for (size_t i = 0; i < count; i++) {
            level *open = &all->open[i];
            const u32s words = load_once(all->data + i * all->stride + from * sizeof(float));
            open->digest +=
                multiply_low((u64s)words, even_keys) + multiply_low((u64s)words >> 32, odd_keys);
            if (pass == FD_PASS_FULL) {
                const size_t slot = place + part * WIDTH;
                open->sketch[part] =
                    multiply_add(permute((f32s)words, load(&fd_tables.sources[slot])),
                                 (f32s)load(&fd_tables.signs[slot]), open->sketch[part]);
                all->squares[i] = multiply_add((f32s)words, (f32s)words, all->squares[i]);
                all->largest = keep_largest(all->largest, (f32s)words);
            }
        }
    }
}

FD_SPECIALISED void add_halves(streams *all, size_t count, size_t place, fd_pass pass) {
    const __m256i sign_bits = _mm256_set1_epi16(INT16_MIN);
    const size_t shuffle = fd_tables.sources[place] % FD_GROUP;
    UNROLLED for (size_t i = 0; i < count; i++) {
        const uint8_t *group = all->data + i * all->stride + place * sizeof(uint16_t);
        const __m256i words = (__m256i)load_once(group);
        UNROLLED for (int limb = 0; limb < FD_LIMBS; limb++) {
            const __m256i keys = (__m256i)load(halves.limbs[place / FD_GROUP][limb]);
            all->limbs[i][limb] =
                _mm256_add_epi32(all->limbs[i][limb], _mm256_madd_epi16(words ^ sign_bits, keys));
        }
        UNROLLED for (size_t part = 0; pass == FD_PASS_FULL && part < PARTS; part++) {
            const __m128i half = _mm_loadu_si128(
                (const void *)(group + (part * WIDTH ^ (shuffle & WIDTH)) * sizeof(uint16_t)));
            const f32s values = (f32s)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(half),
                                                          (__m256i)load(halves.widenings[shuffle]));
            f32s *sketch = &all->open[i].sketch[part];
            *sketch =
                multiply_add(values, (f32s)load(&fd_tables.signs[place + part * WIDTH]), *sketch);
            all->squares[part] = multiply_add(values, values, all->squares[part]);
        }
        if (pass == FD_PASS_FULL) {
            all->largest = (f32s)_mm256_max_epu16((__m256i)all->largest, words & ~sign_bits);
        }
    }
}

FD_SPECIALISED u64s join_limbs(const __m256i limbs[FD_LIMBS]) {
    u64s digest = {halves.lowered};
    UNROLLED for (int i = 0; i < FD_LIMBS; i++) {
        const __m256i weight = _mm256_set1_epi32(1 << (i * FD_LIMB_BITS));
        digest += (u64s)_mm256_mul_epi32(limbs[i], weight) +
                  (u64s)_mm256_mul_epi32(_mm256_srli_epi64(limbs[i], 32), weight);
    }
    return digest;
}

/* Adds `count` streams of `blocks` each, which follow one another from `run`'s start. */
FD_SPECIALISED void add_streams(fd_sums *out, const fd_runs *run, size_t blocks, size_t count,
                                fd_pass pass, size_t size) {
    accumulators sums = {0};
    for (size_t block = 0; block < blocks; block++) {
        streams all = {.data = run->data + block * FD_BLOCK * size,
                       .stride = blocks * FD_BLOCK * size,
                       .squares = {(f32s){0} + FLT_MIN, (f32s){0} + FLT_MIN}};
        for (size_t line = 0; line < FD_BLOCK; line += FD_CACHE_LINE / size) {
            UNROLLED for (size_t i = 0; i < count; i++) {
                prefetch(all.data + i * all.stride + line * size, AHEAD_BYTES);
            }
            UNROLLED for (size_t part = 0; part < FD_CACHE_LINE / size; part += FD_GROUP) {
                if (size == 4) {
                    add_words(&all, count, line + part, pass);
                } else {
                    add_halves(&all, count, line + part, pass);
                }
            }
        }
        if (size == 2) {
            const u32s both = (u32s)all.largest;
            all.largest = keep_largest((f32s)(both << 16), (f32s)(both >> 16 << 16));
        }
        sums.largest[0] = keep_largest(sums.largest[0], all.largest);
        sums.recent.squares[0] += all.squares[0] + all.squares[1];
        UNROLLED for (size_t i = 0; i < count; i++) {
            sums.open = all.open[i];
            sums.open.digest = size == 2 ? join_limbs(all.limbs[i]) : sums.open.digest;
            close_block(&sums, run->index / FD_BLOCK + i * blocks + block, out, pass);
        }
    }
    hand_over(&sums, out, pass);
}

/* Returns how many numbers it has added, from the start of a run that begins a block. */
__attribute__((noinline)) static size_t add_blocks(fd_sums *out, const fd_runs *run, fd_pass pass,
                                                   size_t size) {
    /* As many as the registers hold the sums of. */
    const size_t count = pass == FD_PASS_DIGEST && size == 4 ? MOST_STREAMS : 2;
    const size_t blocks = run->length / FD_BLOCK / count;
    if (count == MOST_STREAMS) {
        add_streams(out, run, blocks, MOST_STREAMS, FD_PASS_DIGEST, 4);
    } else if (size == 4) {
        add_streams(out, run, blocks, 2, FD_PASS_FULL, 4);
    } else if (pass == FD_PASS_DIGEST) {
        add_streams(out, run, blocks, 2, FD_PASS_DIGEST, 2);
    } else {
        add_streams(out, run, blocks, 2, FD_PASS_FULL, 2);
    }
    return blocks * count * FD_BLOCK;
}

static void add_runs_in_blocks(fd_sums *out, const fd_runs *runs, fd_dtype dtype, fd_pass pass) {
    const size_t size = fd_dtypes[dtype].size;
    const bool suits_dtype =
        pass == FD_PASS_DIGEST
            ? size == 2 || size == 4
            : pass == FD_PASS_FULL && (dtype == FD_FLOAT32 || dtype == FD_BFLOAT16);
    if (runs->length < (size_t)2 * FD_BLOCK || !suits_dtype) {
        add_runs(out, runs, dtype, pass);
        return;
    }
    for (size_t number = 0; number < runs->count; number++) {
        fd_runs rest = {runs->data + (ptrdiff_t)number * runs->stride,
                        runs->index + number * runs->index_stride,
                        runs->length,
                        1,
                        0,
                        0};
        fd_runs head = rest;
        head.length = -rest.index % FD_BLOCK;
        if (head.length > 0) {
            add_runs(out, &head, dtype, pass);
        }
        fd_skip_numbers(&rest, head.length, size);
        fd_skip_numbers(&rest, add_blocks(out, &rest, pass, size), size);
        if (rest.length > 0) {
            add_runs(out, &rest, dtype, pass);
        }
    }
}

#endif
