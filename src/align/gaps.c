/* The pairs that are in the same order in both runs are anchors. Between two anchors, the ops that
 * are left are paired by a weighted longest common subsequence. Its band follows the diagonal and
 * has a fixed width, so two unrelated runs cost no more than two that are alike. */
#include "align/gaps.h"

#include "align/keys.h"

enum { HALF_BAND = 48, BAND = 2 * HALF_BAND + 1 };
enum { SKIP_A, SKIP_B, MATCH };

typedef struct gap {
    fd_node *const *a;
    fd_node *const *b;
    size_t rows; /* of the longer side, which is `a` */
    size_t columns;
} gap;

void fd_join(fd_node *a, fd_node *b) {
    a->partner = b;
    b->partner = a;
}

static bool has_same_inputs(const fd_op *a, const fd_op *b) {
    bool same = a->access_count == b->access_count;
    for (uint32_t i = 0; same && i < a->access_count; i++) {
        same = a->accesses[i].use != FD_READS || fd_same_value(&a->accesses[i], &b->accesses[i]);
    }
    return same;
}

static uint32_t likeness(const fd_node *a, const fd_node *b) {
    const fd_site_keys *x = fd_keys_of(a);
    const fd_site_keys *y = fd_keys_of(b);
    if (x->module != y->module || a->op->site->phase != b->op->site->phase) {
        return 0;
    }
    return 1 + 2 * (x->near == y->near) + 2 * (x->full == y->full) +
           2 * has_same_inputs(a->op, b->op);
}

static size_t band_start(const gap *between, size_t row) {
    const size_t centre = row * between->columns / between->rows;
    return centre > HALF_BAND ? centre - HALF_BAND : 0;
}

static void pair_gap(fd_arena *scratch, const gap *between) {
    const size_t width = between->columns < BAND ? between->columns + 1 : BAND;
    uint8_t *moves = FD_NEW(scratch, uint8_t, (between->rows + 1) * width);
    /* Cells that the band has not reached keep the score of an earlier row, which is a safe one. */
    uint32_t *scores = FD_NEW(scratch, uint32_t, between->columns + 1);
    for (size_t row = 1; row <= between->rows; row++) {
        const size_t start = band_start(between, row);
        uint32_t diagonal = start ? scores[start - 1] : 0;
        for (size_t column = start; column < start + width && column <= between->columns;
             column++) {
            const uint32_t above = scores[column];
            const uint32_t left = column > start ? scores[column - 1] : 0;
            const uint32_t gain =
                column ? likeness(between->a[row - 1], between->b[column - 1]) : 0;
            uint8_t move = left > above ? SKIP_B : SKIP_A;
            scores[column] = left > above ? left : above;
            if (gain && diagonal + gain > scores[column]) {
                scores[column] = diagonal + gain;
                move = MATCH;
            }
            moves[row * width + column - start] = move;
            diagonal = above;
        }
    }
    for (size_t row = between->rows, column = between->columns; row && column;) {
        const size_t start = band_start(between, row);
        uint8_t move = column < start ? SKIP_A : SKIP_B;
        if (column >= start && column < start + width) {
            move = moves[row * width + column - start];
        }
        if (move == MATCH) {
            fd_join(between->a[row - 1], between->b[column - 1]);
        }
        row -= move != SKIP_B;
        column -= move != SKIP_A;
    }
}

/* Run A's ops of the longest chain of pairs that is in order in both runs. */
static fd_nodes find_anchors(fd_arena *scratch, const fd_page *page) {
    const size_t count = page->step.op_count;
    fd_node **before = FD_NEW(scratch, fd_node *, count);
    fd_nodes ends = {0};
    for (size_t i = 0; i < count; i++) {
        fd_node *node = &page->nodes[i];
        if (!node->partner) {
            continue;
        }
        size_t low = 0;
        for (size_t high = ends.count; low < high;) {
            const size_t middle = low + (high - low) / 2;
            if (ends.items[middle]->partner < node->partner) {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        before[i] = low ? ends.items[low - 1] : NULL;
        if (low == ends.count) {
            FD_PUSH(scratch, ends, node);
        }
        ends.items[low] = node;
    }
    for (size_t i = ends.count; i-- > 1;) {
        ends.items[i - 1] = before[fd_index_of(ends.items[i])];
    }
    return ends;
}

/* How many of the ops from `start` on come before `limit`, which is NULL for the step's end. */
static size_t count_before(const fd_nodes *nodes, size_t start, const fd_node *limit) {
    size_t end = start;
    while (end < nodes->count && (!limit || nodes->items[end] < limit)) {
        end++;
    }
    return end - start;
}

void fd_fill_gaps(fd_arena *scratch, const fd_page *page_a, const fd_nodes waiting[2]) {
    if (!waiting[0].count || !waiting[1].count) {
        return;
    }
    const fd_nodes anchors = find_anchors(scratch, page_a);
    size_t done[2] = {0, 0};
    for (size_t i = 0; i <= anchors.count; i++) {
        const fd_node *anchor = i < anchors.count ? anchors.items[i] : NULL;
        const size_t sizes[2] = {
            count_before(&waiting[0], done[0], anchor),
            count_before(&waiting[1], done[1], anchor ? anchor->partner : NULL)};
        if (sizes[0] && sizes[1]) {
            const int longer = sizes[1] > sizes[0];
            pair_gap(scratch, &(gap){waiting[longer].items + done[longer],
                                     waiting[1 - longer].items + done[1 - longer], sizes[longer],
                                     sizes[1 - longer]});
        }
        done[0] += sizes[0];
        done[1] += sizes[1];
    }
}
