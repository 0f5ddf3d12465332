/* Long runs of float32 and bfloat16 with AVX2, a few blocks side by side.
 *
 * With vectors this narrow, loading keys takes as long as using them, so the blocks share each
 * load. They lie far apart, since a core reads several places in memory faster than one. */
#ifndef FD_FINGERPRINT_AVX2_BLOCKS_H
#define FD_FINGERPRINT_AVX2_BLOCKS_H

#include "fingerprint/vector_sums.h"

enum { MOST_STREAMS = 4, AHEAD_BYTES = 2048 };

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

/* Makes the compiler finish a sum here. It would put that off, and run out of registers. */
#define SETTLE(sum) __asm__ volatile("" : "+v"(sum))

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
            SETTLE(open->digest);
            if (pass == FD_PASS_FULL) {
                const size_t slot = place + part * WIDTH;
                open->sketch[part] =
                    multiply_add(permute((f32s)words, load(&fd_tables.sources[slot])),
                                 (f32s)load(&fd_tables.signs[slot]), open->sketch[part]);
                all->squares[i] = multiply_add((f32s)words, (f32s)words, all->squares[i]);
                all->largest = keep_largest(all->largest, (f32s)words);
                SETTLE(open->sketch[part]);
                SETTLE(all->squares[i]);
                SETTLE(all->largest);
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
            SETTLE(all->limbs[i][limb]);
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
            SETTLE(*sketch);
            SETTLE(all->squares[part]);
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

FD_SPECIALISED void sum_blocks(streams *out, size_t count, fd_pass pass, size_t size) {
    streams all = {.data = out->data,
                   .stride = out->stride,
                   .squares = {(f32s){0} + FLT_MIN, (f32s){0} + FLT_MIN}};
    for (size_t line = 0; line < FD_BLOCK; line += FD_CACHE_LINE / size) {
        UNROLLED for (size_t i = 0; i < count; i++) {
            prefetch(all.data + i * all.stride + line * size, AHEAD_BYTES);
        }
        if (size == 4) {
            add_words(&all, count, line, pass);
        } else {
            add_halves(&all, count, line, pass);
            add_halves(&all, count, line + FD_GROUP, pass);
        }
    }
    const u32s both = (u32s)all.largest;
    out->largest =
        size == 2 ? keep_largest((f32s)(both << 16), (f32s)(both >> 16 << 16)) : all.largest;
    out->squares[0] = all.squares[0] + all.squares[1];
    UNROLLED for (size_t i = 0; i < count; i++) {
        out->open[i].digest = size == 2 ? join_limbs(all.limbs[i]) : all.open[i].digest;
        UNROLLED for (size_t part = 0; pass == FD_PASS_FULL && part < PARTS; part++) {
            out->open[i].sketch[part] = all.open[i].sketch[part];
            out->open[i].squares[part] = (f32s){0};
        }
    }
}

/* Each has all the registers to itself, and takes as many blocks as they hold the sums of. */
#define DEFINE_SUMMER(name, count, pass, size) \
    __attribute__((noinline)) static void name(streams *all) { sum_blocks(all, count, pass, size); }

DEFINE_SUMMER(digest_words, MOST_STREAMS, FD_PASS_DIGEST, 4)
DEFINE_SUMMER(digest_halves, 2, FD_PASS_DIGEST, 2)
DEFINE_SUMMER(sum_float32, 2, FD_PASS_FULL, 4)
DEFINE_SUMMER(sum_bfloat16, 2, FD_PASS_FULL, 2)

/* Returns how many numbers it has added, from the start of a run that begins a block. */
FD_SPECIALISED size_t add_blocks(fd_sums *out, const fd_runs *run, fd_pass pass, size_t size) {
    void (*const sum)(streams *) = pass == FD_PASS_DIGEST
                                       ? (size == 4 ? digest_words : digest_halves)
                                       : (size == 4 ? sum_float32 : sum_bfloat16);
    const size_t count = sum == digest_words ? MOST_STREAMS : 2;
    const size_t blocks = run->length / FD_BLOCK / count;
    accumulators sums = {0};
    streams all;
    all.stride = blocks * FD_BLOCK * size;
    for (size_t block = 0; block < blocks; block++) {
        all.data = run->data + block * FD_BLOCK * size;
        sum(&all);
        sums.largest[0] = keep_largest(sums.largest[0], all.largest);
        sums.recent.squares[0] += all.squares[0];
        for (size_t i = 0; i < count; i++) {
            sums.open = all.open[i];
            close_block(&sums, run->index / FD_BLOCK + i * blocks + block, out, pass);
        }
    }
    hand_over(&sums, out, pass);
    return blocks * count * FD_BLOCK;
}

__attribute__((noinline)) static void add_long_run(fd_sums *out, fd_runs rest, fd_dtype dtype,
                                                   fd_pass pass) {
    const size_t size = fd_dtypes[dtype].size;
    fd_runs head = rest;
    head.length = -rest.index % FD_BLOCK;
    if (head.length > 0) {
        add_runs(out, &head, dtype, pass);
    }
    fd_skip_numbers(&rest, head.length, size);
    fd_skip_numbers(&rest,
                    pass == FD_PASS_FULL ? add_blocks(out, &rest, FD_PASS_FULL, size)
                                         : add_blocks(out, &rest, FD_PASS_DIGEST, size),
                    size);
    if (rest.length > 0) {
        add_runs(out, &rest, dtype, pass);
    }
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
        const fd_runs run = {runs->data + (ptrdiff_t)number * runs->stride,
                             runs->index + number * runs->index_stride,
                             runs->length,
                             1,
                             0,
                             0};
        add_long_run(out, run, dtype, pass);
    }
}

#endif
