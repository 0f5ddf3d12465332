#include "layouts/layouts.h"

#include <inttypes.h>

#include "cause/contrasts.h"
#include "layouts/course.h"
#include "layouts/omissions.h"
#include "layouts/scope.h"

/* Whether every rank has the step, and it holds results of the same moment on all of them. */
static bool is_comparable(const fd_match *match, int64_t step, bool *has_stepped) {
    const fd_step_entry *first = fd_track_entry(match->study->cohorts[0].tracks.items[0], step);
    uint64_t roles[2] = {0, 0};
    for (int side = 0; side < 2; side++) {
        const fd_cohort *cohort = &match->study->cohorts[side];
        for (size_t i = 0; i < cohort->tracks.count; i++) {
            const fd_step_entry *entry = fd_track_entry(cohort->tracks.items[i], step);
            if (!entry || !first || entry->summary.ending != first->summary.ending) {
                return false;
            }
            roles[side] |= entry->summary.roles;
        }
    }
    *has_stepped = first && first->summary.ending == FD_STEPPED;
    return *has_stepped ||
           (roles[0] & roles[1]) >> (match->has_loss ? FD_LOSS : FD_MODEL_OUTPUT) & 1;
}

static void count_work(fd_match *match, int64_t step) {
    fd_report *report = match->study->report;
    uint64_t computed[2] = {0, 0};
    for (int side = 0; side < 2; side++) {
        const fd_cohort *cohort = &match->study->cohorts[side];
        for (size_t i = 0; i < cohort->tracks.count; i++) {
            const fd_summary *summary = &fd_track_entry(cohort->tracks.items[i], step)->summary;
            computed[side] += summary->computed;
            report->unfingerprinted += summary->unreadable;
        }
    }
    report->ops += computed[computed[1] < computed[0]];
}

static int64_t last_step(const fd_cohort *cohort) {
    const fd_process *process = cohort->tracks.items[0]->process;
    const fd_step_entry *last = &process->steps.items[process->steps.count - 1];
    return last->number - (last->summary.ending != FD_STEPPED) + cohort->shift;
}

static void compare_steps(fd_course *course) {
    fd_match *match = course->match;
    fd_study *study = match->study;
    fd_cohort *a = &study->cohorts[0];
    fd_cohort *b = &study->cohorts[1];
    const int64_t first = fd_next_step(b, fd_next_step(a, 0));
    const int64_t last = last_step(a) < last_step(b) ? last_step(a) : last_step(b);
    fd_omissions left = {0};
    for (int64_t step = first;
         step != INT64_MAX && !(course->is_over && study->report->loss_differs);
         step = fd_next_step(a, step + 1)) {
        bool has_stepped = false;
        if (!is_comparable(match, step, &has_stepped)) {
            continue;
        }
        fd_learn_aliases(match, step);
        const fd_boundaries all = fd_gather_boundaries(match, step);
        fd_measure_boundaries(match, &all);
        fd_judge_step(course, &all, step);
        for (size_t i = 0; i < all.count; i++) {
            fd_count_boundary(match, all.items[i], &left);
        }
        count_work(match, step);
        study->report->steps += has_stepped;
        fd_walk_end_step(&study->walk);
        fd_cohort_trim(a, b, step);
        if (step <= last) {
            fd_show_progress(study->options, (uint64_t)(step - first + 1),
                             (uint64_t)(last - first + 1));
        }
    }
    fd_tell_omissions(match, &left);
    if (last_step(a) != last_step(b)) {
        fd_tell(study->report, &study->report->warnings,
                "Run A ends after step %" PRId64 " and run B after step %" PRId64
                "; only the steps that both have were compared.",
                last_step(a), last_step(b));
    }
}

static void line_up(fd_match *match) {
    fd_study *study = match->study;
    const fd_options *options = study->options;
    study->report->offset = options->has_offset ? options->offset : fd_offset_across_layouts(match);
    /* Pages know their numbers, so those loaded before the shift must go. */
    fd_cohort_close(&study->cohorts[0]);
    fd_cohort_close(&study->cohorts[1]);
    study->cohorts[1].shift = study->report->offset;
}

/* Every parameter is sharded otherwise, and one stands for all. */
static void keep_one_sharding(fd_report *report) {
    size_t kept = 0;
    size_t shardings = 0;
    for (size_t i = 0; i < report->contrasts.count; i++) {
        if (!fd_starts_with(report->contrasts.items[i].key, "sharding.") || !shardings++) {
            report->contrasts.items[kept++] = report->contrasts.items[i];
        }
    }
    report->contrasts.count = kept;
}

void fd_compare_at_boundaries(fd_study *study, const char *reason) {
    fd_report *report = study->report;
    const fd_cohort *cohorts = study->cohorts;
    report->boundaries = FD_NEW(&report->arena, fd_boundary_scope, 1);
    report->boundaries->reason = reason;
    fd_match match = fd_open_match(study);
    fd_course course = {.match = &match};
    bool is_whole = true;
    for (int side = 0; side < 2; side++) {
        const size_t ranks = cohorts[side].tracks.count;
        report->boundaries->ranks[side] = ranks;
        report->ranks = ranks > report->ranks ? ranks : report->ranks;
        is_whole &= (int64_t)ranks >= cohorts[side].tracks.items[0]->process->world_size;
    }
    fd_add_contrasts(report, cohorts[0].tracks.items[0]->process,
                     cohorts[1].tracks.items[0]->process);
    keep_one_sharding(report);
    /* The pieces of the ranks that are left would look like a fault. */
    if (is_whole) {
        line_up(&match);
        compare_steps(&course);
    }
    fd_note_gaps(study, 0, true);
    fd_note_gaps(study, 1, true);
    if (course.has_other_settings && !course.is_over) {
        fd_tell(report, &report->warnings, "Within the tolerance, at step %" PRId64 ": %s",
                course.settings.step, course.settings.summary);
    }
    if (!course.has_compared) {
        fd_tell(report, &report->lacking,
                is_whole
                    ? "No loss, gradient, parameter or model output could be paired. Record the "
                      "same steps of both runs, and call firstdiff.step() where no torch.optim "
                      "optimizer steps."
                    : "Without every rank's pieces, the two layouts cannot be compared.");
    }
}
