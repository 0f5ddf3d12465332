/* The vector kernels keep their sums at three levels.
 *
 * The open block's stay in registers, for as many runs as fall in that block. Closing it applies
 * the block's multiplier, lane shuffle and signs, and adds it to those of the recent blocks. Every
 * few blocks, these move to doubles: a float that took more terms would round away the differences
 * that the sketch is meant to measure. */
#ifndef FD_FINGERPRINT_VECTOR_BLOCKS_H
#define FD_FINGERPRINT_VECTOR_BLOCKS_H

#include <float.h>

#include "fingerprint/vector_types.h"

enum { RECENT_BLOCKS = 16 };

typedef struct level {
    u64s digest;
    f32s sketch[PARTS];
    f32s squares[PARTS];
} level;

typedef struct accumulators {
    level open;
    level recent;
    int recent_count;
    f32s largest[PARTS];
    f64s wide_squares;
    i32s nans;
    i32s infinities;
} accumulators;

static const uint32_t LANE_NUMBERS[FD_GROUP] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                8, 9, 10, 11, 12, 13, 14, 15};

FD_SPECIALISED void open_block(level *open) {
    open->digest = (u64s){0};
    UNROLLED for (size_t part = 0; part < PARTS; part++) {
        open->sketch[part] = (f32s){0};
        /* From 0, tiny squares would sum to subnormals, which are very slow on some CPUs. */
        open->squares[part] = (f32s){0} + FLT_MIN;
    }
}

FD_SPECIALISED void move_recent_to_doubles(accumulators *sums, fd_sums *out) {
    UNROLLED for (size_t part = 0; part < PARTS; part++) {
        UNROLLED for (int half = 0; half < 2; half++) {
            double *lanes = &out->sketch[part * WIDTH + (size_t)half * WIDTH / 2];
            store(lanes,
                  (u32s)((f64s)load(lanes) + half_as_doubles(sums->recent.sketch[part], half)));
            sums->wide_squares += half_as_doubles(sums->recent.squares[part], half);
        }
        sums->recent.sketch[part] = (f32s){0};
        sums->recent.squares[part] = (f32s){0};
    }
    sums->recent_count = 0;
}

FD_SPECIALISED void close_block(accumulators *sums, uint64_t block, fd_sums *out, fd_pass pass) {
    const uint64_t bits = fd_block_bits(block);
    sums->recent.digest += sums->open.digest * fd_block_multiplier(bits);
    if (pass != FD_PASS_FULL) {
        return;
    }
    const uint32_t shuffle = fd_lane_shuffle(bits);
    f32s sketch[PARTS]; /* indexing the original would push it out of its registers */
    UNROLLED for (size_t part = 0; part < PARTS; part++) { sketch[part] = sums->open.sketch[part]; }
    UNROLLED for (size_t part = 0; part < PARTS; part++) {
        const u32s lanes = load(&LANE_NUMBERS[part * WIDTH]);
        const f32s shuffled = permute(sketch[part ^ shuffle / WIDTH], lanes ^ shuffle);
        const u32s signs = ((u32s){0} + fd_block_signs(bits)) << (31 - lanes) & SIGN_BIT;
        sums->recent.sketch[part] += (f32s)((u32s)shuffled ^ signs);
        sums->recent.squares[part] += sums->open.squares[part];
    }
    if (++sums->recent_count == RECENT_BLOCKS) {
        move_recent_to_doubles(sums, out);
    }
}

FD_SPECIALISED void hand_over(accumulators *sums, fd_sums *out, fd_pass pass) {
    out->digest += sum_of_integers(sums->recent.digest);
    if (pass == FD_PASS_DIGEST) {
        return;
    }
    if (pass == FD_PASS_FULL) {
        move_recent_to_doubles(sums, out);
    } else {
        out->flags |= sum_of_integers((u64s)((u32s)sums->nans >> 31)) != 0 ? FD_HAS_NAN : 0;
        out->flags |= sum_of_integers((u64s)((u32s)sums->infinities >> 31)) != 0 ? FD_HAS_INF : 0;
    }
    f32s largest = sums->largest[0];
    UNROLLED for (size_t part = 1; part < PARTS; part++) {
        largest = keep_largest(largest, sums->largest[part]);
    }
    const float max_abs = largest_lane(largest);
    out->max_abs = max_abs > out->max_abs ? max_abs : out->max_abs;
    out->squares += sum_of_doubles(sums->wide_squares);
}

#endif
