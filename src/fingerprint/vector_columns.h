/* Digests a transposed matrix in memory order, by transposing the keys instead of the data.
 *
 * Columns start a multiple of 16 apart in logical index, so their places in a block repeat within
 * 64 columns, and one small tile of keys serves a whole band of 16 rows. Each column sums its own
 * products, and takes the block's multiplier when a band ends its block. */
#ifndef FD_FINGERPRINT_VECTOR_COLUMNS_H
#define FD_FINGERPRINT_VECTOR_COLUMNS_H

#include "fingerprint/vector_transpose.h"

enum { BAND_ROWS = FD_GROUP, LONGEST_PERIOD = FD_BLOCK / FD_GROUP, STRIP_COLUMNS = 1024 };

typedef struct strip {
    alignas(FD_CACHE_LINE) uint32_t keys[BAND_ROWS * LONGEST_PERIOD];
    uint64_t sums[2][STRIP_COLUMNS / 2]; /* of the even columns, and of the odd ones */
    fd_matrix matrix;
    uint64_t index_stride;
    size_t period; /* of the keys, in columns: a power of two, and at least a cache line of data */
} strip;

static void turn_keys(strip *state, uint64_t band_index) {
    alignas(FD_CACHE_LINE) uint32_t keys[LONGEST_PERIOD][BAND_ROWS];
    for (size_t column = 0; column < state->period; column++) {
        const size_t place = (band_index + column * state->index_stride) % FD_BLOCK;
        UNROLLED for (size_t i = 0; i < BAND_ROWS; i += WIDTH) {
            store(&keys[column][i], load(&fd_tables.keys[place + i]));
        }
    }
    const fd_matrix by_column = {(const uint8_t *)keys, state->period, BAND_ROWS, sizeof keys[0],
                                 false};
    transpose((uint8_t *)state->keys, &by_column, sizeof keys[0][0]);
}

FD_SPECIALISED void add_band(strip *state, const uint8_t *band, size_t size) {
    const size_t vectors = FD_CACHE_LINE / size / WIDTH;
    const size_t period = state->period;
    const fd_matrix matrix = state->matrix;
    /* The next band is asked for in memory order, which is twice as fast as by columns. */
    size_t ahead_row = BAND_ROWS * (size_t)matrix.stride;
    size_t ahead = 0;
    for (size_t column = 0; column < matrix.columns; column += vectors * WIDTH) {
        u64s even[2 * PARTS] = {0};
        u64s odd[2 * PARTS] = {0};
        const uint32_t *keys = &state->keys[column & (period - 1)];
#pragma GCC unroll 2
        for (size_t row = 0; row < BAND_ROWS; row++, keys += period) {
            const uint8_t *line = band + (ptrdiff_t)row * matrix.stride + column * size;
            prefetch(band, ahead_row + ahead);
            ahead += FD_CACHE_LINE;
            if (ahead == matrix.columns * size) {
                ahead = 0;
                ahead_row += (size_t)matrix.stride;
            }
            UNROLLED for (size_t i = 0; i < vectors; i++) {
                const uint8_t *from = line + i * WIDTH * size;
                const u64s words = (u64s)(size == 4 ? load_once(from) : load_widened(from, size));
                even[i] += multiply_low(words, (u64s)load(keys + i * WIDTH));
                odd[i] += multiply_low(words >> 32, load_odd_words(keys + i * WIDTH));
            }
        }
        UNROLLED for (size_t i = 0; i < vectors; i++) {
            const size_t pair = (column + i * WIDTH) / 2;
            store(&state->sums[0][pair], (u32s)((u64s)load(&state->sums[0][pair]) + even[i]));
            store(&state->sums[1][pair], (u32s)((u64s)load(&state->sums[1][pair]) + odd[i]));
        }
    }
}

/* Takes the sums of the columns whose block ends with this band, or of them all. */
static uint64_t close_columns(strip *state, uint64_t band_index, bool is_last_band) {
    const size_t period = state->period;
    const size_t columns = state->matrix.columns;
    const uint64_t index_stride = state->index_stride;
    uint64_t digest = 0;
    for (size_t first = 0; first < period; first++) {
        if (!is_last_band && (band_index + first * index_stride + BAND_ROWS) % FD_BLOCK != 0) {
            continue;
        }
        for (size_t column = first; column < columns; column += period) {
            const uint64_t block = (band_index + column * index_stride) / FD_BLOCK;
            uint64_t *sum = &state->sums[column % 2][column / 2];
            digest += *sum * fd_block_multiplier(fd_block_bits(block));
            *sum = 0;
        }
    }
    return digest;
}

static uint64_t digest_strip(strip *state, uint64_t index, size_t size) {
    uint64_t digest = 0;
    for (size_t parity = 0; parity < 2; parity++) {
        memset(state->sums[parity], 0, state->matrix.columns / 2 * sizeof(uint64_t));
    }
    for (size_t row = 0; row < state->matrix.rows; row += BAND_ROWS) {
        const uint8_t *band = state->matrix.data + (ptrdiff_t)row * state->matrix.stride;
        turn_keys(state, index + row);
        if (size == 2) {
            add_band(state, band, 2);
        } else {
            add_band(state, band, 4);
        }
        digest += close_columns(state, index + row, row + BAND_ROWS == state->matrix.rows);
    }
    return digest;
}

static uint64_t digest_columns(const fd_matrix *matrix, uint64_t index, uint64_t index_stride,
                               size_t size) {
    const size_t period = (size_t)FD_BLOCK >> __builtin_ctzll(index_stride | FD_BLOCK);
    strip state;
    state.matrix = *matrix;
    state.index_stride = index_stride;
    state.period = period * size > FD_CACHE_LINE ? period : FD_CACHE_LINE / size;
    uint64_t digest = 0;
    for (size_t column = 0; column < matrix->columns; column += STRIP_COLUMNS) {
        const size_t left = matrix->columns - column;
        state.matrix.data = matrix->data + column * size;
        state.matrix.columns = left < STRIP_COLUMNS ? left : STRIP_COLUMNS;
        digest += digest_strip(&state, index + column * index_stride, size);
    }
    return digest;
}

#endif
