/* `firstdiff diff`: pairs the ranks and steps of two runs, and searches those whose state differs.
 */
#include <inttypes.h>

#include "cause/contrasts.h"
#include "cause/origins.h"
#include "cause/races.h"
#include "cause/resume.h"
#include "cause/turns.h"
#include "layouts/layouts.h"

enum { MOST_RECORDS_FOR_RACES = 2000000 };

typedef struct harmless_race {
    uint64_t key;
    const char *warning;
} harmless_race;

typedef struct comparison {
    fd_study *study;
    fd_origins origins;
    fd_tally tally;
    FD_VECTOR(harmless_race) races;
    fd_map raced_shapes;
    uint64_t raced_records;
    fd_tracks doubtful; /* of one step */
    fd_resume resume;
} comparison;

static void pair_ranks(fd_study *study) {
    fd_report *report = study->report;
    const fd_cohort *a = &study->cohorts[0];
    const fd_cohort *b = &study->cohorts[1];
    uint64_t paired = 0;
    for (size_t i = 0, k = 0; i < a->tracks.count && k < b->tracks.count;) {
        fd_track *x = a->tracks.items[i];
        fd_track *y = b->tracks.items[k];
        if (x->process->rank == y->process->rank) {
            fd_face(x, y);
            /* Ranks are mostly alike, and comparing a thousand environments would take long. */
            if (!paired++) {
                fd_add_contrasts(report, x->process, y->process);
            }
        }
        i += x->process->rank <= y->process->rank;
        k += y->process->rank <= x->process->rank;
    }
    report->ranks = paired > report->ranks ? paired : report->ranks;
    if (paired < a->tracks.count || paired < b->tracks.count) {
        fd_tell(report, &report->lacking,
                "Run A has traces of %zu ranks and run B of %zu, and only the %" PRIu64
                " that both have were compared.",
                a->tracks.count, b->tracks.count, paired);
    }
}

static fd_track *first_paired(const fd_cohort *cohort) {
    for (size_t i = 0; i < cohort->tracks.count; i++) {
        if (cohort->tracks.items[i]->partner) {
            return cohort->tracks.items[i];
        }
    }
    return NULL;
}

static void note_race(void *context, const fd_race *race, uint64_t accesses) {
    (void)accesses;
    comparison *state = context;
    fd_study *study = state->study;
    const int side = fd_side_of(race->access);
    if (!fd_map_put(&study->arena, &study->warned, fd_mix(fd_race_key(race), (uint64_t)side), 1)) {
        const char *warning =
            fd_say(study->report,
                   "Run %s has a race that was not seen to change a value: %s. `firstdiff races` "
                   "says more.",
                   fd_run_name(side), fd_race_text(study->report, race));
        FD_PUSH(&study->arena, state->races, (harmless_race){fd_race_key(race), warning});
    }
}

/* A race that changes no value is only a warning, and repeats with its step. So once the search has
 * taken a while, it keeps to steps of a shape that it has not met. */
static void look_for_races(comparison *state, fd_track *track, int64_t step) {
    const fd_step_entry *entry = fd_track_entry(track, step);
    const fd_summary *summary = &entry->summary;
    if (!summary->visible_launches && !summary->streams && summary->ending != FD_CUT) {
        return;
    }
    fd_study *study = state->study;
    const uint64_t shape =
        fd_mix(fd_mix(fd_mix(track->cohort->side, entry->op_count), summary->visible_launches),
               summary->streams);
    const bool is_new = !fd_map_put(&study->arena, &state->raced_shapes, shape, 1);
    if (is_new || state->raced_records < MOST_RECORDS_FOR_RACES) {
        state->raced_records += entry->op_count;
        fd_find_races(&study->walk.scratch, track, step, note_race, state);
    }
}

static void compare_step(comparison *state, int64_t step) {
    fd_study *study = state->study;
    fd_report *report = study->report;
    fd_tracks *doubtful = &state->doubtful;
    doubtful->count = 0;
    size_t bytes = 0;
    bool has_stepped = false;
    for (size_t i = 0; i < study->cohorts[0].tracks.count; i++) {
        fd_track *track = study->cohorts[0].tracks.items[i];
        const fd_step_entry *a = fd_track_entry(track, step);
        const fd_step_entry *b = fd_track_entry(track->partner, step);
        if (!a || !b) {
            continue;
        }
        has_stepped |= a->summary.ending == FD_STEPPED && b->summary.ending == FD_STEPPED;
        report->ops +=
            a->summary.computed < b->summary.computed ? a->summary.computed : b->summary.computed;
        report->unfingerprinted += a->summary.unreadable + b->summary.unreadable;
        if (!fd_is_known_to_agree(study, track, step, &state->tally)) {
            FD_PUSH(&study->arena, *doubtful, track);
        }
        const uint64_t raced = state->raced_records;
        look_for_races(state, track, step);
        look_for_races(state, track->partner, step);
        bytes += raced == state->raced_records ? 0 : fd_page_bytes(a) + fd_page_bytes(b);
        if (bytes > study->budget / 2 && study->cohorts[0].tracks.count > 1) {
            bytes = 0;
            fd_cohort_release(&study->cohorts[0], &study->cohorts[1]);
        }
    }
    report->steps += has_stepped;
    fd_search_step(study, doubtful, step, &state->tally, &state->origins);
}

static int64_t end_of(const fd_track *track) {
    const fd_step_entry *last = &track->process->steps.items[track->process->steps.count - 1];
    return last->number + (last->summary.ending == FD_STEPPED) + track->cohort->shift;
}

static void compare_cohorts(comparison *state, bool is_last) {
    fd_study *study = state->study;
    fd_cohort *a = &study->cohorts[0];
    fd_cohort *b = &study->cohorts[1];
    pair_ranks(study);
    fd_track *track = first_paired(a);
    if (!track) {
        return;
    }
    fd_line_up_steps(study, track, is_last, &state->resume);
    const int64_t first = fd_next_step(b, fd_next_step(a, 0));
    const int64_t ends[] = {end_of(track), end_of(track->partner)};
    const int64_t end = ends[0] < ends[1] ? ends[0] : ends[1];
    for (int64_t step = first; step != INT64_MAX && fd_next_step(b, step) != INT64_MAX;
         step = fd_next_step(a, step + 1)) {
        compare_step(state, step);
        fd_walk_end_step(&study->walk);
        fd_cohort_trim(a, b, step);
        if (step <= end) {
            fd_show_progress(study->options, (uint64_t)(step - first + 1),
                             (uint64_t)(end - first + 1));
        }
    }
    if (ends[0] != ends[1] && is_last) {
        fd_tell(study->report, &study->report->warnings,
                "Run A ends after step %" PRId64 " and run B after step %" PRId64
                "; only the steps that both have were compared.",
                ends[0] - 1, ends[1] - 1);
    }
}

/* What stays within the tolerance is mentioned, and is no finding, unless nothing else explains the
 * state that went beyond it: small differences grow. */
static void apply_tolerance(comparison *state) {
    fd_report *report = state->study->report;
    const double tolerance = state->study->options->tolerance;
    bool has_larger = false;
    for (size_t i = 0; i < report->findings.count; i++) {
        has_larger |= !(report->findings.items[i].relative_error <= tolerance);
    }
    size_t kept = 0;
    for (size_t i = 0; i < report->findings.count; i++) {
        fd_finding *finding = &report->findings.items[i];
        if (state->tally.differs && !has_larger) {
            fd_note(report, finding,
                    "It starts within the tolerance, and has grown beyond it by step %" PRId64 ".",
                    state->tally.first_differing_step);
        }
        if (state->tally.differs && !(has_larger && finding->relative_error <= tolerance)) {
            report->findings.items[kept++] = *finding;
        } else {
            fd_tell(report, &report->warnings, "Within the tolerance, at step %" PRId64 ": %s",
                    finding->step, finding->summary);
        }
    }
    report->findings.count = kept;
}

/* A finding about other shapes has no size, and reads as grave even where the results agree. */
static void note_mere_rounding(const comparison *state) {
    fd_report *report = state->study->report;
    bool lacks_size = false;
    for (size_t i = 0; i < report->findings.count; i++) {
        lacks_size |= isnan(report->findings.items[i].relative_error);
    }
    if (lacks_size && state->tally.differs && !state->tally.exceeds_rounding) {
        fd_tell(report, &report->warnings,
                "The results differ by no more than rounding. If the runs are meant to reach them "
                "in different ways, such as with and without a cache, add --tolerance %.2g.",
                state->tally.rounding);
    }
}

static void conclude(comparison *state) {
    fd_study *study = state->study;
    fd_report *report = study->report;
    const size_t ignored = fd_list_findings(&state->origins, &study->walk);
    report->tolerance = study->options->tolerance;
    if (report->tolerance > 0) {
        apply_tolerance(state);
    } else {
        note_mere_rounding(state);
    }
    if (ignored && state->tally.differs) {
        fd_tell(report, report->findings.count ? &report->warnings : &report->lacking,
                "Training state differs because of %zu origin%s that --ignore leaves out.", ignored,
                ignored > 1 ? "s" : "");
    }
    fd_report_resume(report, &state->resume);
    for (size_t i = 0; i < state->races.count; i++) {
        if (!fd_origins_have(&state->origins, state->races.items[i].key)) {
            fd_tell(report, &report->warnings, "%s", state->races.items[i].warning);
        }
    }
    if (!state->tally.has_compared && study->runs[0].processes.count &&
        study->runs[1].processes.count) {
        fd_tell(
            report, &report->lacking,
            "No loss, gradient, parameter or model output could be paired. Record the same steps "
            "of both runs, and call firstdiff.step() where no torch.optim optimizer steps.");
    }
}

static void compare_runs(fd_study *study) {
    const char *reason = fd_reason_for_boundaries(study);
    if (reason) {
        fd_compare_at_boundaries(study, reason);
        return;
    }
    comparison state = {.study = study, .origins.options = study->options};
    const int64_t counts[] = {fd_attempt_count(&study->runs[0]), fd_attempt_count(&study->runs[1])};
    /* A job that was restarted is compared, attempt by attempt, with the other's last. */
    const int64_t rounds = counts[0] > counts[1] ? counts[0] : counts[1];
    for (int64_t round = 0; round < rounds && counts[0] && counts[1]; round++) {
        for (int side = 0; side < 2; side++) {
            fd_study_open(study, side, round < counts[side] ? round : counts[side] - 1);
        }
        compare_cohorts(&state, round + 1 == rounds);
        for (int side = 0; side < 2; side++) {
            fd_note_gaps(study, side, round + 1 >= counts[side]);
        }
    }
    conclude(&state);
}

fd_status fd_diff(const char *run_a, const char *run_b, const fd_options *options, fd_report **out,
                  fd_error *error) {
    return fd_run_study((const char *const[]){run_a, run_b}, FD_ASKED_DIFF, options, compare_runs,
                        out, error);
}
