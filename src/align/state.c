/* Which loss, gradient, parameter, buffer or optimizer state of one run is which of the other.
 *
 * Named state is paired by name, and in a renamed model by value and then by order. Losses and
 * outputs have no names, and are paired by value and then by order. Each pass takes its pairs out
 * of the lists, so a weaker pass sees only what the stronger ones left. */
#include "align/align.h"

#include "base/hash.h"
#include "base/occurrence.h"

enum { BY_NAME = 1, BY_OWNER = 2, BY_SHAPE = 4, BY_DIGEST = 8 };

#define BIT(role) ((uint64_t)1 << (role))

uint64_t fd_state_roles(const fd_process *a, const fd_process *b) {
    const uint64_t shared = a->roles & b->roles;
    return BIT(FD_LOSS) | BIT(FD_GRADIENT) | BIT(FD_PARAMETER) | BIT(FD_BUFFER) |
           BIT(FD_OPTIMIZER_STATE) | (shared & BIT(FD_LOSS) ? 0 : BIT(FD_MODEL_OUTPUT)) |
           (shared & BIT(FD_GRADIENT) ? 0 : BIT(FD_LEAF_GRADIENT));
}

fd_values fd_marked(fd_arena *arena, const fd_step_graph *graph, fd_role role) {
    fd_values marked = {0};
    const fd_values *all = &graph->marked[role];
    marked.items = fd_copy(arena, (const void *)all->items, all->count * sizeof(fd_value *));
    marked.count = marked.capacity = all->count;
    return marked;
}

static uint64_t key_of(const fd_value *value, int by) {
    const fd_site *site = value->node->op->site;
    uint64_t key = value->position;
    key = by & BY_NAME ? fd_mix(key, site->name_hash) : key;
    key = by & BY_OWNER ? fd_mix(key, site->class_hash) : key;
    key = by & BY_SHAPE ? fd_mix(key, value->access->layout->type_key) : key;
    return by & BY_DIGEST ? fd_mix(key, value->access->digest) : key;
}

/* Moves the values that have equal keys from `left` to `pairs`, each in its order. */
static void match(fd_arena *arena, fd_values unpaired[2], int by, fd_pairs *pairs) {
    if (!unpaired[0].count || !unpaired[1].count) {
        return;
    }
    const fd_occurrences occurrences =
        fd_occurrences_for(arena, unpaired[0].count, unpaired[1].count);
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < unpaired[side].count; i++) {
            occurrences.keys[side][i] = key_of(unpaired[side].items[i], by) | 1;
        }
    }
    fd_pair_by_occurrence(&occurrences, unpaired[0].count, unpaired[1].count, false);
    for (size_t i = 0; i < unpaired[0].count; i++) {
        const uint32_t found = occurrences.matches[i];
        if (found != FD_NO_MATCH) {
            FD_PUSH(arena, *pairs, (fd_pair){{unpaired[0].items[i], unpaired[1].items[found]}});
            unpaired[0].items[i] = unpaired[1].items[found] = NULL;
        }
    }
    for (int side = 0; side < 2; side++) {
        size_t kept = 0;
        for (size_t i = 0; i < unpaired[side].count; i++) {
            if (unpaired[side].items[i]) {
                unpaired[side].items[kept++] = unpaired[side].items[i];
            }
        }
        unpaired[side].count = kept;
    }
}

/* Several models may use one name, so pair equal values first. */
static void pair_named(fd_arena *arena, fd_values unpaired[2], fd_role role,
                       bool is_after_last_step, fd_state *state) {
    match(arena, unpaired, BY_NAME | BY_OWNER | BY_SHAPE | BY_DIGEST, &state->pairs);
    match(arena, unpaired, BY_NAME | BY_OWNER | BY_SHAPE, &state->pairs);
    match(arena, unpaired, BY_NAME | BY_OWNER, &state->pairs);
    /* When a job ends, which of its models are still alive is up to the garbage collector. */
    if (is_after_last_step) {
        return;
    }
    match(arena, unpaired, BY_SHAPE | BY_DIGEST, &state->pairs);
    match(arena, unpaired, BY_NAME | BY_SHAPE, &state->pairs);
    /* A renamed model has the same parameters in the same order. */
    if (unpaired[0].count == unpaired[1].count && role != FD_OPTIMIZER_STATE) {
        match(arena, unpaired, BY_SHAPE, &state->pairs);
    }
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < unpaired[side].count; i++) {
            FD_PUSH(arena, state->alone, unpaired[side].items[i]);
        }
    }
}

static uint64_t sum_of_keys(const fd_values *values) {
    uint64_t sum = 0;
    for (size_t i = 0; i < values->count; i++) {
        sum += key_of(values->items[i], BY_SHAPE | BY_DIGEST);
    }
    return sum;
}

static bool is_output(const fd_values *values) {
    return values->count && values->items[0]->node->op->site->role == FD_MODEL_OUTPUT;
}

static void pair_unnamed(fd_arena *arena, fd_values unpaired[2], bool needs_equal_counts,
                         fd_state *state) {
    const bool counts_agree = unpaired[0].count == unpaired[1].count;
    /* Outputs may be in another order. But if only some are equal, that may be by chance, as it
     * is for a token that comes twice. */
    if (!counts_agree || sum_of_keys(&unpaired[0]) == sum_of_keys(&unpaired[1]) ||
        !is_output(unpaired)) {
        match(arena, unpaired, BY_SHAPE | BY_DIGEST, &state->pairs);
    }
    if (counts_agree || !needs_equal_counts) {
        match(arena, unpaired, BY_NAME | BY_OWNER, &state->pairs);
        match(arena, unpaired, BY_NAME, &state->pairs);
    }
}

fd_state fd_pair_state(fd_arena *arena, fd_step_graph *const graphs[2], uint64_t roles) {
    static const fd_role order[] = {FD_LOSS,      FD_MODEL_OUTPUT, FD_LEAF_GRADIENT,  FD_GRADIENT,
                                    FD_PARAMETER, FD_BUFFER,       FD_OPTIMIZER_STATE};
    const fd_summary *a = &graphs[0]->entry->summary;
    const fd_summary *b = &graphs[1]->entry->summary;
    /* If only one run ended the step with an update, the two marked their state at different
     * moments. */
    const bool ends_alike = a->ending == b->ending && a->ending != FD_CUT;
    const bool has_gradients = ends_alike && (a->roles & b->roles & BIT(FD_GRADIENT));
    fd_state state = {0};
    for (size_t i = 0; i < FD_COUNT(order); i++) {
        const fd_role role = order[i];
        if (!(roles & BIT(role))) {
            continue;
        }
        fd_values unpaired[2] = {fd_marked(arena, graphs[0], role),
                                 fd_marked(arena, graphs[1], role)};
        if (role == FD_LOSS || role == FD_MODEL_OUTPUT || role == FD_LEAF_GRADIENT) {
            /* Two losses and their sum do not correspond, and then the gradients decide. */
            pair_unnamed(arena, unpaired,
                         role == FD_LEAF_GRADIENT || (role == FD_LOSS && has_gradients), &state);
        } else if (ends_alike) {
            pair_named(arena, unpaired, role, a->ending == FD_CLOSED, &state);
        }
    }
    return state;
}
