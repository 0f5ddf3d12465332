/* Training state decides whether a step differs. Only then are the modules' boundaries asked where,
 * since a layout may rightly give a module another output, such as one term of a sum. */
#include "analysis/boundaries/course.h"

#include <inttypes.h>

#include "analysis/boundaries/blame.h"

/* Rounding grows by a few times from one step to the next. */
static const double step_growth = 10;
/* A fault's error shrinks or grows by less than this on its way to training state. */
static const double longest_reach = 100;

bool fd_is_state(const fd_match *match, const fd_boundary *boundary) {
    const fd_site *site = fd_first_mark(boundary, !boundary->pieces[0].count)->op->site;
    if (fd_ignores_state(match->analysis->options, site) || boundary->is_noise) {
        return false;
    }
    if (boundary->role == FD_MODULE_OUTPUT) {
        return boundary->is_result && !match->has_loss;
    }
    return boundary->role >= FD_LOSS && boundary->role <= FD_OPTIMIZER_STATE;
}

/* Ranks may scale their losses in any way that the gradients undo, and then those decide. */
static double worst_state(fd_course *course, const fd_boundaries *all) {
    double worst = 0;
    double loss = 0;
    bool has_gradients = false;
    for (size_t i = 0; i < all->count; i++) {
        const fd_boundary *boundary = all->items[i];
        if (boundary->method != FD_UNCOMPARED && fd_is_state(course->match, boundary)) {
            double *largest = boundary->role == FD_LOSS ? &loss : &worst;
            *largest = fmax(*largest, boundary->error);
            has_gradients |= boundary->role == FD_GRADIENT;
            course->has_compared |= boundary->role != FD_BUFFER;
        }
    }
    const double tolerance = course->match->tolerance;
    if (has_gradients && loss > tolerance && worst <= tolerance) {
        fd_report *report = course->match->analysis->report;
        fd_add_message(
            report, &report->warnings,
            "The ranks' losses do not add up to the other run's, though the gradients agree.");
        return worst;
    }
    return fmax(worst, loss);
}

static void note_loss(fd_report *report, const fd_boundaries *all, double bar, int64_t step) {
    for (size_t i = 0; i < all->count && !report->loss_differs; i++) {
        const fd_boundary *loss = all->items[i];
        if (loss->role != FD_LOSS || !fd_disagrees(loss, bar)) {
            continue;
        }
        report->loss_differs = true;
        report->loss_step = step;
        for (int side = 0; side < 2; side++) {
            const fd_pieces *pieces = &loss->pieces[side];
            report->losses[side] = 0;
            for (size_t k = 0; k < pieces->count; k++) {
                report->losses[side] +=
                    fd_only_element(pieces->items[k].access) / (double)pieces->count;
            }
        }
    }
}

enum { QUIET = 1, LOUD = 2 };

/* By module: whether all its outputs that could be compared are within `quiet`. */
static fd_map survey_modules(fd_arena *arena, const fd_boundaries *all, double quiet) {
    fd_map modules = {0};
    for (size_t i = 0; i < all->count; i++) {
        const fd_boundary *boundary = all->items[i];
        const uint64_t key = fd_hash_string(boundary->module);
        if (boundary->role == FD_MODULE_OUTPUT && boundary->method != FD_UNCOMPARED) {
            fd_map_put(arena, &modules, key,
                       fd_map_get(&modules, key) | (boundary->error <= quiet ? QUIET : LOUD));
        }
    }
    return modules;
}

/* Whether a module around it returns the same in both runs, so that the difference went no further.
 */
static bool is_contained(fd_arena *arena, const fd_map *modules, const fd_boundary *boundary) {
    const char *outer = boundary->module;
    if (boundary->role == FD_MODEL_INPUT) {
        return fd_map_get(modules, fd_hash_string(outer)) == QUIET;
    }
    while (*outer) {
        outer = fd_parent_name(arena, outer);
        if (fd_map_get(modules, fd_hash_string(outer)) == QUIET) {
            return true;
        }
    }
    return false;
}

/* A term of a sum is judged by what becomes of the sum, unless the terms are known to be wrong. */
static bool is_pending(const fd_match *match, const fd_boundary *boundary) {
    const double as_terms = fd_error_as_terms(boundary);
    if (!match->cuts_differ || as_terms > fmax(match->tolerance, boundary->error / longest_reach)) {
        return false;
    }
    const bool is_reduced[] = {fd_is_reduced_later(match->scratch, fd_first_mark(boundary, 0)),
                               fd_is_reduced_later(match->scratch, fd_first_mark(boundary, 1))};
    /* If one run reduces its terms, the other must too, unless its values differ by their batches.
     */
    const int other = is_reduced[0];
    const bool has_terms = !isnan(as_terms) && fd_is_spread(boundary, other, match->tolerance) &&
                           !(other == match->guide && match->guide_deals_batch);
    return is_reduced[!other] && (is_reduced[other] || !has_terms);
}

static bool is_excused(const fd_course *course, const fd_map *modules,
                       const fd_boundary *boundary) {
    const fd_match *match = course->match;
    if (fd_is_state(match, boundary)) {
        return boundary->role == FD_LOSS && fd_map_get(&course->unreliable, boundary->key);
    }
    if (!fd_is_forward(boundary)) {
        return boundary->is_noise ||
               fd_ignores_state(match->analysis->options, fd_first_mark(boundary, 0)->op->site);
    }
    return fd_map_get(&course->unreliable, boundary->key) ||
           is_contained(match->scratch, modules, boundary) || is_pending(match, boundary);
}

/* The smallest error that neither this step's rounding nor that of earlier ones explains. */
static double least_fault(const fd_course *course) {
    return fmax(course->match->rounding, step_growth * course->level);
}

static const fd_boundary *first_to_differ(const fd_course *course, const fd_boundaries *all,
                                          double bar) {
    const double quiet = fmax(course->match->rounding / 5, step_growth * course->forward_level);
    const fd_map modules = survey_modules(course->match->scratch, all, fmin(quiet, bar));
    for (size_t i = 0; i < all->count; i++) {
        /* A loss near its starting value hardly moves, however its terms are weighted. */
        const double own_bar =
            all->items[i]->role == FD_LOSS ? fmin(bar, least_fault(course)) : bar;
        if (fd_disagrees(all->items[i], own_bar) && !is_excused(course, &modules, all->items[i])) {
            return all->items[i];
        }
    }
    return NULL;
}

static void remember(fd_course *course, const fd_boundaries *all, double bar, double worst) {
    course->level = worst;
    course->forward_level = 0;
    for (size_t i = 0; i < all->count; i++) {
        const fd_boundary *boundary = all->items[i];
        if (fd_disagrees(boundary, bar)) {
            if (!fd_map_get(&course->unreliable, boundary->key) &&
                !(fd_is_forward(boundary) && is_pending(course->match, boundary))) {
                fd_map_put(&course->match->analysis->arena, &course->unreliable, boundary->key, 1);
            }
        } else if (boundary->is_result && boundary->method != FD_UNCOMPARED) {
            course->forward_level = fmax(course->forward_level, boundary->error);
        }
    }
}

static void stray(fd_course *course, int64_t step, const char *how) {
    fd_report *report = course->match->analysis->report;
    if (!course->has_strayed) {
        fd_add_message(
            report, &report->lacking,
            "Training state goes beyond the tolerance at step %" PRId64
            ", %s. Compare fewer steps from one checkpoint, or pass a larger --tolerance.",
            step, how);
    }
    course->has_strayed = true;
}

static void conclude(fd_course *course, const fd_finding *finding) {
    fd_report *report = course->match->analysis->report;
    FD_PUSH(&report->arena, report->findings, *finding);
    course->is_over = true;
}

static void place_fault(fd_course *course, const fd_boundaries *all, int64_t step, double bar) {
    fd_report *report = course->match->analysis->report;
    const fd_boundary *first = first_to_differ(course, all, bar);
    const bool is_optimizers =
        !first || first->role == FD_PARAMETER || first->role == FD_OPTIMIZER_STATE;
    if (course->has_other_settings && (course->settings.step < step || is_optimizers)) {
        conclude(course, &course->settings);
        return;
    }
    if (!first) {
        stray(course, step, "in a loss that has differed harmlessly before");
        return;
    }
    fd_diagnosis blamed = fd_blame_boundary(course->match, all, first, bar);
    if (blamed.may_be_rounding) {
        stray(course, step,
              fd_report_format(
                  report,
                  "first in %s, by %.2g, which rounding can cause where it flips a ReLU or "
                  "another choice",
                  fd_boundary_title(report, first), first->error));
    } else if (fd_ignores_op(course->match->analysis->options, blamed.at->op->site)) {
        fd_add_message(report, &report->lacking,
                       "Training state differs because of 1 origin that --ignore leaves out.");
        course->is_over = true;
    } else {
        if (course->has_strayed) {
            blamed.finding.confidence = FD_LOW;
            fd_add_quoted_note(report, &blamed.finding,
                               "The runs had already drifted beyond the tolerance.");
        }
        conclude(course, &blamed.finding);
    }
}

void fd_judge_step(fd_course *course, const fd_boundaries *all, int64_t step) {
    fd_match *match = course->match;
    fd_report *report = match->analysis->report;
    const double bar = fmax(match->tolerance, step_growth * course->level);
    course->travel += fd_learning_rate(match, step);
    fd_excuse_noise(course, all, bar);
    const double worst = worst_state(course, all);
    report->largest_error =
        isfinite(worst) ? fmax(report->largest_error, worst) : report->largest_error;
    if (worst > match->tolerance || course->is_over) {
        note_loss(report, all, match->tolerance, step);
    }
    if (course->is_over) {
        return;
    }
    course->has_other_settings =
        course->has_other_settings || fd_blame_settings(match, step, &course->settings);
    const double least = least_fault(course);
    if (worst > bar || (worst > match->tolerance && course->has_other_settings)) {
        place_fault(course, all, step, fmin(bar, fmax(least, worst / longest_reach)));
    } else if (worst > match->tolerance) {
        stray(course, step,
              "gradually, as rounding does, and with no jump that would show a fault");
    }
    remember(course, all, fmin(bar, least), worst);
}
