/* Turns the boundaries that fail into findings, one for each origin.
 *
 * The first to fail is an origin. A later one is a further origin in two cases:
 *
 *   - No fault reaches it (see spread.c), and it fails the usual tests.
 *   - Its error is far larger than all before it, the faults' included, and an op can be named.
 *
 * Either way it only repeats an earlier origin if it has that one's line or constants, or if the
 * two are of one type that names no op. */
#include "align/align.h"
#include "analysis/rounding/deviation.h"
#include "model/details.h"

/* Each costs a diagnosis. */
enum { MOST_JUMPS_TRIED = 32 };

/* Findings. */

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
    if (!step->has_failed) {
        step->cleared_before[side] = passed ? fd_index_of(passed) : 0;
    }
}

typedef struct origin_keys {
    uint64_t items[2];
} origin_keys;

static origin_keys keys_of(const fd_boundary_fault *fault) {
    const fd_finding *finding = &fault->finding;
    const char *const *values = finding->details.boundary->argument.values;
    const uint64_t line = fd_keys_of(fault->node)->line;
    if (finding->type == FD_BOUNDARY_ARGUMENT) {
        return (origin_keys){{line, fd_constants_key(values)}};
    }
    return fd_names_faulty_op(finding->type)
               ? (origin_keys){{line, line}}
               : (origin_keys){{fd_mix(finding->type, finding->phase),
                                fd_mix(finding->type, finding->phase)}};
}

static bool holds_faulty_op(const fd_step_judge *step, const fd_boundary_fault *fault) {
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < fault->producers[side].ops.count; i++) {
            const fd_node *node = fault->producers[side].ops.items[i];
            if (fd_map_get(&step->judge->faulty_ops,
                           fd_op_key(side, fd_rank_of(node), node->op->serial)) ||
                fd_map_get(&step->judge->origin_keys, fd_keys_of(node)->line)) {
                return true;
            }
        }
    }
    return false;
}

/* Without an op to name, it may be an earlier fault's error, magnified or come another way. And
 * Python may have worked a scalar out from what it read, as Adam does from its count of steps. */
static bool is_further_origin(const fd_step_judge *step, const fd_boundary *boundary,
                              const fd_boundary_fault *fault) {
    const fd_finding *finding = &fault->finding;
    if (finding->type == FD_BOUNDARY_ARGUMENT && step->judge->python_has_read) {
        const char *const *texts = finding->details.boundary->argument.values;
        const double values[] = {strtod(texts[0], NULL), strtod(texts[1], NULL)};
        return fd_looks_like_settings(values[0], values[1]) ||
               fd_looks_like_settings(values[1], values[0]);
    }
    if (fd_names_faulty_op(finding->type) || finding->type == FD_BOUNDARY_NOT_REDUCED) {
        return true;
    }
    return step->judge->step == step->judge->fault_step && !holds_faulty_op(step, fault) &&
           finding->cause != FD_CAUSE_UPSTREAM &&
           (finding->confidence != FD_LOW || (fd_is_forward(boundary) && !step->is_behind_fault));
}

static void report_fault(fd_step_judge *step, const fd_boundary *boundary, fd_boundary_fault *fault,
                         fd_finding_kind kind) {
    fd_rounding_judge *judge = step->judge;
    fd_analysis *analysis = step->comparison->analysis;
    fd_report *report = analysis->report;
    if (kind == FD_KIND_FAULT) {
        fd_note_fault(judge);
    }
    if (fd_ignores_op(analysis->options, fault->node->op->site)) {
        fd_add_message(report, &report->lacking,
                       "Training state differs because of 1 origin that --ignore leaves out.");
        return;
    }
    fault->finding.kind = kind;
    fault->finding.size = kind == FD_KIND_FAULT ? FD_BEYOND_ROUNDING : FD_SIZE_UNKNOWN;
    if (kind == FD_KIND_UNDECIDED) {
        fault->finding.confidence = FD_LOW;
        fault->finding.advice = (fd_remark){.type = FD_ADVICE_RAISE_PRECISION,
                                            .numbers = {judge->floor > FD_LEAST_ROUNDING_LIMIT}};
    }
    FD_PUSH(&report->arena, report->findings, fault->finding);
    const origin_keys keys = keys_of(fault);
    for (int side = 0; side < 2; side++) {
        note_faulty_ops(step, boundary, &fault->producers[side], report->findings.count);
        if (kind == FD_KIND_FAULT) {
            fd_map_put(&analysis->arena, &judge->origin_keys, keys.items[side],
                       report->findings.count);
        }
    }
}

static void add_fault(fd_step_judge *step, const fd_boundary *boundary, double limit) {
    fd_rounding_judge *judge = step->judge;
    fd_boundary_fault fault = fd_diagnose_boundary(step->comparison, step->all, boundary,
                                                   fmin(limit, boundary->error / 2));
    const origin_keys keys = keys_of(&fault);
    const bool is_first = !step->has_failed && !step->is_behind_fault;
    if (!fd_count_repeat(judge, keys.items) &&
        (is_first || is_further_origin(step, boundary, &fault))) {
        report_fault(step, boundary, &fault, FD_KIND_FAULT);
    }
    judge->starts_apart |= fault.finding.type == FD_BOUNDARY_DATA;
    step->has_failed = true;
    step->doubted = NULL;
    if (!step->is_behind_fault) {
        fd_spread_from_fault(step, boundary, &fault);
    }
}

void fd_report_doubt(fd_step_judge *step) {
    fd_boundary_fault fault =
        fd_diagnose_boundary(step->comparison, step->all, step->doubted,
                             fmin(step->doubted_limit, step->doubted->error / 2));
    report_fault(step, step->doubted, &fault, FD_KIND_UNDECIDED);
}

/* Which boundary to blame. */

/* Whether the loss that was held back has the same factor as the gradients, and so is their cause.
 */
static bool scales_like_loss(const fd_step_judge *step, double limit) {
    return step->odd_loss && !step->has_failed &&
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
    fd_noise noise = *step->noise;
    fd_step_judge trial = *step;
    trial.noise = &noise;
    size_t index = 0;
    while (step->all->items[index] != first) {
        index++;
    }
    for (size_t i = index; i < step->all->count && step->all->items[i]->role == FD_GRADIENT; i++) {
        fd_boundary unclipped = *step->all->items[i];
        if (!fd_is_judged(step, &unclipped)) {
            continue;
        }
        unclipped.error = fd_error_beside_factor(&unclipped, factor);
        unclipped.rms[1] /= factor;
        const fd_deviation found = fd_deviation_by_role(&trial, &unclipped);
        if (found.score > FD_FAULT_SCORE) {
            for (size_t k = index; k < i; k++) {
                fd_boundary *earlier = step->all->items[k];
                earlier->judgement = fd_is_judged(step, earlier) ? FD_PASSES : FD_NOT_JUDGED;
            }
            return step->all->items[i];
        }
        fd_raise_level(&noise.level, &found);
    }
    return first;
}

bool fd_handle_failure(fd_step_judge *step, fd_boundary *boundary, const fd_deviation *found) {
    if (step->is_behind_fault) {
        /* Other data and a NaN, whose scores are infinite, may both follow from a fault. */
        if (found->error > FD_FURTHER_JUMP * found->limit && isfinite(found->score) &&
            !fd_follows_settings(step, boundary) && !step->judge->starts_apart &&
            step->judge->jumps_tried++ < MOST_JUMPS_TRIED) {
            add_fault(step, boundary, found->limit);
        }
        step->has_failed = true;
        return true;
    }
    const bool is_unconfirmed = fd_is_forward(boundary) &&
                                !fd_decides_verdict(step->comparison, boundary) &&
                                found->error >= FD_LEAST_HARMLESS_ERROR &&
                                found->error > FD_UNCONFIRMED_RATIO * step->result_error &&
                                step->result_error <= found->limit && found->gain_score <= 1;
    if (boundary->role == FD_LOSS && step->judge->splits_batch_otherwise && step->has_gradients) {
        step->odd_loss = boundary;
    } else if ((found->score > FD_FAULT_SCORE && !is_unconfirmed) ||
               weighs_pieces_otherwise(step, boundary, found)) {
        /* If something was doubted on the way here, that is where it began. */
        if (step->doubted) {
            add_fault(step, step->doubted, step->doubted_limit);
        } else {
            add_fault(step,
                      scales_like_loss(step, found->limit)
                          ? step->odd_loss
                          : first_before_clipping(step, boundary, found->limit),
                      found->limit);
        }
        return true;
    } else if (!step->doubted) {
        step->doubted = boundary;
        step->doubted_limit = found->limit;
    }
    return false;
}
