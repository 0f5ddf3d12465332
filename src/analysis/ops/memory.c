/* `uninitialized` and `unseen_write`: memory holds what no recorded op put there. */
#include "analysis/ops/walk.h"

enum { MOST_OPS_SEARCHED = 1 << 20 };

static uint64_t storage_key(const fd_value *value) {
    return fd_mix(fd_trace_of(value->node)->process->identity, value->access->storage);
}

static const char *reader_title(fd_report *report, const fd_value *read) {
    return fd_kind_of(read->node) == FD_MARK
               ? "The step ends with"
               : fd_report_format(report, "%s reads", fd_op_title(report, read->node));
}

static void describe_unwritten(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    fd_report *report = walk->report;
    const fd_value *read = candidate->values[candidate->side];
    finding->text.summary = fd_report_format(
        report, "%s %s, in which run %s has memory that nothing has written.",
        reader_title(report, read), fd_value_title(report, read), fd_run_name(candidate->side));
    fd_add_quoted_related(report, finding, "allocation", candidate->evidence[0]->node);
    finding->text.next = "Initialise it after it is allocated; after to_empty(), that means every "
                         "parameter and buffer.";
}

fd_candidate *fd_unwritten_candidate(fd_walk *walk, fd_value *const reads[2],
                                     const fd_value *allocation, const fd_query *why) {
    fd_candidate *candidate =
        fd_new_candidate(walk, FD_CAUSE_UNINITIALIZED, reads[0]->node, reads[1]->node, why);
    candidate->describe = describe_unwritten;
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

/* Reads keep no norms. So unless the tensor itself is marked, we go by what is next made of it. */
static void note_permutation(fd_report *report, const history *seen, const fd_value *const after[2],
                             uint64_t storage, fd_finding *finding) {
    const fd_value *a = seen->bad ? seen->good : after[0];
    const fd_value *b = seen->bad ? seen->bad : after[1];
    const double error = a && b ? fd_relative_error(a->access, b->access) : NAN;
    if (!a || !b || isnan(error)) {
        return;
    }
    const double norm_change = fabs(fd_norm(a->access) - fd_norm(b->access)) / fd_norm(a->access);
    /* Noise of this size would change the norm by about half its square. */
    if (error > 1e-3 && norm_change < fmax(1e-6, 1e-2 * error * error)) {
        fd_add_quoted_note(
            report, finding,
            "The norm is unchanged though the values are not, so they look permuted.");
    } else if (seen->bad || a->access->storage == storage) {
        fd_add_quoted_note(report, finding, "The values do not look permuted.");
    }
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

static void describe_unseen(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    fd_report *report = walk->report;
    history sides[2] = {{0}, {0}};
    for (int side = 0; side < 2; side++) {
        if (candidate->evidence[side]) {
            sides[side] = history_of(candidate->evidence[side], candidate->values[side]);
        }
    }
    const bool is_in_one = sides[0].has_changed != sides[1].has_changed;
    const int side = is_in_one ? sides[1].has_changed : candidate->side;
    const fd_value *read = candidate->values[side];
    const char *where = sides[0].has_changed ? "in both runs" : "in one of the runs";
    finding->text.summary = fd_report_format(
        report, "%s %s, which has changed %s since %s wrote it.", reader_title(report, read),
        fd_value_title(report, read),
        is_in_one ? fd_report_format(report, "in run %s", fd_run_name(side)) : where,
        fd_op_title(report, candidate->evidence[side]->node));
    fd_add_quoted_related(report, finding, "last good write", candidate->evidence[side]->node);
    fd_add_quoted_related(report, finding, "first bad read", read->node);
    const fd_value *const after[] = {next_overwrite(candidate->values[0]),
                                     next_overwrite(candidate->values[1])};
    note_permutation(report, &sides[side], after, candidate->values[0]->access->storage, finding);
    if (sides[side].was_exported || fd_is_entry(candidate->evidence[side]->node)) {
        fd_add_quoted_note(report, finding,
                           "This memory may be shared with numpy, whose writes are not ops.");
    }
    finding->text.next =
        "Look between those two places for a write through numpy, a raw pointer, an "
        "extension or another thread. If there is none, test that host's memory.";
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
        fd_new_candidate(walk, FD_CAUSE_UNSEEN_WRITE, first[0]->node, first[1]->node, why);
    candidate->describe = describe_unseen;
    candidate->side = side;
    for (int each = 0; each < 2; each++) {
        candidate->values[each] = first[each];
        candidate->evidence[each] = writes[each];
        fd_add_key(walk, candidate, "storage", storage_key(reads[each]), 0);
    }
    fd_add_candidate(walk, candidate);
}
