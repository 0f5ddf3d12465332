/* Sums a broadcast view without reading each repeat, to the same result as if it were stored.
 *
 * An axis of stride 0 repeats the pattern that the axes inside it span. Keys repeat too, with each
 * block, so blocks a whole period apart hold the same numbers under the same keys, and differ only
 * in their block's random bits. A row of 768 numbers, repeated, has a period of 3 blocks. So each
 * block of the first period is summed, its bits are taken out of the sums, and those of all its
 * like are put in. That costs a few instructions for a block, in place of 1,024 numbers. */
#include <stdalign.h>
#include <string.h>

#include "fingerprint/keys.h"
#include "fingerprint/walk.h"

/* One pattern with all its repeats. Their numbers have consecutive indices. */
typedef struct stretch {
    const fd_element_order *layout;
    fd_detail detail;
    int axis;         /* along which it repeats */
    uint64_t pattern; /* in numbers */
    const uint8_t *data;
    uint64_t index;
} stretch;

static uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }

/* In blocks. */
static uint64_t period_of(uint64_t pattern) {
    return pattern / smaller(pattern & -pattern, FD_BLOCK);
}

/* Of gathering a block, roughly, in blocks that are read in place. */
static uint64_t gathering_cost(uint64_t pattern) { return 4 + smaller(pattern, FD_BLOCK) / 32; }

int fd_repeating_axis(const fd_element_order *layout) {
    int best = -1;
    uint64_t best_gain = 0;
    uint64_t pattern = 1;
    for (int i = 0; i < layout->axis_count && layout->axes[i].index_stride == pattern; i++) {
        const uint64_t numbers = pattern * layout->axes[i].length;
        /* The two ragged ends are gathered too. */
        const uint64_t gain =
            numbers / FD_BLOCK / (period_of(pattern) + 2) / gathering_cost(pattern);
        if (layout->axes[i].stride == 0 && gain > best_gain) {
            best = i;
            best_gain = gain;
        }
        pattern = numbers;
    }
    return best;
}

/* Sums the `count` numbers from `index` on, which lie in one block. */
static void sum_gathered(const stretch *repeated, uint64_t index, size_t count, fd_sums *sums) {
    const fd_element_order *layout = repeated->layout;
    const size_t size = layout->size;
    alignas(FD_CACHE_LINE) uint8_t buffer[FD_BLOCK * sizeof(uint64_t)];
    size_t done = 0;
    do {
        const uint8_t *from = repeated->data;
        uint64_t rest = index - repeated->index + done;
        for (int i = 0; i < repeated->axis; i++) {
            from += (ptrdiff_t)(rest % layout->axes[i].length) * layout->axes[i].stride;
            rest /= layout->axes[i].length;
        }
        memcpy(buffer + done * size, from, size);
        done++;
    } while (done < count && done < repeated->pattern);
    for (; done < count; done *= 2) {
        memcpy(buffer + done * size, buffer, smaller(done, count - done) * size);
    }
    fd_sum_run(layout, buffer, index, count, repeated->detail, sums);
}

/* Modulo 2^64, by Newton's method: each round doubles the 3 bits that are right at first. */
static uint64_t inverse_of(uint64_t odd) {
    uint64_t inverse = odd;
    for (int round = 0; round < 5; round++) {
        inverse *= 2 - odd * inverse;
    }
    return inverse;
}

/* For each shuffle and lane, how many blocks enter it as they are, less those that are negated. */
typedef int32_t sign_counts[FD_SKETCH_LANES][FD_SKETCH_LANES];

static void count_signs(sign_counts counts, uint64_t block_bits) {
    static const uint32_t lane_bits[FD_SKETCH_LANES] = {0x1,    0x2,    0x4,    0x8,   0x10,  0x20,
                                                        0x40,   0x80,   0x100,  0x200, 0x400, 0x800,
                                                        0x1000, 0x2000, 0x4000, 0x8000};
    int32_t *row = counts[fd_lane_shuffle(block_bits)];
    const uint32_t signs = fd_block_signs(block_bits);
    for (int lane = 0; lane < FD_SKETCH_LANES; lane++) {
        row[lane] += signs & lane_bits[lane] ? -1 : 1;
    }
}

/* Adds block `first`, and each that follows by a whole period and lies before block `end`. */
static void add_like_blocks(const stretch *repeated, uint64_t first, uint64_t end, fd_sums *sums) {
    const uint64_t period = period_of(repeated->pattern);
    uint64_t multipliers = 0;
    uint64_t count = 0;
    sign_counts counts = {{0}};
    for (uint64_t block = first; block < end; block += period, count++) {
        const uint64_t bits = fd_block_bits(block);
        multipliers += fd_block_multiplier(bits);
        if (repeated->detail == FD_FULL) {
            count_signs(counts, bits);
        }
    }
    fd_sums block;
    sum_gathered(repeated, first * FD_BLOCK, FD_BLOCK, &block);
    const uint64_t bits = fd_block_bits(first);
    fd_sums all = {.digest = block.digest * inverse_of(fd_block_multiplier(bits)) * multipliers,
                   .squares = block.squares * (double)count,
                   .max_abs = block.max_abs,
                   .flags = block.flags};
    for (uint32_t lane = 0; repeated->detail == FD_FULL && lane < FD_SKETCH_LANES; lane++) {
        const double sum =
            fd_block_signs(bits) >> lane & 1 ? -block.sketch[lane] : block.sketch[lane];
        for (uint32_t shuffle = 0; shuffle < FD_SKETCH_LANES; shuffle++) {
            const uint32_t target = lane ^ fd_lane_shuffle(bits) ^ shuffle;
            all.sketch[target] += sum * counts[shuffle][target];
        }
    }
    fd_add_sums(sums, &all);
}

static void add_stretch(const stretch *repeated, fd_sums *sums) {
    const uint64_t end =
        repeated->index + repeated->pattern * repeated->layout->axes[repeated->axis].length;
    const uint64_t first_block = (repeated->index + FD_BLOCK - 1) / FD_BLOCK;
    const uint64_t end_block = end / FD_BLOCK;
    fd_sums ragged;
    sum_gathered(repeated, repeated->index, first_block * FD_BLOCK - repeated->index, &ragged);
    fd_add_sums(sums, &ragged);
    for (uint64_t block = 0; block < period_of(repeated->pattern); block++) {
        add_like_blocks(repeated, first_block + block, end_block, sums);
    }
    sum_gathered(repeated, end_block * FD_BLOCK, end % FD_BLOCK, &ragged);
    fd_add_sums(sums, &ragged);
}

/* Adds the stretches that axes up to `axis` span. */
static void add_stretches(stretch repeated, int axis, fd_sums *sums) {
    if (axis == repeated.axis) {
        add_stretch(&repeated, sums);
        return;
    }
    const fd_axis along = repeated.layout->axes[axis];
    const stretch first = repeated;
    for (size_t i = 0; i < along.length; i++) {
        repeated.data = first.data + (ptrdiff_t)i * along.stride;
        repeated.index = first.index + i * along.index_stride;
        add_stretches(repeated, axis - 1, sums);
    }
}

void fd_sum_repeats(const fd_element_order *layout, int axis, fd_detail detail, fd_sums *sums) {
    *sums = (fd_sums){0};
    const uint64_t pattern = layout->axes[axis].index_stride;
    add_stretches((stretch){layout, detail, axis, pattern, layout->data, layout->index},
                  layout->axis_count - 1, sums);
}
