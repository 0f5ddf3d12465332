/* Memory holds what no recorded op put there, in the recorded order.
 *
 * - Nothing wrote it: the read sees bytes that are as the allocator left them.
 * - Something unrecorded wrote it, such as numpy or a raw pointer: a read differs from the last
 *   write. The change lies between that write and the first bad read, so both are reported.
 * - An op used it while a collective, or another stream, could still be doing so: a race. */
#include "analysis/ops/rules.h"
#include "analysis/races/races.h"

/* Bounds the time that one history takes. */
enum { MOST_OPS_SEARCHED = 1 << 20 };

static uint64_t storage_key(const fd_value *value) {
    return fd_mix(fd_trace_of(value->node)->process->identity, value->access->storage);
}

static void add_unwritten_details(fd_walk *walk, const fd_candidate *candidate,
                                  fd_finding *finding) {
    fd_op_details *details = fd_new_op_details(walk, candidate, finding);
    details->memory.is_read_by_mark = fd_kind_of(candidate->nodes[details->side]) == FD_MARK;
    fd_add_related(walk->report, finding, (fd_remark){.type = FD_LABEL_ALLOCATION},
                   candidate->evidence[0]->node);
}

fd_candidate *fd_unwritten_candidate(fd_walk *walk, fd_value *const reads[2],
                                     const fd_value *allocation, const fd_query *query) {
    fd_candidate *candidate =
        fd_new_candidate(walk, FD_UNWRITTEN_MEMORY, reads[0]->node, reads[1]->node, query);
    candidate->add_details = add_unwritten_details;
    candidate->side = fd_side_of(allocation->node);
    candidate->values[0] = reads[0];
    candidate->values[1] = reads[1];
    candidate->evidence[0] = allocation;
    fd_add_key(walk, candidate, "allocation", fd_keys_of(allocation->node)->line, 0);
    return candidate;
}

/* What one run shows of a storage between a write and a later read. */
typedef struct storage_history {
    fd_value *first_bad;  /* the first read after the last that was right */
    bool has_changed;     /* a read of the write's very elements had another digest */
    bool was_exported;    /* to numpy, which shares the memory */
    const fd_value *good; /* the write */
    const fd_value *bad;  /* the latest changed read that has statistics */
} storage_history;

static void add_read_to_history(fd_value *read, const fd_value *write, storage_history *history) {
    const bool is_comparable =
        fd_same_view(read->access, write->access) && fd_has_digest(read->access);
    const bool is_changed = is_comparable && read->access->digest != write->access->digest;
    const fd_value *counterpart = fd_counterpart(read);
    history->was_exported |=
        fd_kind_of(read->node) == FD_ESCAPE && read->access->layout->elements > 1;
    history->has_changed |= is_changed;
    if (is_changed && read->access->evidence >= FD_STATISTICS) {
        history->bad = read;
    }
    if (is_comparable && !is_changed) {
        history->first_bad = NULL;
    } else if (!history->first_bad && counterpart && fd_kind_of(read->node) != FD_ESCAPE &&
               fd_values_differ(read->access, counterpart->access)) {
        history->first_bad = read;
    }
}

/* Goes through the reads from `write` to `until`. It then goes on to the next write or the step's
 * end, since only a read of the write's very elements proves a change, and that may come later. */
static storage_history history_of(const fd_value *write, fd_value *until) {
    storage_history history = {.good = write};
    fd_value *first_bad = NULL;
    const fd_span hull = fd_access_hull(until->access);
    const fd_node *node = fd_next_node(write->node);
    for (int count = 0; node && count < MOST_OPS_SEARCHED; count++) {
        bool overwrites = false;
        for (uint32_t i = 0; i < node->op->access_count; i++) {
            fd_value *value = &node->values[i];
            if (value->access->storage == write->access->storage &&
                fd_span_overlaps(hull, fd_access_hull(value->access))) {
                overwrites |= value->access->use == FD_WRITES;
                if (value->access->use == FD_READS) {
                    add_read_to_history(value, write, &history);
                }
            }
        }
        if (node == until->node) {
            first_bad = history.first_bad ? history.first_bad : until;
        }
        const bool is_last = fd_index_of(node) + 1 == node->graph->step.op_count;
        node = first_bad && (overwrites || is_last) ? NULL : fd_next_node(node);
    }
    history.first_bad = first_bad ? first_bad : until;
    return history;
}

/* Reads have no norms. So unless the tensor itself is marked, this goes by `after`: what each side
 * next makes of it. */
static fd_permutation_hint permutation_hint(const storage_history *history,
                                            const fd_value *const after[2], uint64_t storage) {
    const fd_value *a = history->bad ? history->good : after[0];
    const fd_value *b = history->bad ? history->bad : after[1];
    const double error = a && b ? fd_relative_error(a->access, b->access) : NAN;
    if (!a || !b || isnan(error)) {
        return FD_NO_PERMUTATION_HINT;
    }
    const double norm_change = fabs(fd_norm(a->access) - fd_norm(b->access)) / fd_norm(a->access);
    if (error > FD_LEAST_PERMUTATION_ERROR &&
        norm_change < fmax(FD_ERROR_FLOOR, FD_PERMUTATION_NORM_SHARE * error * error)) {
        return FD_LOOKS_PERMUTED;
    }
    return history->bad || a->access->storage == storage ? FD_LOOKS_UNPERMUTED
                                                         : FD_NO_PERMUTATION_HINT;
}

/* The next write to the tensor in this step, or else the result of the op that reads it. */
static const fd_value *next_overwrite(const fd_value *read) {
    const fd_step_graph *graph = read->node->graph;
    for (const fd_value *value = read->node->values; value < graph->values + graph->value_count;
         value++) {
        if (value->access->use == FD_WRITES && value->access->storage == read->access->storage) {
            return value;
        }
    }
    for (uint32_t i = 0; i < read->node->op->access_count; i++) {
        if (read->node->values[i].access->use == FD_WRITES) {
            return &read->node->values[i];
        }
    }
    return NULL;
}

static void add_change_details(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    fd_op_details *details = fd_new_op_details(walk, candidate, finding);
    storage_history sides[2] = {{0}, {0}};
    for (int side = 0; side < 2; side++) {
        if (candidate->evidence[side]) {
            sides[side] = history_of(candidate->evidence[side], candidate->values[side]);
        }
        details->memory.has_changed[side] = sides[side].has_changed;
    }
    const int side =
        sides[0].has_changed != sides[1].has_changed ? sides[1].has_changed : candidate->side;
    const fd_node *writer = candidate->evidence[side]->node;
    const fd_value *const after[] = {next_overwrite(candidate->values[0]),
                                     next_overwrite(candidate->values[1])};
    details->side = side;
    details->memory.is_read_by_mark = fd_kind_of(candidate->nodes[details->side]) == FD_MARK;
    details->memory.permutation =
        permutation_hint(&sides[side], after, candidate->values[0]->access->storage);
    details->memory.may_be_shared_with_numpy = sides[side].was_exported || fd_is_entry(writer);
    fd_add_related(walk->report, finding, (fd_remark){.type = FD_LABEL_LAST_GOOD_WRITE}, writer);
    fd_add_related(walk->report, finding, (fd_remark){.type = FD_LABEL_FIRST_BAD_READ},
                   candidate->nodes[side]);
}

void fd_blame_unseen_write(fd_walk *walk, fd_value *const reads[2], fd_value *const writes[2],
                           int side, const fd_query *query) {
    /* An op that races with the last good write can land after it, and then looks like an unseen
     * write. */
    if ((side != 1 && fd_blame_race(walk, writes[0]->node, query)) ||
        (side != 0 && fd_blame_race(walk, writes[1]->node, query))) {
        return;
    }
    if (side < 0 && (writes[0]->access->evidence == FD_UNREADABLE ||
                     writes[1]->access->evidence == FD_UNREADABLE)) {
        fd_add_dead_end(walk, reads, query);
        return;
    }
    side = side < 0 ? 1 : side;
    fd_value *first[2] = {reads[0], reads[1]};
    /* Every read until the next write is bad, and one search finds the first for all of them. */
    const uint64_t key = fd_mix(fd_hash_string("unseen"), (uintptr_t)writes[side]);
    if (fd_map_put(walk->scratch, &walk->memo, key, 1)) {
        return;
    }
    fd_value *earliest = history_of(writes[side], reads[side]).first_bad;
    if (earliest->node != reads[side]->node) {
        fd_value *counterpart = fd_counterpart(earliest);
        first[0] = side ? counterpart : earliest;
        first[1] = side ? earliest : counterpart;
    }
    fd_candidate *candidate =
        fd_new_candidate(walk, FD_CHANGED_MEMORY, first[0]->node, first[1]->node, query);
    candidate->add_details = add_change_details;
    candidate->side = side;
    for (int each = 0; each < 2; each++) {
        candidate->values[each] = first[each];
        candidate->evidence[each] = writes[each];
        fd_add_key(walk, candidate, "storage", storage_key(reads[each]), 0);
    }
    fd_add_candidate(walk, candidate);
}

static void add_race_details(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    const fd_race race = {candidate->racing_op, candidate->nodes[candidate->side], candidate->type};
    fd_add_race_details(walk->report, &race, finding);
    fd_add_note(walk->report, finding,
                (fd_remark){.type = FD_NOTE_SIDE_OF_RACE, .side = candidate->side});
}

bool fd_blame_race(fd_walk *walk, fd_node *node, const fd_query *query) {
    const fd_race race = fd_race_of(walk->scratch, node);
    if (!race.earlier) {
        return false;
    }
    const uint64_t key = fd_mix(fd_hash_string("racer"), (uintptr_t)race.later);
    if (!fd_map_put(walk->scratch, &walk->memo, key, 1)) {
        fd_node *nodes[2];
        const int side = fd_side_of(node);
        nodes[side] = race.later;
        nodes[1 - side] = fd_partner(race.later);
        fd_candidate *candidate = fd_new_candidate(walk, race.type, nodes[0], nodes[1], query);
        candidate->add_details = add_race_details;
        candidate->side = side;
        candidate->racing_op = race.earlier;
        FD_PUSH(walk->scratch, candidate->keys, fd_race_key(&race));
        fd_add_candidate(walk, candidate);
    }
    return true;
}
