/* Follows the error from step to step, and tells a fault from rounding.
 *
 * Two layouts never agree to the bit, and training amplifies their rounding. But rounding grows
 * gradually, and a fault is a jump. With a tolerance of 1e-4, these largest errors in training
 * state give these results:
 *
 *   1e-7, 3e-7, 8e-7    within the tolerance
 *   1e-7, 3e-7, 2e-2    a fault in the third step
 *   3e-5, 8e-5, 2e-4    drift: beyond the tolerance with no jump, which is inconclusive
 *
 * Training state alone decides whether a step differs, since a layout may rightly give a module
 * another output, such as one term of a sum. Only after a jump are the modules' boundaries searched
 * for the first that differs. */
#include <inttypes.h>

#include "analysis/boundaries/producers.h"

#include "analysis/loss.h"
#include "model/details.h"
#include "trace/describe.h"

/* The optimizer's settings. */

/* One value that a setting of the optimizer, such as "lr", has in some parameter group. */
typedef struct setting {
    const fd_node *mark;
    const char *name;
    double value;
} setting;

typedef FD_VECTOR(setting) setting_list;

static void add_settings(fd_arena *arena, const fd_node *mark, fd_map *seen, setting_list *found) {
    for (uint32_t i = 0; i < mark->op->argument_count; i++) {
        const fd_argument *argument = &mark->op->arguments[i];
        const char *name = fd_slot_name(arena, mark->op->site, argument->slot);
        if (argument->type == FD_REAL && !isnan(argument->real) &&
            fd_is_one_of(name, "lr weight_decay momentum dampening nesterov eps alpha betas[0] "
                               "betas[1] amsgrad maximize") &&
            !fd_map_put(arena, seen, fd_mix(fd_hash_string(name), (uint64_t)argument->integer),
                        1)) {
            FD_PUSH(arena, *found, (setting){mark, name, argument->real});
        }
    }
}

static setting_list settings_of(fd_layout_comparison *comparison, int side, int64_t step) {
    const fd_run_view *run_view = &comparison->analysis->run_views[side];
    setting_list found = {0};
    fd_map seen = {0};
    for (size_t i = 0; i < run_view->traces.count; i++) {
        const fd_step_graph *graph = fd_load_step(run_view->traces.items[i], step);
        for (size_t k = 0; graph && k < graph->step.op_count; k++) {
            if (graph->nodes[k].op->site->role == FD_HYPERPARAMETERS) {
                add_settings(comparison->scratch, &graph->nodes[k], &seen, &found);
            }
        }
    }
    return found;
}

/* The nearest setting of that name, or NULL. */
static const setting *nearest(const setting_list *among, const setting *wanted) {
    const setting *best = NULL;
    for (size_t i = 0; i < among->count; i++) {
        const setting *other = &among->items[i];
        if (fd_equal(other->name, wanted->name) &&
            (!best || fabs(other->value - wanted->value) < fabs(best->value - wanted->value))) {
            best = other;
        }
    }
    return best;
}

static fd_finding setting_finding(fd_layout_comparison *comparison, const setting *const pair[2]) {
    fd_report *report = comparison->analysis->report;
    fd_finding finding =
        fd_new_finding(report, FD_BOUNDARY_SETTING, pair[!comparison->reference]->mark);
    fd_boundary_details *details = FD_NEW(&report->arena, fd_boundary_details, 1);
    finding.details.boundary = details;
    details->argument.name = fd_report_format(report, "%s", pair[0]->name);
    for (int side = 0; side < 2; side++) {
        finding.locations[side] = fd_location_of(report, pair[side]->mark);
        finding.ranks[side] = fd_rank_of(pair[side]->mark);
        finding.shows_not_finite |= !isfinite(pair[side]->value);
        details->argument.values[side] = fd_number_text(&report->arena, pair[side]->value, false);
    }
    return finding;
}

/* Fills the finding, and returns true, if the optimizers' settings differ. Layouts may group their
 * parameters otherwise, so it compares the sets of values that a setting takes in each run. */
bool fd_find_other_setting(fd_layout_comparison *comparison, int64_t step, fd_finding *finding) {
    const setting_list sides[] = {settings_of(comparison, 0, step),
                                  settings_of(comparison, 1, step)};
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < sides[side].count; i++) {
            const setting *own = &sides[side].items[i];
            const setting *other = nearest(&sides[!side], own);
            if (other && fabs(other->value - own->value) > FD_ERROR_FLOOR * fabs(own->value)) {
                *finding = setting_finding(
                    comparison, (const setting *const[]){side ? other : own, side ? own : other});
                return true;
            }
        }
    }
    return false;
}

static double largest_learning_rate(fd_layout_comparison *comparison, int64_t step) {
    const setting_list all = settings_of(comparison, comparison->reference, step);
    double largest = 0;
    for (size_t i = 0; i < all.count; i++) {
        largest = fd_equal(all.items[i].name, "lr") ? fmax(largest, all.items[i].value) : largest;
    }
    return largest;
}

/* Parameters that differ by noise. */

/* What a parameter's gradient and optimizer state show. */
enum { HAS_GRADIENT = 1, IS_ADAPTIVE = 2, DISAGREES = 4, ALL_NOISE = 8 };

bool fd_is_second_moment(const fd_boundary *boundary) {
    const char *dot = strrchr(boundary->name, '.');
    return boundary->role == FD_OPTIMIZER_STATE && dot &&
           fd_is_one_of(dot + 1, "exp_avg_sq square_avg sum exp_inf variance");
}

static unsigned evidence_of(const fd_boundary *boundary, double threshold) {
    const bool agrees = boundary->role == FD_GRADIENT && fd_agrees(boundary, threshold);
    return (agrees ? HAS_GRADIENT : 0) |
           (agrees && boundary->rms[0] < FD_NOISE_FLOOR * boundary->typical_rms ? ALL_NOISE : 0) |
           (fd_is_second_moment(boundary) ? IS_ADAPTIVE : 0) |
           (fd_disagrees(boundary, threshold) ? DISAGREES : 0);
}

static double gap_per_element(const fd_boundary *parameter) {
    return parameter->error * fmax(parameter->rms[0], FD_NOISE_FLOOR * parameter->typical_rms);
}

/* How far noise can move the parameter's copies apart, in sums of the learning rates. A third of a
 * fused attention bias can be noise, but only little of a matrix. */
static double noisy_share(const fd_layout_comparison *comparison, const fd_boundary *parameter,
                          uint64_t known) {
    const bool is_vector = parameter->assembled[comparison->reference].items->ndim < 2;
    return is_vector || known & ALL_NOISE ? FD_NOISE_SHARE_OF_VECTOR
                                          : fd_noise_share_of_matrix(comparison->rounding);
}

/* Adam divides a gradient by its own size. So where a gradient is nothing but rounding noise, as
 * that of an attention key's bias is, the parameter moves by up to the learning rate in a direction
 * that the order of a sum decides. Such a parameter is left out as long as its gradient and
 * optimizer state agree. If it matters, the next loss or gradients show it. */
static void mark_noisy_parameters(fd_error_trend *trend, const fd_boundaries *all,
                                  double threshold) {
    fd_layout_comparison *comparison = trend->comparison;
    fd_map by_parameter = {0};
    /* Parameters come after their gradients and their optimizer state. */
    for (size_t i = 0; i < all->count; i++) {
        fd_boundary *boundary = all->items[i];
        const bool is_state = boundary->role == FD_OPTIMIZER_STATE;
        const uint64_t key = fd_hash_string(
            is_state ? fd_parent_name(comparison->scratch, boundary->name) : boundary->name);
        const uint64_t known = fd_map_get(&by_parameter, key);
        if ((is_state || boundary->role == FD_GRADIENT) && evidence_of(boundary, threshold)) {
            fd_map_put(comparison->scratch, &by_parameter, key,
                       known | evidence_of(boundary, threshold));
        }
        boundary->is_noise = boundary->role == FD_PARAMETER &&
                             (known & ~ALL_NOISE) == (HAS_GRADIENT | IS_ADAPTIVE) &&
                             fd_disagrees(boundary, comparison->tolerance) &&
                             gap_per_element(boundary) <= noisy_share(comparison, boundary, known) *
                                                              trend->learning_rate_sum &&
                             !fd_copies_differ(boundary, 0, threshold) &&
                             !fd_copies_differ(boundary, 1, threshold);
    }
}

/* The verdict on a step. */

bool fd_decides_verdict(const fd_layout_comparison *comparison, const fd_boundary *boundary) {
    const fd_site *site = fd_first_mark(boundary, !boundary->pieces[0].count)->op->site;
    if (fd_ignores_state(comparison->analysis->options, site) || boundary->is_noise) {
        return false;
    }
    if (boundary->role == FD_MODULE_OUTPUT) {
        return boundary->is_model_output && !comparison->has_loss;
    }
    return boundary->role >= FD_LOSS && boundary->role <= FD_OPTIMIZER_STATE;
}

/* A layout may scale its ranks' losses and undo that in the gradients. So the loss does not count
 * if there are gradients and all other state agrees. */
static double largest_state_error(fd_error_trend *trend, const fd_boundaries *all) {
    double worst = 0;
    double loss = 0;
    bool has_gradients = false;
    for (size_t i = 0; i < all->count; i++) {
        const fd_boundary *boundary = all->items[i];
        if (boundary->method != FD_UNCOMPARED && fd_decides_verdict(trend->comparison, boundary)) {
            double *largest = boundary->role == FD_LOSS ? &loss : &worst;
            *largest = fmax(*largest, boundary->error);
            has_gradients |= boundary->role == FD_GRADIENT;
            trend->has_compared |= boundary->role != FD_BUFFER;
        }
    }
    const double tolerance = trend->comparison->tolerance;
    if (has_gradients && loss > tolerance && worst <= tolerance) {
        fd_report *report = trend->comparison->analysis->report;
        fd_add_message(
            report, &report->warnings,
            "The ranks' losses do not add up to the other run's, though the gradients agree.");
        return worst;
    }
    return fmax(worst, loss);
}

enum { OUTPUT_AGREES = 1, OUTPUT_DIFFERS = 2 };

/* By module: OUTPUT_AGREES alone if all its outputs that could be compared are within `limit`. */
static fd_map classify_modules(fd_arena *arena, const fd_boundaries *all, double limit) {
    fd_map modules = {0};
    for (size_t i = 0; i < all->count; i++) {
        const fd_boundary *boundary = all->items[i];
        const uint64_t key = fd_hash_string(boundary->module);
        if (boundary->role == FD_MODULE_OUTPUT && boundary->method != FD_UNCOMPARED) {
            fd_map_put(arena, &modules, key,
                       fd_map_get(&modules, key) |
                           (boundary->error <= limit ? OUTPUT_AGREES : OUTPUT_DIFFERS));
        }
    }
    return modules;
}

/* Whether a module around the boundary returns the same in both runs, in which case the difference
 * went no further. */
static bool is_contained(fd_arena *arena, const fd_map *modules, const fd_boundary *boundary) {
    const char *outer = boundary->module;
    if (boundary->role == FD_MODEL_INPUT) {
        return fd_map_get(modules, fd_hash_string(outer)) == OUTPUT_AGREES;
    }
    while (*outer) {
        outer = fd_parent_name(arena, outer);
        if (fd_map_get(modules, fd_hash_string(outer)) == OUTPUT_AGREES) {
            return true;
        }
    }
    return false;
}

/* Whether the pieces are terms that a later reduction adds up. They are then judged by the
 * boundaries after that reduction, unless their sum is already known to be wrong. */
bool fd_awaits_reduction(const fd_layout_comparison *comparison, const fd_boundary *boundary) {
    const double as_terms = fd_error_as_terms(boundary);
    if (!comparison->is_distributed ||
        as_terms > fmax(comparison->tolerance, boundary->error / FD_MOST_AMPLIFICATION)) {
        return false;
    }
    const bool is_reduced[] = {
        fd_is_reduced_later(comparison->scratch, fd_first_mark(boundary, 0)),
        fd_is_reduced_later(comparison->scratch, fd_first_mark(boundary, 1))};
    /* If only one run reduces, the other must not hold terms too, or it has missed its reduction.
     * Ranks that differ because they have other batches hold no terms. */
    const int other = is_reduced[0];
    const bool has_terms = !isnan(as_terms) &&
                           fd_copies_differ(boundary, other, comparison->tolerance) &&
                           !(other == comparison->reference && comparison->reference_splits_batch);
    return is_reduced[!other] && (is_reduced[other] || !has_terms);
}

/* Whether a boundary that differs is to be passed over in the search for the first. */
static bool is_harmless(const fd_error_trend *trend, const fd_map *modules,
                        const fd_boundary *boundary) {
    const fd_layout_comparison *comparison = trend->comparison;
    if (fd_decides_verdict(comparison, boundary)) {
        return boundary->role == FD_LOSS && fd_map_get(&trend->unreliable, boundary->key);
    }
    if (!fd_is_forward(boundary)) {
        return boundary->is_noise || fd_ignores_state(comparison->analysis->options,
                                                      fd_first_mark(boundary, 0)->op->site);
    }
    return fd_map_get(&trend->unreliable, boundary->key) ||
           is_contained(comparison->scratch, modules, boundary) ||
           fd_awaits_reduction(comparison, boundary);
}

/* The smallest error that neither this step's rounding nor that of earlier ones explains. */
static double least_fault(const fd_error_trend *trend) {
    return fmax(trend->comparison->rounding, FD_STEP_GROWTH * trend->state_error);
}

static const fd_boundary *first_to_differ(const fd_error_trend *trend, const fd_boundaries *all,
                                          double threshold) {
    const double limit = fmax(trend->comparison->rounding / FD_CONTAINMENT_MARGIN,
                              FD_STEP_GROWTH * trend->output_error);
    const fd_map modules =
        classify_modules(trend->comparison->scratch, all, fmin(limit, threshold));
    for (size_t i = 0; i < all->count; i++) {
        /* Early in training all samples have about the same loss, so weighting them wrongly moves
         * it very little. It gets the lowest threshold that rounding allows. */
        const double own_threshold =
            all->items[i]->role == FD_LOSS ? fmin(threshold, least_fault(trend)) : threshold;
        if (fd_disagrees(all->items[i], own_threshold) &&
            !is_harmless(trend, &modules, all->items[i])) {
            return all->items[i];
        }
    }
    return NULL;
}

/* A boundary that differs in a step with no fault does so by design, and is not blamed later. */
static void update_trend(fd_error_trend *trend, const fd_boundaries *all, double threshold,
                         double worst) {
    trend->state_error = worst;
    trend->output_error = 0;
    for (size_t i = 0; i < all->count; i++) {
        const fd_boundary *boundary = all->items[i];
        if (fd_disagrees(boundary, threshold)) {
            if (!fd_map_get(&trend->unreliable, boundary->key) &&
                !(fd_is_forward(boundary) && fd_awaits_reduction(trend->comparison, boundary))) {
                fd_map_put(&trend->comparison->analysis->arena, &trend->unreliable, boundary->key,
                           1);
            }
        } else if (boundary->is_model_output && boundary->method != FD_UNCOMPARED) {
            trend->output_error = fmax(trend->output_error, boundary->error);
        }
    }
}

static void report_drift(fd_error_trend *trend, int64_t step, const char *how) {
    fd_report *report = trend->comparison->analysis->report;
    if (!trend->has_drifted) {
        fd_add_message(
            report, &report->lacking,
            "Training state goes beyond the tolerance at step %" PRId64
            ", %s. Compare fewer steps from one checkpoint, or pass a larger --tolerance.",
            step, how);
    }
    trend->has_drifted = true;
}

static void conclude(fd_error_trend *trend, const fd_finding *finding) {
    fd_report *report = trend->comparison->analysis->report;
    FD_ASSERT(!trend->is_concluded);
    FD_PUSH(&report->arena, report->findings, *finding);
    trend->is_concluded = true;
}

/* The step holds a fault. Other settings explain it if they have had a step to act in, or if
 * nothing differs before the optimizer's update. Otherwise the first boundary to differ is
 * diagnosed. */
static void locate_fault(fd_error_trend *trend, const fd_boundaries *all, int64_t step,
                         double threshold) {
    fd_report *report = trend->comparison->analysis->report;
    const fd_boundary *first = first_to_differ(trend, all, threshold);
    const bool is_in_update =
        !first || first->role == FD_PARAMETER || first->role == FD_OPTIMIZER_STATE;
    if (trend->settings_differ && (trend->settings_finding.step < step || is_in_update)) {
        conclude(trend, &trend->settings_finding);
        return;
    }
    if (!first) {
        report_drift(trend, step, "in a loss that has differed harmlessly before");
        return;
    }
    fd_boundary_fault fault = fd_diagnose_boundary(trend->comparison, all, first, threshold);
    if (fault.may_be_rounding) {
        report_drift(trend, step,
                     fd_report_format(
                         report,
                         "first in %s, by %.2g, which rounding can cause where it flips a ReLU or "
                         "another choice",
                         fd_boundary_title(&report->arena, fd_name_of_boundary(first)),
                         first->error));
    } else if (fd_ignores_op(trend->comparison->analysis->options, fault.node->op->site)) {
        fd_add_message(report, &report->lacking,
                       "Training state differs because of 1 origin that --ignore leaves out.");
        trend->is_concluded = true;
    } else {
        if (trend->has_drifted) {
            fault.finding.confidence = FD_LOW;
            fd_add_note(report, &fault.finding, (fd_remark){.type = FD_NOTE_ALREADY_DRIFTED});
        }
        conclude(trend, &fault.finding);
    }
}

void fd_judge_step(fd_error_trend *trend, const fd_boundaries *all, int64_t step) {
    fd_layout_comparison *comparison = trend->comparison;
    fd_report *report = comparison->analysis->report;
    const double threshold = fmax(comparison->tolerance, FD_STEP_GROWTH * trend->state_error);
    trend->learning_rate_sum += largest_learning_rate(comparison, step);
    mark_noisy_parameters(trend, all, threshold);
    const double worst = largest_state_error(trend, all);
    report->largest_error =
        isfinite(worst) ? fmax(report->largest_error, worst) : report->largest_error;
    if (worst > comparison->tolerance || trend->is_concluded) {
        fd_compare_run_losses(comparison->analysis, step, comparison->tolerance);
    }
    /* After the finding, steps are read only to learn when the loss first differs. */
    if (trend->is_concluded) {
        return;
    }
    trend->settings_differ =
        trend->settings_differ || fd_find_other_setting(comparison, step, &trend->settings_finding);
    const double least = least_fault(trend);
    if (worst > threshold || (worst > comparison->tolerance && trend->settings_differ)) {
        locate_fault(trend, all, step, fmin(threshold, fmax(least, worst / FD_MOST_AMPLIFICATION)));
    } else if (worst > comparison->tolerance) {
        report_drift(trend, step,
                     "gradually, as rounding does, and with no jump that would show a fault");
    }
    update_trend(trend, all, fmin(threshold, least), worst);
}
