/* `firstdiff diff`: pairs the ranks and steps of two runs, and searches those whose state differs.
 */
#include <inttypes.h>

#include "analysis/boundaries/boundaries.h"
#include "analysis/ops/origins.h"
#include "analysis/ops/rank_batches.h"

#include "analysis/races/races.h"
#include "model/env_diff.h"

typedef struct comparison {
    fd_analysis *analysis;
    fd_origins origins;
    fd_state_diff state_diff;
    fd_race_warnings races;
    fd_rank_traces doubtful; /* of one step */
    fd_resume resume;
} comparison;

static void pair_ranks(fd_analysis *analysis) {
    fd_report *report = analysis->report;
    const fd_run_view *a = &analysis->run_views[0];
    const fd_run_view *b = &analysis->run_views[1];
    uint64_t paired = 0;
    for (size_t i = 0, k = 0; i < a->traces.count && k < b->traces.count;) {
        fd_rank_trace *x = a->traces.items[i];
        fd_rank_trace *y = b->traces.items[k];
        if (x->process->rank == y->process->rank) {
            fd_pair_ranks(x, y);
            /* Ranks are mostly alike, and comparing a thousand environments would take long. */
            if (!paired++) {
                fd_add_env_diffs(report, x->process, y->process);
            }
        }
        i += x->process->rank <= y->process->rank;
        k += y->process->rank <= x->process->rank;
    }
    report->ranks = paired > report->ranks ? paired : report->ranks;
    if (paired < a->traces.count || paired < b->traces.count) {
        fd_add_message(report, &report->lacking,
                       "Run A has traces of %zu ranks and run B of %zu, and only the %" PRIu64
                       " that both have were compared.",
                       a->traces.count, b->traces.count, paired);
    }
}

static fd_rank_trace *first_paired(const fd_run_view *run_view) {
    for (size_t i = 0; i < run_view->traces.count; i++) {
        if (run_view->traces.items[i]->partner) {
            return run_view->traces.items[i];
        }
    }
    return NULL;
}

static void compare_step(comparison *state, int64_t step) {
    fd_analysis *analysis = state->analysis;
    fd_report *report = analysis->report;
    fd_rank_traces *doubtful = &state->doubtful;
    doubtful->count = 0;
    size_t bytes = 0;
    bool has_stepped = false;
    for (size_t i = 0; i < analysis->run_views[0].traces.count; i++) {
        fd_rank_trace *trace = analysis->run_views[0].traces.items[i];
        const fd_step_entry *a = fd_step_entry_of(trace, step);
        const fd_step_entry *b = fd_step_entry_of(trace->partner, step);
        if (!a || !b) {
            continue;
        }
        has_stepped |= a->summary.ending == FD_STEPPED && b->summary.ending == FD_STEPPED;
        report->ops +=
            a->summary.computed < b->summary.computed ? a->summary.computed : b->summary.computed;
        report->unfingerprinted += a->summary.unreadable + b->summary.unreadable;
        if (!fd_is_known_to_agree(analysis, trace, step, &state->state_diff)) {
            FD_PUSH(&analysis->arena, *doubtful, trace);
        }
        bool has_loaded = fd_collect_race_warnings(analysis, &state->races, trace, step);
        has_loaded |= fd_collect_race_warnings(analysis, &state->races, trace->partner, step);
        bytes += has_loaded ? fd_graph_bytes(a) + fd_graph_bytes(b) : 0;
        if (bytes > analysis->budget / 2 && analysis->run_views[0].traces.count > 1) {
            bytes = 0;
            fd_run_view_release(&analysis->run_views[0], &analysis->run_views[1]);
        }
    }
    report->steps += has_stepped;
    fd_search_step(analysis, doubtful, step, &state->state_diff, &state->origins);
}

static int64_t end_of(const fd_rank_trace *trace) {
    const fd_step_entry *last = &trace->process->steps.items[trace->process->steps.count - 1];
    return last->number + (last->summary.ending == FD_STEPPED) + trace->run_view->shift;
}

static void compare_run_views(comparison *state, bool is_last) {
    fd_analysis *analysis = state->analysis;
    fd_run_view *a = &analysis->run_views[0];
    fd_run_view *b = &analysis->run_views[1];
    pair_ranks(analysis);
    fd_rank_trace *trace = first_paired(a);
    if (!trace) {
        return;
    }
    fd_line_up_steps(analysis, trace, is_last, &state->resume);
    const int64_t first = fd_next_step(b, fd_next_step(a, 0));
    const int64_t ends[] = {end_of(trace), end_of(trace->partner)};
    const int64_t end = ends[0] < ends[1] ? ends[0] : ends[1];
    for (int64_t step = first; step != INT64_MAX && fd_next_step(b, step) != INT64_MAX;
         step = fd_next_step(a, step + 1)) {
        compare_step(state, step);
        fd_walk_end_step(&analysis->walk);
        fd_run_view_trim(a, b, step);
        if (step <= end) {
            fd_show_progress(analysis->options, (uint64_t)(step - first + 1),
                             (uint64_t)(end - first + 1));
        }
    }
    if (ends[0] != ends[1] && is_last) {
        fd_add_message(analysis->report, &analysis->report->warnings,
                       "Run A ends after step %" PRId64 " and run B after step %" PRId64
                       "; only the steps that both have were compared.",
                       ends[0] - 1, ends[1] - 1);
    }
}

/* What stays within the tolerance is mentioned, and is no finding, unless nothing else explains the
 * state that went beyond it: small differences grow. */
static void apply_tolerance(comparison *state) {
    fd_report *report = state->analysis->report;
    const double tolerance = state->analysis->options->tolerance;
    bool has_larger = false;
    for (size_t i = 0; i < report->findings.count; i++) {
        has_larger |= !(report->findings.items[i].relative_error <= tolerance);
    }
    size_t kept = 0;
    for (size_t i = 0; i < report->findings.count; i++) {
        fd_finding *finding = &report->findings.items[i];
        if (state->state_diff.differs && !has_larger) {
            fd_add_note(report, finding,
                        (fd_remark){.type = FD_NOTE_GROWS_BEYOND_TOLERANCE,
                                    .numbers = {state->state_diff.first_differing_step}});
        }
        if (state->state_diff.differs && !(has_larger && finding->relative_error <= tolerance)) {
            report->findings.items[kept++] = *finding;
        } else {
            fd_warn_of_finding(report, (fd_remark){.type = FD_WARNING_WITHIN_TOLERANCE}, finding);
        }
    }
    report->findings.count = kept;
}

/* A finding about other shapes has no size, and reads as grave even where the results agree. */
static void note_mere_rounding(const comparison *state) {
    fd_report *report = state->analysis->report;
    bool lacks_size = false;
    for (size_t i = 0; i < report->findings.count; i++) {
        lacks_size |= isnan(report->findings.items[i].relative_error);
    }
    if (lacks_size && state->state_diff.differs && !state->state_diff.exceeds_rounding) {
        fd_add_message(
            report, &report->warnings,
            "The results differ by no more than rounding. If the runs are meant to reach them "
            "in different ways, such as with and without a cache, add --tolerance %.2g.",
            state->state_diff.rounding);
    }
}

static void conclude(comparison *state) {
    fd_analysis *analysis = state->analysis;
    fd_report *report = analysis->report;
    const size_t ignored = fd_list_findings(&state->origins, &analysis->walk);
    report->tolerance = analysis->options->tolerance;
    if (report->tolerance > 0) {
        apply_tolerance(state);
    } else {
        note_mere_rounding(state);
    }
    if (ignored && state->state_diff.differs) {
        fd_add_message(report, report->findings.count ? &report->warnings : &report->lacking,
                       "Training state differs because of %zu origin%s that --ignore leaves out.",
                       ignored, ignored > 1 ? "s" : "");
    }
    fd_report_resume(report, &state->resume);
    for (size_t i = 0; i < state->races.all.count; i++) {
        if (!fd_origins_have(&state->origins, state->races.all.items[i].key)) {
            fd_add_message(report, &report->warnings, "%s", state->races.all.items[i].text);
        }
    }
    if (!state->state_diff.has_compared && analysis->runs[0].processes.count &&
        analysis->runs[1].processes.count) {
        fd_add_message(
            report, &report->lacking,
            "No loss, gradient, parameter or model output could be paired. Record the same steps "
            "of both runs, and call firstdiff.step() where no torch.optim optimizer steps.");
    }
}

static void compare_runs(fd_analysis *analysis) {
    const char *reason = fd_reason_for_boundaries(analysis);
    if (reason) {
        fd_compare_at_boundaries(analysis, reason);
        return;
    }
    comparison state = {.analysis = analysis, .origins.options = analysis->options};
    const int64_t counts[] = {fd_attempt_count(&analysis->runs[0]),
                              fd_attempt_count(&analysis->runs[1])};
    /* A job that was restarted is compared, attempt by attempt, with the other's last. */
    const int64_t rounds = counts[0] > counts[1] ? counts[0] : counts[1];
    for (int64_t round = 0; round < rounds && counts[0] && counts[1]; round++) {
        for (int side = 0; side < 2; side++) {
            fd_open_attempt(analysis, side, round < counts[side] ? round : counts[side] - 1);
        }
        compare_run_views(&state, round + 1 == rounds);
        for (int side = 0; side < 2; side++) {
            fd_note_gaps(analysis, side, round + 1 >= counts[side]);
        }
    }
    conclude(&state);
}

fd_status fd_diff(const char *run_a, const char *run_b, const fd_options *options, fd_report **out,
                  fd_error *error) {
    return fd_run_analysis((const char *const[]){run_a, run_b}, FD_ASKED_DIFF, options,
                           compare_runs, out, error);
}
