/* Pairs one rank's ops as align/pair.c does those of a step. First by keys, from the most telling
 * (stack, inputs and outputs) to the least (the function and its file), which survives any
 * reordering. Then what is left, in order, between the pairs already made.
 *
 * Most signatures repeat, so a key makes pairs only if both runs have it equally often: with three
 * equal `zero_` calls against two, only their neighbours can tell which one is extra.
 *
 * A counter's value does not identify its op: if one run counts 1, 2, 3 and the other 1, 3, 5, the
 * two 3s are no pair. So where a place's values are whole numbers that never fall in either run,
 * they are left out of its keys. */
#include "align/in_order.h"
#include "base/assert.h"
#include "base/hash.h"
#include "base/occurrence.h"
#include "import/timeline.h"

/* What a key takes from an op's place, and from its contents. */
enum { BY_STACK, BY_LINE, BY_FILE };
enum { PLACE_ALONE, INPUTS, ALL_CONTENTS };

typedef struct key_parts {
    int place;
    int contents;
} key_parts;

typedef struct rank_pairing {
    fd_timeline *timeline;
    fd_timeline_process *const *processes;
    uint32_t starts[2]; /* a pass leaves out the ops before these */
    bool is_strict;     /* pairing in order needs the same line and shapes */
} rank_pairing;

static uint64_t place_key(const fd_timeline *timeline, const fd_timeline_op *op, int place) {
    const fd_call_site *site = fd_site_of_op(timeline, op);
    const uint64_t key = fd_mix(site->loose_key, place == BY_FILE ? 0 : site->line);
    return place == BY_STACK && op->stack ? fd_mix(key, op->stack->key) : key;
}

/* Whether the op has tensors, and all are counts. `*count` gets the last. */
static bool holds_count(const fd_timeline *timeline, const fd_timeline_op *op, uint64_t *count) {
    fd_tensor_cursor cursor = fd_tensors_of(timeline, op);
    bool has_tensor = false;
    for (fd_signature tensor; fd_next_tensor(&cursor, &tensor); has_tensor = true) {
        if (!fd_is_count(&tensor, count)) {
            return false;
        }
    }
    return has_tensor;
}

/* The set of the keys of the places that are not counters. */
static fd_map find_non_counters(const rank_pairing *pairing, int place) {
    fd_timeline *timeline = pairing->timeline;
    fd_map non_counters = {0};
    for (int side = 0; side < 2; side++) {
        const fd_timeline_process *process = pairing->processes[side];
        fd_map latest = {0}; /* from a place's key to its count plus 1 */
        for (size_t i = 0; i < process->ops.count; i++) {
            const uint64_t key = place_key(timeline, &process->ops.items[i], place);
            uint64_t count = 0;
            if (!fd_map_get(&non_counters, key) &&
                (!holds_count(timeline, &process->ops.items[i], &count) ||
                 fd_map_put(&timeline->scratch, &latest, key, count + 1) > count + 1)) {
                fd_map_put(&timeline->scratch, &non_counters, key, 1);
            }
        }
    }
    return non_counters;
}

static uint64_t key_of(const fd_timeline *timeline, const fd_timeline_op *op, key_parts parts,
                       const fd_map *non_counters) {
    uint64_t key = place_key(timeline, op, parts.place);
    if (parts.contents == PLACE_ALONE) {
        return key;
    }
    const bool is_counter = !fd_map_get(non_counters, key);
    key = fd_mix(key, op->scalars);
    fd_tensor_cursor cursor = fd_tensors_of(timeline, op);
    fd_signature tensor;
    while (fd_next_tensor(&cursor, &tensor) &&
           (parts.contents == ALL_CONTENTS || !cursor.is_output)) {
        key = fd_mix(key, (uintptr_t)tensor.type);
        if (!is_counter) {
            key = fd_mix(key, fd_hash_bytes(tensor.words, tensor.regions * sizeof *tensor.words));
        }
    }
    return key;
}

static void join(void *context, size_t a, size_t b) {
    const rank_pairing *pairing = context;
    FD_ASSERT(pairing->processes[0]->ops.items[a].partner == FD_NO_PARTNER);
    FD_ASSERT(pairing->processes[1]->ops.items[b].partner == FD_NO_PARTNER);
    pairing->processes[0]->ops.items[a].partner = (uint32_t)b;
    pairing->processes[1]->ops.items[b].partner = (uint32_t)a;
}

/* Pairs the n-th op that has a key with the n-th that has it in the other run. */
static void run_pass(rank_pairing *pairing, key_parts parts, bool needs_equal_counts) {
    fd_timeline *timeline = pairing->timeline;
    fd_arena *scratch = &timeline->scratch;
    FD_VECTOR(uint32_t) unpaired[2] = {0};
    for (int side = 0; side < 2; side++) {
        const fd_timeline_process *process = pairing->processes[side];
        for (uint32_t i = pairing->starts[side]; i < process->ops.count; i++) {
            if (process->ops.items[i].partner == FD_NO_PARTNER) {
                FD_PUSH(scratch, unpaired[side], i);
            }
        }
    }
    const bool reads_values =
        parts.contents != PLACE_ALONE && unpaired[0].count && unpaired[1].count;
    const fd_map non_counters =
        reads_values ? find_non_counters(pairing, parts.place) : (fd_map){0};
    const fd_occurrences lists = fd_occurrences_for(scratch, unpaired[0].count, unpaired[1].count);
    for (int side = 0; side < 2; side++) {
        const fd_timeline_op *ops = pairing->processes[side]->ops.items;
        for (size_t i = 0; i < unpaired[side].count; i++) {
            lists.keys[side][i] =
                key_of(timeline, &ops[unpaired[side].items[i]], parts, &non_counters);
        }
    }
    fd_pair_by_occurrence(&lists, unpaired[0].count, unpaired[1].count, needs_equal_counts);
    for (size_t i = 0; i < unpaired[0].count; i++) {
        if (lists.matches[i] != FD_NO_MATCH) {
            join(pairing, unpaired[0].items[i], unpaired[1].items[lists.matches[i]]);
        }
    }
    fd_arena_free(scratch);
}

/* The last ops of a run that was cut short fit any later step of the other. Take the earliest. */
static void pair_tails(const rank_pairing *whole) {
    rank_pairing tails = *whole;
    size_t lengths[2];
    for (int side = 0; side < 2; side++) {
        const fd_timeline_process *process = whole->processes[side];
        size_t start = process->ops.count;
        while (start > 0 && process->ops.items[start - 1].partner == FD_NO_PARTNER) {
            start--;
        }
        tails.starts[side] = (uint32_t)start;
        lengths[side] = process->ops.count - start;
    }
    if (lengths[0] >= lengths[1] + FD_CUT_SHORT_OPS ||
        lengths[1] >= lengths[0] + FD_CUT_SHORT_OPS) {
        run_pass(&tails, (key_parts){BY_STACK, PLACE_ALONE}, false);
    }
}

static size_t partner(void *context, size_t a) {
    const rank_pairing *pairing = context;
    const uint32_t found = pairing->processes[0]->ops.items[a].partner;
    return found == FD_NO_PARTNER ? FD_UNPAIRED : found;
}

static uint32_t similarity(void *context, size_t in_a, size_t in_b) {
    const rank_pairing *pairing = context;
    const fd_timeline_op *a = &pairing->processes[0]->ops.items[in_a];
    const fd_timeline_op *b = &pairing->processes[1]->ops.items[in_b];
    const fd_call_site *x = fd_site_of_op(pairing->timeline, a);
    const fd_call_site *y = fd_site_of_op(pairing->timeline, b);
    if (x->loose_key != y->loose_key || (pairing->is_strict && x->line != y->line)) {
        return 0;
    }
    fd_agreement io[2];
    fd_compare_ops(pairing->timeline, a, b, io);
    if (pairing->is_strict && (io[0] == FD_OTHER_TYPE || io[1] == FD_OTHER_TYPE)) {
        return 0;
    }
    const bool has_same_stack = (a->stack ? a->stack->key : 0) == (b->stack ? b->stack->key : 0);
    return 2U + has_same_stack + (a->scalars == b->scalars) + (io[0] < FD_OTHER_VALUE) +
           (io[1] < FD_OTHER_VALUE);
}

static void fill_gaps(rank_pairing *pairing, bool is_strict) {
    fd_arena *scratch = &pairing->timeline->scratch;
    pairing->is_strict = is_strict;
    fd_sequences both = {.context = pairing,
                         .length = pairing->processes[0]->ops.count,
                         .partner = partner,
                         .likeness = similarity,
                         .join = join};
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < pairing->processes[side]->ops.count; i++) {
            if (pairing->processes[side]->ops.items[i].partner == FD_NO_PARTNER) {
                FD_PUSH(scratch, both.waiting[side], i);
            }
        }
    }
    fd_pair_in_order(scratch, &both);
    fd_arena_free(scratch);
}

void fd_pair_timeline_ops(fd_timeline *timeline, fd_timeline_process *const processes[2]) {
    static const key_parts passes[] = {
        {BY_STACK, ALL_CONTENTS}, {BY_LINE, ALL_CONTENTS}, {BY_FILE, ALL_CONTENTS},
        {BY_STACK, INPUTS},       {BY_LINE, INPUTS},       {BY_FILE, INPUTS},
        {BY_STACK, PLACE_ALONE},  {BY_LINE, PLACE_ALONE},  {BY_FILE, PLACE_ALONE}};
    FD_ASSERT(processes[0]->side == 0 && processes[1]->side == 1 &&
              processes[0]->rank == processes[1]->rank);
    rank_pairing pairing = {.timeline = timeline, .processes = processes};
    for (size_t i = 0; i < FD_COUNT(passes); i++) {
        run_pass(&pairing, passes[i], true);
    }
    pair_tails(&pairing);
    fill_gaps(&pairing, true);
    /* An op that has moved, and that one run has more often, is still unpaired. Pair it by its
     * contents before the loose pass gives it to a neighbour. */
    run_pass(&pairing, (key_parts){BY_LINE, ALL_CONTENTS}, false);
    fill_gaps(&pairing, false);
}
