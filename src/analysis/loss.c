#include "analysis/loss.h"

#include "align/align.h"
#include "graph/relative_error.h"

bool fd_step_loss(const fd_step_graph *graph, double *loss) {
    bool has_loss = false;
    *loss = 0;
    for (size_t i = 0; graph && i < graph->marked[FD_LOSS].count; i++) {
        const fd_access *term = graph->marked[FD_LOSS].items[i]->access;
        if (term->evidence == FD_BYTES && term->layout->elements == 1) {
            *loss += fd_only_element(term);
            has_loss = true;
        }
    }
    return has_loss;
}

static bool is_within(double a, double b, double tolerance) {
    return a == b || (isnan(a) && isnan(b)) || (isfinite(a) && fabs(a - b) <= tolerance * fabs(a));
}

static void note_difference(fd_report *report, int64_t step, int64_t rank, const double losses[2]) {
    report->loss_differs = true;
    report->loss_step = step;
    report->loss_rank = rank;
    report->losses[0] = losses[0];
    report->losses[1] = losses[1];
}

static bool any_term_differs(fd_analysis *analysis, fd_step_graph *const graphs[2]) {
    const double tolerance = analysis->options->tolerance;
    const fd_pairs terms = fd_pair_state(&analysis->scratch, graphs, 1U << FD_LOSS).pairs;
    for (size_t i = 0; i < terms.count; i++) {
        const fd_access *a = terms.items[i].sides[0]->access;
        const fd_access *b = terms.items[i].sides[1]->access;
        if (fd_values_differ(a, b) && !(tolerance > 0 && fd_relative_error(a, b) <= tolerance)) {
            return true;
        }
    }
    return false;
}

void fd_compare_rank_loss(fd_analysis *analysis, fd_rank_trace *trace, int64_t step) {
    fd_report *report = analysis->report;
    const uint64_t roles = trace->process->roles & trace->partner->process->roles;
    if (report->other_state == FD_STATE_NOT_COMPARED && roles >> FD_PARAMETER & 1) {
        report->other_state = FD_STATE_AGREES;
    }
    if (report->loss_differs) {
        return;
    }
    fd_step_graph *const graphs[] = {fd_load_step(trace, step), fd_load_step(trace->partner, step)};
    report->loss_was_compared |= roles >> FD_LOSS & 1;
    if (!graphs[0] || !graphs[1]) {
        return;
    }
    const fd_values *const terms[] = {&graphs[0]->marked[FD_LOSS], &graphs[1]->marked[FD_LOSS]};
    if (!terms[0]->count || !terms[1]->count ||
        fd_ignores_state(analysis->options, terms[0]->items[0]->node->op->site)) {
        report->loss_was_skipped |= terms[0]->count || terms[1]->count;
        return;
    }
    double losses[2];
    const bool are_numbers =
        fd_step_loss(graphs[0], &losses[0]) && fd_step_loss(graphs[1], &losses[1]);
    const bool is_split_alike = terms[0]->count == terms[1]->count;
    /* Where a run was cut short, its step may lack some of its terms. */
    const bool is_whole = graphs[0]->entry->summary.ending == graphs[1]->entry->summary.ending &&
                          graphs[0]->entry->summary.ending != FD_CUT;
    const bool has_totals = are_numbers && (is_split_alike || is_whole);
    report->loss_was_skipped |= !is_split_alike && !has_totals;
    if (is_split_alike || !has_totals
            ? any_term_differs(analysis, graphs)
            : !is_within(losses[0], losses[1], analysis->options->tolerance)) {
        note_difference(report, step, trace->process->rank,
                        has_totals ? losses : (const double[]){NAN, NAN});
        /* Gradients are marked at the update, which this step may lack. */
        if (!is_whole || !graphs[0]->marked[FD_GRADIENT].count ||
            analysis->options->ignored.count) {
            report->other_state = FD_STATE_MAY_DIFFER;
        }
    }
}

void fd_note_state_error(fd_report *report, double error, fd_dtype dtype) {
    if (!(error <= fd_rounding_limit(dtype))) {
        report->other_state = FD_STATE_MAY_DIFFER;
    } else if (report->other_state != FD_STATE_MAY_DIFFER) {
        report->other_state = FD_STATE_AGREES_TO_ROUNDING;
    }
}

double fd_mean_loss(const fd_run_view *run_view, int64_t step, size_t *ranks) {
    double sum = 0;
    *ranks = 0;
    for (size_t i = 0; i < run_view->traces.count; i++) {
        double loss = 0;
        *ranks += fd_step_loss(fd_load_step(run_view->traces.items[i], step), &loss);
        sum += loss;
    }
    return *ranks ? sum / (double)*ranks : NAN;
}

void fd_compare_mean_losses(fd_analysis *analysis, int64_t step, double tolerance) {
    fd_report *report = analysis->report;
    if (report->loss_differs) {
        return;
    }
    size_t ranks[2];
    const double losses[] = {fd_mean_loss(&analysis->run_views[0], step, &ranks[0]),
                             fd_mean_loss(&analysis->run_views[1], step, &ranks[1])};
    if (!ranks[0] || !ranks[1]) {
        report->loss_was_skipped |= ranks[0] || ranks[1];
        return;
    }
    report->loss_was_compared = true;
    /* Ranks that divide by the tokens of the whole batch hold terms of a sum. */
    if (!is_within(losses[0], losses[1], tolerance) &&
        !is_within(losses[0] * (double)ranks[0], losses[1] * (double)ranks[1], tolerance)) {
        note_difference(report, step, FD_MEAN_OF_RANKS, losses);
    }
}
