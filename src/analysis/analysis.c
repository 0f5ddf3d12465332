#include "analysis/analysis.h"

#include <inttypes.h>
#include <stdlib.h>

#include "analysis/boundaries/boundaries.h"
#include "catalogue/catalogue.h"
#include "model/coverage.h"
#include "model/excerpts.h"
#include "report/view/view.h"
#include "trace/reader.h"

enum { MOST_RANKS_NAMED = 4 };

typedef struct request {
    fd_analysis analysis;
    const char *const *folders;
    void (*analyse)(fd_analysis *analysis);
} request;

static const char *run_title(const fd_analysis *analysis, int side) {
    return analysis->report->question == FD_ASKED_DIFF ? (side ? "Run B" : "Run A") : "The run";
}

static fd_status conduct(void *context, fd_error *error) {
    request *asked = context;
    fd_analysis *analysis = &asked->analysis;
    fd_report *report = analysis->report;
    FD_TRY(fd_memory_budget(&analysis->budget, error));
    for (int side = 0; side < 2; side++) {
        report->runs[side] =
            fd_report_format(report, "%s", asked->folders[side] ? asked->folders[side] : "");
        if (!asked->folders[side]) {
            continue;
        }
        fd_run *run = &analysis->runs[side];
        FD_TRY(fd_run_open(asked->folders[side], run, error));
        fd_measure_coverage(report, run);
        for (size_t i = 0; i < run->problems.count; i++) {
            fd_add_message(report, &report->lacking, "%s: %s.", run_title(analysis, side),
                           run->problems.items[i]);
        }
        if (!run->processes.count) {
            fd_add_message(
                report, &report->lacking,
                "%s recorded nothing. Check that its command runs PyTorch ops, within --steps if "
                "that was given, and run `firstdiff doctor`.",
                run_title(analysis, side));
        }
    }
    fd_note_levels(analysis);
    asked->analyse(analysis);
    fd_qualify_by_level(analysis);
    if (report->unfingerprinted) {
        fd_add_message(report, &report->warnings,
                       "%" PRIu64 " tensor%s could not be fingerprinted: nested or compressed "
                       "sparse ones, or those that a GPU was too far behind to read.",
                       report->unfingerprinted, report->unfingerprinted > 1 ? "s" : "");
    }
    fd_settle_verdict(report);
    if (analysis->options->wants_excerpts) {
        fd_gather_excerpts(report, analysis->runs);
    }
    fd_collect_view(analysis);
    return fd_consult_catalogue_on_runs(report, analysis->options, analysis->runs, error);
}

fd_status fd_run_analysis(const char *const folders[2], fd_question question,
                          const fd_options *options, void (*analyse)(fd_analysis *analysis),
                          fd_report **out, fd_error *error) {
    *out = NULL;
    if (!folders[0] || (question == FD_ASKED_DIFF && !folders[1])) {
        return FD_FAIL(error, FD_INVALID, "a run's folder is NULL");
    }
    fd_report *report = fd_new_report(question);
    if (!report) {
        return FD_OUT_OF_MEMORY(error);
    }

    request asked = {.analysis = {.options = fd_options_or_defaults(options), .report = report},
                     .folders = folders,
                     .analyse = analyse};
    fd_analysis *analysis = &asked.analysis;
    analysis->walk = (fd_walk){.arena = &analysis->arena, .report = report};
    const fd_status status = fd_catch_oom_recycling(conduct, &asked, error);
    fd_run_view_close(&analysis->run_views[0]);
    fd_run_view_close(&analysis->run_views[1]);
    fd_run_close(&analysis->runs[0]);
    fd_run_close(&analysis->runs[1]);
    fd_arena_free(&analysis->walk.scratch);
    fd_arena_free(&analysis->arena);
    if (status == FD_OK) {
        *out = report;
    } else {
        fd_report_free(report);
    }
    return status;
}

int64_t fd_attempt_count(const fd_run *run) {
    return run->processes.count ? run->processes.items[run->processes.count - 1]->attempt + 1 : 0;
}

fd_run_view *fd_open_attempt(fd_analysis *analysis, int side, int64_t attempt) {
    fd_run_view *run_view = &analysis->run_views[side];
    fd_run_view_close(run_view);
    *run_view = (fd_run_view){.arena = &analysis->arena, .side = side, .budget = analysis->budget};
    /* For `replicas`, one run stands on both sides. */
    fd_run_view_open(
        run_view, &analysis->runs[analysis->report->question == FD_ASKED_DIFF ? side : 0], attempt);
    return run_view;
}

static void note_missing_ranks(fd_analysis *analysis, int side) {
    const fd_run_view *run_view = &analysis->run_views[side];
    int64_t expected = 0;
    for (size_t i = 0; i < run_view->traces.count; i++) {
        const int64_t world_size = run_view->traces.items[i]->process->world_size;
        expected = world_size > expected ? world_size : expected;
    }
    fd_text ranks = {.arena = &analysis->arena};
    size_t next = 0;
    for (int64_t rank = 0, named = 0; rank < expected && named <= MOST_RANKS_NAMED; rank++) {
        if (next < run_view->traces.count && run_view->traces.items[next]->process->rank == rank) {
            next++;
        } else if (named++ < MOST_RANKS_NAMED) {
            fd_append(&ranks, "%s%" PRId64, named > 1 ? ", " : "", rank);
        } else {
            fd_append(&ranks, " and more");
        }
    }
    if (ranks.chars.count) {
        fd_add_message(analysis->report, &analysis->report->lacking,
                       "%s has %" PRId64
                       " ranks, and no trace of rank %s. Copy every node's files into its folder.",
                       run_title(analysis, side), expected, fd_text_string(&ranks));
    }
}

static bool was_cut_short(const fd_process *process) {
    const fd_facts *launch = process->launch ? process->launch : &process->run->facts;
    const char *status = fd_fact_at(launch, "launch.status", INT64_MAX);
    return process->fate != FD_FINISHED ||
           (status && !fd_equal(status, "0") &&
            !fd_fact_at(&process->facts, "record.reached_end", INT64_MAX));
}

void fd_note_gaps(fd_analysis *analysis, int side, bool is_last_attempt) {
    static const char *const endings[] = {"its trace stops, so it was killed, or still runs",
                                          "its command failed", "it ended with an error",
                                          "the rest of its trace is damaged"};
    fd_report *report = analysis->report;
    const fd_run_view *run_view = &analysis->run_views[side];
    note_missing_ranks(analysis, side);
    for (size_t i = 0; i < run_view->traces.count; i++) {
        const fd_process *process = run_view->traces.items[i]->process;
        if (was_cut_short(process)) {
            const fd_step_entry *last = &process->steps.items[process->steps.count - 1];
            /* A job that was restarted is whole if its last attempt is. */
            fd_add_message(report, is_last_attempt ? &report->lacking : &report->warnings,
                           "%s was cut short in step %" PRId64 " on rank %" PRId64 ": %s.",
                           run_title(analysis, side),
                           last->number + (last->summary.ending == FD_STEPPED), process->rank,
                           endings[process->fate]);
            break;
        }
    }
    for (size_t i = 0; i < run_view->damage.count && i < MOST_RANKS_NAMED; i++) {
        fd_add_message(report, &report->lacking, "%s: %s.", run_title(analysis, side),
                       run_view->damage.items[i]);
    }
}

int64_t fd_next_step(const fd_run_view *run_view, int64_t step) {
    int64_t next = INT64_MAX;
    for (size_t i = 0; i < run_view->traces.count && next > step; i++) {
        const fd_rank_trace *trace = run_view->traces.items[i];
        if (fd_step_entry_of(trace, step)) {
            return step;
        }
        for (size_t k = 0; k < trace->process->steps.count; k++) {
            const int64_t number = trace->process->steps.items[k].number + run_view->shift;
            if (number >= step) {
                next = number < next ? number : next;
                break;
            }
        }
    }
    return next;
}

void fd_each_step(fd_analysis *analysis,
                  bool (*visit)(fd_analysis *analysis, int64_t step, void *context),
                  void *context) {
    fd_report *report = analysis->report;
    const int64_t attempts = fd_attempt_count(&analysis->runs[0]);
    bool goes_on = true;
    for (int64_t attempt = 0; attempt < attempts && goes_on; attempt++) {
        fd_run_view *run_view = fd_open_attempt(analysis, 0, attempt);
        report->ranks =
            run_view->traces.count > report->ranks ? run_view->traces.count : report->ranks;
        uint64_t done = 0;
        for (int64_t step = fd_next_step(run_view, 0); step != INT64_MAX && goes_on;
             step = fd_next_step(run_view, step + 1)) {
            bool has_stepped = false;
            for (size_t i = 0; i < run_view->traces.count; i++) {
                const fd_step_entry *entry = fd_step_entry_of(run_view->traces.items[i], step);
                if (entry && !entry->is_dropped) {
                    report->ops += entry->summary.computed;
                    report->unfingerprinted += entry->summary.unreadable;
                    fd_verify_step(run_view->traces.items[i], step);
                    has_stepped |= entry->summary.ending == FD_STEPPED;
                }
            }
            report->steps += has_stepped;
            analysis->walk.flow.arena = &analysis->walk.scratch;
            goes_on = visit(analysis, step, context);
            fd_walk_end_step(&analysis->walk);
            fd_run_view_trim(run_view, NULL, step);
            fd_show_progress(analysis->options, ++done,
                             run_view->traces.items[0]->process->steps.count);
        }
        fd_note_gaps(analysis, 0, attempt + 1 == attempts);
    }
}
