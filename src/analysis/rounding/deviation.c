/* The tests of one boundary. Each gives a score: how many times larger a deviation is than rounding
 * explains.
 *
 *   jump    The error, against the largest error before it. Rounding accumulates, and no layer adds
 *           many times what all earlier ones have.
 *   gain    The change of the norm. An error e that has no direction moves a norm by about
 *           e * e + e / sqrt(n), so a gain of 1% stands out under a rounding error of 4%.
 *   update  See updates.c.
 *   start   Initial weights and constant buffers have been through no arithmetic, and get no more
 *           than the rounding of their own dtype. */
#include "analysis/rounding/deviation.h"

#include "graph/dataflow.h"

enum { MOST_HOPS_TO_TERMS = 8 };

/* Where a batch is split, a number that a module returns is the piece's own. And a model's loss may
 * be divided further before backward. */
bool fd_is_judged(const fd_step_judge *step, const fd_boundary *boundary) {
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

/* What a boundary's error is measured against. */

static fd_value *largest_float_source(fd_step_judge *step, fd_value *value, bool must_be_finite) {
    const fd_values inputs = fd_kind_of(value->node) == FD_MARK
                                 ? (fd_values){&value, 1, 1}
                                 : fd_inputs_of(step->flow.arena, value);
    fd_value *best = NULL;
    for (size_t i = 0; i < inputs.count; i++) {
        fd_value *source = fd_only_source(&step->flow, inputs.items[i]);
        const fd_access *write = source ? source->access : NULL;
        if (write && fd_dtype_is_float(write->layout->dtype) &&
            (!must_be_finite || write->layout->elements == value->access->layout->elements) &&
            (!best || (must_be_finite ? fd_not_finite(best->access) != 0
                                      : fd_norm(write) > fd_norm(best->access)))) {
            best = source;
        }
    }
    return best;
}

static bool is_marked(const fd_piece *piece) { return fd_kind_of(piece->mark) == FD_MARK; }

/* A sum that cancels, such as an on-policy loss, has no relative error of its own. This gives the
 * root mean square of the terms that a single number was reduced from, or 0. */
static double size_of_terms(fd_step_judge *step, const fd_piece *piece) {
    fd_value *value = is_marked(piece) ? piece->value : NULL;
    for (int hop = 0; value && value->access->layout->elements == 1 && hop < MOST_HOPS_TO_TERMS;
         hop++) {
        value = largest_float_source(step, value, false);
    }
    return value ? fmax(0, fd_norm(value->access) / sqrt((double)value->access->layout->elements))
                 : 0;
}

/* A tensor with infinities, such as masked logits, has no sketch. What it was made from has. */
static double error_before_masking(fd_step_judge *step, const fd_boundary *boundary) {
    fd_value *values[2];
    for (int side = 0; side < 2; side++) {
        const fd_piece *piece = boundary->pieces[side].items;
        values[side] = boundary->pieces[side].count == 1 && is_marked(piece) ? piece->value : NULL;
        for (int hop = 0;
             values[side] && fd_not_finite(values[side]->access) && hop < MOST_HOPS_TO_TERMS;
             hop++) {
            values[side] = largest_float_source(step, values[side], true);
        }
    }
    return values[0] && values[1] ? fd_relative_error(values[0]->access, values[1]->access) : NAN;
}

/* The size that the boundary's rounding errors are in proportion to. A gradient may be a sum that
 * cancels, as that of a bias in front of a norm is, and its terms are then as large as others'. */
double fd_rounding_scale(fd_step_judge *step, const fd_boundary *boundary) {
    const double own = fmax(boundary->rms[0], boundary->rms[1]);
    if (fd_is_scalar_boundary(boundary) && (boundary->role == FD_LOSS || fd_is_forward(boundary))) {
        return fmax(own, size_of_terms(step, boundary->pieces[0].items));
    }
    return fd_is_gradient_or_moment(boundary)
               ? fmax(own, FD_CANCELLING_SHARE * boundary->typical_rms)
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
double fd_long_sum_factor(const fd_step_judge *step, const fd_boundary *boundary) {
    const bool is_vector =
        fd_first_tensor(boundary)->ndim < 2 && boundary->assembled[1].items->ndim < 2;
    return fd_is_gradient_or_moment(boundary) && is_vector &&
                   step->judge->floor > FD_LEAST_ROUNDING_LIMIT
               ? FD_LONG_SUM_FACTOR
               : 1;
}

/* How far an error without a direction moves the norm. */
static double undirected_gain(const fd_step_judge *step, const fd_boundary *boundary,
                              const fd_deviation *found, double cancellation, double bias_error) {
    const double shrinkage = 1 - exp(-found->gain);
    /* The error that is left once the gain is taken out. By magnitude it can only be assumed. */
    const double rest =
        boundary->method == FD_BY_SKETCH
            ? fmax(sqrt(fmax(0, found->own_error * found->own_error - shrinkage * shrinkage)),
                   fmin(found->own_error, step->noise->level.error) / 2)
            : fmax(step->noise->level.error * cancellation, bias_error);
    /* Where a few outliers make the norm of a long sum, its gain is simply their error. */
    const double count = effective_count(boundary);
    const double share =
        fd_long_sum_factor(step, boundary) > 1 ? fmin(1, FD_FEW_OUTLIERS / count) : 0;
    const double noise = fmax(rest, fmax(found->own_error, shrinkage) * share * share);
    return rest * rest + noise / sqrt(count);
}

static double least_gain(const fd_step_judge *step, const fd_boundary *boundary,
                         double cancellation, double bias_error) {
    const fd_rounding_judge *judge = step->judge;

    /* A token that goes to another expert takes its share of the gradient along. */
    const double flipped =
        fd_is_gradient_or_moment(boundary) ? judge->forward_flip.error / FD_FLIP_MARGIN : 0;
    return fmax(FD_LEAST_ROUNDING_LIMIT, FD_GAIN_FLOOR * judge->floor) * cancellation *
               fd_long_sum_factor(step, boundary) +
           bias_error / 2 + flipped;
}

static fd_deviation measure_deviation(fd_step_judge *step, const fd_boundary *boundary) {
    const fd_rounding_judge *judge = step->judge;
    const double own = fmax(boundary->rms[0], boundary->rms[1]);
    const double scale = fd_rounding_scale(step, boundary);
    double gap = fd_gap_of(boundary);
    if (boundary->method == FD_BY_MAGNITUDE &&
        fd_first_tensor(boundary)->fingerprint.flags & FD_HAS_INF) {
        gap = fmax(gap, error_before_masking(step, boundary) * own);
    }
    fd_deviation found = {.error = gap > 0 ? gap / scale : 0, .own_error = gap > 0 ? gap / own : 0};
    found.error = isinf(boundary->error) ? INFINITY : found.error;
    /* Adam moves a bias whose gradient is noise by its whole learning rate. */
    const double bias_gap = boundary->role == FD_BUFFER ? judge->vector_gap
                            : fd_is_forward(boundary)   ? fd_vector_gap(judge, boundary->module)
                                                        : 0;
    const double bias_error = bias_gap > 0 ? bias_gap / scale : 0;
    found.limit =
        FD_JUMP_LIMIT *
        fmax(step->noise->level.error * sqrt(fd_long_sum_factor(step, boundary)), bias_error);
    found.limit = fmax(found.limit, FD_GAIN_GROWTH * step->noise->bias_error);
    found.score = found.error / found.limit;
    if (found.error > 0 && !fd_is_scalar_boundary(boundary) && !boundary->is_sum_of_terms) {
        found.gain = fabs(log(boundary->rms[1] / boundary->rms[0]));
        const double undirected = undirected_gain(step, boundary, &found, scale / own, bias_error);
        const double least = least_gain(step, boundary, scale / own, bias_error);
        const double score = fmin(found.gain, 1) / fmax(fmax(FD_GAIN_LIMIT * undirected, least),
                                                        FD_GAIN_GROWTH * step->noise->level.gain);
        found.gain_score = score;
        /* Only a gain that is no accident of this tensor's own error is handed on. */
        found.passed_gain =
            scale > own || found.gain <= bias_error ? 0 : fmax(0, found.gain - undirected);

        found.score = fmax(found.score, score);
    }
    /* What a bias explains may be handed on, but seldom is: a softmax or a norm removes it. */
    if (found.error <= FD_JUMP_LIMIT * bias_error) {
        step->noise->bias_error = fmax(step->noise->bias_error, found.error);
        found.error = fmin(found.error, step->noise->level.error);
    }

    return found;
}

fd_deviation fd_exact_deviation(const fd_boundary *boundary) {
    const double epsilon = fmax(fd_dtype_epsilon(fd_boundary_dtype(boundary, 0)),
                                fd_dtype_epsilon(fd_boundary_dtype(boundary, 1)));
    fd_deviation found = {.error = boundary->error,
                          .own_error = boundary->error,
                          .limit = fmax(FD_ERROR_FLOOR, epsilon)};
    const bool is_float = fd_dtype_is_float(fd_boundary_dtype(boundary, 0)) &&
                          fd_dtype_is_float(fd_boundary_dtype(boundary, 1));
    const bool is_same_type = fd_boundary_dtype(boundary, 0) == fd_boundary_dtype(boundary, 1);
    /* In one short dtype, a few elements that differ are less than its epsilon. */
    found.limit =
        is_float && is_same_type ? fmin(found.limit, FD_LEAST_ROUNDING_LIMIT) : found.limit;
    found.score = found.error > found.limit ? INFINITY : 0;
    return found;
}

/* A buffer that the step has not written. */
bool fd_is_constant_buffer(fd_step_judge *step, const fd_boundary *buffer) {
    for (int side = 0; side < 2; side++) {
        fd_value *mark = buffer->pieces[side].items->value;
        const fd_value *write = mark->previous_write;
        const bool is_first =
            mark->node->graph->entry == fd_trace_of(mark->node)->process->steps.items;
        if (!is_first || (write && write->node->op->site->phase != FD_SETUP)) {
            return false;
        }
    }
    return !fd_is_light(step->comparison->analysis->report);
}

bool fd_has_had_no_arithmetic(fd_step_judge *step, const fd_boundary *boundary) {
    const bool is_data = boundary->role == FD_MODEL_INPUT &&
                         !fd_dtype_is_float(fd_boundary_dtype(boundary, 0)) &&
                         fd_boundary_dtype(boundary, 0) == fd_boundary_dtype(boundary, 1);
    return boundary->role == FD_INITIAL_PARAMETER || boundary->role == FD_INITIAL_OPTIMIZER_STATE ||
           is_data || (boundary->role == FD_BUFFER && fd_is_constant_buffer(step, boundary));
}

fd_update_input *fd_update_input_of(fd_step_judge *step, const fd_boundary *boundary) {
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
static fd_deviation moment_deviation(fd_step_judge *step, const fd_boundary *moment) {
    const double gap = fd_gap_of(moment);
    const double gradients =
        fd_is_scalar_boundary(moment) ? 0 : fd_update_input_of(step, moment)->error;
    fd_deviation found = {
        .limit = FD_JUMP_LIMIT *
                 fmax(step->judge->floor, isnan(gradients) ? step->noise->level.error : gradients)};
    if (gap > 0) {
        found.error = gap / fd_rounding_scale(step, moment);
        found.own_error = gap / fmax(moment->rms[0], moment->rms[1]);
    }
    found.score =
        isinf(moment->error)
            ? INFINITY
            : found.error / (fd_is_scalar_boundary(moment) && fd_first_tensor(moment)->ndim
                                 ? FD_JUMP_LIMIT * step->noise->level.error
                                 : found.limit);
    return found;
}

/* A parameter that no optimizer has updated, such as an average, follows the others. */
static fd_deviation parameter_deviation(fd_step_judge *step, const fd_boundary *parameter) {
    const fd_update_input *input = fd_update_input_of(step, parameter);
    fd_deviation found = {.error = parameter->error, .own_error = parameter->error};
    if (isnan(input->error)) {
        const double drift =
            fmax(step->judge->weight_error, step->judge->vector_gap / parameter->rms[0]);
        found.limit = FD_JUMP_LIMIT * fmax(step->noise->level.error, drift);
        found.score = found.error / found.limit;
    } else {
        found.score = isinf(parameter->error) ? INFINITY
                                              : fd_update_score(step->judge, parameter,
                                                                input->error, input->is_adaptive);
        found.limit = found.error / fmax(found.score, 1 / FD_JUMP_LIMIT);
    }
    return found;
}

fd_deviation fd_deviation_by_role(fd_step_judge *step, const fd_boundary *boundary) {
    if (boundary->role == FD_OPTIMIZER_STATE) {
        return moment_deviation(step, boundary);
    }
    return boundary->role == FD_PARAMETER ? parameter_deviation(step, boundary)
                                          : measure_deviation(step, boundary);
}
