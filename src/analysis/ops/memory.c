/* `uninitialized` and `unseen_write`: memory holds what no recorded op put there. */
#include "analysis/ops/walk.h"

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
                                     const fd_value *allocation, const fd_query *why) {
    fd_candidate *candidate =
        fd_make_candidate(walk, FD_UNWRITTEN_MEMORY, reads[0]->node, reads[1]->node, why);
    candidate->add_details = add_unwritten_details;
    candidate->side = fd_side_of(allocation->node);
    candidate->values[0] = reads[0];
    candidate->values[1] = reads[1];
    candidate->evidence[0] = allocation;
    fd_add_key(walk, candidate, "allocation", fd_keys_of(allocation->node)->line, 0);
    return candidate;
}

/* What one run shows of a storage between a write and a later read. */
typedef struct history {
    fd_value *first_bad;  /* the first read after the last that was right */
    bool has_changed;     /* a read of the write's very elements had another digest */
    bool was_exported;    /* to numpy, which shares the memory */
    const fd_value *good; /* the latest that has statistics */
    const fd_value *bad;
} history;

static void judge_read(fd_value *read, const fd_value *write, history *seen) {
    const bool is_comparable =
        fd_same_view(read->access, write->access) && fd_has_digest(read->access);
    const bool is_changed = is_comparable && read->access->digest != write->access->digest;
    const fd_value *counterpart = fd_counterpart(read);
    seen->was_exported |= fd_kind_of(read->node) == FD_ESCAPE && read->access->layout->elements > 1;
    seen->has_changed |= is_changed;
    if (is_changed && read->access->evidence >= FD_STATISTICS) {
        seen->bad = read;
    }
    if (is_comparable && !is_changed) {
        seen->first_bad = NULL;
    } else if (!seen->first_bad && counterpart && fd_kind_of(read->node) != FD_ESCAPE &&
               fd_values_differ(read->access, counterpart->access)) {
        seen->first_bad = read;
    }
}

/* Goes on past `until`, up to the next write, since a later read may see the write's elements. */
static history history_of(const fd_value *write, fd_value *until) {
    history seen = {.good = write};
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
                    judge_read(value, write, &seen);
                }
            }
        }
        if (node == until->node) {
            first_bad = seen.first_bad ? seen.first_bad : until;
        }
        const bool is_last = fd_index_of(node) + 1 == node->graph->step.op_count;
        node = first_bad && (overwrites || is_last) ? NULL : fd_next_node(node);
    }
    seen.first_bad = first_bad ? first_bad : until;
    return seen;
}

/* Reads have no norms. So unless the tensor itself is marked, this goes by `after`: what each side
 * next makes of it. */
static fd_permutation_hint permutation_hint(const history *seen, const fd_value *const after[2],
                                            uint64_t storage) {
    const fd_value *a = seen->bad ? seen->good : after[0];
    const fd_value *b = seen->bad ? seen->bad : after[1];
    const double error = a && b ? fd_relative_error(a->access, b->access) : NAN;
    if (!a || !b || isnan(error)) {
        return FD_NO_PERMUTATION_HINT;
    }
    const double norm_change = fabs(fd_norm(a->access) - fd_norm(b->access)) / fd_norm(a->access);
    if (error > FD_LEAST_PERMUTATION_ERROR &&
        norm_change < fmax(FD_ERROR_FLOOR, FD_PERMUTATION_NORM_SHARE * error * error)) {
        return FD_LOOKS_PERMUTED;
    }
    return seen->bad || a->access->storage == storage ? FD_LOOKS_UNPERMUTED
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
    history sides[2] = {{0}, {0}};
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
                           int side, const fd_query *why) {
    /* What races with the last good write can land after it. */
    if ((side != 1 && fd_blame_race(walk, writes[0]->node, why)) ||
        (side != 0 && fd_blame_race(walk, writes[1]->node, why))) {
        return;
    }
    if (side < 0 && (writes[0]->access->evidence == FD_UNREADABLE ||
                     writes[1]->access->evidence == FD_UNREADABLE)) {
        fd_blame_nothing(walk, reads, why);
        return;
    }
    side = side < 0 ? 1 : side;
    fd_value *first[2] = {reads[0], reads[1]};
    /* Every read until the next write is bad, and one search finds the first for all of them. */
    const uint64_t key = fd_mix(fd_hash_string("unseen"), (uintptr_t)writes[side]);
    if (fd_map_put(&walk->scratch, &walk->memo, key, 1)) {
        return;
    }
    fd_value *earliest = history_of(writes[side], reads[side]).first_bad;
    if (earliest->node != reads[side]->node) {
        fd_value *counterpart = fd_counterpart(earliest);
        first[0] = side ? counterpart : earliest;
        first[1] = side ? earliest : counterpart;
    }
    fd_candidate *candidate =
        fd_make_candidate(walk, FD_CHANGED_MEMORY, first[0]->node, first[1]->node, why);
    candidate->add_details = add_change_details;
    candidate->side = side;
    for (int each = 0; each < 2; each++) {
        candidate->values[each] = first[each];
        candidate->evidence[each] = writes[each];
        fd_add_key(walk, candidate, "storage", storage_key(reads[each]), 0);
    }
    fd_add_candidate(walk, candidate);
}
