#include "analysis/loss.h"

#include "align/align.h"
#include "graph/relative_error.h"

bool fd_step_loss(const fd_step_graph *graph, double *loss) {
    bool has_number = false;
    *loss = 0;
    for (size_t i = 0; graph && i < graph->marked[FD_LOSS].count; i++) {
        const fd_access *term = graph->marked[FD_LOSS].items[i]->access;
        if (term->evidence == FD_BYTES && term->layout->elements == 1) {
            *loss += fd_only_element(term);
            has_number = true;
        }
    }
    return has_number;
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

/* The ways in which a layout makes one loss of its ranks' terms. Ranks that divide by the tokens of
 * the whole batch hold terms of a sum, and a pipeline schedule may average its microbatches in the
 * gradients alone. */
enum { MEAN_OF_RANKS, SUM_OF_RANKS, MEAN_OF_MICROBATCHES, REDUCTION_COUNT };

static void reduce_losses(const fd_run_view *run_view, int64_t step,
                          double reduced[REDUCTION_COUNT]) {
    double sum = 0;
    size_t ranks = 0;
    size_t terms = 0;
    for (size_t i = 0; i < run_view->traces.count; i++) {
        const fd_step_graph *graph = fd_load_step(run_view->traces.items[i], step);
        double loss = 0;
        if (fd_step_loss(graph, &loss)) {
            sum += loss;
            ranks++;
            terms += graph->marked[FD_LOSS].count;
        }
    }
    const bool is_pipeline = ranks < run_view->traces.count;
    reduced[MEAN_OF_RANKS] = ranks ? sum / (double)ranks : NAN;
    reduced[SUM_OF_RANKS] = ranks ? sum : NAN;
    reduced[MEAN_OF_MICROBATCHES] = ranks ? sum / (double)(is_pipeline ? terms : ranks) : NAN;
}

void fd_run_losses(const fd_run_view run_views[2], int64_t step, double losses[2]) {
    double reduced[2][REDUCTION_COUNT];
    reduce_losses(&run_views[0], step, reduced[0]);
    reduce_losses(&run_views[1], step, reduced[1]);
    int chosen = MEAN_OF_RANKS;
    for (int way = REDUCTION_COUNT; way-- > 0;) {
        chosen = is_within(reduced[0][way], reduced[1][way], FD_NEAR_LOSS_GAP) ? way : chosen;
    }
    losses[0] = reduced[0][chosen];
    losses[1] = reduced[1][chosen];
}

static bool has_loss(const fd_run_view *run_view, int64_t step) {
    double loss = 0;
    for (size_t i = 0; i < run_view->traces.count; i++) {
        if (fd_step_loss(fd_load_step(run_view->traces.items[i], step), &loss)) {
            return true;
        }
    }
    return false;
}

void fd_compare_run_losses(fd_analysis *analysis, int64_t step, double tolerance) {
    fd_report *report = analysis->report;
    if (report->loss_differs) {
        return;
    }
    const bool have_losses[] = {has_loss(&analysis->run_views[0], step),
                                has_loss(&analysis->run_views[1], step)};
    if (!have_losses[0] || !have_losses[1]) {
        report->loss_was_skipped |= have_losses[0] || have_losses[1];
        return;
    }
    report->loss_was_compared = true;
    double losses[2];
    fd_run_losses(analysis->run_views, step, losses);
    if (!is_within(losses[0], losses[1], tolerance)) {
        note_difference(report, step, FD_ALL_RANKS, losses);
    }
}
