/* The whole fingerprint of a transposed matrix, in memory order, where each column starts a block.
 *
 * All numbers of a row then have one place in their blocks, and so one key, sign and lane. The rows
 * of one lane are summed for every column at once, and no number is moved. */
#ifndef FD_FINGERPRINT_VECTOR_LANES_H
#define FD_FINGERPRINT_VECTOR_LANES_H

#include <float.h>

#include "fingerprint/vector_values.h"

/* As many rows as the registers hold the keys and signs of. */
enum { ROWS_AT_ONCE = 4, LANE_COLUMNS = 1024, GROUPS = FD_BLOCK / FD_GROUP };

/* The sums of one block in each of a strip of columns. */
typedef struct lane_strip {
    alignas(FD_CACHE_LINE) float lane[LANE_COLUMNS];
    uint64_t digests[2][LANE_COLUMNS / 2]; /* of the even columns, and of the odd ones */
    uint64_t block_bits[LANE_COLUMNS];
    f32s largest;
    fd_matrix matrix;
} lane_strip;

/* The place of the number that this group sends to this lane. */
static size_t place_in_lane(size_t group, size_t lane) {
    return group * FD_GROUP + fd_tables.sources[group * FD_GROUP + lane] % FD_GROUP;
}

/* Adds the rows of a few groups, and returns the sum of their squares. */
FD_SPECIALISED double add_rows(lane_strip *state, size_t turn, fd_dtype dtype, size_t size) {
    const fd_matrix matrix = state->matrix;
    const uint8_t *rows[ROWS_AT_ONCE];
    ptrdiff_t ahead[ROWS_AT_ONCE];
    u64s keys[ROWS_AT_ONCE];
    f32s signs[ROWS_AT_ONCE];
    UNROLLED for (size_t i = 0; i < ROWS_AT_ONCE; i++) {
        const size_t next = turn + ROWS_AT_ONCE + i;
        const size_t place = place_in_lane((turn + i) % GROUPS, turn / GROUPS);
        const size_t next_place = place_in_lane(next % GROUPS, next / GROUPS % FD_GROUP);
        rows[i] = matrix.data + (ptrdiff_t)place * matrix.stride;
        ahead[i] = ((ptrdiff_t)next_place - (ptrdiff_t)place) * matrix.stride;
        keys[i] = (u64s){0} + fd_tables.keys[place];
        signs[i] = (f32s){0} + fd_tables.signs[(turn + i) % GROUPS * FD_GROUP + turn / GROUPS];
    }
    /* From 0, tiny squares would sum to subnormals, which are very slow on some CPUs. */
    f32s squares = (f32s){0} + FLT_MIN;
    f32s largest = state->largest;
    for (size_t line = 0; line < matrix.columns; line += FD_CACHE_LINE / size) {
        UNROLLED for (size_t i = 0; i < ROWS_AT_ONCE; i++) {
            prefetch(rows[i] + line * size, (size_t)ahead[i]);
        }
        UNROLLED for (size_t part = 0; part < FD_CACHE_LINE / size; part += WIDTH) {
            const size_t column = line + part;
            u64s even = (u64s)load(&state->digests[0][column / 2]);
            u64s odd = (u64s)load(&state->digests[1][column / 2]);
            f32s lane = (f32s)load(&state->lane[column]);
            f32s own_squares = {0};
            UNROLLED for (size_t i = 0; i < ROWS_AT_ONCE; i++) {
                const uint8_t *from = rows[i] + column * size;
                const u32s words = size == 4 ? load_once(from) : load_widened(from, size);
                const f32s values =
                    dtype == FD_FLOAT16 ? load_float16(from) : (f32s)(words << (32 - 8 * size));
                even += multiply_low((u64s)words, keys[i]);
                odd += multiply_low((u64s)words >> 32, keys[i]);
                lane = multiply_add(values, signs[i], lane);
                own_squares = multiply_add(values, values, i ? own_squares : (f32s){0} + FLT_MIN);
                largest = keep_largest(largest, values);
            }
            squares += own_squares;
            store(&state->digests[0][column / 2], (u32s)even);
            store(&state->digests[1][column / 2], (u32s)odd);
            store(&state->lane[column], (u32s)lane);
        }
    }
    state->largest = largest;
    return sum_of_doubles(half_as_doubles(squares, 0) + half_as_doubles(squares, 1));
}

static void close_lane(lane_strip *state, size_t lane, fd_sums *out) {
    static const double signs[] = {1, -1};
    for (size_t column = 0; column < state->matrix.columns; column++) {
        const uint64_t bits = state->block_bits[column];
        const size_t to = lane ^ fd_lane_shuffle(bits);
        out->sketch[to] += state->lane[column] * signs[fd_block_signs(bits) >> to & 1];
        state->lane[column] = 0;
    }
}

static void add_block_of_columns(lane_strip *state, uint64_t block, uint64_t block_stride,
                                 fd_dtype dtype, fd_sums *out) {
    const size_t columns = state->matrix.columns;
    for (size_t column = 0; column < columns; column++) {
        state->block_bits[column] = fd_block_bits(block + column * block_stride);
        state->digests[column % 2][column / 2] = 0;
        state->lane[column] = 0;
    }
    /* Rows are taken lane by lane. */
    for (size_t turn = 0; turn < FD_BLOCK; turn += ROWS_AT_ONCE) {
        out->squares += dtype == FD_FLOAT32    ? add_rows(state, turn, FD_FLOAT32, 4)
                        : dtype == FD_BFLOAT16 ? add_rows(state, turn, FD_BFLOAT16, 2)
                                               : add_rows(state, turn, FD_FLOAT16, 2);
        if ((turn + ROWS_AT_ONCE) % GROUPS == 0) {
            close_lane(state, turn / GROUPS, out);
        }
    }
    for (size_t column = 0; column < columns; column++) {
        out->digest +=
            state->digests[column % 2][column / 2] * fd_block_multiplier(state->block_bits[column]);
    }
}

static void add_columns(fd_sums *out, const fd_matrix *matrix, uint64_t index,
                        uint64_t index_stride, fd_dtype dtype) {
    const size_t size = fd_dtypes[dtype].size;
    lane_strip state;
    state.largest = (f32s){0};
    state.matrix = *matrix;
    for (size_t row = 0; row < matrix->rows; row += FD_BLOCK) {
        for (size_t column = 0; column < matrix->columns; column += LANE_COLUMNS) {
            const size_t left = matrix->columns - column;
            state.matrix.data = matrix->data + (ptrdiff_t)row * matrix->stride + column * size;
            state.matrix.columns = left < LANE_COLUMNS ? left : LANE_COLUMNS;
            add_block_of_columns(&state, (index + row + column * index_stride) / FD_BLOCK,
                                 index_stride / FD_BLOCK, dtype, out);
        }
    }
    const float max_abs = largest_lane(state.largest);
    out->max_abs = max_abs > out->max_abs ? max_abs : out->max_abs;
}

#endif
