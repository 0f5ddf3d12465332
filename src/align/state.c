/* Which loss, gradient, parameter, buffer or optimizer state of one run is which of the other.
 *
 * Named state is paired by name, and in a renamed model by value and then by order. Losses and
 * outputs have no names, and are paired by value and then by order. A tensor outside any module is
 * named after its place in an optimizer's list, which means nothing. It is paired by its value, or
 * else by the value that it started from. Each pass takes its pairs out
 * of the lists, so a weaker pass sees only what the stronger ones left. */
#include "align/align.h"

#include <math.h>

#include "align/steps.h"
#include "base/hash.h"
#include "base/occurrence.h"
#include "base/text.h"
#include "graph/relative_error.h"
#include "trace/describe.h"
#include "trace/extent.h"

enum {
    BY_NAME = 1,
    BY_OWNER = 2,
    BY_SHAPE = 4,
    BY_DIGEST = 8,
    ONLY_LISTED = 16,
    OR_RENAMED = 32 /* also those whose name the other side lacks */
};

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

static bool is_listed(const fd_site *mark) { return fd_starts_with(mark->name, "param_groups["); }

/* Of "param_groups[0][2]", also in "param_groups[0][2].exp_avg". */
static uint64_t place_hash(const char *name) { return fd_hash_bytes(name, strcspn(name, ".")); }

static uint64_t wrapped_class(const fd_node *mark) {
    return fd_map_get(&fd_trace_of(mark)->run_view->wrapped_classes, mark->op->site->class_hash);
}

uint64_t fd_state_owner(const fd_node *mark) {
    const uint64_t inner = wrapped_class(mark);
    return inner ? inner : mark->op->site->class_hash;
}

uint64_t fd_state_name(const fd_node *mark) {
    const fd_site *site = mark->op->site;
    if (!is_listed(site)) {
        return wrapped_class(mark) && strchr(site->name, '.')
                   ? fd_hash_string(fd_inner_path(site->name))
                   : site->name_hash;
    }
    const uint64_t own = place_hash(site->name);
    const uint64_t other = fd_map_get(&fd_trace_of(mark)->listed_names, own);
    return fd_mix(other ? other : own, fd_hash_string(site->name + strcspn(site->name, ".")));
}

static uint64_t key_of(const fd_value *value, int by) {
    uint64_t key = value->position;
    key = by & BY_NAME ? fd_mix(key, fd_state_name(value->node)) : key;
    key = by & BY_OWNER ? fd_mix(key, fd_state_owner(value->node)) : key;
    key = by & BY_SHAPE ? fd_mix(key, value->access->layout->type_key) : key;
    return by & BY_DIGEST ? fd_mix(key, value->access->digest) : key;
}

void fd_take_pairs(fd_arena *arena, fd_values unpaired[2], uint64_t *const keys[2],
                   fd_pairs *pairs) {
    fd_occurrences occurrences = fd_occurrences_for(arena, unpaired[0].count, unpaired[1].count);
    occurrences.keys[0] = keys[0];
    occurrences.keys[1] = keys[1];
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

static void match(fd_arena *arena, fd_values unpaired[2], int by, fd_pairs *pairs) {
    if (!unpaired[0].count || !unpaired[1].count) {
        return;
    }
    uint64_t *keys[2];
    for (int side = 0; side < 2; side++) {
        fd_map other_names = {0};
        for (size_t i = 0; (by & OR_RENAMED) && i < unpaired[!side].count; i++) {
            fd_map_put(arena, &other_names, key_of(unpaired[!side].items[i], BY_NAME | BY_OWNER),
                       1);
        }
        keys[side] = FD_NEW(arena, uint64_t, unpaired[side].count);
        for (size_t i = 0; i < unpaired[side].count; i++) {
            const fd_value *value = unpaired[side].items[i];
            const bool is_renamed =
                (by & OR_RENAMED) && !fd_map_get(&other_names, key_of(value, BY_NAME | BY_OWNER));
            keys[side][i] = !(by & ONLY_LISTED) || is_renamed || is_listed(value->node->op->site)
                                ? key_of(value, by) | 1
                                : 0;
        }
    }
    fd_take_pairs(arena, unpaired, keys, pairs);
}

/* None if two have one name, as those of two optimizers may. */
static fd_values listed_parameters(fd_arena *arena, fd_rank_trace *trace,
                                   const fd_step_entry *entry) {
    const fd_step_graph *graph = fd_load_step(trace, entry->number + trace->run_view->shift);
    fd_values listed = {0};
    fd_map names = {0};
    for (size_t i = 0; graph && i < graph->marked[FD_INITIAL_PARAMETER].count; i++) {
        fd_value *value = graph->marked[FD_INITIAL_PARAMETER].items[i];
        const fd_site *site = value->node->op->site;
        if (is_listed(site)) {
            if (fd_map_put(arena, &names, site->name_hash, 1)) {
                return (fd_values){0};
            }
            FD_PUSH(arena, listed, value);
        }
    }
    return listed;
}

static bool has_listed_state(const fd_process *process) {
    for (size_t i = 1; i < process->sites.count; i++) {
        if (process->sites.items[i]->role == FD_INITIAL_PARAMETER &&
            is_listed(process->sites.items[i])) {
            return true;
        }
    }
    return false;
}

void fd_rename_listed_state(fd_arena *scratch, fd_rank_trace *trace) {
    fd_rank_trace *other = trace->partner;
    const fd_step_entry *a = fd_first_optimizer_step(trace->process);
    const fd_step_entry *b = fd_first_optimizer_step(other->process);
    if (!a || !b ||
        a->summary.digests[FD_INITIAL_PARAMETER] == b->summary.digests[FD_INITIAL_PARAMETER] ||
        !has_listed_state(other->process)) {
        return;
    }
    fd_values unpaired[] = {listed_parameters(scratch, trace, a),
                            listed_parameters(scratch, other, b)};
    fd_pairs pairs = {0};
    match(scratch, unpaired, BY_NAME | BY_SHAPE | BY_DIGEST, &pairs);
    match(scratch, unpaired, BY_SHAPE | BY_DIGEST, &pairs);
    match(scratch, unpaired, BY_NAME | BY_SHAPE, &pairs);
    match(scratch, unpaired, BY_SHAPE, &pairs);
    match(scratch, unpaired, BY_NAME, &pairs);
    fd_arena *arena = other->run_view->arena;
    for (size_t i = 0; i < pairs.count; i++) {
        fd_value *const *sides = pairs.items[i].sides;
        fd_map_put(arena, &other->listed_names, place_hash(fd_name_of(sides[1]->node)),
                   place_hash(fd_name_of(sides[0]->node)));
    }
    /* Their own names may have been given to others. */
    for (size_t i = 0; pairs.count && i < unpaired[1].count; i++) {
        const uint64_t own = place_hash(fd_name_of(unpaired[1].items[i]->node));
        fd_map_put(arena, &other->listed_names, own, ~own);
    }
}

/* For the wrappers that fd_rename_modules does not know, such as one around an average. */
static void match_unwrapped(fd_arena *arena, fd_values unpaired[2], int wrapped, fd_pairs *pairs) {
    if (!unpaired[0].count || !unpaired[1].count) {
        return;
    }
    uint64_t *keys[2];
    for (int side = 0; side < 2; side++) {
        keys[side] = FD_NEW(arena, uint64_t, unpaired[side].count);
        for (size_t i = 0; i < unpaired[side].count; i++) {
            const fd_value *value = unpaired[side].items[i];
            const char *name = fd_name_of(value->node);
            name = side == wrapped && *fd_inner_path(name) ? fd_inner_path(name) : name;
            keys[side][i] = fd_mix(key_of(value, BY_SHAPE), fd_hash_string(name)) | 1;
        }
    }
    fd_take_pairs(arena, unpaired, keys, pairs);
}

/* Around a late end of a step, one run may mark a model that the other leaves out. */
static bool may_have_other_models(const fd_values marks[2]) {
    if (!marks[0].count || marks[0].count == marks[1].count) {
        return false;
    }
    const fd_step_graph *graph = marks[0].items[0]->node->graph;
    return fd_is_near_late_end(graph->trace, graph->number);
}

/* Several models may use one name, so pair equal values first. */
static void pair_named(fd_arena *arena, fd_values unpaired[2], fd_role role,
                       bool is_after_last_step, fd_state *state) {
    match(arena, unpaired, BY_NAME | BY_OWNER | BY_SHAPE | BY_DIGEST, &state->pairs);
    match(arena, unpaired,
          (may_have_other_models(unpaired) ? OR_RENAMED : 0) | ONLY_LISTED | BY_SHAPE | BY_DIGEST,
          &state->pairs);
    match(arena, unpaired, BY_NAME | BY_OWNER | BY_SHAPE, &state->pairs);
    match(arena, unpaired, BY_NAME | BY_OWNER, &state->pairs);
    /* When a job ends, which of its models are still alive is up to the garbage collector. */
    if (is_after_last_step) {
        return;
    }
    match(arena, unpaired, BY_SHAPE | BY_DIGEST, &state->pairs);
    match(arena, unpaired, BY_NAME | BY_SHAPE, &state->pairs);
    match_unwrapped(arena, unpaired, 0, &state->pairs);
    match_unwrapped(arena, unpaired, 1, &state->pairs);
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

static bool has_overflow(const fd_values *values) {
    for (size_t i = 0; i < values->count; i++) {
        const fd_access *access = values->items[i]->access;
        if (access->layout->elements == 1 && !isfinite(fd_only_element(access))) {
            return true;
        }
    }
    return false;
}

static void pair_unnamed(fd_arena *arena, fd_values unpaired[2], bool needs_equal_counts,
                         fd_state *state) {
    const bool counts_agree = unpaired[0].count == unpaired[1].count;
    /* Outputs may be in another order. But if only some are equal, that may be by chance, as it
     * is for a token that comes twice, or for losses that overflow. */
    if (!counts_agree || sum_of_keys(&unpaired[0]) == sum_of_keys(&unpaired[1]) ||
        !(is_output(unpaired) || has_overflow(unpaired))) {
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
    /* Models that were freed earlier have no marks here, and final state stands in for all. */
    const bool has_final_state =
        a->ending == FD_CLOSED &&
        (graphs[0]->trace->process->roles & graphs[1]->trace->process->roles & BIT(FD_FINAL_STATE));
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
            state.has_unpaired_gradients |=
                role == FD_LEAF_GRADIENT && ends_alike && unpaired[0].count && unpaired[1].count;
        } else if (ends_alike &&
                   !(has_final_state && (role == FD_PARAMETER || role == FD_BUFFER))) {
            pair_named(arena, unpaired, role, a->ending == FD_CLOSED, &state);
        }
    }
    return state;
}

/* The other run's use of the tensor, by the first op that reads it in both. */
static const fd_value *first_shared_read(const fd_value *parameter) {
    const fd_step_graph *graph = parameter->node->graph;
    for (const fd_value *read = graph->values;
         read < parameter && read->node->op->site->phase != FD_OPTIMIZER; read++) {
        const fd_value *other =
            read->access->use == FD_READS && read->access->storage == parameter->access->storage
                ? fd_counterpart(read)
                : NULL;
        if (other && fd_same_value(read->access, other->access)) {
            return other;
        }
    }
    return NULL;
}

fd_value *fd_untrained_counterpart(const fd_value *parameter) {
    const fd_value *shared = parameter->access->storage ? first_shared_read(parameter) : NULL;
    if (!shared) {
        return NULL;
    }
    fd_step_graph *graph = shared->node->graph;
    /* An update by hand comes after the optimizer's, and so in the next step. */
    const fd_step_graph *next = fd_load_step(graph->trace, graph->number + 1);
    if (next && fd_last_write(next, shared->access->storage)) {
        return NULL;
    }
    for (size_t i = graph->value_count; i-- > 0;) {
        fd_value *use = &graph->values[i];
        if (use->access->storage != shared->access->storage) {
            continue;
        }
        if (use->access->use == FD_WRITES && use > shared) {
            return NULL;
        }
        if (fd_has_digest(use->access) && use->access->offset == parameter->access->offset &&
            fd_same_arrangement(use->access->layout, parameter->access->layout)) {
            return fd_values_differ(use->access, parameter->access) ? use : NULL;
        }
    }
    return NULL;
}
