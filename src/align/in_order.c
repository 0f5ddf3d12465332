/* The pairs that are in the same order in both runs are anchors. Between two anchors, the ops that
 * are left are paired by a weighted longest common subsequence. Its band follows the diagonal and
 * has a fixed width, so two unrelated runs cost no more than two that are alike. */
#include "align/in_order.h"

enum { HALF_BAND = 48, BAND = 2 * HALF_BAND + 1 };
enum { SKIP_ROW, SKIP_COLUMN, MATCH };

typedef struct gap {
    const fd_sequences *both;
    const size_t *items[2];
    int longer; /* the side that gives the rows */
    size_t rows;
    size_t columns;
} gap;

static size_t item_at(const gap *span, int side, size_t row, size_t column) {
    return span->items[side][(side == span->longer ? row : column) - 1];
}

static uint32_t gain_at(const gap *span, size_t row, size_t column) {
    const fd_sequences *both = span->both;
    return column ? both->likeness(both->context, item_at(span, 0, row, column),
                                   item_at(span, 1, row, column))
                  : 0;
}

static size_t band_start(const gap *span, size_t row) {
    const size_t centre = row * span->columns / span->rows;
    return centre > HALF_BAND ? centre - HALF_BAND : 0;
}

static void pair_gap(fd_arena *scratch, const gap *span) {
    const size_t width = span->columns < BAND ? span->columns + 1 : BAND;
    uint8_t *moves = FD_NEW(scratch, uint8_t, (span->rows + 1) * width);
    /* A cell outside the band keeps the score of an earlier row, which is never too high. */
    uint32_t *scores = FD_NEW(scratch, uint32_t, span->columns + 1);
    for (size_t row = 1; row <= span->rows; row++) {
        const size_t start = band_start(span, row);
        uint32_t diagonal = start ? scores[start - 1] : 0;
        for (size_t column = start; column < start + width && column <= span->columns; column++) {
            const uint32_t above = scores[column];
            const uint32_t left = column > start ? scores[column - 1] : 0;
            const uint32_t gain = gain_at(span, row, column);
            uint8_t move = left > above ? SKIP_COLUMN : SKIP_ROW;
            scores[column] = left > above ? left : above;
            if (gain && diagonal + gain > scores[column]) {
                scores[column] = diagonal + gain;
                move = MATCH;
            }
            moves[row * width + column - start] = move;
            diagonal = above;
        }
    }
    for (size_t row = span->rows, column = span->columns; row && column;) {
        const size_t start = band_start(span, row);
        uint8_t move = column < start ? SKIP_ROW : SKIP_COLUMN;
        if (column >= start && column < start + width) {
            move = moves[row * width + column - start];
        }
        if (move == MATCH) {
            span->both->join(span->both->context, item_at(span, 0, row, column),
                             item_at(span, 1, row, column));
        }
        row -= move != SKIP_COLUMN;
        column -= move != SKIP_ROW;
    }
}

/* The first sequence's items of the longest chain of pairs that is in order in both. */
static fd_positions find_anchors(fd_arena *scratch, const fd_sequences *both) {
    size_t *before = FD_NEW(scratch, size_t, both->length);
    fd_positions ends = {0};
    for (size_t i = 0; i < both->length; i++) {
        const size_t partner = both->partner(both->context, i);
        if (partner == FD_UNPAIRED) {
            continue;
        }
        size_t low = 0;
        for (size_t high = ends.count; low < high;) {
            const size_t middle = low + (high - low) / 2;
            if (both->partner(both->context, ends.items[middle]) < partner) {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        before[i] = low ? ends.items[low - 1] : 0;
        if (low == ends.count) {
            FD_PUSH(scratch, ends, i);
        }
        ends.items[low] = i;
    }
    for (size_t i = ends.count; i-- > 1;) {
        ends.items[i - 1] = before[ends.items[i]];
    }
    return ends;
}

/* How many of the items from `start` on come before `limit`. */
static size_t count_before(const fd_positions *items, size_t start, size_t limit) {
    size_t end = start;
    while (end < items->count && items->items[end] < limit) {
        end++;
    }
    return end - start;
}

void fd_pair_in_order(fd_arena *scratch, const fd_sequences *both) {
    const fd_positions *waiting = both->waiting;
    if (!waiting[0].count || !waiting[1].count) {
        return;
    }
    const fd_positions anchors = find_anchors(scratch, both);
    size_t done[2] = {0, 0};
    for (size_t i = 0; i <= anchors.count; i++) {
        const bool is_last = i == anchors.count;
        const size_t sizes[2] = {
            count_before(&waiting[0], done[0], is_last ? SIZE_MAX : anchors.items[i]),
            count_before(&waiting[1], done[1],
                         is_last ? SIZE_MAX : both->partner(both->context, anchors.items[i]))};
        if (sizes[0] && sizes[1]) {
            const int longer = sizes[1] > sizes[0];
            pair_gap(scratch, &(gap){both,
                                     {waiting[0].items + done[0], waiting[1].items + done[1]},
                                     longer,
                                     sizes[longer],
                                     sizes[1 - longer]});
        }
        done[0] += sizes[0];
        done[1] += sizes[1];
    }
}
