/* `firstdiff diff`, op by op. Most steps are known to agree from their summaries. In the others,
 * the walk goes back from the state that differs, and its candidates are grouped into origins. */
#include <inttypes.h>

#include "align/helpers.h"
#include "align/steps.h"
#include "analysis/ops/origins.h"
#include "analysis/ops/prepare.h"
#include "analysis/ops/rank_batches.h"
#include "analysis/races/races.h"

typedef struct comparison {
    fd_analysis *analysis;
    fd_origins origins;
    fd_state_diff state_diff;
    fd_race_warnings races;
    fd_rank_traces doubtful; /* of one step */
    fd_resume resume;
    fd_helper_pairs helpers;
    bool has_missed_update;
} comparison;

static void *start(fd_analysis *analysis) {
    comparison *state = FD_NEW(&analysis->arena, comparison, 1);
    *state = (comparison){.analysis = analysis, .origins.options = analysis->options};
    return state;
}

static bool begin_attempt(void *context, bool is_last) {
    comparison *state = context;
    fd_rename_modules(&state->analysis->scratch, &state->analysis->run_views[0]);
    fd_line_up_steps(state->analysis, fd_first_paired(&state->analysis->run_views[0]), is_last,
                     &state->resume);
    fd_analysis *analysis = state->analysis;
    state->helpers = fd_pair_helpers(analysis->run_views, analysis->runs);
    for (size_t i = 0; i < analysis->run_views[0].traces.count; i++) {
        fd_rank_trace *trace = analysis->run_views[0].traces.items[i];
        if (trace->partner) {
            fd_rename_listed_state(&analysis->scratch, trace);
            fd_run_view_shrink(&analysis->run_views[0], &analysis->run_views[1]);
        }
    }
    return true;
}

/* Returns whether one run leaves out this step's update, after which no steps correspond. */
static bool report_missed_update(comparison *state, fd_rank_trace *trace_a, int64_t step) {
    fd_report *report = state->analysis->report;
    for (int side = 0; side < 2 && !state->has_missed_update; side++) {
        const fd_missed_update missed =
            fd_find_missed_update(side ? trace_a->partner : trace_a, step);
        if (missed.is_undecided) {
            state->analysis->unaligned = fd_report_format(
                report,
                "Run %s calls no optimizer from step %" PRId64 " on. If it updates its weights by "
                "hand, call firstdiff.step() after each update.",
                fd_run_name(!side), step);
            fd_add_message(report, &report->lacking, "%s", state->analysis->unaligned);
        } else if (missed.update) {
            fd_finding finding = fd_new_finding(
                report, missed.goes_on ? FD_MISSED_UPDATE : FD_MISSED_LAST_UPDATE, missed.update);
            finding.locations[side] = fd_location_of(report, missed.update);
            fd_add_related(report, &finding, (fd_remark){.type = FD_LABEL_UNUSED_BACKWARD},
                           missed.last_loss);
            FD_PUSH(&report->arena, report->findings, finding);
            state->has_missed_update = state->state_diff.differs = true;
            state->state_diff.has_compared = state->state_diff.exceeds_rounding = true;
            state->state_diff.first_differing_step = step;
        }
    }
    return state->has_missed_update;
}

static fd_step_outcome compare_step(void *context, int64_t step) {
    comparison *state = context;
    fd_analysis *analysis = state->analysis;
    fd_rank_traces *doubtful = &state->doubtful;
    doubtful->count = 0;
    size_t bytes = 0;

    for (size_t i = 0; i < analysis->run_views[0].traces.count; i++) {
        fd_rank_trace *trace = analysis->run_views[0].traces.items[i];
        const fd_step_entry *a = fd_step_entry_of(trace, step);
        const fd_step_entry *b = fd_step_entry_of(trace->partner, step);
        if (!a || !b) {
            continue;
        }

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

    analysis->summaries_differ |= doubtful->count > 0;
    if (doubtful->count && !state->state_diff.differs) {
        fd_load_steps(&(fd_rank_traces){doubtful->items, 1, 1}, step);
        if (report_missed_update(state, doubtful->items[0], step)) {
            return FD_STEP_LAST;
        }
    }
    fd_search_step(analysis, doubtful, step, &state->state_diff, &state->origins);
    return FD_STEP_DONE;
}

static bool run_ahead(void *context, int64_t step, bool (*take_step)(void *loop), void *loop) {
    comparison *state = context;
    return state->origins.all.count &&
           fd_take_steps_in_turns(&state->analysis->run_views[0], step, take_step, loop);
}

static void end_steps(void *context) {
    comparison *state = context;
    /* The final models differ by that update, and their steps do not correspond. */
    if (!state->has_missed_update) {
        fd_search_final_state(state->analysis, &state->state_diff, &state->origins);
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
            "in different ways, such as with and without a cache, add --tolerance auto.");
    }
}

static void note_helpers(const comparison *state) {
    fd_report *report = state->analysis->report;
    if (state->helpers.unpaired) {
        fd_add_message(report, &report->warnings,
                       "%zu of the processes that run a model and do not train, as a sampler does, "
                       "have no counterpart in the other run and are not compared.",
                       state->helpers.unpaired);
    }
    if (state->helpers.differing && !state->state_diff.differs) {
        fd_add_message(report, &report->warnings,
                       "The models of %zu of the processes that do not train give other outputs, "
                       "but none of those reaches a result of the ranks.",
                       state->helpers.differing);
    }
}

static void conclude(void *context) {
    comparison *state = context;
    fd_analysis *analysis = state->analysis;
    fd_report *report = analysis->report;
    const size_t ignored = fd_list_findings(&state->origins, analysis->walk);
    report->tolerance = analysis->options->tolerance;
    if (report->tolerance > 0) {
        apply_tolerance(state);
    } else {
        note_mere_rounding(state);
    }
    if (ignored && state->state_diff.differs) {
        fd_add_message(report, report->findings.count ? &report->warnings : &report->lacking,
                       "The results differ because of %zu origin%s that --ignore leaves out.",
                       ignored, ignored > 1 ? "s" : "");
    }
    fd_report_resume(report, &state->resume);
    note_helpers(state);
    for (size_t i = 0; i < state->races.all.count; i++) {
        if (!fd_origins_have(&state->origins, state->races.all.items[i].key)) {
            fd_add_message(report, &report->warnings, "%s", state->races.all.items[i].text);
            FD_PUSH(&analysis->arena, analysis->race_warnings, state->races.all.items[i].text);
        }
    }
    const fd_state_diff *state_diff = &state->state_diff;
    if (state_diff->has_compared_state && !state_diff->state_differs && !report->lacking.count) {
        report->differing_result = state_diff->first_result;
    }
    if (!state_diff->has_compared && !state_diff->has_compared_state && !state_diff->differs &&
        analysis->runs[0].processes.count && analysis->runs[1].processes.count) {
        fd_add_message(
            report, &report->lacking,
            "No loss, gradient, parameter or model output could be paired. Record the same steps "
            "of both runs, and call firstdiff.step() where no torch.optim optimizer steps.");
    }
}

const fd_comparer fd_op_comparer = {.pairing = FD_RANK_BY_RANK,
                                    .start = start,
                                    .begin_attempt = begin_attempt,
                                    .run_ahead = run_ahead,
                                    .step = compare_step,
                                    .end_steps = end_steps,
                                    .conclude = conclude};
