/* `firstdiff show --nan`: from the first training state that is not finite, back along values that
 * are not finite, to the op that made one out of finite inputs.
 *
 * A NaN is often made of an Inf, as in inf - inf. So the path follows NaNs as far as they go, and
 * then Infs. If it ends at an Inf that is there on purpose, as in an attention mask, the op that
 * made the first NaN is blamed instead; and if there is no NaN, nothing is. */

#include "align/steps.h"
#include "analysis/analysis.h"
#include "analysis/ops/walk.h"
#include "model/details.h"

enum { LONGEST_PATH = 1 << 16 };

static bool is_earlier(const fd_value *a, const fd_value *b) {
    return !b || a->node->graph->number < b->node->graph->number ||
           (a->node->graph->number == b->node->graph->number &&
            fd_index_of(a->node) < fd_index_of(b->node));
}

/* A mask is filled with -inf on purpose. */
static bool is_deliberate(const fd_value *write) {
    const fd_op *op = write->node->op;
    for (uint32_t i = 0; i < op->argument_count; i++) {
        if (op->arguments[i].type == FD_REAL && isinf(op->arguments[i].real)) {
            return !(fd_not_finite(write->access) & FD_HAS_NAN);
        }
    }
    return fd_is_entry(write->node) && fd_not_finite(write->access) == FD_HAS_INF &&
           write->access->layout->elements == 1;
}

static fd_values reads_behind(fd_walk *walk, const fd_value *value) {
    fd_node *launch = fd_kind_of(value->node) == FD_WAIT ? fd_linked(value->node) : NULL;
    if (!launch || !launch->op->extras->collective) {
        return fd_inputs_of(walk->scratch, value);
    }
    bool is_complete = false;
    const fd_launches members = fd_contributors(walk->scratch, launch, &is_complete);
    fd_values reads = {0};
    for (size_t i = 0; i < members.count; i++) {
        for (uint32_t k = 0; k < members.items[i]->op->access_count; k++) {
            FD_PUSH(walk->scratch, reads, &members.items[i]->values[k]);
        }
    }
    return reads;
}

static bool is_padded(const fd_value *write) {
    return write->position == 1 && fd_not_finite(write->access) == FD_HAS_INF &&
           fd_node_is(write->node, FD_OP_PADS_WITH_INF);
}

/* The earliest write with one of `flags` that feeds `value`, or NULL. */
static fd_value *not_finite_source(fd_walk *walk, const fd_value *value, unsigned flags) {
    const fd_values reads = reads_behind(walk, value);
    fd_value *earliest = NULL;
    for (size_t i = 0; i < reads.count; i++) {
        if (reads.items[i]->access->use != FD_READS) {
            continue;
        }
        const fd_values writes = fd_sources_of(&walk->flow, reads.items[i]).writes;
        for (size_t k = 0; k < writes.count; k++) {
            if ((fd_not_finite(writes.items[k]->access) & flags) && !is_padded(writes.items[k]) &&
                is_earlier(writes.items[k], earliest)) {
                earliest = writes.items[k];
            }
        }
    }
    return earliest;
}

static void follow_back(fd_walk *walk, fd_values *path, unsigned flags) {
    while (path->count < LONGEST_PATH) {
        fd_value *source = not_finite_source(walk, path->items[path->count - 1], flags);
        if (!source) {
            return;
        }
        FD_PUSH(walk->scratch, *path, source);
    }
}

static const fd_value *unwritten_input(fd_walk *walk, const fd_value *value) {
    const fd_values reads = fd_inputs_of(walk->scratch, value);
    for (size_t i = 0; i < reads.count; i++) {
        const fd_value *allocation = fd_sources_of(&walk->flow, reads.items[i]).allocation;
        if (allocation && reads.items[i]->access->use == FD_READS) {
            return allocation;
        }
    }
    return NULL;
}

/* `made` is the first value that is not finite. `mask` is the infinite constant behind it, or NULL.
 */
static fd_finding finding_at(fd_walk *walk, const fd_value *first, const fd_value *mask) {
    fd_report *report = walk->report;
    const fd_value *allocation = unwritten_input(walk, first);
    fd_finding_type type =
        fd_kind_of(first->node) == FD_MARK ? FD_NAN_FROM_UNSEEN_WRITE : FD_NAN_FROM_OP;
    if (fd_is_entry(first->node)) {
        type = FD_NAN_IN_DATA;
    } else if (allocation) {
        type = FD_NAN_FROM_UNWRITTEN_MEMORY;
    } else if (mask) {
        type = FD_NAN_FROM_MASK;
    }
    const fd_nan_details details = {.is_nan = fd_not_finite(first->access) & FD_HAS_NAN};
    fd_finding finding = fd_new_finding(report, type, first->node);
    finding.step = fd_updates_before(first->node);
    finding.locations[0] = fd_location_of(report, first->node);
    finding.details.nan = fd_copy(&report->arena, &details, sizeof details);
    finding.shows_not_finite = true;
    if (type == FD_NAN_FROM_UNWRITTEN_MEMORY) {
        fd_add_related(report, &finding, (fd_remark){.type = FD_LABEL_ALLOCATION},
                       allocation->node);
    } else if (type == FD_NAN_FROM_MASK) {
        fd_add_related(report, &finding, (fd_remark){.type = FD_LABEL_INFINITE_CONSTANT},
                       mask->node);
    }
    return finding;
}

/* Returns false if the state is infinite on purpose. */
static bool report_state(fd_walk *walk, fd_value *state) {
    fd_values path = {0};
    FD_PUSH(walk->scratch, path, state);
    const bool has_nan = fd_not_finite(state->access) & FD_HAS_NAN;
    follow_back(walk, &path, has_nan ? FD_HAS_NAN : FD_HAS_INF);
    const size_t nan_length = path.count;
    follow_back(walk, &path, FD_HAS_INF | FD_HAS_NAN);
    const fd_value *mask = NULL;
    if (is_deliberate(path.items[path.count - 1])) {
        if (!has_nan) {
            return false;
        }
        mask = path.items[path.count - 1];
        path.count = nan_length;
    }
    const fd_value *first = path.items[path.count - 1];
    fd_report *report = walk->report;
    fd_finding finding = finding_at(walk, first, mask);
    if (has_nan && path.count > nan_length) {
        fd_add_related(report, &finding, (fd_remark){.type = FD_LABEL_FIRST_NAN},
                       path.items[nan_length - 1]->node);
    }
    for (size_t i = path.count; i-- > 0;) {
        fd_add_chain_link(report, &finding, path.items[i]->node, NAN);
    }
    fd_shorten_chain(&finding);
    FD_PUSH(&report->arena, report->findings, finding);
    return true;
}

bool fd_find_nan(fd_analysis *analysis, fd_rank_trace *trace, int64_t step) {
    const fd_step_entry *entry = fd_step_entry_of(trace, step);
    const uint64_t roles = fd_state_roles(trace->process, trace->process);
    if (entry && (entry->summary.unreadable_roles & roles)) {
        fd_add_message(analysis->report, &analysis->report->lacking,
                       "Some training state could not be fingerprinted.");
    }
    const bool may_hold = entry && (entry->summary.not_finite || entry->summary.ending == FD_CUT);
    const fd_step_graph *graph = may_hold ? fd_load_step(trace, step) : NULL;
    for (size_t i = 0; graph && i < graph->value_count; i++) {
        fd_value *value = &graph->values[i];
        const fd_site *site = value->node->op->site;
        if (site->kind == FD_MARK && (roles >> site->role & 1) && fd_not_finite(value->access) &&
            !(site->role == FD_GRADIENT && fd_was_skipped(graph)) &&
            !fd_ignores_state(analysis->options, site) && report_state(analysis->walk, value)) {
            return true;
        }
    }
    return false;
}

static void *start(fd_analysis *analysis) { return analysis; }

static fd_step_outcome search_step(void *context, int64_t step) {
    fd_analysis *analysis = context;
    fd_run_view *run_view = &analysis->run_views[0];
    fd_verify_all_ranks(run_view, step);
    for (size_t i = 0; i < run_view->traces.count; i++) {
        if (fd_find_nan(analysis, run_view->traces.items[i], step)) {
            return FD_STEP_LAST;
        }
        fd_walk_end_step(analysis->walk);
        fd_run_view_shrink(run_view, NULL);
    }
    return FD_STEP_DONE;
}

const fd_comparer fd_nan_comparer = {.pairing = FD_ONE_RUN, .start = start, .step = search_step};
