/* The results of a run besides its training state. Those that differ start the walk, as state does.
 *
 * What is saved, read out or watched belongs to a step, and align/results.c pairs it. Final models
 * belong to the whole run, and align/final_state.c pairs them after its last step. A step's summary
 * has a digest for each of these roles too, so equal results cost no step's loading. */
#include "analysis/ops/results.h"

#include "model/scope.h"
#include "trace/reader.h"

static const fd_role step_roles[] = {FD_SAVED, FD_READ_OUT, FD_WATCHED};

static bool has_role(const fd_summary *summary, fd_role role) { return summary->roles >> role & 1; }

static bool role_agrees(const fd_summary *a, const fd_summary *b, fd_role role) {
    if (has_role(a, role) && has_role(b, role)) {
        return a->digests[role] == b->digests[role] &&
               !((a->unreadable_roles | b->unreadable_roles) >> role & 1);
    }
    /* What only one run saves or reads out is no result. */
    return role != FD_WATCHED || has_role(a, role) == has_role(b, role);
}

bool fd_results_are_known_to_agree(const fd_summary *a, const fd_summary *b) {
    bool agree = true;
    for (size_t i = 0; i < FD_COUNT(step_roles); i++) {
        agree &= role_agrees(a, b, step_roles[i]);
    }
    return agree;
}

void fd_note_dropped_results(fd_report *report, const fd_summary *a, const fd_summary *b) {
    static const char *const verbs[FD_ROLE_COUNT] = {
        [FD_SAVED] = "save", [FD_READ_OUT] = "read out", [FD_WATCHED] = "watch"};
    for (size_t i = 0; i < FD_COUNT(step_roles); i++) {
        const fd_role role = step_roles[i];
        /* A run that has more ops in the step probably logs more. */
        const bool may_be_extra = role == FD_READ_OUT && a->computed != b->computed;
        if (!role_agrees(a, b, role)) {
            fd_add_message(report, may_be_extra ? &report->warnings : &report->lacking,
                           "The runs do not %s the same tensors in steps that --last dropped, so "
                           "those are not compared. Record without --last.",
                           verbs[role]);
        }
    }
}

/* Warns once for each role, so that a thousand tensors give one sentence. */
static bool is_first_gap(fd_analysis *analysis, const char *kind, const fd_node *node) {
    const uint64_t key = fd_mix(fd_hash_string(kind), node->op->site->role);
    return !fd_map_put(&analysis->arena, &analysis->warned, key, 1);
}

/* Whether the pair differs in a way that counts. */
static bool result_differs(fd_analysis *analysis, const fd_pair *pair) {
    fd_report *report = analysis->report;
    const fd_node *node = pair->sides[0]->node;
    const fd_access *a = pair->sides[0]->access;
    const fd_access *b = pair->sides[1]->access;
    if (fd_ignores_state(analysis->options, node->op->site)) {
        return false;
    }
    if (!fd_has_digest(a) || !fd_has_digest(b)) {
        if (is_first_gap(analysis, "unreadable", node)) {
            fd_add_message(report, &report->lacking, "No fingerprint could be taken of %s.",
                           fd_result_title(report, node));
        }
        return false;
    }
    return !fd_same_value(a, b) &&
           !(node->op->site->role == FD_READ_OUT &&
             fd_differs_only_by_packed_numbers(&analysis->walk->flow, pair));
}

static void compare_pairs(fd_analysis *analysis, const fd_pairs *pairs, int64_t step,
                          fd_state_diff *state_diff, fd_pairs *differing) {
    fd_scales scales = fd_measure_scales(&analysis->scratch, pairs);
    for (size_t i = 0; i < pairs->count; i++) {
        if (result_differs(analysis, &pairs->items[i])) {
            fd_count_difference(analysis, &pairs->items[i], &scales, step, state_diff);
            FD_PUSH(&analysis->scratch, *differing, pairs->items[i]);
        }
    }
}

void fd_compare_results(fd_analysis *analysis, fd_step_graph *const graphs[2],
                        fd_state_diff *state_diff, fd_pairs *differing) {
    fd_report *report = analysis->report;
    const fd_results results = fd_pair_results(&analysis->scratch, graphs);
    state_diff->has_compared |= results.pairs.count > 0;
    compare_pairs(analysis, &results.pairs, graphs[0]->number, state_diff, differing);
    /* A guess may pair values that have nothing to do with each other. It is needed only for the
     * verdict, and says nothing about the size of an error. */
    if (!state_diff->differs && !(analysis->options->tolerance > 0) &&
        !report->has_auto_tolerance) {
        compare_pairs(analysis, &results.guessed, graphs[0]->number, state_diff, differing);
    } else if ((!state_diff->differs || report->has_auto_tolerance) && results.guessed.count) {
        const fd_node *node = results.guessed.items[0].sides[0]->node;
        if (is_first_gap(analysis, "guessed", node)) {
            fd_add_message(
                report, node->op->site->role == FD_READ_OUT ? &report->warnings : &report->lacking,
                "One run has %s more often than the other, so it is not compared.",
                fd_result_title(report, node));
        }
    }
    for (size_t i = 0; i < results.lone_watched.count; i++) {
        const fd_node *node = results.lone_watched.items[i]->node;
        if (!fd_ignores_state(analysis->options, node->op->site) &&
            is_first_gap(analysis, "lone", node)) {
            fd_add_message(report, &report->lacking,
                           "Only run %s watches %s in step %lld. Watch it in both runs, or leave "
                           "it out with --ignore.",
                           fd_run_name(fd_side_of(node)), fd_name_of(node),
                           (long long)node->graph->number);
        }
    }
}

/* Final models. */

static const fd_step_entry *last_entry(const fd_rank_trace *trace) {
    return &trace->process->steps.items[trace->process->steps.count - 1];
}

static int64_t end_step(const fd_rank_trace *trace) {
    const fd_step_entry *last = last_entry(trace);
    return last->number + (last->summary.ending == FD_STEPPED) + trace->run_view->shift;
}

static bool has_final_state(const fd_process *process) {
    return (process->roles & 1U << FD_FINAL_STATE) && process->fate == FD_FINISHED &&
           !fd_fact_at(&process->facts, "record.reached_end", INT64_MAX);
}

/* Over all steps; 0 if a tensor could not be read. */
static uint64_t whole_digest(const fd_process *process, fd_role role) {
    uint64_t digest = 0;
    for (size_t i = 0; i < process->steps.count; i++) {
        const fd_summary *summary = &process->steps.items[i].summary;
        if (summary->unreadable_roles & 1U << role) {
            return 0;
        }
        digest += summary->digests[role];
    }
    return digest;
}

/* A module may be made, and dropped, without ever being initialised. */
static bool is_scratch_memory(fd_flow *flow, fd_value *mark) {
    const fd_sources sources = fd_sources_of(flow, mark);
    return sources.allocation && !sources.writes.count;
}

fd_pairs fd_compare_final_state(fd_analysis *analysis, fd_rank_trace *trace,
                                fd_state_diff *state_diff) {
    fd_rank_trace *const traces[] = {trace, trace->partner};
    fd_pairs differing = {0};
    const uint64_t digest = whole_digest(trace->process, FD_FINAL_STATE);
    if (!has_final_state(trace->process) || !has_final_state(trace->partner->process) ||
        (digest && digest == whole_digest(trace->partner->process, FD_FINAL_STATE)) ||
        end_step(trace) != end_step(trace->partner)) {
        return differing;
    }
    int64_t first_step = 0;
    for (int side = 0; side < 2; side++) {
        const int64_t own =
            traces[side]->process->steps.items[0].number + traces[side]->run_view->shift;
        first_step = own > first_step ? own : first_step;
    }
    const fd_final_state state = fd_pair_final_state(&analysis->scratch, trace, first_step);
    if (!state.is_complete) {
        fd_add_message(analysis->report, &analysis->report->warnings,
                       "Models that were freed in steps whose ops are not kept are not compared.");
    }
    fd_pairs pairs = {0};
    for (size_t i = 0; i < state.doubtful.count; i++) {
        fd_pair pair = {{NULL, NULL}};
        for (int side = 0; side < 2; side++) {
            const fd_value_address *address = &state.doubtful.items[i].sides[side];
            fd_step_graph *graph = fd_load_step(traces[side], address->step);
            pair.sides[side] = graph ? &graph->values[address->index] : NULL;
        }
        if (pair.sides[0] && pair.sides[1] &&
            !(is_scratch_memory(&analysis->walk->flow, pair.sides[0]) &&
              is_scratch_memory(&analysis->walk->flow, pair.sides[1]))) {
            FD_PUSH(&analysis->scratch, pairs, pair);
        }
    }
    compare_pairs(analysis, &pairs, end_step(trace), state_diff, &differing);
    return differing;
}

void fd_note_omitted_results(fd_analysis *analysis) {
    fd_report *report = analysis->report;
    uint64_t roles[2] = {0, 0};
    uint64_t watched[2] = {0, 0};
    for (int side = 0; side < 2; side++) {
        const fd_run *run = &analysis->runs[side];
        for (size_t i = 0; i < run->processes.count; i++) {
            roles[side] |= run->processes.items[i]->roles;
            watched[side] += whole_digest(run->processes.items[i], FD_WATCHED);
        }
    }
    report->boundaries->omits_results = (roles[0] & roles[1]) >> FD_FINAL_STATE != 0;
    if (((roles[0] | roles[1]) & 1U << FD_WATCHED) && (!watched[0] || watched[0] != watched[1])) {
        fd_add_message(report, &report->lacking,
                       "The watched tensors are not all equal, and are not compared at "
                       "boundaries. Compare runs of one layout, without --boundaries.");
    }
}
