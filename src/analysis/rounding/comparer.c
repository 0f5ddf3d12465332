/* `--tolerance auto`: takes each step through the stages that rounding.h lists. Boundaries are
 * judged until rounding has grown so large that it could hide any fault. The steps after a fault
 * are searched for further origins. */
#include <inttypes.h>

#include "analysis/boundaries/boundaries.h"
#include "analysis/rollouts/by_token.h"
#include "analysis/rounding/rounding.h"

typedef struct value_search {
    fd_layout_search layouts;
    fd_rounding_judge judge;
    int64_t steps_met;
    bool is_abandoned;
} value_search;

static void *start(fd_analysis *analysis) {
    value_search *search = FD_NEW(&analysis->arena, value_search, 1);
    fd_start_layout_search(analysis, &search->layouts);
    search->judge = (fd_rounding_judge){.comparison = &search->layouts.comparison,
                                        .fault_step = INT64_MAX,
                                        .cleared_until = INT64_MIN};
    analysis->report->has_auto_tolerance = true;
    return search;
}

static bool begin_attempt(void *context, bool is_last) {
    (void)is_last;
    return fd_begin_layout_search(&((value_search *)context)->layouts);
}

static size_t count_marks(const fd_run_view *run_view, int64_t step, fd_role role) {
    size_t count = 0;
    for (size_t i = 0; i < run_view->traces.count; i++) {
        const fd_step_graph *graph = fd_load_step(run_view->traces.items[i], step);
        count += graph ? graph->marked[role].count : 0;
    }
    return count;
}

/* Over other numbers of ranks, or of microbatches. */
static bool splits_batch_otherwise(const fd_analysis *analysis, int64_t step) {
    const fd_run_view *views = analysis->run_views;
    return views[0].traces.count != views[1].traces.count ||
           count_marks(&views[0], step, FD_LOSS) != count_marks(&views[1], step, FD_LOSS);
}

/* Whether the weights change between the step's backward passes, as under L-BFGS, or in a run that
 * trains and ends no step. Those passes cannot be told from microbatches. */
static bool updates_between_passes(const fd_run_view *run_view, int64_t step) {
    const fd_step_graph *graph = fd_load_step(run_view->traces.items[0], step);
    const fd_values *losses = graph ? &graph->marked[FD_LOSS] : NULL;
    if (!losses || losses->count < 2) {
        return false;
    }
    const fd_values *parameters = fd_last_parameters(graph);
    for (size_t i = 0; i < parameters->count; i++) {
        for (const fd_value *write = parameters->items[i]->previous_write;
             write && write > losses->items[0]; write = write->previous_write) {
            const fd_phase phase = write->node->op->site->phase;
            if (write < losses->items[losses->count - 1] && phase != FD_FORWARD &&
                phase != FD_BACKWARD && write->node->op->reads_weights &&
                !(write->node->op->site->traits & FD_COPIES) &&
                fd_kind_of(write->node) == FD_COMPUTE) {
                return true;
            }
        }
    }
    return false;
}

static void check_settings(fd_rounding_judge *judge) {
    fd_report *report = judge->comparison->analysis->report;
    fd_finding finding;
    if (!judge->settings_differ &&
        fd_find_other_setting(judge->comparison, judge->step, &finding)) {
        finding.kind = FD_KIND_FAULT;
        fd_doubt_if_read(judge, &finding);
        FD_PUSH(&report->arena, report->findings, finding);
        judge->settings_differ = true;
        fd_note_fault(judge);
    }
}

static bool reads_out(const fd_analysis *analysis, int64_t step) {
    uint64_t roles = 0;
    for (int side = 0; side < 2; side++) {
        const fd_rank_traces *traces = &analysis->run_views[side].traces;
        for (size_t i = 0; i < traces->count; i++) {
            roles |= fd_step_entry_of(traces->items[i], step)->summary.roles;
        }
    }
    return roles >> FD_READ_OUT & 1;
}

/* Where the walk's findings all stay, it has found the further origins already. */
static fd_step_outcome outcome_of_fault(const fd_rounding_judge *judge) {
    const fd_analysis *analysis = judge->comparison->analysis;
    const bool lists_origins = analysis->options->has_auto_tolerance || !analysis->by_ops ||
                               judge->comparison->arrangements.count;
    return lists_origins && !judge->starts_apart && !analysis->report->boundaries->has_vouched_step
               ? FD_STEP_DONE
               : FD_STEP_LAST;
}

static void judge_boundaries(fd_rounding_judge *judge, const fd_boundaries *all) {
    fd_find_flips(judge);
    fd_find_rescalings(judge);
    fd_note_initial_parameters(judge, all);
    fd_judge_rounding(judge, all);
    fd_note_parameters(judge, all);
    fd_note_state_digests(judge, all);
}

static fd_boundaries measure_step(fd_rounding_judge *judge, int64_t step) {
    fd_layout_comparison *comparison = judge->comparison;
    judge->step = step;
    judge->splits_batch_otherwise = splits_batch_otherwise(comparison->analysis, step);
    fd_find_live_ops(judge);
    comparison->rounding = fmax(judge->floor, judge->forward.error);
    /* A fault's error must not widen it. */
    if (!judge->has_fault) {
        comparison->tolerance = FD_JUMP_LIMIT * comparison->rounding;
    }
    const fd_boundaries all = fd_gather_boundaries(comparison, step);
    fd_measure_boundaries(comparison, &all);
    return all;
}

/* The boundaries come first here, since they show whether the runs still have the same data. */
static fd_step_outcome compare_step_after_fault(value_search *search, int64_t step) {
    fd_rounding_judge *judge = &search->judge;
    fd_layout_comparison *comparison = judge->comparison;
    if (!fd_is_comparable_step(comparison, step)) {
        return FD_STEP_SKIPPED;
    }
    judge->python_has_read |= reads_out(comparison->analysis, step);
    judge->other_arguments = (fd_nodes){0};
    fd_boundaries all = measure_step(judge, step);
    fd_count_boundaries(&search->layouts, &all);
    check_settings(judge);
    judge_boundaries(judge, &all);
    if (!judge->starts_apart) {
        fd_find_other_arguments(judge);
    }
    return outcome_of_fault(judge);
}

static bool results_agree(const fd_run_view views[2], int64_t step) {
    const uint64_t roles = ~(uint64_t)(1U << FD_NO_ROLE | 1U << FD_MODULE_OUTPUT);
    bool agree = views[0].traces.count == views[1].traces.count;
    for (size_t i = 0; agree && i < views[0].traces.count; i++) {
        const fd_step_entry *a = fd_step_entry_of(views[0].traces.items[i], step);
        const fd_step_entry *b = fd_step_entry_of(views[1].traces.items[i], step);
        agree = a && b && a->summary.ending == FD_STEPPED &&
                fd_summaries_agree(&a->summary, &b->summary, roles);
    }
    return agree;
}

/* Judging steps that agree to the bit, before the walk's first finding, only teaches names and
 * sites. The first few and the last few do for that. */
static bool is_known_to_pass(value_search *search, int64_t step) {
    const fd_analysis *analysis = search->layouts.analysis;
    const fd_report *by_ops = analysis->by_ops;
    bool is_known = search->steps_met++ >= FD_EQUAL_STEPS_JUDGED && by_ops &&
                    by_ops->findings.count && !by_ops->lacking.count &&
                    !analysis->options->ignored.count && !(analysis->options->tolerance > 0);
    for (size_t i = 0; is_known && i < by_ops->findings.count; i++) {
        is_known = step + FD_EQUAL_STEPS_JUDGED < by_ops->findings.items[i].step;
    }
    return is_known && results_agree(analysis->run_views, step);
}

static fd_step_outcome compare_step(void *context, int64_t step) {
    value_search *search = context;
    fd_rounding_judge *judge = &search->judge;
    fd_layout_comparison *comparison = judge->comparison;
    fd_report *report = comparison->analysis->report;
    if (judge->has_fault) {
        return compare_step_after_fault(search, step);
    }
    if (is_known_to_pass(search, step)) {
        judge->cleared_until = step;
        return FD_STEP_DONE;
    }
    if (!fd_is_comparable_step(comparison, step)) {
        if (!report->boundaries->has_vouched_step) {
            judge->cleared_until = count_marks(comparison->analysis->run_views, step, FD_LOSS)
                                       ? judge->cleared_until
                                       : step;
            fd_judge_results(judge, step);
        }
        return judge->has_fault ? FD_STEP_LAST : FD_STEP_SKIPPED;
    }
    if (updates_between_passes(&comparison->analysis->run_views[0], step) ||
        updates_between_passes(&comparison->analysis->run_views[1], step)) {
        fd_add_message(
            report, &report->lacking,
            "Rounding cannot be told from a fault where weights change between the backward passes "
            "of one step. If they are updated by hand, call firstdiff.step() after each update.");
        search->is_abandoned = true;
        return FD_STEP_LAST;
    }
    fd_learn_names(comparison, step);
    fd_boundaries all = measure_step(judge, step);
    judge->has_split_batches |= judge->splits_batch_otherwise;
    report->boundaries->has_short_dtype |= judge->floor > FD_LEAST_ROUNDING_LIMIT;
    const fd_token_step tokens = fd_compare_by_token(comparison, step, &all);
    judge->has_split_batches |= tokens.is_rebatched;
    judge->has_compared |= tokens.has_compared;
    judge->forward.error = fmax(judge->forward.error, tokens.error);
    judge->rounding_error = fmax(judge->floor, judge->forward.error);
    if (tokens.has_fault) {
        fd_note_fault(judge);
        return FD_STEP_LAST;
    }
    fd_count_boundaries(&search->layouts, &all);
    check_settings(judge);
    fd_find_other_arguments(judge);
    if (!report->boundaries->has_vouched_step) {
        judge_boundaries(judge, &all);
    }
    if (!judge->has_fault && !report->boundaries->has_vouched_step) {
        judge->cleared_until = step;
        fd_judge_results(judge, step);
    }
    if (judge->has_fault) {
        judge->python_has_read |= reads_out(comparison->analysis, step);
        return judge->result_finding ? FD_STEP_LAST : outcome_of_fault(judge);
    }
    fd_report_flip(judge);

    if (!report->boundaries->has_vouched_step &&
        fmax(judge->forward.error, judge->backward.error) > FD_LARGEST_JUDGED_ERROR) {
        report->boundaries->has_vouched_step = true;
        report->boundaries->vouched_step = step;
    }
    return FD_STEP_DONE;
}

static void end_steps(void *context) {
    value_search *search = context;
    if (search->is_abandoned) {
        return;
    }
    if (!search->judge.has_fault &&
        !search->layouts.analysis->report->boundaries->has_vouched_step) {
        fd_judge_final_state(&search->judge);
    }
    if (!search->judge.has_fault) {
        fd_report_omissions(&search->layouts);
    }
}

static void conclude(void *context) {
    const value_search *search = context;
    fd_analysis *analysis = search->layouts.analysis;
    if (!search->judge.has_fault && !search->is_abandoned) {
        fd_note_nothing_compared(&search->layouts, search->judge.has_compared);
    }
    fd_report_unused_map_lines(&search->layouts);
    if (analysis->by_ops) {
        fd_merge_op_findings(&search->judge, analysis->by_ops);
    }
    fd_sort_findings_by_op(analysis->report);
}

const fd_comparer fd_value_comparer = {.pairing = FD_WHOLE_RUNS,
                                       .start = start,
                                       .begin_attempt = begin_attempt,
                                       .step = compare_step,
                                       .end_steps = end_steps,
                                       .conclude = conclude};
