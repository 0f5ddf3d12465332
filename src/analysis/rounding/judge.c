/* Takes a step's boundaries through the tests of deviation.c, in the order in which a difference
 * spreads, and has the first that fails diagnosed.
 *
 * A score above 1 is undecided, and above FD_FAULT_SCORE a fault. What passes raises the noise
 * level for all that follows. For example, with a floor of 0.004, errors of 0.004, 0.009, 0.015 and
 * 0.021 are rounding, and so would a later 0.08 be; but 0.08 in second place is not.
 *
 * A module's output is no result, and may differ harmlessly: at padded positions, or by a scale
 * that the next module undoes. So a large error there counts only if training state bears it out.
 */
#include <inttypes.h>

#include "align/align.h"
#include "analysis/loss.h"
#include "analysis/rounding/deviation.h"
#include "graph/dataflow.h"
#include "model/details.h"

enum { MOST_POINTS = 6000 };

/* Boundaries that are not judged. */

/* Where a batch is split, a number that a module returns is the piece's own. And a model's loss may
 * be divided further before backward. */
static bool is_judged(const fd_step_judge *step, const fd_boundary *boundary) {
    const fd_layout_comparison *comparison = step->comparison;
    if (boundary->method == FD_UNCOMPARED ||
        fd_ignores_state(comparison->analysis->options, fd_first_mark(boundary, 0)->op->site)) {
        return false;
    }
    /* An optimizer that is made in mid-training starts from what rounding has left. */
    if (boundary->role == FD_INITIAL_PARAMETER || boundary->role == FD_INITIAL_OPTIMIZER_STATE) {
        return !step->judge->has_rounding || step->judge->cleared_until == INT64_MIN;
    }
    if (!fd_is_forward(boundary) || fd_decides_verdict(comparison, boundary)) {
        return true;
    }
    const bool is_float = fd_dtype_is_float(fd_boundary_dtype(boundary, 0)) &&
                          fd_dtype_is_float(fd_boundary_dtype(boundary, 1));
    const bool is_data = boundary->role == FD_MODEL_INPUT &&
                         fd_boundary_dtype(boundary, 0) == fd_boundary_dtype(boundary, 1);
    const bool may_be_scaled = step->judge->splits_batch_otherwise || boundary->is_model_output;
    return (is_float || is_data) && !(fd_is_scalar_boundary(boundary) && may_be_scaled) &&
           !fd_ignores_op(comparison->analysis->options, fd_first_mark(boundary, 0)->op->site);
}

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
    const bool may_be_rescaled = found->score <= FD_FAULT_SCORE &&
                                 found->gain_score > FD_CORROBORATED_SCORE &&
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

/* Findings. */

static void raise_level(fd_noise_level *level, const fd_deviation *found) {
    level->error = fmax(level->error, isfinite(found->error) ? found->error : 1);
    level->gain = fmax(level->gain, isfinite(found->passed_gain) ? found->passed_gain : 1);
}

/* A gradient stems from all of forward too, which has passed. */
static void note_faulty_ops(fd_step_judge *step, const fd_boundary *boundary,
                            const fd_producers *producers, size_t number) {
    const fd_node *passed = producers->last_agreeing;
    for (size_t i = 0; i < producers->ops.count; i++) {
        const fd_node *node = producers->ops.items[i];
        if (fd_is_forward(boundary) || !passed || node > passed) {
            fd_map_put(&step->comparison->analysis->arena, &step->judge->faulty_ops,
                       fd_op_key(fd_side_of(node), fd_rank_of(node), node->op->serial), number);
        }
    }
    const int side = fd_side_of(producers->mark);
    if (!step->has_fault) {
        step->cleared_before[side] = passed ? fd_index_of(passed) : 0;
    }
}

static void add_finding(fd_step_judge *step, const fd_boundary *boundary, double limit,
                        fd_finding_kind kind) {
    fd_analysis *analysis = step->comparison->analysis;
    fd_report *report = analysis->report;
    fd_boundary_fault fault = fd_diagnose_boundary(step->comparison, step->all, boundary,
                                                   fmin(limit, boundary->error / 2));
    /* Without an op to name, a second jump may be the first fault's error, magnified. */
    if (step->has_fault && fault.finding.confidence == FD_LOW) {
        return;
    }
    step->judge->has_fault |= kind == FD_KIND_FAULT;
    if (fd_ignores_op(analysis->options, fault.node->op->site)) {
        fd_add_message(report, &report->lacking,
                       "Training state differs because of 1 origin that --ignore leaves out.");
        return;
    }
    fault.finding.kind = kind;
    fault.finding.size = kind == FD_KIND_FAULT ? FD_BEYOND_ROUNDING : FD_SIZE_UNKNOWN;
    if (kind == FD_KIND_UNDECIDED) {
        fault.finding.confidence = FD_LOW;
        fault.finding.advice =
            (fd_remark){.type = FD_ADVICE_RAISE_PRECISION,
                        .numbers = {step->judge->floor > FD_LEAST_ROUNDING_LIMIT}};
    }
    FD_PUSH(&report->arena, report->findings, fault.finding);
    note_faulty_ops(step, boundary, &fault.producers[0], report->findings.count);
    note_faulty_ops(step, boundary, &fault.producers[1], report->findings.count);
}

static bool follows_other_argument(const fd_step_judge *step, const fd_boundary *boundary) {
    const fd_nodes *nodes = &step->judge->other_arguments;
    const bool is_update = boundary->role == FD_PARAMETER || boundary->role == FD_OPTIMIZER_STATE;
    for (size_t i = 0; i < nodes->count; i++) {
        const fd_phase phase = nodes->items[i]->op->site->phase;

        if (phase == FD_OPTIMIZER ? is_update : follows(boundary, nodes->items[i])) {
            return true;
        }
    }
    return step->judge->settings_differ && is_update;
}

/* Whether the loss that was held back has the same factor as the gradients, and so is their cause.
 */
static bool scales_like_loss(const fd_step_judge *step, double limit) {
    return step->odd_loss && !step->has_fault &&
           fd_diagnose_boundary(step->comparison, step->all, step->odd_loss,
                                fmin(limit, step->odd_loss->error / 2))
                   .finding.type == FD_BOUNDARY_FACTOR;
}

/* Nothing lies between the loss and the first gradient that could magnify rounding. So where the
 * batch is split otherwise, any jump there means that its pieces have other weights. */
static bool weighs_pieces_otherwise(const fd_step_judge *step, const fd_boundary *boundary,
                                    const fd_deviation *found) {
    return step->judge->splits_batch_otherwise && boundary->role == FD_GRADIENT && !step->doubted &&
           !step->judge->forward_flip.node && fd_long_sum_factor(step, boundary) == 1 &&
           found->error > found->limit &&
           fd_diagnose_boundary(step->comparison, step->all, boundary,
                                fmin(found->limit, boundary->error / 2))
                   .finding.type == FD_BOUNDARY_LOSS_WEIGHTS;
}

static bool is_scaled_after_backward(const fd_boundary *gradient, int side) {
    const fd_value *write = fd_first_mark(gradient, side)->values->previous_write;
    return write && write->node->op->site->phase != FD_BACKWARD &&
           (fd_node_is(write->node, FD_OP_SCALE) || fd_is_list_op(write->node));
}

/* Clipping by the norm hands one wrong gradient's error on to all the others, as a common factor.
 * So this gives the first gradient that fails with that factor taken out, or else `first`. */
static const fd_boundary *first_before_clipping(const fd_step_judge *step, fd_boundary *first,
                                                double limit) {
    const double factor = first->rms[1] / first->rms[0];
    if (first->role != FD_GRADIENT || !(fd_error_beside_factor(first, factor) <= limit) ||
        !is_scaled_after_backward(first, 0) || !is_scaled_after_backward(first, 1)) {
        return first;
    }
    fd_step_judge trial = *step;
    size_t index = 0;
    while (step->all->items[index] != first) {
        index++;
    }
    for (size_t i = index; i < step->all->count && step->all->items[i]->role == FD_GRADIENT; i++) {
        fd_boundary unclipped = *step->all->items[i];
        if (!is_judged(step, &unclipped)) {
            continue;
        }
        unclipped.error = fd_error_beside_factor(&unclipped, factor);
        unclipped.rms[1] /= factor;
        const fd_deviation found = fd_deviation_by_role(&trial, &unclipped);
        if (found.score > FD_FAULT_SCORE) {
            for (size_t k = index; k < i; k++) {
                fd_boundary *earlier = step->all->items[k];
                earlier->judgement = is_judged(step, earlier) ? FD_PASSES : FD_NOT_JUDGED;
            }
            return step->all->items[i];
        }
        raise_level(&trial.level, &found);
    }
    return first;
}

/* Behind a fault, only another great jump in forward is a second origin. The first boundary behind
 * a scalar that differs is that scalar's. */
static void handle_failure(fd_step_judge *step, fd_boundary *boundary, const fd_deviation *found) {
    const bool is_second = step->has_fault && !step->starts_apart && fd_is_forward(boundary) &&
                           found->error > FD_JUMP_FACTOR * step->level.error;
    const bool is_explained = step->has_fault || follows_other_argument(step, boundary);
    const bool is_unconfirmed = fd_is_forward(boundary) &&
                                !fd_decides_verdict(step->comparison, boundary) &&
                                found->error >= FD_LEAST_HARMLESS_ERROR &&
                                found->error > FD_UNCONFIRMED_RATIO * step->result_error &&
                                step->result_error <= found->limit && found->gain_score <= 1;
    if (is_explained && !is_second) {
        step->has_fault = true;
    } else if (boundary->role == FD_LOSS && step->judge->splits_batch_otherwise &&
               step->has_gradients) {
        step->odd_loss = boundary;
    } else if ((found->score > FD_FAULT_SCORE && !is_unconfirmed) ||
               weighs_pieces_otherwise(step, boundary, found)) {
        /* If something was doubted on the way here, that is where it began. */
        const bool began_earlier = step->doubted && !step->has_fault;
        if (began_earlier) {
            add_finding(step, step->doubted, step->doubted_limit, FD_KIND_FAULT);
        } else {
            add_finding(step,
                        scales_like_loss(step, found->limit)
                            ? step->odd_loss
                            : first_before_clipping(step, boundary, found->limit),
                        found->limit, FD_KIND_FAULT);
        }
        step->has_fault = true;
    } else if (!step->doubted) {
        step->doubted = boundary;
        step->doubted_limit = found->limit;
    }
}

static void add_point(const fd_step_judge *step, const fd_boundary *boundary,
                      const fd_deviation *found) {
    fd_report *report = step->comparison->analysis->report;
    const bool is_telling = boundary->role != FD_OPTIMIZER_STATE || found->score > 1;
    if (step->comparison->analysis->options->wants_page && is_telling) {
        FD_PUSH(&report->arena, report->points,
                (fd_boundary_point){
                    step->judge->step,
                    fd_boundary_title(&report->arena, fd_name_of_boundary(boundary)), found->error,
                    step->has_fault ? NAN : found->limit, step->has_fault ? 0 : found->score});
    }
}

static void take_in_flip(fd_step_judge *step, const fd_flip *flip) {
    step->level.error = fmax(step->level.error, flip->error / FD_FLIP_MARGIN);
}

static void judge_boundary(fd_step_judge *step, fd_boundary *boundary) {
    fd_rounding_judge *judge = step->judge;
    const bool is_exact = fd_has_had_no_arithmetic(step, boundary);
    if (judge->forward_flip.node && !is_exact && follows(boundary, judge->forward_flip.node)) {
        take_in_flip(step, &judge->forward_flip);
    }
    if (fd_is_gradient_or_moment(boundary)) {
        take_in_flip(step, &judge->backward_flip);
        raise_level(&step->level, &(fd_deviation){.error = judge->backward.error,
                                                  .passed_gain = judge->backward.gain});
    }
    fd_deviation found =
        is_exact ? fd_exact_deviation(boundary) : fd_deviation_by_role(step, boundary);
    if (fd_is_gradient_or_moment(boundary) && !fd_is_scalar_boundary(boundary)) {
        fd_update_input *input = fd_update_input_of(step, boundary);
        const double error = boundary->method == FD_BY_SKETCH
                                 ? found.own_error
                                 : fmax(found.own_error, step->level.error);
        input->error = boundary->role == FD_GRADIENT || found.score <= 1 ? fmax(input->error, error)
                                                                         : input->error;
        input->is_adaptive |= fd_is_second_moment(boundary);
    }
    if (found.score > 1 && is_harmless(step, boundary, &found)) {
        return;
    }
    if (!is_exact && !step->has_fault) {
        found.score = weigh_ops(step, boundary, &found);
    }
    boundary->judgement = found.score > 1 ? FD_FAILS : FD_PASSES;
    judge->has_rounding |= found.score <= 1 && boundary->error > 0 && !step->has_fault &&
                           !follows_other_argument(step, boundary);
    add_point(step, boundary, &found);
    if (found.score > 1) {
        handle_failure(step, boundary, &found);
        step->starts_apart |= is_exact;
    }
    if (boundary == step->odd_loss || is_exact || boundary->role == FD_PARAMETER ||
        boundary->role == FD_OPTIMIZER_STATE || boundary->role == FD_BUFFER ||
        (fd_long_sum_factor(step, boundary) > 1 && found.score <= 1)) {
        return;
    }
    raise_level(&step->level, &found);
    if (boundary->role == FD_GRADIENT || fd_is_forward(boundary)) {
        raise_level(fd_is_forward(boundary) ? &judge->forward : &judge->backward, &found);
    }
}

/* A step. */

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
    report->largest_error = isfinite(step->result_error)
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
                          .cleared_before = {SIZE_MAX, SIZE_MAX}};
    step.level = (fd_noise_level){
        fmax(fmax(judge->floor, judge->forward.error), judge->weight_error), judge->forward.gain};
    /* The page gets the first steps, those in which something failed, and the last. */
    if (report->points.count > MOST_POINTS && !judge->keeps_points) {
        report->points.count = judge->points_before_step;
    }
    judge->points_before_step = report->points.count;
    measure_results(&step);
    /* Buffers are marked last, but a constant one comes before all that reads it. */
    for (int round = 0; round < 2; round++) {
        for (size_t i = 0; i < all->count; i++) {
            fd_boundary *boundary = all->items[i];
            if (is_judged(&step, boundary) &&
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
    judge->keeps_points = !judge->points_before_step || (step.doubted && !judge->has_doubt);
    if (step.doubted && !step.has_fault && !judge->has_doubt) {
        judge->has_doubt = true;
        add_finding(&step, step.doubted, step.doubted_limit, FD_KIND_UNDECIDED);
    }
    note_cleared_sites(&step);
    if (step.odd_loss && !step.has_fault) {
        judge->has_odd_losses = true;
        fd_add_message(
            report, &report->warnings,
            "The ranks' losses do not add up to the other run's, though the gradients agree.");
    } else if (step.has_fault && !judge->has_odd_losses) {
        fd_compare_run_losses(judge->comparison->analysis, judge->step,
                              judge->comparison->tolerance);
    }
}
