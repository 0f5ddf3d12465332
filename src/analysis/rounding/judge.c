/* Takes a step's boundaries through the tests of deviation.c, in the order in which a difference
 * spreads, and hands those that fail to origins.c.
 *
 * A score above 1 is undecided, and above FD_FAULT_SCORE a fault. What passes raises the noise
 * level for all that follows. A fault raises it only for what it reaches. For example, with a floor
 * of 0.004, errors of 0.004, 0.009, 0.015 and 0.021 are rounding, and so would a later 0.08 be; but
 * 0.08 in second place is not.
 *
 * A module's output is no result, and may differ harmlessly: at padded positions, or by a scale
 * that the next module undoes. So a large error there counts only if training state bears it out.
 */
#include <inttypes.h>

#include "align/align.h"
#include "analysis/loss.h"
#include "analysis/rounding/deviation.h"
#include "graph/dataflow.h"

enum { MOST_POINTS = 6000 };

/* Differences that are harmless. */

static bool follows(const fd_boundary *boundary, const fd_node *node) {
    const fd_node *mark = fd_first_mark(boundary, fd_side_of(node));
    return !fd_is_forward(boundary) || mark->graph != node->graph ||
           fd_index_of(mark) > fd_index_of(node);
}

static bool is_harmless(const fd_step_judge *step, const fd_boundary *boundary,
                        const fd_deviation *found) {
    if (boundary->role == FD_GRADIENT && step->judge->forward_flip.node) {
        return fd_map_get(&step->other_rows, fd_hash_string(boundary->module));
    }
    if (!fd_is_forward(boundary) || fd_decides_verdict(step->comparison, boundary)) {
        return false;
    }
    const fd_flip *flip = &step->judge->forward_flip;
    /* After a flip, an expert has other tokens in its rows. */
    const bool has_other_rows =
        flip->node && follows(boundary, flip->node) && found->error > flip->error;
    return (found->error >= FD_LEAST_HARMLESS_ERROR &&
            found->error > FD_MOST_AMPLIFICATION * step->result_error) ||
           (has_other_rows && found->error > step->result_error) ||
           fd_awaits_reduction(step->comparison, boundary);
}

/* What the ops behind a boundary say. */

/* One that is seen to hand on its input unchanged hides nothing. */
static bool is_opaque(const fd_node *node) {
    const fd_access *result = fd_float_result(node);
    return !fd_node_is(node, FD_OP_ATEN) &&
           !(result && result != node->op->accesses && fd_same_value(node->op->accesses, result));
}

/* Whether they are all PyTorch's own, and have passed with the same scalars in an earlier step. */
static bool are_known(const fd_step_judge *step, const fd_producers *producers) {
    for (size_t i = 0; i < producers->ops.count; i++) {
        const fd_node *node = producers->ops.items[i];
        if (fd_kind_of(node) == FD_REGION ||
            (fd_kind_of(node) == FD_COMPUTE &&
             (is_opaque(node) ||
              !fd_map_get(&step->judge->cleared_sites, fd_known_op_key(node))))) {
            return false;
        }
    }
    return true;
}

/* A hash of the ops' places and scalars; 0 if one is opaque, or is not the optimizer's. */
static uint64_t optimizer_code(const fd_producers *producers) {
    uint64_t code = 0;
    for (size_t i = 0; i < producers->ops.count; i++) {
        const fd_node *node = producers->ops.items[i];
        const fd_phase phase = node->op->site->phase;
        if (phase != FD_SETUP && (phase != FD_OPTIMIZER || is_opaque(node))) {
            return 0;
        }
        code += phase == FD_OPTIMIZER ? fd_mix_arguments(fd_keys_of(node)->near, node->op) : 0;
    }
    return code;
}

/* Adam magnifies the error of a gradient's small elements, which no sketch shows: the rare rows of
 * an embedding, for one. If both runs update with the same ops, that is all that it can be. */
static bool has_same_optimizer(const fd_step_judge *step, const fd_boundary *parameter) {
    fd_producers sides[2];
    fd_find_both_producers(step->comparison, step->all, parameter, sides);
    return optimizer_code(&sides[0]) && optimizer_code(&sides[0]) == optimizer_code(&sides[1]);
}

static bool matches_a_rescaling(const fd_step_judge *step, const fd_boundary *boundary) {
    const double gain = log(boundary->rms[1] / boundary->rms[0]);
    for (size_t i = 0; i < step->judge->rescalings.count; i++) {
        const double ratio = step->judge->rescalings.items[i] / gain;
        if (ratio > 1 / FD_CHANGE_MATCH && ratio < FD_CHANGE_MATCH) {
            return true;
        }
    }
    return false;
}

/* Near the limit, the ops decide. Code that has passed before is the same mathematics, and what it
 * adds is the growth of earlier error. An op that only one run has, and that scales a tensor by
 * just the boundary's gain, is no accident of rounding. Returns the new score. */
static double weigh_ops(fd_step_judge *step, const fd_boundary *boundary,
                        const fd_deviation *found) {
    if (boundary->role == FD_PARAMETER && found->score > 1 && found->score <= 2 * FD_FAULT_SCORE &&
        fd_update_input_of(step, boundary)->is_adaptive && has_same_optimizer(step, boundary)) {
        return 1;
    }
    /* A small gradient has a wide limit, in case it is a sum that cancels. But that leaves noise.
     */
    const bool is_all_gain = boundary->method == FD_BY_SKETCH &&
                             found->gain > FD_LEAST_ROUNDING_LIMIT &&
                             FD_CHANGE_MATCH * found->gain > found->own_error;
    const bool may_be_rescaled = found->score <= FD_FAULT_SCORE &&
                                 (found->gain_score > FD_CORROBORATED_SCORE || is_all_gain) &&
                                 matches_a_rescaling(step, boundary);
    /* A few tokens may carry most of a gradient, so what a flip does to it has no sure bound. */
    if (!may_be_rescaled && boundary->role == FD_GRADIENT &&
        found->own_error <= FD_CHANGE_MATCH * step->judge->forward_flip.error) {
        return fmin(found->score, FD_FAULT_SCORE);
    }
    const double excused = found->own_error < FD_LARGEST_GROWN_ERROR ? FD_KNOWN_CODE_SCORE
                           : found->error <= found->limit ? 2 * FD_KNOWN_CODE_SCORE_IF_LARGE
                                                          : FD_KNOWN_CODE_SCORE_IF_LARGE;
    const bool may_have_grown =
        found->score > 1 && found->score <= excused && boundary->role != FD_PARAMETER;
    if (!may_be_rescaled && !may_have_grown) {
        return found->score;
    }
    fd_producers sides[2];
    fd_find_both_producers(step->comparison, step->all, boundary, sides);
    if (may_be_rescaled && fd_find_small_change(step->comparison->scratch, sides, boundary->error,
                                                log(boundary->rms[1] / boundary->rms[0]))
                               .is_rescaling) {
        return 2 * FD_FAULT_SCORE;
    }
    return may_have_grown && are_known(step, &sides[0]) && are_known(step, &sides[1])
               ? 1
               : found->score;
}

/* A boundary. */

static void add_point(const fd_step_judge *step, const fd_boundary *boundary,
                      const fd_deviation *found) {
    fd_report *report = step->comparison->analysis->report;
    const bool is_telling = boundary->role != FD_OPTIMIZER_STATE || found->score > 1;
    if (step->comparison->analysis->options->wants_page && is_telling &&
        step->judge->step <= step->judge->fault_step) {
        FD_PUSH(&report->arena, report->points,
                (fd_boundary_point){
                    step->judge->step,
                    fd_boundary_title(&report->arena, fd_name_of_boundary(boundary)), found->error,
                    step->is_behind_fault && step->has_failed ? NAN : found->limit,
                    step->is_behind_fault ? 0 : found->score});
    }
}

static void take_in_flip(fd_step_judge *step, const fd_flip *flip) {
    step->noise->level.error = fmax(step->noise->level.error, flip->error / FD_FLIP_MARGIN);
}

static void raise_noise(fd_noise *noise, const fd_boundary *boundary, const fd_deviation *found) {
    fd_raise_level(&noise->level, found);
    if (boundary->role == FD_GRADIENT || fd_is_forward(boundary)) {
        fd_raise_level(fd_is_forward(boundary) ? &noise->forward : &noise->backward, found);
    }
}

static void judge_boundary(fd_step_judge *step, fd_boundary *boundary) {
    fd_rounding_judge *judge = step->judge;
    step->is_behind_fault = judge->starts_apart || fd_is_behind_fault(step, boundary);
    step->with_faults.bias_error = fmax(step->with_faults.bias_error, step->rounding.bias_error);
    fd_noise *noise = step->noise = step->is_behind_fault ? &step->with_faults : &step->rounding;
    const bool is_exact = fd_has_had_no_arithmetic(step, boundary);
    if (judge->forward_flip.node && !is_exact && follows(boundary, judge->forward_flip.node)) {
        take_in_flip(step, &judge->forward_flip);
    }
    if (fd_is_gradient_or_moment(boundary)) {
        take_in_flip(step, &judge->backward_flip);
        fd_raise_level(&noise->level, &(fd_deviation){.error = noise->backward.error,
                                                      .passed_gain = noise->backward.gain});
    }
    fd_deviation found =
        is_exact ? fd_exact_deviation(boundary) : fd_deviation_by_role(step, boundary);
    if (fd_is_gradient_or_moment(boundary) && !fd_is_scalar_boundary(boundary)) {
        fd_update_input *input = fd_update_input_of(step, boundary);
        const double error = boundary->method == FD_BY_SKETCH
                                 ? found.own_error
                                 : fmax(found.own_error, noise->level.error);
        input->error = boundary->role == FD_GRADIENT || found.score <= 1 ? fmax(input->error, error)
                                                                         : input->error;
        input->is_adaptive |= fd_is_second_moment(boundary);
    }
    if (found.score > 1 && is_harmless(step, boundary, &found)) {
        return;
    }
    if (!is_exact && !(step->is_behind_fault && step->has_failed)) {
        found.score = weigh_ops(step, boundary, &found);
    }
    boundary->judgement = found.score > 1 ? FD_FAILS : FD_PASSES;
    judge->has_rounding |=
        found.score <= 1 && boundary->error > 0 && !step->has_failed && !step->is_behind_fault;
    add_point(step, boundary, &found);

    const bool is_fault = found.score > 1 && fd_handle_failure(step, boundary, &found);
    judge->starts_apart |= found.score > 1 && is_exact;
    if (boundary == step->odd_loss || is_exact || boundary->role == FD_PARAMETER ||
        boundary->role == FD_OPTIMIZER_STATE || boundary->role == FD_BUFFER ||
        (fd_long_sum_factor(step, boundary) > 1 && found.score <= 1)) {
        return;
    }
    /* A flip moves an expert with few tokens far more than it moves the model. */
    if (!is_fault && judge->forward_flip.node && follows(boundary, judge->forward_flip.node)) {
        found.error = fmin(found.error, FD_FLIP_MARGIN * step->typical_error);
    }
    raise_noise(&step->with_faults, boundary, &found);
    if (!is_fault && !step->is_behind_fault) {
        raise_noise(&step->rounding, boundary, &found);
    }
}

/* A step. */

static double typical_error(const fd_boundaries *all) {
    double logs = 0;
    double count = 0;
    for (size_t i = 0; i < all->count; i++) {
        const fd_boundary *boundary = all->items[i];
        if ((boundary->role == FD_GRADIENT || fd_is_forward(boundary)) && boundary->error > 0 &&
            isfinite(boundary->error)) {
            logs += log(boundary->error);
            count++;
        }
    }
    return count > 0 ? exp(logs / count) : 0;
}

static void measure_results(fd_step_judge *step) {
    fd_report *report = step->comparison->analysis->report;
    double outputs = 0;
    double gradients = 0;
    for (size_t i = 0; i < step->all->count; i++) {
        fd_boundary *boundary = step->all->items[i];
        boundary->judgement = FD_NOT_JUDGED;
        if (boundary->method == FD_UNCOMPARED || !fd_decides_verdict(step->comparison, boundary)) {
            continue;
        }
        step->judge->has_compared |= boundary->role != FD_BUFFER && boundary->role != FD_PARAMETER;
        step->has_gradients |= boundary->role == FD_GRADIENT;
        const double error =
            boundary->error > 0 ? fd_gap_of(boundary) / fd_rounding_scale(step, boundary) : 0;
        gradients = boundary->role == FD_GRADIENT ? fmax(gradients, error) : gradients;
        outputs =
            boundary->role == FD_LOSS || fd_is_forward(boundary) ? fmax(outputs, error) : outputs;
    }
    step->result_error = step->has_gradients ? gradients : outputs;
    report->largest_error =
        isfinite(step->result_error) && step->judge->step <= step->judge->fault_step
            ? fmax(report->largest_error, step->result_error)
            : report->largest_error;
}

static void note_cleared_sites(const fd_step_judge *step) {
    fd_rounding_judge *judge = step->judge;
    fd_map places[2] = {{0}, {0}};
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < judge->live[side].count; i++) {
            fd_map_put(step->comparison->scratch, &places[side],
                       fd_keys_of(judge->live[side].items[i])->near, 1);
        }
    }
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < judge->live[side].count; i++) {
            const fd_node *node = judge->live[side].items[i];
            if (fd_index_of(node) < step->cleared_before[side] &&
                !fd_map_get(&judge->faulty_ops,
                            fd_op_key(side, fd_rank_of(node), node->op->serial))) {
                fd_map_put(&step->comparison->analysis->arena, &judge->cleared_sites,
                           fd_site_key(side, node->op->site),
                           fd_map_get(&places[!side], fd_keys_of(node)->near) ? FD_CLEARED_IN_BOTH
                                                                              : FD_CLEARED_ALONE);
                if (node->op->site->phase != FD_OPTIMIZER) {
                    fd_map_put(&step->comparison->analysis->arena, &judge->cleared_sites,
                               fd_known_op_key(node), 1);
                }
            }
        }
    }
}

void fd_judge_rounding(fd_rounding_judge *judge, const fd_boundaries *all) {
    fd_report *report = judge->comparison->analysis->report;
    fd_step_judge step = {.judge = judge,
                          .comparison = judge->comparison,
                          .all = all,
                          .flow.arena = judge->comparison->scratch,
                          .typical_error = typical_error(all),
                          .spread.is_everywhere = judge->step > judge->fault_step,
                          .cleared_before = {SIZE_MAX, SIZE_MAX}};
    const double error = fmax(fmax(judge->floor, judge->forward.error), judge->weight_error);
    step.rounding = step.with_faults =
        (fd_noise){{error, judge->forward.gain}, judge->forward, judge->backward, 0};
    step.noise = &step.rounding;
    step.has_failed = step.spread.is_everywhere;
    fd_spread_from_arguments(&step);
    /* The page gets the first steps, those in which something failed, and the last. */
    if (report->points.count > MOST_POINTS && !judge->keeps_points &&
        judge->step <= judge->fault_step) {
        report->points.count = judge->points_before_step;
    }
    judge->points_before_step = report->points.count;
    measure_results(&step);
    /* Buffers are marked last, but a constant one comes before all that reads it. */
    for (int round = 0; round < 2; round++) {
        for (size_t i = 0; i < all->count; i++) {
            fd_boundary *boundary = all->items[i];
            if (fd_is_judged(&step, boundary) &&
                (boundary->role == FD_BUFFER && fd_is_constant_buffer(&step, boundary)) ==
                    (round == 0)) {
                judge_boundary(&step, boundary);
            }
            if (round && boundary->role == FD_MODULE_OUTPUT &&
                boundary->judgement == FD_NOT_JUDGED) {
                fd_map_put(judge->comparison->scratch, &step.other_rows,
                           fd_hash_string(boundary->module), 1);
            }
        }
    }
    judge->forward = step.with_faults.forward;
    judge->backward = step.with_faults.backward;
    if (judge->has_fault && !judge->has_odd_losses && (step.has_failed || !step.odd_loss)) {
        fd_compare_run_losses(judge->comparison->analysis, judge->step,
                              judge->comparison->tolerance);
    }
    if (judge->step > judge->fault_step) {
        return;
    }
    judge->rounding_error = fmax(judge->floor, step.rounding.forward.error);
    judge->keeps_points = !judge->points_before_step || (step.doubted && !judge->has_doubt);
    if (step.doubted && !step.has_failed && !judge->has_doubt) {
        judge->has_doubt = true;
        fd_report_doubt(&step);
    }
    note_cleared_sites(&step);
    if (step.odd_loss && !step.has_failed) {
        judge->has_odd_losses = true;
        fd_add_message(
            report, &report->warnings,
            "The ranks' losses do not add up to the other run's, though the gradients agree.");
    }
}
