#include "analysis/boundaries/levels.h"

#include <inttypes.h>

#include "base/text.h"
#include "model/location.h"
#include "trace/reader.h"

void fd_note_levels(fd_analysis *analysis) {
    fd_level_scope scope = {0};
    for (int side = 0; side < 2; side++) {
        const fd_run *run = &analysis->runs[side];
        for (size_t i = 0; i < run->processes.count; i++) {
            const fd_process *process = run->processes.items[i];
            const char *level = fd_fact_at(&process->facts, "record.level", INT64_MAX);
            scope.is_light |= level && fd_equal(level, "light");
            scope.has_dropped_steps |= process->steps.items[0].is_dropped;
        }
    }
    if (scope.is_light || scope.has_dropped_steps) {
        analysis->report->levels = fd_copy(&analysis->report->arena, &scope, sizeof scope);
    }
}

/* With the step before, in which a loader may fetch a batch or a draw may move a generator. */
static const char *range_around(fd_report *report, int64_t step) {
    return fd_report_format(report, "%" PRId64 ":%" PRId64, step > 0 ? step - 1 : 0, step + 1);
}

void fd_advise_recording(fd_report *report, fd_finding *finding) {
    const char **again = report->levels->again;
    again[0] = range_around(report, finding->step);
    if (report->question != FD_ASKED_DIFF) {
        finding->text.next =
            fd_report_format(report, "Record the job again in full, with --steps %s.", again[0]);
        return;
    }
    again[1] = range_around(report, finding->step - report->offset);
    finding->text.next =
        report->offset
            ? fd_report_format(report,
                               "Record again in full: A with --steps %s, and B with --steps %s.",
                               again[0], again[1])
            : fd_report_format(report, "Record both runs again in full, with --steps %s.",
                               again[0]);
}

static int64_t first_kept_step(const fd_analysis *analysis) {
    int64_t first = 0;
    for (int side = 0; side < 2; side++) {
        const fd_run_view *run_view = &analysis->run_views[side];
        for (size_t i = 0; i < run_view->traces.count; i++) {
            const fd_process *process = run_view->traces.items[i]->process;
            for (size_t k = 0; k < process->steps.count && process->steps.items[k].is_dropped;
                 k++) {
                const int64_t next = process->steps.items[k].number + run_view->shift + 1;
                first = next > first ? next : first;
            }
        }
    }
    return first;
}

static const char *what_goes_wrong(const fd_report *report) {
    switch (report->question) {
    case FD_ASKED_REPLICAS:
        return "Replicas differ";
    case FD_ASKED_NAN:
        return "Training state holds NaN or Inf";
    default:
        return "Training state differs";
    }
}

/* Other analyses take the absence of an op as evidence. Of their findings only the step stands. */
static void keep_only_the_step(fd_report *report) {
    if (!report->findings.count) {
        return;
    }
    fd_finding *first = report->findings.items;
    int64_t step = report->question == FD_ASKED_REPLICAS ? INT64_MAX : first->step;
    for (size_t i = 0; i < report->replicated.count; i++) {
        const int64_t since = report->replicated.items[i].since;
        step = since >= 0 && since < step ? since : step;
    }
    step = step == INT64_MAX ? first->step : step;
    *first = (fd_finding){
        .cause = report->question == FD_ASKED_NAN ? FD_CAUSE_NOT_FINITE : FD_CAUSE_UPSTREAM,
        .confidence = FD_LOW,
        .step = step,
        .rank = first->rank,
        .ranks = {first->ranks[0], first->ranks[1]},
        .phase = FD_OTHER,
        .module = "",
        .relative_error = NAN,
        .text.summary = fd_report_format(report,
                                         "%s from step %" PRId64
                                         " on. A light run has no ops to say where that "
                                         "is born.",
                                         what_goes_wrong(report), step)};
    fd_advise_recording(report, first);
    report->findings.count = 1;
}

/* What is wrong in the first step that was kept may have been wrong for long. */
static void doubt_first_kept_step(fd_report *report) {
    fd_finding *first = report->findings.items;
    if (report->findings.count && first->step <= report->levels->first_kept) {
        first->confidence = FD_LOW;
        fd_add_quoted_note(
            report, first,
            "The steps before it were dropped, and it may have begun in any of them.");
    }
}

void fd_qualify_by_level(fd_analysis *analysis) {
    fd_report *report = analysis->report;
    fd_level_scope *scope = report->levels;
    if (!scope) {
        return;
    }
    const bool pairs_ranks = report->question == FD_ASKED_DIFF && !report->boundaries;
    scope->first_kept = first_kept_step(analysis);
    if (scope->is_light) {
        report->coverage = (fd_coverage){0};
        if (report->question == FD_ASKED_RACES) {
            fd_add_message(
                report, &report->lacking,
                "A light run does not show what ops read and write. Record a few steps in "
                "full, as with --steps 0:3.");
        } else if (!pairs_ranks) {
            keep_only_the_step(report);
        }
    }
    if (scope->has_dropped_steps && pairs_ranks) {
        fd_compare_dropped_steps(analysis);
    } else if (scope->has_dropped_steps) {
        fd_add_message(report, &report->warnings,
                       "The steps before %" PRId64 " were dropped by --last, and are not examined.",
                       scope->first_kept);
        if (report->question != FD_ASKED_RACES) {
            doubt_first_kept_step(report);
        }
    }
}
