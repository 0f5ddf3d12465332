/* How far apart the training state of one step is. */
#include "align/align.h"
#include "analysis/loss.h"
#include "analysis/races/races.h"
#include "analysis/spikes/spikes.h"
#include "report/view/sampler.h"

typedef struct sum {
    double distances; /* both are sums of squares */
    double norms;
    bool was_compared;
    bool differs;
} sum;

static void add_pair(sum *total, const fd_access *a, const fd_access *b) {
    const double norm = fd_norm(a);
    const bool differs = fd_values_differ(a, b);
    total->was_compared |= differs || fd_same_value(a, b);
    total->differs |= differs;
    /* An equal count, such as of steps, would drown the values that stand beside it. */
    const bool is_count =
        !fd_dtype_is_float(a->layout->dtype) || (a->layout->elements == 1 && norm == floor(norm));
    if (differs || (isfinite(norm) && !is_count)) {
        const double distance = differs ? fd_distance(a, b) : 0;
        total->distances += distance * distance;
        total->norms += norm * norm;
    }
}

static double error_of(const sum *total) {
    if (!total->differs) {
        return total->was_compared ? 0 : NAN;
    }
    const double error = sqrt(total->distances / total->norms);
    /* The sketch can miss a tiny difference, which the digest does not. */
    return isfinite(error) ? fmax(error, FD_ERROR_FLOOR / 10) : INFINITY;
}

/* Equal steps need not be read. */
static bool read_summaries(const fd_summary *a, const fd_summary *b, uint64_t roles,
                           sum totals[FD_STATE_PART_COUNT]) {
    if (a->ending != b->ending || a->ending == FD_CUT || ((a->roles ^ b->roles) & roles) ||
        ((a->unreadable_roles | b->unreadable_roles) & roles)) {
        return false;
    }
    for (int role = 0; role < FD_ROLE_COUNT; role++) {
        if ((roles >> role & 1) && a->digests[role] != b->digests[role]) {
            return false;
        }
    }
    for (int role = 0; role < FD_ROLE_COUNT; role++) {
        totals[fd_part_of((fd_role)role)].was_compared |= (roles & a->roles) >> role & 1;
    }
    return true;
}

static void compare_state(fd_sampler *sampler, fd_rank_trace *const traces[2], int64_t step,
                          sum totals[FD_STATE_PART_COUNT]) {
    const fd_step_entry *a = fd_step_entry_of(traces[0], step);
    const fd_step_entry *b = fd_step_entry_of(traces[1], step);
    if (!a || !b) {
        return;
    }
    const uint64_t roles = fd_state_roles(traces[0]->process, traces[1]->process);
    if (read_summaries(&a->summary, &b->summary, roles, totals)) {
        return;
    }
    fd_step_graph *const graphs[] = {fd_load_step(traces[0], step), fd_load_step(traces[1], step)};
    if (!graphs[0] || !graphs[1]) {
        return;
    }
    const fd_pairs pairs = fd_pair_state(&sampler->scratch, graphs, roles).pairs;
    for (size_t i = 0; i < pairs.count; i++) {
        fd_value *const *sides = pairs.items[i].sides;
        const fd_site *site = sides[0]->node->op->site;
        if (!fd_ignores_state(sampler->analysis->options, site)) {
            add_pair(&totals[fd_part_of(site->role)], sides[0]->access, sides[1]->access);
        }
    }
}

static void count_races(void *context, const fd_race *race, uint64_t accesses) {
    (void)race;
    *(uint64_t *)context += accesses;
}

static void take_boundary_errors(const fd_boundary_scope *scope, fd_step_metrics *metrics) {
    for (size_t i = 0; scope && i < scope->step_errors.count; i++) {
        if (scope->step_errors.items[i].step == metrics->step) {
            memcpy(metrics->errors, scope->step_errors.items[i].errors, sizeof metrics->errors);
        }
    }
}

fd_step_metrics fd_measure_step(fd_sampler *sampler, fd_sample_point point, bool wants_losses) {
    fd_rank_trace *traces[2];
    fd_sampler_move(sampler, point, traces);
    fd_step_metrics metrics = {.step = point.step, .rank = point.ranks[0], .gradient_norm = NAN};
    sum totals[FD_STATE_PART_COUNT] = {0};
    const fd_boundary_scope *scope = sampler->report->boundaries;
    const bool has_other_ranks = scope && scope->has_other_ranks;
    if (sampler->report->question == FD_ASKED_DIFF && !has_other_ranks) {
        compare_state(sampler, traces, point.step, totals);
    } else if (sampler->report->question == FD_ASKED_RACES && traces[0]) {
        fd_find_races(&sampler->scratch, traces[0], point.step, count_races, &metrics.races);
    } else if (sampler->report->question == FD_ASKED_SPIKES ||
               sampler->report->question == FD_ASKED_NAN) {
        metrics.gradient_norm = fd_gradient_norm(fd_load_step(traces[0], point.step));
    }
    for (int part = 0; part < FD_STATE_PART_COUNT; part++) {
        metrics.errors[part] = error_of(&totals[part]);
    }
    for (int side = 0; side < 2 && wants_losses; side++) {
        metrics.has_loss[side] =
            fd_step_loss(fd_load_step(traces[side], point.step), &metrics.losses[side]);
    }
    if (has_other_ranks || (scope && scope->map.count)) {
        take_boundary_errors(scope, &metrics);
    }
    if (has_other_ranks && wants_losses) {
        fd_run_losses(sampler->run_views, point.step, metrics.losses);
        metrics.has_loss[0] |= !isnan(metrics.losses[0]);
        metrics.has_loss[1] |= !isnan(metrics.losses[1]);
    }
    return metrics;
}
