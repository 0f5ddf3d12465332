/* Training state is what a step leaves behind: losses, gradients, parameters, buffers and the
 * optimizer's state.
 *
 * Each step's summary has one digest for each role, so steps that agree are never loaded. Otherwise
 * the marks are paired and compared one by one, and those that differ are where the walk starts.
 * Before any of that, a resumed run's steps are lined up with those of the run that never stopped.
 */
#include "analysis/ops/state.h"
#include "align/align.h"
#include "align/steps.h"
#include "analysis/loss.h"
#include "analysis/ops/results.h"

fd_scales fd_measure_scales(fd_arena *arena, const fd_pairs *pairs) {
    fd_scales scales = {0};
    for (size_t i = 0; i < pairs->count; i++) {
        const fd_value *value = pairs->items[i].sides[0];
        fd_add_to_scale(arena, &scales, value->node->op->site, fd_norm(value->access),
                        (double)value->access->layout->elements);
    }
    return scales;
}

/* The relative error, with FD_NOISE_FLOOR as the least size. NaN for integers. */
static double state_error(fd_arena *arena, fd_scales *scales, const fd_pair *pair) {
    const fd_access *a = pair->sides[0]->access;
    const fd_site *site = pair->sides[0]->node->op->site;
    const double typical = fd_typical_size(arena, scales, site, (double)a->layout->elements);
    const double floor =
        site->role == FD_LOSS || site->role == FD_BUFFER || site->role >= FD_READ_OUT
            ? 0
            : FD_NOISE_FLOOR * typical;
    if (!fd_dtype_is_float(a->layout->dtype)) {
        return NAN;
    }
    return fd_distance(a, pair->sides[1]->access) / fmax(fd_norm(a), floor);
}

/* Whether state of these roles says anything about what the runs compute. In a step with no update
 * only results do: its parameters are as they were. */
static bool is_informative(uint64_t roles, const fd_summary *summary) {
    const uint64_t results =
        1U << FD_LOSS | 1U << FD_MODEL_OUTPUT | 1U << FD_LEAF_GRADIENT | 1U << FD_GRADIENT;
    return roles & (summary->ending == FD_STEPPED ? UINT64_MAX : results);
}

/* A parameter that only one run trains never passes as equal. If the other run has the tensor and
 * leaves it alone, the two are a pair. Otherwise the evidence is incomplete. */
static void pair_lone_parameters(fd_analysis *analysis, const fd_state_diff *state_diff,
                                 fd_state *state) {
    fd_map trained = {0};
    /* Gradients come before parameters. */
    for (size_t i = 0; i < state->alone.count; i++) {
        fd_value *mark = state->alone.items[i];
        const fd_site *site = mark->node->op->site;
        const int side = fd_side_of(mark->node);
        const uint64_t key = fd_mix(fd_mix(site->name_hash, site->class_hash), (uint64_t)side);
        if (site->role == FD_GRADIENT) {
            fd_map_put(&analysis->scratch, &trained, key, 1);
        }
        if (site->role != FD_PARAMETER || !fd_map_get(&trained, key) ||
            fd_ignores_state(analysis->options, site)) {
            continue;
        }
        fd_pair pair;
        pair.sides[side] = mark;
        pair.sides[!side] = fd_untrained_counterpart(mark);
        const uint64_t warning = fd_mix(fd_hash_string("trained"), (uint64_t)side);
        if (pair.sides[!side]) {
            FD_PUSH(&analysis->scratch, state->pairs, pair);
        } else if (!state_diff->state_differs &&
                   !fd_map_put(&analysis->arena, &analysis->warned, warning, 1)) {
            fd_add_message(analysis->report, &analysis->report->lacking,
                           "Run %s trains %s, which has no counterpart in the other run. If that "
                           "is intended, leave it out with --ignore.",
                           fd_run_name(side), site->name);
        }
    }
}

static void note_lone_state(fd_analysis *analysis, const fd_values *alone) {
    fd_report *report = analysis->report;
    for (size_t i = 0; i < alone->count; i++) {
        const fd_node *mark = alone->items[i]->node;
        const uint64_t key = fd_mix(mark->op->site->role, (uint64_t)fd_side_of(mark));
        if (!fd_ignores_state(analysis->options, mark->op->site) &&
            !fd_map_put(&analysis->arena, &analysis->warned, key, 1)) {
            fd_add_message(report, &report->warnings,
                           "Only run %s has the %s; state that one run lacks is not compared.",
                           fd_run_name(fd_side_of(mark)), fd_op_title(report, mark));
        }
    }
}

void fd_count_difference(fd_analysis *analysis, const fd_pair *pair, fd_scales *scales,
                         int64_t step, fd_state_diff *state_diff) {
    fd_report *report = analysis->report;
    const double error = state_error(&analysis->scratch, scales, pair);
    report->largest_error =
        isfinite(error) ? fmax(report->largest_error, error) : report->largest_error;
    if (analysis->options->tolerance > 0 && error <= analysis->options->tolerance) {
        return;
    }
    state_diff->first_differing_step =
        state_diff->differs ? state_diff->first_differing_step : step;
    state_diff->differs = true;
    const fd_node *node = pair->sides[0]->node;
    const bool is_state = node->op->site->role < FD_FINAL_STATE;
    state_diff->state_differs |= is_state;
    if (!is_state && !state_diff->first_result) {
        state_diff->first_result = fd_result_title(report, node);
    }
    const double rounding = fd_rounding_limit(pair->sides[0]->access->layout->dtype);

    state_diff->exceeds_rounding |= !(error <= rounding);
    if (node->op->site->role != FD_LOSS && node->op->site->role <= FD_FINAL_STATE) {
        fd_note_state_error(report, error, pair->sides[0]->access->layout->dtype);
    }
}

bool fd_is_known_to_agree(fd_analysis *analysis, fd_rank_trace *trace, int64_t step,
                          fd_state_diff *state_diff) {
    fd_report *report = analysis->report;
    const fd_summary *a = &fd_step_entry_of(trace, step)->summary;
    const fd_summary *b = &fd_step_entry_of(trace->partner, step)->summary;
    const uint64_t roles = fd_state_roles(trace->process, trace->partner->process);
    if ((a->unreadable_roles | b->unreadable_roles) & roles) {
        fd_add_message(report, &report->lacking, "Some training state could not be fingerprinted.");
    }
    if (!fd_summaries_agree(a, b, roles)) {
        return false;
    }
    if (fd_step_entry_of(trace, step)->is_dropped ||
        fd_step_entry_of(trace->partner, step)->is_dropped) {
        fd_note_dropped_results(report, a, b);
    } else if (!fd_results_are_known_to_agree(a, b) || fd_is_near_late_end(trace, step)) {
        return false;
    }
    fd_verify_step(trace, step);
    fd_verify_step(trace->partner, step);
    state_diff->has_compared_state |= is_informative(a->roles & roles, a);
    state_diff->has_compared |= (a->roles & b->roles) >> FD_SAVED != 0;
    return true;
}

fd_pairs fd_compare_state(fd_analysis *analysis, fd_rank_trace *trace, int64_t step,
                          fd_state_diff *state_diff) {
    fd_arena *arena = &analysis->scratch;
    const fd_summary *a = &fd_step_entry_of(trace, step)->summary;
    const uint64_t roles = fd_state_roles(trace->process, trace->partner->process);
    fd_pairs differing = {0};
    fd_step_graph *const graphs[] = {fd_load_step(trace, step), fd_load_step(trace->partner, step)};
    if (!graphs[0] || !graphs[1]) {
        return differing;
    }
    fd_state state = fd_pair_state(arena, graphs, roles);
    pair_lone_parameters(analysis, state_diff, &state);
    note_lone_state(analysis, &state.alone);
    fd_scales scales = fd_measure_scales(arena, &state.pairs);
    for (size_t i = 0; i < state.pairs.count; i++) {
        const fd_pair *pair = &state.pairs.items[i];
        const fd_site *site = pair->sides[0]->node->op->site;
        if (fd_ignores_state(analysis->options, site)) {
            continue;
        }
        state_diff->has_compared_state |= is_informative((uint64_t)1 << site->role, a);
        if (fd_values_differ(pair->sides[0]->access, pair->sides[1]->access)) {
            fd_count_difference(analysis, pair, &scales, step, state_diff);
            FD_PUSH(arena, differing, *pair);
        }
    }
    if (state.has_unpaired_gradients && !state_diff->differs) {
        fd_add_message(analysis->report, &analysis->report->lacking,
                       "The runs compute gradients for other numbers of tensors, and not the same "
                       "ones. Pass --tolerance auto, which pairs them by their parameters.");
    }
    fd_compare_results(analysis, graphs, state_diff, &differing);
    return differing;
}

/* Resumed runs. */

enum { MOST_NAMES_LISTED = 3 };

/* FD_NO_REMARK if the resumed run has all state of this role. */
static fd_remark lost_state(fd_analysis *analysis, fd_rank_trace *resumed, int64_t step,
                            fd_role role) {
    fd_arena *scratch = &analysis->scratch;
    const fd_strings names = fd_unrestored_state(scratch, resumed, step, role);
    if (!names.count) {
        return (fd_remark){.type = FD_NO_REMARK};
    }
    fd_text list = {.arena = scratch};
    for (size_t i = 0; i < names.count && i < MOST_NAMES_LISTED; i++) {
        fd_append(&list, "%s%s", i ? ", " : "", names.items[i]);
    }
    const size_t unlisted = names.count > MOST_NAMES_LISTED ? names.count - MOST_NAMES_LISTED : 0;
    return (fd_remark){.type =
                           role == FD_BUFFER ? FD_NOTE_LOST_BUFFERS : FD_NOTE_LOST_OPTIMIZER_STATE,
                       .side = resumed->run_view->side,
                       .numbers = {(int64_t)unlisted},
                       .names = {fd_report_format(analysis->report, "%s", fd_text_string(&list))}};
}

void fd_line_up_steps(fd_analysis *analysis, fd_rank_trace *trace_a, bool may_use_option,
                      fd_resume *resume) {
    fd_rank_trace *trace_b = trace_a->partner;
    int64_t offset = analysis->options->offset;
    const int64_t trial = fd_trial_steps(trace_a->process, trace_b->process) -
                          fd_trial_steps(trace_b->process, trace_a->process);
    const bool finds_offset = !analysis->options->has_offset || !may_use_option;
    if (finds_offset && trial) {
        offset = trial;
    } else if (finds_offset) {
        const fd_offset of_b = fd_find_offset(&analysis->scratch, trace_a, trace_b);
        const fd_offset of_a =
            of_b.steps ? (fd_offset){0} : fd_find_offset(&analysis->scratch, trace_b, trace_a);
        offset = of_b.steps - of_a.steps;
        resume->offset_is_guess |= of_a.is_guess || of_b.is_guess;
    }
    /* A graph holds its step number, so those loaded before the shift must be dropped. */
    if (offset != analysis->run_views[1].shift) {
        fd_run_view_close(&analysis->run_views[0]);
        fd_run_view_close(&analysis->run_views[1]);
    }
    analysis->run_views[1].shift = offset;
    analysis->report->offset = offset ? offset : analysis->report->offset;
    if (offset && offset != trial) {
        fd_rank_trace *resumed = offset > 0 ? trace_b : trace_a;
        resume->step = resumed->process->steps.items[0].number + resumed->run_view->shift;
        resume->lost_optimizer_state =
            lost_state(analysis, resumed, resume->step, FD_OPTIMIZER_STATE);
        resume->lost_buffers = lost_state(analysis, resumed, resume->step, FD_BUFFER);
    }
}

/* State that was not restored is made anew, by other ops or from other data, in the first step. */
static void report_lost_state(fd_report *report, int64_t step, fd_remark lost) {
    if (lost.type == FD_NO_REMARK) {
        return;
    }
    const bool is_optimizers = lost.type == FD_NOTE_LOST_OPTIMIZER_STATE;
    for (size_t i = 0; i < report->findings.count; i++) {
        fd_finding *finding = &report->findings.items[i];
        const bool is_made_anew =
            finding->cause == FD_CAUSE_CODE_PATH || finding->cause == FD_CAUSE_INPUT;
        if (finding->step == step && is_made_anew &&
            (finding->phase == FD_OPTIMIZER) == is_optimizers) {
            fd_add_note(report, finding, lost);
            finding->advice.type =
                is_optimizers ? FD_ADVICE_SAVE_OPTIMIZER_STATE : FD_ADVICE_SAVE_BUFFERS;
            return;
        }
    }
    fd_warn_of_finding(report, lost, &(fd_finding){.step = step});
}

void fd_report_resume(fd_report *report, const fd_resume *resume) {
    for (size_t i = 0; resume->offset_is_guess && i < report->findings.count; i++) {
        fd_finding *finding = &report->findings.items[i];
        finding->confidence = finding->confidence == FD_HIGH ? FD_MEDIUM : finding->confidence;
        fd_add_note(report, finding, (fd_remark){.type = FD_NOTE_OFFSET_IS_GUESS});
    }
    report_lost_state(report, resume->step, resume->lost_optimizer_state);
    report_lost_state(report, resume->step, resume->lost_buffers);
}
