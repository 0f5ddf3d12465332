/* Element i of a row is added to lane i % 4 with a sign that depends on i alone. The signs cancel
 * the cross terms, so the squares of two rows' lane differences add up to about |a - b|^2. */
#include "record/row_summary.h"

#include <math.h>
#include <pthread.h>
#include <string.h>

enum { BLOCK = FD_ROW_BLOCK, STRIDE = 2 * FD_ROW_LANES };

typedef float lanes __attribute__((vector_size(4 * FD_ROW_LANES), aligned(1), may_alias));
typedef uint16_t halves __attribute__((vector_size(2 * FD_ROW_LANES), aligned(1), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * FD_ROW_LANES), aligned(1), may_alias));

typedef struct totals {
    double lanes[FD_ROW_LANES];
    double squares;
    double sum;
    uint64_t blocks;
} totals;

static float signs[BLOCK];

static void fill_signs(void) {
    for (size_t i = 0; i < BLOCK; i++) {
        signs[i] = fd_sign_in_block(i);
    }
}

/* `count` is a multiple of STRIDE. */
static void add_block(totals *total, const char *values, size_t count) {
    lanes signed_sums[2] = {{0}, {0}};
    lanes squares[2] = {{0}, {0}};
    lanes sums = {0};
    for (size_t i = 0; i < count; i += STRIDE) {
        const lanes first = *(const lanes *)(values + i * sizeof(float));
        const lanes second = *(const lanes *)(values + (i + FD_ROW_LANES) * sizeof(float));
        signed_sums[0] += first * *(const lanes *)&signs[i];
        signed_sums[1] += second * *(const lanes *)&signs[i + FD_ROW_LANES];
        squares[0] += first * first;
        squares[1] += second * second;
        sums += first + second;
    }
    const double sign = fd_sign_of_block(total->blocks++);
    for (int lane = 0; lane < FD_ROW_LANES; lane++) {
        total->lanes[lane] += sign * ((double)signed_sums[0][lane] + signed_sums[1][lane]);
        total->squares += (double)squares[0][lane] + squares[1][lane];
        total->sum += sums[lane];
    }
}

static void convert(const fd_row_layout *layout, const char *from, size_t count, float *to) {
    const int64_t step = layout->stride * (int64_t)fd_dtype_size(layout->dtype);
    size_t i = 0;
    if (layout->dtype == FD_FLOAT32 && layout->stride == 1) {
        memcpy(to, from, count * sizeof *to);
        return;
    }
    if (layout->dtype == FD_BFLOAT16 && layout->stride == 1) {
        for (; i + FD_ROW_LANES <= count; i += FD_ROW_LANES) {
            *(words *)&to[i] = __builtin_convertvector(*(const halves *)(from + 2 * i), words)
                               << 16;
        }
    }
    for (; i < count; i++) {
        to[i] = (float)fd_dtype_value(layout->dtype, from + (int64_t)i * step);
    }
}

fd_row fd_summarize_row(const fd_row_layout *layout, size_t row, size_t column) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_signs);
    const int64_t size = (int64_t)fd_dtype_size(layout->dtype);
    const char *start = fd_row_start(layout, row, column);
    totals total = {.blocks = 0};
    float block[BLOCK];
    size_t filled = 0;
    for (int64_t part = 0; part < layout->parts; part++) {
        for (int64_t at = 0; at < layout->length;) {
            const char *from = start + (part * layout->part_stride + at * layout->stride) * size;
            const size_t left = (size_t)(layout->length - at);
            const size_t count = left < BLOCK - filled ? left : BLOCK - filled;
            at += (int64_t)count;
            if (count == BLOCK && layout->dtype == FD_FLOAT32 && layout->stride == 1) {
                add_block(&total, from, BLOCK);
                continue;
            }
            convert(layout, from, count, block + filled);
            filled = (filled + count) % BLOCK;
            if (!filled) {
                add_block(&total, (const char *)block, BLOCK);
            }
        }
    }
    while (filled % STRIDE) {
        block[filled++] = 0;
    }
    add_block(&total, (const char *)block, filled);
    fd_row summary = {.norm = (float)sqrt(total.squares), .sum = (float)total.sum};
    for (int lane = 0; lane < FD_ROW_LANES; lane++) {
        summary.lanes[lane] = (float)total.lanes[lane];
    }
    return summary;
}
