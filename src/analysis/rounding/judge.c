/* Tests a step's boundaries in the order in which a difference spreads. Each test gives a score:
 * how many times larger a deviation is than rounding explains.
 *
 *   jump    The error, against the largest error before it. Rounding accumulates, and no layer adds
 *           many times what all earlier ones have.
 *   gain    The change of the norm. An error e that has no direction moves a norm by about
 *           e * e + e / sqrt(n), so a gain of 1% stands out under a rounding error of 4%.
 *   update  See updates.c.
 *   start   Initial weights and constant buffers have been through no arithmetic, and get no more
 *           than the rounding of their own dtype.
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
#include "analysis/rounding/rounding.h"
#include "graph/dataflow.h"
#include "model/details.h"

enum { MOST_HOPS_TO_TERMS = 8, MOST_POINTS = 6000 };

typedef struct step_judge {
    fd_rounding_judge *judge;
    fd_layout_comparison *comparison;
    const fd_boundaries *all;
    fd_flow flow;
    fd_noise_level level; /* of all that comes before the boundary at hand */
    double result_error;  /* the largest among the step's gradients, or failing those its outputs */
    bool has_gradients;
    bool starts_apart;           /* in its weights or its data, so that any jump may follow */
    size_t cleared_before[2];    /* the ops of each side up to this position lie before any fault */
    bool has_fault;              /* so what follows is its consequence, unless it jumps again */
    double bias_error;           /* the largest error so far that a bias explains */
    fd_map other_rows;           /* modules that a flip may have given other tokens */
    const fd_boundary *odd_loss; /* it failed, and is held back until the gradients are judged */
    const fd_boundary *doubted;  /* the first that is undecided */
    double doubted_limit;
} step_judge;

typedef struct deviation {
    double error; /* against the larger of its own size and that of its terms */
    double own_error;
    double gain;
    double gain_score;
    double passed_gain;
    double limit; /* of the error */
    double score;

} deviation;

/* What a boundary's error is measured against. */

static fd_value *largest_float_source(step_judge *step, fd_value *value, bool must_be_finite) {
    const fd_values inputs = fd_kind_of(value->node) == FD_MARK
                                 ? (fd_values){&value, 1, 1}
                                 : fd_inputs_of(step->flow.arena, value);
    fd_value *best = NULL;
    for (size_t i = 0; i < inputs.count; i++) {
        const fd_values writes = fd_sources_of(&step->flow, inputs.items[i]).writes;
        const fd_access *write = writes.count == 1 ? writes.items[0]->access : NULL;
        if (write && fd_dtype_is_float(write->layout->dtype) &&
            (!must_be_finite || write->layout->elements == value->access->layout->elements) &&
            (!best || (must_be_finite ? fd_not_finite(best->access) != 0
                                      : fd_norm(write) > fd_norm(best->access)))) {
            best = writes.items[0];
        }
    }
    return best;
}

static fd_value *value_of(const fd_piece *piece) {
    return &piece->mark->values[piece->access - piece->mark->op->accesses];
}

static bool is_marked(const fd_piece *piece) { return fd_kind_of(piece->mark) == FD_MARK; }

/* A sum that cancels, such as an on-policy loss, has no relative error of its own. This gives the
 * root mean square of the terms that a single number was reduced from, or 0. */
static double size_of_terms(step_judge *step, const fd_piece *piece) {
    fd_value *value = is_marked(piece) ? value_of(piece) : NULL;
    for (int hop = 0; value && value->access->layout->elements == 1 && hop < MOST_HOPS_TO_TERMS;
         hop++) {
        value = largest_float_source(step, value, false);
    }
    return value ? fmax(0, fd_norm(value->access) / sqrt((double)value->access->layout->elements))
                 : 0;
}

/* A tensor with infinities, such as masked logits, has no sketch. What it was made from has. */
static double error_before_masking(step_judge *step, const fd_boundary *boundary) {
    fd_value *values[2];
    for (int side = 0; side < 2; side++) {
        const fd_piece *piece = boundary->pieces[side].items;
        values[side] =
            boundary->pieces[side].count == 1 && is_marked(piece) ? value_of(piece) : NULL;
        for (int hop = 0;
             values[side] && fd_not_finite(values[side]->access) && hop < MOST_HOPS_TO_TERMS;
             hop++) {
            values[side] = largest_float_source(step, values[side], true);
        }
    }
    return values[0] && values[1] ? fd_relative_error(values[0]->access, values[1]->access) : NAN;
}

static const fd_assembled *first_tensor(const fd_boundary *boundary) {
    return boundary->assembled[0].items;
}

static bool is_scalar(const fd_boundary *boundary) { return first_tensor(boundary)->elements == 1; }

static fd_dtype dtype_of(const fd_boundary *boundary, int side) {
    return boundary->pieces[side].items->access->layout->dtype;
}

static bool is_gradient_or_moment(const fd_boundary *boundary) {
    return boundary->role == FD_GRADIENT || boundary->role == FD_OPTIMIZER_STATE;
}

/* The size that the boundary's rounding errors are in proportion to. A gradient may be a sum that
 * cancels, as that of a bias in front of a norm is, and its terms are then as large as others'. */
static double scale_of(step_judge *step, const fd_boundary *boundary) {
    const double own = fmax(boundary->rms[0], boundary->rms[1]);
    if (is_scalar(boundary) && (boundary->role == FD_LOSS || fd_is_forward(boundary))) {
        return fmax(own, size_of_terms(step, boundary->pieces[0].items));
    }
    return is_gradient_or_moment(boundary) ? fmax(own, FD_CANCELLING_SHARE * boundary->typical_rms)
                                           : own;
}

/* The tests. */

/* Outliers make a norm depend on a few elements. It depends on at least this many. */
static double effective_count(const fd_boundary *boundary) {
    double squares = 0;
    double largest = 0;
    const int side = boundary->assembled[1].count < boundary->assembled[0].count;
    const size_t count = boundary->method == FD_BY_SKETCH ? 1 : boundary->assembled[side].count;
    for (size_t i = 0; i < count; i++) {
        const fd_fingerprint *fingerprint = &boundary->assembled[side].items[i].fingerprint;
        squares += (double)fingerprint->norm * fingerprint->norm;
        largest = fmax(largest, fingerprint->max_abs);
    }
    return fmin(FD_MOST_INDEPENDENT_ERRORS, fmax(1, squares / (largest * largest)));
}

/* A bias's gradient is a long sum, which some kernels take in the short dtype itself. Its error
 * then is larger, and has a direction, since small terms are lost. */
static double long_sum_factor(const step_judge *step, const fd_boundary *boundary) {
    const bool is_vector =
        first_tensor(boundary)->ndim < 2 && boundary->assembled[1].items->ndim < 2;
    return is_gradient_or_moment(boundary) && is_vector &&
                   step->judge->floor > FD_LEAST_ROUNDING_LIMIT
               ? FD_LONG_SUM_FACTOR
               : 1;
}

/* How far an error without a direction moves the norm. */
static double undirected_gain(const step_judge *step, const fd_boundary *boundary,
                              const deviation *found, double cancellation, double bias_error) {
    const double shrinkage = 1 - exp(-found->gain);
    /* The error that is left once the gain is taken out. By magnitude it can only be assumed. */
    const double rest =
        boundary->method == FD_BY_SKETCH
            ? fmax(sqrt(fmax(0, found->own_error * found->own_error - shrinkage * shrinkage)),
                   fmin(found->own_error, step->level.error) / 2)
            : fmax(step->level.error * cancellation, bias_error);
    return rest * rest + rest / sqrt(effective_count(boundary));
}

static double least_gain(const step_judge *step, const fd_boundary *boundary, double cancellation,
                         double bias_error) {
    const fd_rounding_judge *judge = step->judge;

    /* A token that goes to another expert takes its share of the gradient along. */
    const double flipped =
        is_gradient_or_moment(boundary) ? judge->forward_flip.error / FD_FLIP_MARGIN : 0;
    return fmax(FD_LEAST_ROUNDING_LIMIT, FD_GAIN_FLOOR * judge->floor) * cancellation *
               long_sum_factor(step, boundary) +
           bias_error / 2 + flipped;
}

static deviation measure_deviation(step_judge *step, const fd_boundary *boundary) {
    const fd_rounding_judge *judge = step->judge;
    const double own = fmax(boundary->rms[0], boundary->rms[1]);
    const double scale = scale_of(step, boundary);
    double gap = fd_gap_of(boundary);
    if (boundary->method == FD_BY_MAGNITUDE &&
        first_tensor(boundary)->fingerprint.flags & FD_HAS_INF) {
        gap = fmax(gap, error_before_masking(step, boundary) * own);
    }
    deviation found = {.error = gap > 0 ? gap / scale : 0, .own_error = gap > 0 ? gap / own : 0};
    found.error = isinf(boundary->error) ? INFINITY : found.error;
    /* Adam moves a bias whose gradient is noise by its whole learning rate. */
    const double bias_gap = boundary->role == FD_BUFFER ? judge->vector_gap
                            : fd_is_forward(boundary)   ? fd_vector_gap(judge, boundary->module)
                                                        : 0;
    const double bias_error = bias_gap > 0 ? bias_gap / scale : 0;
    found.limit =
        FD_JUMP_LIMIT * fmax(step->level.error * sqrt(long_sum_factor(step, boundary)), bias_error);
    found.limit = fmax(found.limit, FD_GAIN_GROWTH * step->bias_error);
    found.score = found.error / found.limit;
    if (found.error > 0 && !is_scalar(boundary) && !boundary->is_sum_of_terms) {
        found.gain = fabs(log(boundary->rms[1] / boundary->rms[0]));
        const double undirected = undirected_gain(step, boundary, &found, scale / own, bias_error);
        const double least = least_gain(step, boundary, scale / own, bias_error);
        const double score = fmin(found.gain, 1) / fmax(fmax(FD_GAIN_LIMIT * undirected, least),
                                                        FD_GAIN_GROWTH * step->level.gain);
        found.gain_score = score;
        /* Only a gain that is no accident of this tensor's own error is handed on. */
        found.passed_gain =
            scale > own || found.gain <= bias_error ? 0 : fmax(0, found.gain - undirected);

        found.score = fmax(found.score, score);
    }
    /* What a bias explains may be handed on, but seldom is: a softmax or a norm removes it. */
    if (found.error <= FD_JUMP_LIMIT * bias_error) {
        step->bias_error = fmax(step->bias_error, found.error);
        found.error = fmin(found.error, step->level.error);
    }

    return found;
}

static deviation exact_deviation(const fd_boundary *boundary) {
    const double epsilon =
        fmax(fd_dtype_epsilon(dtype_of(boundary, 0)), fd_dtype_epsilon(dtype_of(boundary, 1)));
    deviation found = {.error = boundary->error,
                       .own_error = boundary->error,
                       .limit = fmax(FD_ERROR_FLOOR, epsilon)};
    const bool is_float =
        fd_dtype_is_float(dtype_of(boundary, 0)) && fd_dtype_is_float(dtype_of(boundary, 1));
    const bool is_same_type = dtype_of(boundary, 0) == dtype_of(boundary, 1);
    /* In one short dtype, a few elements that differ are less than its epsilon. */
    found.limit =
        is_float && is_same_type ? fmin(found.limit, FD_LEAST_ROUNDING_LIMIT) : found.limit;
    found.score = found.error > found.limit ? INFINITY : 0;
    return found;
}

/* A buffer that the step has not written. */
static bool is_constant(step_judge *step, const fd_boundary *buffer) {
    for (int side = 0; side < 2; side++) {
        fd_value *mark = value_of(buffer->pieces[side].items);
        const fd_value *write = mark->previous_write;
        const bool is_first =
            mark->node->graph->entry == fd_trace_of(mark->node)->process->steps.items;
        if (!is_first || (write && write->node->op->site->phase != FD_SETUP)) {
            return false;
        }
    }
    return !fd_is_light(step->comparison->analysis->report);
}

static bool has_had_no_arithmetic(step_judge *step, const fd_boundary *boundary) {
    const bool is_data = boundary->role == FD_MODEL_INPUT &&
                         !fd_dtype_is_float(dtype_of(boundary, 0)) &&
                         dtype_of(boundary, 0) == dtype_of(boundary, 1);
    return boundary->role == FD_INITIAL_PARAMETER || boundary->role == FD_INITIAL_OPTIMIZER_STATE ||
           is_data || (boundary->role == FD_BUFFER && is_constant(step, boundary));
}

static fd_update_input *update_input_of(step_judge *step, const fd_boundary *boundary) {
    fd_rounding_judge *judge = step->judge;
    fd_arena *arena = &step->comparison->analysis->arena;
    const uint64_t key =
        fd_hash_string(boundary->role == FD_OPTIMIZER_STATE
                           ? fd_parent_name(step->comparison->scratch, boundary->name)
                           : boundary->name);
    if (!fd_map_get(&judge->known_inputs, key)) {
        FD_PUSH(arena, judge->update_inputs, (fd_update_input){NAN, false});
        fd_map_put(arena, &judge->known_inputs, key, judge->update_inputs.count);
    }
    return &judge->update_inputs.items[fd_map_get(&judge->known_inputs, key) - 1];
}

/* A moment is made of its own parameter's gradients, so it is judged by their errors alone. */
static deviation moment_deviation(step_judge *step, const fd_boundary *moment) {
    const double gap = fd_gap_of(moment);
    const double gradients = is_scalar(moment) ? 0 : update_input_of(step, moment)->error;
    deviation found = {.limit =
                           FD_JUMP_LIMIT * fmax(step->judge->floor,
                                                isnan(gradients) ? step->level.error : gradients)};
    if (gap > 0) {
        found.error = gap / scale_of(step, moment);
        found.own_error = gap / fmax(moment->rms[0], moment->rms[1]);
    }
    found.score = isinf(moment->error)
                      ? INFINITY
                      : found.error / (is_scalar(moment) && first_tensor(moment)->ndim
                                           ? FD_JUMP_LIMIT * step->level.error
                                           : found.limit);
    return found;
}

/* A parameter that no optimizer has updated, such as an average, follows the others. */
static deviation parameter_deviation(step_judge *step, const fd_boundary *parameter) {
    const fd_update_input *input = update_input_of(step, parameter);
    deviation found = {.error = parameter->error, .own_error = parameter->error};
    if (isnan(input->error)) {
        const double drift =
            fmax(step->judge->weight_error, step->judge->vector_gap / parameter->rms[0]);
        found.limit = FD_JUMP_LIMIT * fmax(step->level.error, drift);
        found.score = found.error / found.limit;
    } else {
        found.score = isinf(parameter->error) ? INFINITY
                                              : fd_update_score(step->judge, parameter,
                                                                input->error, input->is_adaptive);
        found.limit = found.error / fmax(found.score, 1 / FD_JUMP_LIMIT);
    }
    return found;
}

static deviation deviation_by_role(step_judge *step, const fd_boundary *boundary) {
    if (boundary->role == FD_OPTIMIZER_STATE) {
        return moment_deviation(step, boundary);
    }
    return boundary->role == FD_PARAMETER ? parameter_deviation(step, boundary)
                                          : measure_deviation(step, boundary);
}

/* Boundaries that are not judged. */

/* Where a batch is split, a number that a module returns is the piece's own. And a model's loss may
 * be divided further before backward. */
static bool is_judged(const step_judge *step, const fd_boundary *boundary) {
    const fd_layout_comparison *comparison = step->comparison;
    if (boundary->method == FD_UNCOMPARED ||
        fd_ignores_state(comparison->analysis->options, fd_first_mark(boundary, 0)->op->site)) {
        return false;
    }
    if (!fd_is_forward(boundary) || fd_decides_verdict(comparison, boundary)) {
        return true;
    }
    const bool is_float =
        fd_dtype_is_float(dtype_of(boundary, 0)) && fd_dtype_is_float(dtype_of(boundary, 1));
    const bool is_data =
        boundary->role == FD_MODEL_INPUT && dtype_of(boundary, 0) == dtype_of(boundary, 1);
    const bool may_be_scaled = step->judge->splits_batch_otherwise || boundary->is_model_output;
    return (is_float || is_data) && !(is_scalar(boundary) && may_be_scaled) &&
           !fd_ignores_op(comparison->analysis->options, fd_first_mark(boundary, 0)->op->site);
}

static bool follows(const fd_boundary *boundary, const fd_node *node) {
    const fd_node *mark = fd_first_mark(boundary, fd_side_of(node));
    return !fd_is_forward(boundary) || mark->graph != node->graph ||
           fd_index_of(mark) > fd_index_of(node);
}

static bool is_harmless(const step_judge *step, const fd_boundary *boundary,
                        const deviation *found) {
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
static bool are_known(const step_judge *step, const fd_producers *producers) {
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
static bool has_same_optimizer(const step_judge *step, const fd_boundary *parameter) {
    fd_producers sides[2];
    fd_find_both_producers(step->comparison, step->all, parameter, sides);
    return optimizer_code(&sides[0]) && optimizer_code(&sides[0]) == optimizer_code(&sides[1]);
}

static bool matches_a_rescaling(const step_judge *step, const fd_boundary *boundary) {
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
static double weigh_ops(step_judge *step, const fd_boundary *boundary, const deviation *found) {
    if (boundary->role == FD_PARAMETER && found->score > 1 && found->score <= 2 * FD_FAULT_SCORE &&
        update_input_of(step, boundary)->is_adaptive && has_same_optimizer(step, boundary)) {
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

/* A gradient stems from all of forward too, which has passed. */
static void note_faulty_ops(step_judge *step, const fd_boundary *boundary,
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

static void add_finding(step_judge *step, const fd_boundary *boundary, double limit,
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

static bool follows_other_argument(const step_judge *step, const fd_boundary *boundary) {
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
static bool scales_like_loss(const step_judge *step, double limit) {
    return step->odd_loss && !step->has_fault &&
           fd_diagnose_boundary(step->comparison, step->all, step->odd_loss,
                                fmin(limit, step->odd_loss->error / 2))
                   .finding.type == FD_BOUNDARY_FACTOR;
}

/* Behind a fault, only another great jump in forward is a second origin. The first boundary behind
 * a scalar that differs is that scalar's. */
static void handle_failure(step_judge *step, fd_boundary *boundary, const deviation *found) {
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
    } else if (found->score > FD_FAULT_SCORE && !is_unconfirmed) {
        /* If something was doubted on the way here, that is where it began. */
        const bool began_earlier = step->doubted && !step->has_fault;
        if (began_earlier) {
            add_finding(step, step->doubted, step->doubted_limit, FD_KIND_FAULT);
        } else {
            add_finding(step, scales_like_loss(step, found->limit) ? step->odd_loss : boundary,
                        found->limit, FD_KIND_FAULT);
        }
        step->has_fault = true;
    } else if (!step->doubted) {
        step->doubted = boundary;
        step->doubted_limit = found->limit;
    }
}

static void raise_level(fd_noise_level *level, const deviation *found) {
    level->error = fmax(level->error, isfinite(found->error) ? found->error : 1);
    level->gain = fmax(level->gain, isfinite(found->passed_gain) ? found->passed_gain : 1);
}

static void add_point(const step_judge *step, const fd_boundary *boundary, const deviation *found) {
    fd_report *report = step->comparison->analysis->report;
    if (step->comparison->analysis->options->wants_page) {
        FD_PUSH(
            &report->arena, report->points,
            (fd_boundary_point){step->judge->step,
                                fd_boundary_title(&report->arena, fd_name_of_boundary(boundary)),
                                found->error, found->limit, found->score});
    }
}

static void take_in_flip(step_judge *step, const fd_flip *flip) {
    step->level.error = fmax(step->level.error, flip->error / FD_FLIP_MARGIN);
}

static void judge_boundary(step_judge *step, fd_boundary *boundary) {
    fd_rounding_judge *judge = step->judge;
    const bool is_exact = has_had_no_arithmetic(step, boundary);
    if (judge->forward_flip.node && !is_exact && follows(boundary, judge->forward_flip.node)) {
        take_in_flip(step, &judge->forward_flip);
    }
    if (is_gradient_or_moment(boundary)) {
        take_in_flip(step, &judge->backward_flip);
        raise_level(&step->level, &(deviation){.error = judge->backward.error,
                                               .passed_gain = judge->backward.gain});
    }
    deviation found = is_exact ? exact_deviation(boundary) : deviation_by_role(step, boundary);
    if (is_gradient_or_moment(boundary) && !is_scalar(boundary)) {
        fd_update_input *input = update_input_of(step, boundary);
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
    add_point(step, boundary, &found);
    if (found.score > 1) {
        handle_failure(step, boundary, &found);
        step->starts_apart |= is_exact;
    }
    if (boundary == step->odd_loss || is_exact || boundary->role == FD_PARAMETER ||
        boundary->role == FD_OPTIMIZER_STATE || boundary->role == FD_BUFFER ||
        (long_sum_factor(step, boundary) > 1 && found.score <= 1)) {
        return;
    }
    raise_level(&step->level, &found);
    if (boundary->role == FD_GRADIENT || fd_is_forward(boundary)) {
        raise_level(fd_is_forward(boundary) ? &judge->forward : &judge->backward, &found);
    }
}

/* A step. */

static void measure_results(step_judge *step) {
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
            boundary->error > 0 ? fd_gap_of(boundary) / scale_of(step, boundary) : 0;
        gradients = boundary->role == FD_GRADIENT ? fmax(gradients, error) : gradients;
        outputs =
            boundary->role == FD_LOSS || fd_is_forward(boundary) ? fmax(outputs, error) : outputs;
    }
    step->result_error = step->has_gradients ? gradients : outputs;
    report->largest_error = isfinite(step->result_error)
                                ? fmax(report->largest_error, step->result_error)
                                : report->largest_error;
}

static void note_cleared_sites(const step_judge *step) {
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
    step_judge step = {.judge = judge,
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
                (boundary->role == FD_BUFFER && is_constant(&step, boundary)) == (round == 0)) {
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
        fd_add_message(
            report, &report->warnings,
            "The ranks' losses do not add up to the other run's, though the gradients agree.");
    } else if (step.has_fault) {
        fd_compare_run_losses(judge->comparison->analysis, judge->step,
                              judge->comparison->tolerance);
    }
}
