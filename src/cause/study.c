#include "cause/study.h"

#include <inttypes.h>
#include <stdlib.h>

#include "atlas/atlas.h"
#include "catalogue/catalogue.h"
#include "cause/coverage.h"
#include "cause/excerpts.h"
#include "levels/levels.h"
#include "trace/reader.h"

enum { MOST_RANKS_NAMED = 4 };

typedef struct request {
    fd_study study;
    const char *const *folders;
    void (*analyse)(fd_study *study);
} request;

static const char *run_title(const fd_study *study, int side) {
    return study->report->question == FD_ASKED_DIFF ? (side ? "Run B" : "Run A") : "The run";
}

static fd_status conduct(void *context, fd_error *error) {
    request *asked = context;
    fd_study *study = &asked->study;
    fd_report *report = study->report;
    FD_TRY(fd_memory_budget(&study->budget, error));
    for (int side = 0; side < 2; side++) {
        report->runs[side] = fd_say(report, "%s", asked->folders[side] ? asked->folders[side] : "");
        if (!asked->folders[side]) {
            continue;
        }
        fd_run *run = &study->runs[side];
        FD_TRY(fd_run_open(asked->folders[side], run, error));
        fd_measure_coverage(report, run);
        for (size_t i = 0; i < run->problems.count; i++) {
            fd_tell(report, &report->lacking, "%s: %s.", run_title(study, side),
                    run->problems.items[i]);
        }
        if (!run->processes.count) {
            fd_tell(
                report, &report->lacking,
                "%s recorded nothing. Check that its command runs PyTorch ops, within --steps if "
                "that was given, and run `firstdiff doctor`.",
                run_title(study, side));
        }
    }
    fd_note_levels(study);
    asked->analyse(study);
    fd_qualify_by_level(study);
    if (report->unfingerprinted) {
        fd_tell(report, &report->warnings,
                "%" PRIu64 " tensor%s could not be fingerprinted: nested or compressed "
                "sparse ones, or those that a GPU was too far behind to read.",
                report->unfingerprinted, report->unfingerprinted > 1 ? "s" : "");
    }
    if (report->findings.count) {
        report->verdict = FD_DIVERGED;
    } else {
        report->verdict = report->lacking.count ? FD_INCONCLUSIVE : FD_IDENTICAL;
    }
    if (study->options->wants_excerpts) {
        fd_gather_excerpts(report, study->runs);
    }
    fd_collect_atlas(study);
    return fd_consult_catalogue_on_runs(report, study->options, study->runs, error);
}

fd_status fd_run_study(const char *const folders[2], fd_question question,
                       const fd_options *options, void (*analyse)(fd_study *study), fd_report **out,
                       fd_error *error) {
    *out = NULL;
    if (!folders[0] || (question == FD_ASKED_DIFF && !folders[1])) {
        return FD_FAIL(error, FD_INVALID, "a run's folder is NULL");
    }
    fd_report *report = calloc(1, sizeof *report);
    if (!report) {
        return FD_OUT_OF_MEMORY(error);
    }
    *report = (fd_report){.question = question, .largest_error = NAN, .losses = {NAN, NAN}};
    request asked = {.study = {.options = fd_options_or_defaults(options), .report = report},
                     .folders = folders,
                     .analyse = analyse};
    fd_study *study = &asked.study;
    study->walk = (fd_walk){.arena = &study->arena, .report = report};
    const fd_status status = fd_guard_recycling(conduct, &asked, error);
    fd_cohort_close(&study->cohorts[0]);
    fd_cohort_close(&study->cohorts[1]);
    fd_run_close(&study->runs[0]);
    fd_run_close(&study->runs[1]);
    fd_arena_free(&study->walk.scratch);
    fd_arena_free(&study->arena);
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

fd_cohort *fd_study_open(fd_study *study, int side, int64_t attempt) {
    fd_cohort *cohort = &study->cohorts[side];
    fd_cohort_close(cohort);
    *cohort = (fd_cohort){.arena = &study->arena, .side = side, .budget = study->budget};
    /* For `replicas`, one run stands on both sides. */
    fd_cohort_open(cohort, &study->runs[study->report->question == FD_ASKED_DIFF ? side : 0],
                   attempt);
    return cohort;
}

static void note_missing_ranks(fd_study *study, int side) {
    const fd_cohort *cohort = &study->cohorts[side];
    int64_t expected = 0;
    for (size_t i = 0; i < cohort->tracks.count; i++) {
        const int64_t world_size = cohort->tracks.items[i]->process->world_size;
        expected = world_size > expected ? world_size : expected;
    }
    fd_text ranks = {.arena = &study->arena};
    size_t next = 0;
    for (int64_t rank = 0, named = 0; rank < expected && named <= MOST_RANKS_NAMED; rank++) {
        if (next < cohort->tracks.count && cohort->tracks.items[next]->process->rank == rank) {
            next++;
        } else if (named++ < MOST_RANKS_NAMED) {
            fd_append(&ranks, "%s%" PRId64, named > 1 ? ", " : "", rank);
        } else {
            fd_append(&ranks, " and more");
        }
    }
    if (ranks.chars.count) {
        fd_tell(study->report, &study->report->lacking,
                "%s has %" PRId64
                " ranks, and no trace of rank %s. Copy every node's files into its folder.",
                run_title(study, side), expected, fd_text_string(&ranks));
    }
}

static bool was_cut_short(const fd_process *process) {
    const fd_facts *launch = process->launch ? process->launch : &process->run->facts;
    const char *status = fd_fact_at(launch, "launch.status", INT64_MAX);
    return process->fate != FD_FINISHED ||
           (status && !fd_equal(status, "0") &&
            !fd_fact_at(&process->facts, "record.reached_end", INT64_MAX));
}

void fd_note_gaps(fd_study *study, int side, bool is_last_attempt) {
    static const char *const endings[] = {"its trace stops, so it was killed, or still runs",
                                          "its command failed", "it ended with an error",
                                          "the rest of its trace is damaged"};
    fd_report *report = study->report;
    const fd_cohort *cohort = &study->cohorts[side];
    note_missing_ranks(study, side);
    for (size_t i = 0; i < cohort->tracks.count; i++) {
        const fd_process *process = cohort->tracks.items[i]->process;
        if (was_cut_short(process)) {
            const fd_step_entry *last = &process->steps.items[process->steps.count - 1];
            /* A job that was restarted is whole if its last attempt is. */
            fd_tell(report, is_last_attempt ? &report->lacking : &report->warnings,
                    "%s was cut short in step %" PRId64 " on rank %" PRId64 ": %s.",
                    run_title(study, side), last->number + (last->summary.ending == FD_STEPPED),
                    process->rank, endings[process->fate]);
            break;
        }
    }
    for (size_t i = 0; i < cohort->damage.count && i < MOST_RANKS_NAMED; i++) {
        fd_tell(report, &report->lacking, "%s: %s.", run_title(study, side),
                cohort->damage.items[i]);
    }
}

int64_t fd_next_step(const fd_cohort *cohort, int64_t step) {
    int64_t next = INT64_MAX;
    for (size_t i = 0; i < cohort->tracks.count && next > step; i++) {
        const fd_track *track = cohort->tracks.items[i];
        if (fd_track_entry(track, step)) {
            return step;
        }
        for (size_t k = 0; k < track->process->steps.count; k++) {
            const int64_t number = track->process->steps.items[k].number + cohort->shift;
            if (number >= step) {
                next = number < next ? number : next;
                break;
            }
        }
    }
    return next;
}

void fd_each_step(fd_study *study, bool (*visit)(fd_study *study, int64_t step, void *context),
                  void *context) {
    fd_report *report = study->report;
    const int64_t attempts = fd_attempt_count(&study->runs[0]);
    bool goes_on = true;
    for (int64_t attempt = 0; attempt < attempts && goes_on; attempt++) {
        fd_cohort *cohort = fd_study_open(study, 0, attempt);
        report->ranks = cohort->tracks.count > report->ranks ? cohort->tracks.count : report->ranks;
        uint64_t done = 0;
        for (int64_t step = fd_next_step(cohort, 0); step != INT64_MAX && goes_on;
             step = fd_next_step(cohort, step + 1)) {
            bool has_stepped = false;
            for (size_t i = 0; i < cohort->tracks.count; i++) {
                const fd_step_entry *entry = fd_track_entry(cohort->tracks.items[i], step);
                if (entry && !entry->is_dropped) {
                    report->ops += entry->summary.computed;
                    report->unfingerprinted += entry->summary.unreadable;
                    fd_track_verify(cohort->tracks.items[i], step);
                    has_stepped |= entry->summary.ending == FD_STEPPED;
                }
            }
            report->steps += has_stepped;
            study->walk.flow.arena = &study->walk.scratch;
            goes_on = visit(study, step, context);
            fd_walk_end_step(&study->walk);
            fd_cohort_trim(cohort, NULL, step);
            fd_show_progress(study->options, ++done, cohort->tracks.items[0]->process->steps.count);
        }
        fd_note_gaps(study, 0, attempt + 1 == attempts);
    }
}
