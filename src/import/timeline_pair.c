/* Pairs one rank's ops as src/align/pair.c does those of a step: by keys, from the most telling to
 * the least, which survives any reordering, and then in order. Keys are matched by sorting, since a
 * table of them would outweigh a long timeline. Most signatures repeat, so an equal key makes a
 * pair only if both runs have it equally often. */
#include <stdlib.h>

#include "align/order.h"
#include "base/hash.h"
#include "import/timeline_model.h"

enum { BY_STACK, BY_LINE, BY_FILE };
enum { PLACE_ALONE, INPUTS, ALL_CONTENTS };
/* By this many ops at least, the tail of a run that went on outlasts that of one cut short. */
enum { LONG_TAIL = 32 };

typedef struct pass {
    int place;
    int contents;
} pass;

typedef struct pairing {
    fd_timeline *timeline;
    fd_lane *const *lanes;
    uint32_t starts[2]; /* a pass leaves out the ops before these */
    bool is_strict;     /* in order, only ops of one line and one shape are alike */
} pairing;

typedef struct keyed_op {
    uint64_t key;
    uint32_t side;
    uint32_t position;
} keyed_op;

static uint64_t key_of(const fd_timeline *timeline, const fd_timed_op *op, pass how) {
    const fd_call_site *site = fd_site_of_op(timeline, op);
    uint64_t key = fd_mix(site->near, how.place == BY_FILE ? 0 : site->line);
    key = how.place == BY_STACK && op->stack ? fd_mix(key, op->stack->key) : key;
    if (how.contents == PLACE_ALONE) {
        return key;
    }
    key = fd_mix(key, op->scalars);
    fd_tensor_cursor cursor = fd_tensors_of(timeline, op);
    fd_signature tensor;
    while (fd_next_tensor(&cursor, &tensor) &&
           (how.contents == ALL_CONTENTS || !cursor.is_output)) {
        key = fd_mix(key, (uintptr_t)tensor.type);
        key = fd_mix(key, fd_hash_bytes(tensor.words, tensor.regions * sizeof *tensor.words));
    }
    return key;
}

static int by_key(const void *left, const void *right) {
    const keyed_op *a = left;
    const keyed_op *b = right;
    if (a->key != b->key) {
        return a->key < b->key ? -1 : 1;
    }
    if (a->side != b->side) {
        return a->side < b->side ? -1 : 1;
    }
    return (a->position > b->position) - (a->position < b->position);
}

static void join(void *context, size_t a, size_t b) {
    const pairing *state = context;
    state->lanes[0]->ops.items[a].partner = (uint32_t)b;
    state->lanes[1]->ops.items[b].partner = (uint32_t)a;
}

/* Pairs the n-th op that has a key with the n-th that has it in the other run. */
static void run_pass(pairing *state, pass how, bool needs_equal_counts) {
    fd_timeline *timeline = state->timeline;
    FD_VECTOR(keyed_op) ops = {0};
    for (uint32_t side = 0; side < 2; side++) {
        const fd_lane *lane = state->lanes[side];
        for (uint32_t i = state->starts[side]; i < lane->ops.count; i++) {
            if (lane->ops.items[i].partner == FD_NO_PARTNER) {
                FD_PUSH(&timeline->scratch, ops,
                        (keyed_op){key_of(timeline, &lane->ops.items[i], how), side, i});
            }
        }
    }
    if (ops.count) {
        qsort(ops.items, ops.count, sizeof *ops.items, by_key);
    }
    for (size_t start = 0, end = 0; start < ops.count; start = end) {
        size_t counts[2] = {0, 0};
        for (; end < ops.count && ops.items[end].key == ops.items[start].key; end++) {
            counts[ops.items[end].side]++;
        }
        const bool is_sure = counts[0] == counts[1] || !needs_equal_counts;
        for (size_t i = 0; is_sure && i < counts[0] && i < counts[1]; i++) {
            join(state, ops.items[start + i].position, ops.items[start + counts[0] + i].position);
        }
    }
    fd_arena_free(&timeline->scratch);
}

/* The last ops of a run that was cut short fit any later step of the other. Take the earliest. */
static void pair_tails(const pairing *whole) {
    pairing tails = *whole;
    size_t lengths[2];
    for (int side = 0; side < 2; side++) {
        const fd_lane *lane = whole->lanes[side];
        size_t start = lane->ops.count;
        while (start > 0 && lane->ops.items[start - 1].partner == FD_NO_PARTNER) {
            start--;
        }
        tails.starts[side] = (uint32_t)start;
        lengths[side] = lane->ops.count - start;
    }
    if (lengths[0] >= lengths[1] + LONG_TAIL || lengths[1] >= lengths[0] + LONG_TAIL) {
        run_pass(&tails, (pass){BY_STACK, PLACE_ALONE}, false);
    }
}

static size_t partner(void *context, size_t a) {
    const pairing *state = context;
    const uint32_t found = state->lanes[0]->ops.items[a].partner;
    return found == FD_NO_PARTNER ? FD_UNPAIRED : found;
}

static uint32_t likeness(void *context, size_t in_a, size_t in_b) {
    const pairing *state = context;
    const fd_timed_op *a = &state->lanes[0]->ops.items[in_a];
    const fd_timed_op *b = &state->lanes[1]->ops.items[in_b];
    const fd_call_site *x = fd_site_of_op(state->timeline, a);
    const fd_call_site *y = fd_site_of_op(state->timeline, b);
    if (x->near != y->near || (state->is_strict && x->line != y->line)) {
        return 0;
    }
    fd_likeness io[2];
    fd_compare_ops(state->timeline, a, b, io);
    if (state->is_strict && (io[0] == FD_OTHER_TYPE || io[1] == FD_OTHER_TYPE)) {
        return 0;
    }
    const bool has_same_stack = (a->stack ? a->stack->key : 0) == (b->stack ? b->stack->key : 0);
    return 2U + has_same_stack + (a->scalars == b->scalars) + (io[0] < FD_OTHER_VALUE) +
           (io[1] < FD_OTHER_VALUE);
}

static void fill_gaps(pairing *state, bool is_strict) {
    fd_arena *scratch = &state->timeline->scratch;
    state->is_strict = is_strict;
    fd_sequences both = {.context = state,
                         .length = state->lanes[0]->ops.count,
                         .partner = partner,
                         .likeness = likeness,
                         .join = join};
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < state->lanes[side]->ops.count; i++) {
            if (state->lanes[side]->ops.items[i].partner == FD_NO_PARTNER) {
                FD_PUSH(scratch, both.waiting[side], i);
            }
        }
    }
    fd_pair_in_order(scratch, &both);
    fd_arena_free(scratch);
}

void fd_pair_lanes(fd_timeline *timeline, fd_lane *const lanes[2]) {
    static const pass passes[] = {
        {BY_STACK, ALL_CONTENTS}, {BY_LINE, ALL_CONTENTS}, {BY_FILE, ALL_CONTENTS},
        {BY_STACK, INPUTS},       {BY_LINE, INPUTS},       {BY_FILE, INPUTS},
        {BY_STACK, PLACE_ALONE},  {BY_LINE, PLACE_ALONE},  {BY_FILE, PLACE_ALONE}};
    pairing state = {.timeline = timeline, .lanes = lanes};
    for (size_t i = 0; i < FD_COUNT(passes); i++) {
        run_pass(&state, passes[i], true);
    }
    pair_tails(&state);
    fill_gaps(&state, true);
    /* What has both moved and been repeated, before it can be taken for its neighbour. */
    run_pass(&state, (pass){BY_LINE, ALL_CONTENTS}, false);
    fill_gaps(&state, false);
}
