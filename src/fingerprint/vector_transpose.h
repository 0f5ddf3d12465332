/* Transposes a tile in squares whose side is one vector. Each row is loaded once and whole: rows a
 * power of two apart evict one another from the cache before a second read. */
#ifndef FD_FINGERPRINT_VECTOR_TRANSPOSE_H
#define FD_FINGERPRINT_VECTOR_TRANSPOSE_H

#include "fingerprint/vector_types.h"

enum { ROW_AHEAD_BYTES = 4 * FD_CACHE_LINE };

/* Transposes the square in each cell of CELL_BYTES / size rows. */
FD_SPECIALISED void transpose_within_cells(u32s *rows, size_t size) {
    const size_t side = CELL_BYTES / size;
    UNROLLED for (int round = 0; round < __builtin_ctzl(side); round++) {
        u32s mixed[CELL_BYTES];
        UNROLLED for (size_t i = 0; i < side; i++) {
            mixed[i] = interleave(rows[i / 2], rows[i / 2 + side / 2], size, (int)(i % 2));
        }
        UNROLLED for (size_t i = 0; i < side; i++) { rows[i] = mixed[i]; }
    }
}

FD_SPECIALISED void transpose_square(uint8_t *to, size_t to_stride, const uint8_t *from,
                                     ptrdiff_t from_stride, bool is_far, size_t size) {
    const size_t side = CELL_BYTES / size;
    u32s bands[CELLS][CELL_BYTES];
    UNROLLED for (size_t band = 0; band < CELLS; band++) {
        UNROLLED for (size_t i = 0; i < side; i++) {
            const uint8_t *row = from + (ptrdiff_t)(band * side + i) * from_stride;
            bands[band][i] = load(row);
            if (is_far) {
                prefetch(row, ROW_AHEAD_BYTES);
            }
        }
        transpose_within_cells(bands[band], size);
    }
    UNROLLED for (size_t i = 0; i < side; i++) {
        u32s cells[CELLS];
        UNROLLED for (size_t band = 0; band < CELLS; band++) { cells[band] = bands[band][i]; }
        transpose_cells(cells);
        UNROLLED for (size_t band = 0; band < CELLS; band++) {
            store(to + (band * side + i) * to_stride, cells[band]);
        }
    }
}

FD_SPECIALISED void transpose_sized(uint8_t *to, fd_matrix from, size_t size) {
    const size_t side = VECTOR_BYTES / size;
    /* The last square of a row or column steps back and overlaps its neighbour. */
    for (size_t top = 0; top < from.rows; top += side) {
        const size_t row = top + side <= from.rows ? top : from.rows - side;
        for (size_t left = 0; left < from.columns; left += side) {
            const size_t column = left + side <= from.columns ? left : from.columns - side;
            transpose_square(to + (column * from.rows + row) * size, from.rows * size,
                             from.data + (ptrdiff_t)row * from.stride + column * size, from.stride,
                             from.is_far, size);
        }
    }
}

static void transpose(uint8_t *to, const fd_matrix *from, size_t size) {
    if (from->rows * size < VECTOR_BYTES || from->columns * size < VECTOR_BYTES) {
        NARROWER_KERNELS.transpose(to, from, size);
    } else if (size == 1) {
        transpose_sized(to, *from, 1);
    } else if (size == 2) {
        transpose_sized(to, *from, 2);
    } else if (size == 4) {
        transpose_sized(to, *from, 4);
    } else {
        transpose_sized(to, *from, 8);
    }
}

#endif
