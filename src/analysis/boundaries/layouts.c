#include "analysis/boundaries/layouts.h"

#include <inttypes.h>

#include "analysis/boundaries/course.h"
#include "analysis/boundaries/omissions.h"
#include "model/boundary_scope.h"
#include "model/env_diff.h"

/* Whether every rank has the step, and it holds results of the same moment on all of them. */
static bool is_comparable(const fd_match *match, int64_t step, bool *has_stepped) {
    const fd_step_entry *first =
        fd_step_entry_of(match->analysis->run_views[0].traces.items[0], step);
    uint64_t roles[2] = {0, 0};
    for (int side = 0; side < 2; side++) {
        const fd_run_view *run_view = &match->analysis->run_views[side];
        for (size_t i = 0; i < run_view->traces.count; i++) {
            const fd_step_entry *entry = fd_step_entry_of(run_view->traces.items[i], step);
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
    fd_report *report = match->analysis->report;
    uint64_t computed[2] = {0, 0};
    for (int side = 0; side < 2; side++) {
        const fd_run_view *run_view = &match->analysis->run_views[side];
        for (size_t i = 0; i < run_view->traces.count; i++) {
            const fd_summary *summary = &fd_step_entry_of(run_view->traces.items[i], step)->summary;
            computed[side] += summary->computed;
            report->unfingerprinted += summary->unreadable;
        }
    }
    report->ops += computed[computed[1] < computed[0]];
}

static int64_t last_step(const fd_run_view *run_view) {
    const fd_process *process = run_view->traces.items[0]->process;
    const fd_step_entry *last = &process->steps.items[process->steps.count - 1];
    return last->number - (last->summary.ending != FD_STEPPED) + run_view->shift;
}

static void compare_steps(fd_course *course) {
    fd_match *match = course->match;
    fd_analysis *analysis = match->analysis;
    fd_run_view *a = &analysis->run_views[0];
    fd_run_view *b = &analysis->run_views[1];
    const int64_t first = fd_next_step(b, fd_next_step(a, 0));
    const int64_t last = last_step(a) < last_step(b) ? last_step(a) : last_step(b);
    fd_omissions left = {0};
    for (int64_t step = first;
         step != INT64_MAX && !(course->is_over && analysis->report->loss_differs);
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
        analysis->report->steps += has_stepped;
        fd_walk_end_step(&analysis->walk);
        fd_run_view_trim(a, b, step);
        if (step <= last) {
            fd_show_progress(analysis->options, (uint64_t)(step - first + 1),
                             (uint64_t)(last - first + 1));
        }
    }
    fd_tell_omissions(match, &left);
    if (last_step(a) != last_step(b)) {
        fd_add_message(analysis->report, &analysis->report->warnings,
                       "Run A ends after step %" PRId64 " and run B after step %" PRId64
                       "; only the steps that both have were compared.",
                       last_step(a), last_step(b));
    }
}

static void line_up(fd_match *match) {
    fd_analysis *analysis = match->analysis;
    const fd_options *options = analysis->options;
    analysis->report->offset =
        options->has_offset ? options->offset : fd_offset_across_layouts(match);
    /* Pages know their numbers, so those loaded before the shift must go. */
    fd_run_view_close(&analysis->run_views[0]);
    fd_run_view_close(&analysis->run_views[1]);
    analysis->run_views[1].shift = analysis->report->offset;
}

/* Every parameter is sharded otherwise, and one stands for all. */
static void keep_one_sharding(fd_report *report) {
    size_t kept = 0;
    size_t shardings = 0;
    for (size_t i = 0; i < report->env_diffs.count; i++) {
        if (!fd_starts_with(report->env_diffs.items[i].key, "sharding.") || !shardings++) {
            report->env_diffs.items[kept++] = report->env_diffs.items[i];
        }
    }
    report->env_diffs.count = kept;
}

void fd_compare_at_boundaries(fd_analysis *analysis, const char *reason) {
    fd_report *report = analysis->report;
    const fd_run_view *run_views = analysis->run_views;
    report->boundaries = FD_NEW(&report->arena, fd_boundary_scope, 1);
    report->boundaries->reason = reason;
    fd_match match = fd_open_match(analysis);
    fd_course course = {.match = &match};
    bool is_whole = true;
    for (int side = 0; side < 2; side++) {
        const size_t ranks = run_views[side].traces.count;
        report->boundaries->ranks[side] = ranks;
        report->ranks = ranks > report->ranks ? ranks : report->ranks;
        is_whole &= (int64_t)ranks >= run_views[side].traces.items[0]->process->world_size;
    }
    fd_add_env_diffs(report, run_views[0].traces.items[0]->process,
                     run_views[1].traces.items[0]->process);
    keep_one_sharding(report);
    /* The pieces of the ranks that are left would look like a fault. */
    if (is_whole) {
        line_up(&match);
        compare_steps(&course);
    }
    fd_note_gaps(analysis, 0, true);
    fd_note_gaps(analysis, 1, true);
    if (course.has_other_settings && !course.is_over) {
        fd_add_message(report, &report->warnings, "Within the tolerance, at step %" PRId64 ": %s",
                       course.settings.step, course.settings.text.summary);
    }
    if (!course.has_compared) {
        fd_add_message(
            report, &report->lacking,
            is_whole ? "No loss, gradient, parameter or model output could be paired. Record the "
                       "same steps of both runs, and call firstdiff.step() where no torch.optim "
                       "optimizer steps."
                     : "Without every rank's pieces, the two layouts cannot be compared.");
    }
}
