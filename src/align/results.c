/* Which saved, read-out or watched tensor of one run is which of the other, within a step.
 *
 * Such tensors come in groups: all that a step saves under one name at one place, reads out at one
 * place, or watches under one name. A group that only one run has is an extra checkpoint or extra
 * logging, and is no result. Two groups agree if one holds all the values of the other, in any
 * order, since a run may also log more through the same line. Otherwise they are paired in order.
 *
 *     run A reads at line 30:  0.9  0.7           run B reads at line 30:  0.9  0.5  0.7
 *     run A reads at line 41:  0.4                run B reads at line 41:  0.3
 *
 * Here line 30 agrees, and line 41 makes the pair (0.4, 0.3).
 *
 * A place is a whole stack. But the runs are often two commits, so groups whose stack the other run
 * lacks get a second chance: reads by a line that looks like an edit of the same line, and saved
 * tensors by their name alone, or else by their shape and their place or last line. */
#include <ctype.h>

#include "align/align.h"

#include "align/steps.h"
#include "trace/describe.h"
#include "trace/reader.h"

/* Bounds the time that matching edited lines takes, which is quadratic. */
enum { MOST_PLACES_MATCHED = 256 };

typedef struct group {
    uint64_t key;
    fd_values values[2];
} group;

typedef FD_VECTOR(group) groups;

typedef uint64_t group_key(const fd_value *value);

/* Without its indices, since a list may hold the same tensors in another order. */
static uint64_t by_saved_name(const fd_value *value) {
    uint64_t key = value->position;
    bool is_index = false;
    for (const char *next = fd_name_of(value->node); *next; next++) {
        key = is_index ? key : fd_mix(key, (uint8_t)*next);
        is_index = *next == '[' || (is_index && *next != ']');
    }
    return key;
}

/* In a run that ends no step, only the backward passes before it say when something was saved. */
static uint64_t by_saved_name_and_time(const fd_value *value) {
    const fd_step_graph *graph = value->node->graph;
    const fd_values *losses = &graph->marked[FD_LOSS];
    size_t passes = 0;
    while (graph->trace->process->steps.count == 1 && passes < losses->count &&
           losses->items[passes] < value) {
        passes++;
    }
    return fd_mix(by_saved_name(value), passes == losses->count ? 0 : passes);
}

static uint64_t by_place(const fd_value *value) {
    return fd_mix(fd_keys_of(value->node)->full, value->access->slot);
}

static uint64_t by_saved_name_and_place(const fd_value *value) {
    return fd_mix(by_saved_name(value), fd_keys_of(value->node)->stack);
}

/* Any two numbers have the same shape, so those stay apart. */
static uint64_t by_shape_and_place(const fd_value *value) {
    const fd_layout *layout = value->access->layout;
    return layout->elements > 1 ? fd_mix(layout->type_key, fd_keys_of(value->node)->stack)
                                : (uintptr_t)value;
}

/* Whatever the dtype, since that may be what differs. */
static uint64_t by_size_and_line(const fd_value *value) {
    const fd_layout *layout = value->access->layout;
    return layout->elements > 1 ? fd_mix((uint64_t)layout->elements, fd_keys_of(value->node)->line)
                                : (uintptr_t)value;
}

static uint64_t by_name(const fd_value *value) {
    return fd_mix(value->node->op->site->name_hash, value->position);
}

/* In the order in which they begin. */
static groups group_values(fd_arena *arena, const fd_values values[2], group_key *key_of) {
    groups all = {0};
    fd_map indices = {0};
    FD_RESERVE(arena, all, 1);
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < values[side].count; i++) {
            const uint64_t key = key_of(values[side].items[i]);
            if (!fd_map_get(&indices, key)) {
                FD_PUSH(arena, all, (group){.key = key});
                fd_map_put(arena, &indices, key, all.count);
            }
            FD_PUSH(arena, all.items[fd_map_get(&indices, key) - 1].values[side],
                    values[side].items[i]);
        }
    }
    return all;
}

/* Moves the values that both sides have from `values` to `pairs`. */
static void take_equal(fd_arena *arena, fd_values values[2], fd_pairs *pairs) {
    uint64_t *keys[2];
    for (int side = 0; side < 2; side++) {
        keys[side] = FD_NEW(arena, uint64_t, values[side].count);
        for (size_t i = 0; i < values[side].count; i++) {
            const fd_access *access = values[side].items[i]->access;
            keys[side][i] = fd_mix(access->layout->type_key, access->digest) | 1;
        }
    }
    fd_take_pairs(arena, values, keys, pairs);
}

static void pair_group(fd_arena *arena, const fd_values values[2], fd_results *results) {
    const bool has_equal_counts = values[0].count == values[1].count;
    fd_values rest[2];
    for (int side = 0; side < 2; side++) {
        rest[side] = values[side];
        rest[side].items =
            fd_copy(arena, (const void *)rest[side].items, rest[side].count * sizeof(fd_value *));
    }
    const size_t earlier = results->pairs.count;
    take_equal(arena, rest, &results->pairs);
    /* Some values are equal by chance, and pairing those would shift the others. */
    if (has_equal_counts && rest[0].count) {
        results->pairs.count = earlier;
        rest[0] = values[0];
        rest[1] = values[1];
    }
    fd_pairs *pairs = has_equal_counts ? &results->pairs : &results->guessed;
    for (size_t i = 0; i < rest[0].count && i < rest[1].count; i++) {
        FD_PUSH(arena, *pairs, (fd_pair){{rest[0].items[i], rest[1].items[i]}});
    }
}

/* Pairs the groups that both runs have, and leaves the others' values in `values`. */
static void pair_groups(fd_arena *arena, fd_values values[2], group_key *key_of,
                        fd_results *results) {
    const groups all = group_values(arena, values, key_of);
    values[0].count = values[1].count = 0;
    for (const group *each = all.items; each < all.items + all.count; each++) {
        if (each->values[0].count && each->values[1].count) {
            pair_group(arena, each->values, results);
            continue;
        }
        const int side = !each->values[0].count;
        for (size_t i = 0; i < each->values[side].count; i++) {
            FD_PUSH(arena, values[side], each->values[side].items[i]);
        }
    }
}

/* Edited lines. */

static size_t word_length(const char *text) {
    size_t length = 0;
    while (isalnum((uint8_t)text[length]) || text[length] == '_') {
        length++;
    }
    return length;
}

static bool has_word(const char *line, const char *word, size_t length) {
    for (size_t own = 0; *line; line += own ? own : 1) {
        own = word_length(line);
        if (own == length && !strncmp(line, word, length)) {
            return true;
        }
    }
    return false;
}

static bool is_constant(const char *word, size_t length) {
    return isdigit((uint8_t)*word) || has_word("True False None", word, length);
}

static bool has_names_of(const char *line, const char *other) {
    for (size_t length = 0; *other; other += length ? length : 1) {
        length = word_length(other);
        if (length && !is_constant(other, length) && !has_word(line, other, length)) {
            return false;
        }
    }
    return true;
}

/* An edit changes constants, or only adds names or only removes them. So `print(f(x, 2).item())`
 * may be an edit of `print(f(x).item())`, and `print(accuracy.item())` is none of
 * `print(loss.item())`. */
static bool may_be_same_line(const fd_node *const nodes[2], const fd_frame *const frames[2]) {
    const char *lines[2];
    for (int side = 0; side < 2; side++) {
        lines[side] = fd_source_line(fd_trace_of(nodes[side])->process, frames[side]->file,
                                     frames[side]->line);
    }
    if (!*lines[0] || !*lines[1]) {
        return frames[0]->line == frames[1]->line &&
               !strcmp(frames[0]->function, frames[1]->function);
    }
    return has_names_of(lines[0], lines[1]) || has_names_of(lines[1], lines[0]);
}

/* How many of the two reads' callers, from the innermost on, may be the same lines. */
static size_t likeness(const fd_value *a, const fd_value *b) {
    const fd_node *const nodes[] = {a->node, b->node};
    const fd_frame *frames[] = {a->node->op->site->stack, b->node->op->site->stack};
    if (fd_keys_of(a->node)->name != fd_keys_of(b->node)->name || !frames[0] || !frames[1] ||
        a->access->slot != b->access->slot) {
        return 0;
    }
    /* Printing a tensor reads it at many of PyTorch's own lines. */
    const bool is_inside = fd_caller_frame(frames[0]) != frames[0];
    if (is_inside != (fd_caller_frame(frames[1]) != frames[1]) ||
        (is_inside && strcmp(frames[0]->function, frames[1]->function) != 0)) {
        return 0;
    }
    size_t count = 0;
    for (; frames[0] && frames[1]; count++) {
        frames[0] = fd_caller_frame(frames[0]);
        frames[1] = fd_caller_frame(frames[1]);
        if (!may_be_same_line(nodes, frames)) {
            break;
        }
        frames[0] = frames[0]->caller;
        frames[1] = frames[1]->caller;
    }
    return count;
}

/* Each of run A's places takes the most alike of run B's. Those whose values agree go first, so
 * that extra logging through a similar line takes nobody's partner. */
static void pair_edited_places(fd_arena *arena, fd_values values[2], fd_results *results) {
    groups all = group_values(arena, values, by_place);
    const size_t count = all.count < MOST_PLACES_MATCHED ? all.count : MOST_PLACES_MATCHED;
    for (int round = 0; round < 2; round++) {
        for (group *a = all.items; a < all.items + count; a++) {
            group *best = NULL;
            size_t most = 0;
            for (group *b = a + 1; a->values[0].count && b < all.items + all.count; b++) {
                const fd_value *first = a->values[0].items[0];
                const fd_value *other = b->values[1].count ? b->values[1].items[0] : NULL;
                const size_t score = other && (round || fd_same_value(first->access, other->access))
                                         ? likeness(first, other)
                                         : 0;
                best = score > most ? b : best;
                most = score > most ? score : most;
            }
            if (best) {
                pair_group(arena, (fd_values[]){a->values[0], best->values[1]}, results);
                a->values[0].count = best->values[1].count = 0;
            }
        }
    }
}

/* A thread that only saves or logs does so in whatever step training has come to by then. */
static bool is_training_thread(const fd_process *process, uint32_t thread) {
    for (size_t i = 1; thread && i < process->sites.count; i++) {
        const fd_site *site = process->sites.items[i];
        if (site->thread == thread && (site->role == FD_LOSS || site->role == FD_MODEL_OUTPUT)) {
            return true;
        }
    }
    return !thread;
}

/* The first op whose results belong to the next step: in one that ended late, the first after the
 * update. */
static size_t end_of_results(const fd_step_graph *graph) {
    return fd_step_entry_of(graph->trace, graph->number + 1)
               ? fd_end_of_update(graph->trace->process, graph->entry, &graph->step)
               : graph->step.op_count;
}

/* If the other run ends this step late, and with it its trace, then all that this run does after
 * its last update belongs here too. */
static const fd_step_graph *closing_step_to_join(const fd_step_graph *graph) {
    const fd_step_entry *next = fd_step_entry_of(graph->trace, graph->number + 1);
    const fd_rank_trace *other = graph->trace->partner;
    return next && next->summary.ending != FD_STEPPED && fd_ended_late(other, graph->number) &&
                   !fd_step_entry_of(other, graph->number + 1)
               ? fd_load_step(graph->trace, graph->number + 1)
               : NULL;
}

static fd_values marks_of(fd_arena *arena, const fd_step_graph *graph, fd_role role) {
    const fd_step_graph *before = fd_ended_late(graph->trace, graph->number - 1)
                                      ? fd_load_step(graph->trace, graph->number - 1)
                                      : NULL;
    const fd_step_graph *closing = closing_step_to_join(graph);
    const fd_step_graph *const graphs[] = {before, graph};
    fd_values marks = {0};
    for (int is_own = !before; is_own < 2; is_own++) {
        const fd_values *all = &graphs[is_own]->marked[role];
        const size_t end = is_own && closing ? SIZE_MAX : end_of_results(graphs[is_own]);
        for (size_t i = 0; i < all->count; i++) {
            if ((fd_index_of(all->items[i]->node) < end) == is_own) {
                FD_PUSH(arena, marks, all->items[i]);
            }
        }
    }
    for (size_t i = 0; closing && i < closing->marked[role].count; i++) {
        FD_PUSH(arena, marks, closing->marked[role].items[i]);
    }
    return marks;
}

static fd_values results_of(fd_arena *arena, const fd_step_graph *graph, fd_role role) {
    const fd_values marks = marks_of(arena, graph, role);
    fd_values found = {0};
    uint32_t thread = 0;
    bool counts = true;
    for (size_t i = 0; i < marks.count; i++) {
        fd_value *value = marks.items[i];
        if (value->node->op->site->thread != thread && role != FD_WATCHED) {
            thread = value->node->op->site->thread;
            counts = is_training_thread(graph->trace->process, thread);
        }
        if (counts) {
            FD_PUSH(arena, found, value);
        }
    }
    return found;
}

/* What the other run does after the update before this step lies in this step too. */
static bool is_first_after_resume(const fd_step_graph *graph, const fd_step_graph *other) {
    return !fd_step_entry_of(graph->trace, graph->number - 1) &&
           fd_step_entry_of(other->trace, other->number - 1);
}

fd_results fd_pair_results(fd_arena *arena, fd_step_graph *const graphs[2]) {
    /* Else one run has ended, and what it does last is not what the other does in mid-training. */
    const bool ends_alike = graphs[0]->entry->summary.ending == graphs[1]->entry->summary.ending;
    fd_results results = {0};
    fd_values watched[2];
    fd_values saved[2];
    fd_values read_out[2];
    for (int side = 0; side < 2; side++) {
        watched[side] = results_of(arena, graphs[side], FD_WATCHED);
        saved[side] = results_of(arena, graphs[side], FD_SAVED);
        read_out[side] = results_of(arena, graphs[side], FD_READ_OUT);
    }
    pair_groups(arena, watched, by_name, &results);
    pair_groups(arena, saved, by_saved_name_and_place, &results);
    pair_groups(arena, read_out, by_place, &results);
    if (ends_alike) {
        pair_groups(arena, saved, by_saved_name_and_time, &results);
        pair_groups(arena, saved, by_shape_and_place, &results);
        pair_groups(arena, saved, by_size_and_line, &results);
        if (!is_first_after_resume(graphs[0], graphs[1]) &&
            !is_first_after_resume(graphs[1], graphs[0])) {
            pair_edited_places(arena, read_out, &results);
        }
        for (int side = 2; side-- > 0;) {
            if (watched[side].count && !is_first_after_resume(graphs[!side], graphs[side])) {
                results.lone_watched = watched[side];
            }
        }
    }
    return results;
}
