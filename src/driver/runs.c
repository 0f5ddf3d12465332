/* The public questions about recorded runs. Each opens the runs, takes a comparer through them,
 * settles the verdict, and gathers what the outputs need while the runs are still open. */
#include <inttypes.h>

#include "analysis/boundaries/boundaries.h"
#include "analysis/ops/results.h"
#include "analysis/ops/walk.h"
#include "analysis/rollouts/by_token.h"
#include "base/spill.h"
#include "catalogue/catalogue.h"
#include "driver/loop.h"
#include "firstdiff/replicas.h"
#include "model/coverage.h"
#include "model/excerpts.h"
#include "trace/reader.h"

typedef struct request {
    fd_analysis analysis;
    const char *const *folders;
} request;

static const fd_comparer *choose_comparer(fd_analysis *analysis) {
    switch (analysis->report->question) {
    case FD_ASKED_RACES:
        return &fd_race_comparer;
    case FD_ASKED_NAN:
        return &fd_nan_comparer;
    case FD_ASKED_ROLLOUTS:
        return &fd_rollout_comparer;
    case FD_ASKED_SPIKES:
        return &fd_spike_comparer;
    case FD_ASKED_REPLICAS:
        return &fd_replica_comparer;
    default:
        break;
    }
    if (analysis->options->tolerance > 0 && fd_only_tokens_compare(analysis)) {
        return &fd_value_comparer;
    }
    if (!fd_reason_for_boundaries(analysis)) {
        return &fd_op_comparer;
    }
    return analysis->options->tolerance > 0 ? &fd_boundary_comparer : &fd_value_comparer;
}

/* The value comparer holds a step of every rank. */
static bool fits_in_memory(const fd_analysis *analysis, int64_t step) {
    size_t bytes = 0;
    for (int side = 0; side < 2; side++) {
        const fd_rank_traces *traces = &analysis->run_views[side].traces;
        for (size_t i = 0; i < traces->count; i++) {
            bytes += fd_graph_bytes(fd_step_entry_of(traces->items[i], step));
        }
    }
    return bytes <= fd_search_budget(analysis->run_views) ||
           analysis->run_views[0].traces.count == 1;
}

/* Whether the op comparer has left open if the runs differ by rounding or by a fault. */
static bool needs_values(const fd_analysis *analysis) {
    const fd_report *report = analysis->report;
    if (report->steps_are_unaligned) {
        return false;
    }
    if (analysis->options->has_auto_tolerance) {
        return report->findings.count || (report->lacking.count && analysis->summaries_differ);
    }
    bool is_open = false;
    for (size_t i = 0; i < report->findings.count; i++) {
        is_open |= report->findings.items[i].cause >= FD_CAUSE_INPUT;
    }
    return is_open && !report->levels && fits_in_memory(analysis, report->findings.items->step);
}

/* The op comparer goes first wherever it can, since it is exact and skips the steps that agree. */
static void compare(fd_analysis *analysis) {
    fd_report *report = analysis->report;
    fd_report opened = *report;
    FD_DETACH(&analysis->arena, opened.lacking);
    FD_DETACH(&analysis->arena, opened.warnings);
    const fd_comparer *comparer = choose_comparer(analysis);
    fd_run_comparer(analysis, comparer);
    if (comparer == &fd_op_comparer && needs_values(analysis)) {
        const fd_report by_ops = *report;
        *report = opened;
        report->arena = by_ops.arena;
        FD_DETACH(&report->arena, report->lacking);
        FD_DETACH(&report->arena, report->warnings);
        analysis->warned = (fd_map){0};
        analysis->by_ops = &by_ops;
        fd_run_comparer(analysis, &fd_value_comparer);
        analysis->by_ops = NULL;
    }
}

static fd_status analyze(void *context, fd_error *error) {
    request *call = context;
    fd_analysis *analysis = &call->analysis;
    fd_report *report = analysis->report;
    FD_TRY(fd_memory_budget(&analysis->budget, error));
    analysis->arena.spill->budget = analysis->budget;
    for (int side = 0; side < 2; side++) {
        report->runs[side] =
            fd_report_format(report, "%s", call->folders[side] ? call->folders[side] : "");
        if (!call->folders[side]) {
            continue;
        }
        fd_run *run = &analysis->runs[side];
        run->spill = analysis->arena.spill;
        FD_TRY(fd_run_open(call->folders[side], run, error));
        fd_measure_coverage(report, run);
        for (size_t i = 0; i < run->problems.count; i++) {
            fd_add_message(report, &report->lacking, "%s: %s.", fd_run_title(analysis, side),
                           run->problems.items[i]);
        }
        if (!run->processes.count) {
            fd_add_message(
                report, &report->lacking,
                "%s recorded nothing. Check that its command runs PyTorch ops, within --steps if "
                "that was given, and run `firstdiff doctor`.",
                fd_run_title(analysis, side));
        }
    }
    fd_note_levels(analysis);
    compare(analysis);
    if (report->boundaries && !report->has_auto_tolerance) {
        fd_note_omitted_results(analysis);
    }
    fd_qualify_by_level(analysis);
    if (report->unfingerprinted) {
        fd_add_message(
            report, &report->warnings,
            "%" PRIu64 " tensor%s could not be fingerprinted: nested or MKL-DNN "
            "ones, wrappers with unknown parts, or those that a GPU could not read in time.",
            report->unfingerprinted, report->unfingerprinted > 1 ? "s" : "");
    }
    fd_settle_verdict(report);
    if (analysis->options->wants_excerpts) {
        fd_gather_excerpts(report, analysis->runs);
    }
    if (analysis->options->collect_view) {
        analysis->options->collect_view(analysis);
    }
    return fd_consult_catalogue_on_runs(report, analysis->options, analysis->runs, error);
}

static fd_status ask(const char *const folders[2], fd_question question, const fd_options *options,
                     fd_report **out, fd_error *error) {
    *out = NULL;
    if (!folders[0] || (question == FD_ASKED_DIFF && !folders[1])) {
        return FD_FAIL(error, FD_INVALID, "a run's folder is NULL");
    }
    fd_report *report = fd_new_report(question);
    if (!report) {
        return FD_OUT_OF_MEMORY(error);
    }

    request call = {.analysis = {.options = fd_options_or_defaults(options), .report = report},
                    .folders = folders};
    fd_analysis *analysis = &call.analysis;
    fd_spill spill = fd_new_spill(0);
    analysis->arena.spill = analysis->scratch.spill = &spill;
    fd_walk walk = fd_new_walk(&analysis->arena, &analysis->scratch, report);
    analysis->walk = &walk;
    const fd_status status = fd_catch_oom_recycling(analyze, &call, error);
    for (int side = 0; side < 2; side++) {
        fd_run_view_close(&analysis->run_views[side]);
        fd_free_graph(analysis->spares[side]);
    }
    fd_run_close(&analysis->runs[0]);
    fd_run_close(&analysis->runs[1]);
    fd_arena_free(&analysis->scratch);
    fd_arena_free(&analysis->arena);
    fd_spill_close(&spill);

    if (status == FD_OK) {
        *out = report;
    } else {
        fd_report_free(report);
    }
    return status;
}

fd_status fd_diff(const char *run_a, const char *run_b, const fd_options *options, fd_report **out,
                  fd_error *error) {
    return ask((const char *const[]){run_a, run_b}, FD_ASKED_DIFF, options, out, error);
}

fd_status fd_replicas(const char *run, const fd_options *options, fd_report **out,
                      fd_error *error) {
    return ask((const char *const[]){run, NULL}, FD_ASKED_REPLICAS, options, out, error);
}

fd_status fd_races(const char *run, const fd_options *options, fd_report **out, fd_error *error) {
    return ask((const char *const[]){run, NULL}, FD_ASKED_RACES, options, out, error);
}

fd_status fd_rollouts(const char *run, const fd_options *options, fd_report **out,
                      fd_error *error) {
    return ask((const char *const[]){run, NULL}, FD_ASKED_ROLLOUTS, options, out, error);
}

fd_status fd_first_nan(const char *run, const fd_options *options, fd_report **out,
                       fd_error *error) {
    return ask((const char *const[]){run, NULL}, FD_ASKED_NAN, options, out, error);
}

fd_status fd_spikes(const char *run, const fd_options *options, fd_report **out, fd_error *error) {
    return ask((const char *const[]){run, NULL}, FD_ASKED_SPIKES, options, out, error);
}
