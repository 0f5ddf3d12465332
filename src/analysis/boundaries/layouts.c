/* Compares two layouts step by step, and keeps count of what could not be compared. comparison.h
 * lists the stages that each step goes through. */

#include "analysis/boundaries/boundaries.h"
#include "analysis/boundaries/comparison.h"
#include "model/env_diff.h"

static void count_boundary(fd_layout_search *search, const fd_boundary *boundary) {
    const fd_layout_comparison *comparison = &search->comparison;
    fd_analysis *analysis = comparison->analysis;
    fd_boundary_scope *scope = analysis->report->boundaries;
    scope->by_sketch += boundary->method == FD_BY_SKETCH;
    scope->by_magnitude += boundary->method == FD_BY_MAGNITUDE;
    scope->uncompared += boundary->method == FD_UNCOMPARED;
    search->has_parameters |= boundary->role == FD_PARAMETER && boundary->method != FD_UNCOMPARED;
    if (boundary->is_noise && !analysis->report->findings.count &&
        !fd_map_put(&analysis->arena, &analysis->warned, boundary->key, 1)) {
        FD_PUSH(&analysis->report->arena, scope->noisy,
                fd_report_format(analysis->report, "%s", boundary->name));
    }
    const bool is_one_sided = !boundary->pieces[0].count || !boundary->pieces[1].count;
    if (boundary->method == FD_BY_SKETCH ||
        (boundary->arrangement && boundary->method == FD_BY_MAGNITUDE) ||
        !fd_decides_verdict(comparison, boundary) || (boundary->role == FD_LOSS && !is_one_sided)) {
        return;
    }
    fd_strings *list = boundary->method == FD_BY_MAGNITUDE ? &search->by_magnitude
                       : is_one_sided ? (boundary->role == FD_GRADIENT || fd_is_forward(boundary)
                                             ? &search->unpaired_results
                                             : &search->one_sided)
                                      : &search->incomparable;
    const uint64_t key =
        fd_mix(fd_mix(fd_hash_string(boundary->name), boundary->role), (uintptr_t)list);
    if (!fd_map_put(&analysis->arena, &analysis->warned, key, 1)) {
        FD_PUSH(&analysis->arena, *list,
                fd_boundary_title(&analysis->arena, fd_name_of_boundary(boundary)));
    }
}

/* For the page. An integer that is equal, such as a count of steps, would drown the rest. */
static void add_step_errors(fd_report *report, const fd_boundaries *all) {
    double gaps[FD_STATE_PART_COUNT] = {0};
    double sizes[FD_STATE_PART_COUNT] = {0};
    fd_step_errors step = {
        .step = fd_first_mark(all->items[0], !all->items[0]->pieces[0].count)->graph->number};
    for (size_t i = 0; i < all->count; i++) {
        const fd_boundary *boundary = all->items[i];
        const bool is_state = boundary->role == FD_LOSS || boundary->role == FD_GRADIENT ||
                              boundary->role == FD_PARAMETER || boundary->role == FD_BUFFER ||
                              boundary->role == FD_OPTIMIZER_STATE;
        const double elements =
            boundary->method == FD_UNCOMPARED ? 0 : boundary->assembled[0].items->elements;
        if (is_state && (elements > 1 || (elements > 0 && boundary->role == FD_LOSS))) {
            gaps[fd_part_of(boundary->role)] += elements * pow(fd_gap_of(boundary), 2);
            sizes[fd_part_of(boundary->role)] += elements * pow(boundary->rms[0], 2);
        }
    }
    for (int part = 0; part < FD_STATE_PART_COUNT; part++) {
        step.errors[part] = sqrt(gaps[part] / sizes[part]);
    }
    FD_PUSH(&report->arena, report->boundaries->step_errors, step);
}

void fd_count_boundaries(fd_layout_search *search, const fd_boundaries *all) {
    if (search->analysis->options->wants_page && all->count) {
        add_step_errors(search->analysis->report, all);
    }
    for (size_t i = 0; i < all->count; i++) {
        count_boundary(search, all->items[i]);
    }
}

void fd_report_unused_map_lines(const fd_layout_search *search) {
    fd_analysis *analysis = search->analysis;
    const fd_strings *mapped = analysis->options->mapped;
    fd_strings unused = {0};
    for (size_t i = 0; i < mapped[0].count; i++) {
        if (!fd_map_get(&search->comparison.used_map_lines, i + 1)) {
            FD_PUSH(&analysis->arena, unused,
                    fd_format(&analysis->arena, "'%s %s'", mapped[0].items[i], mapped[1].items[i]));
        }
    }
    if (unused.count) {
        fd_add_message(analysis->report, &analysis->report->warnings,
                       "These lines of --map pair no parameters: %s. Write run A's name first, as "
                       "named_parameters() gives it.",
                       fd_names_text(&analysis->arena, &unused));
    }
}

void fd_report_omissions(const fd_layout_search *search) {
    const fd_layout_comparison *comparison = &search->comparison;
    fd_analysis *analysis = comparison->analysis;
    fd_report *report = analysis->report;
    if (search->incomparable.count) {
        fd_add_message(
            report, &report->lacking,
            "Some state could not be compared, since it has no fingerprint or its pieces do "
            "not add up to the same size in both runs: %s.",
            fd_names_text(&analysis->arena, &search->incomparable));
    }
    if (search->unpaired_results.count) {
        fd_add_message(report, &report->lacking,
                       "Some results have no counterpart in the other run: %s. Pair renamed "
                       "parameters with --map, or leave them out with --ignore.",
                       fd_names_text(&analysis->arena, &search->unpaired_results));
    }
    if (search->one_sided.count) {
        fd_add_message(report, &report->warnings, "State that one run lacks is not compared: %s.",
                       fd_names_text(&analysis->arena, &search->one_sided));
    }
    if (search->by_magnitude.count) {
        fd_add_message(
            report, &report->warnings,
            "Some state is cut into plain tensors, which do not say where they lie, and was "
            "compared by magnitude alone: %s.",
            fd_names_text(&analysis->arena, &search->by_magnitude));
    }
    if (comparison->has_loss && comparison->has_gradients && !search->has_parameters) {
        fd_add_message(
            report, &report->lacking,
            "No parameter could be compared. Give the modules the same names in both runs, and "
            "call firstdiff.step() where no torch.optim optimizer steps.");
    }
}

/* Whether every rank has the step and ended it in the same way. One that no optimizer ended must
 * have a loss in both runs, or a model output if the runs have no losses. */
bool fd_is_comparable_step(const fd_layout_comparison *comparison, int64_t step) {
    const fd_step_entry *first =
        fd_step_entry_of(comparison->analysis->run_views[0].traces.items[0], step);
    uint64_t roles[2] = {0, 0};
    for (int side = 0; side < 2; side++) {
        const fd_run_view *run_view = &comparison->analysis->run_views[side];
        for (size_t i = 0; i < run_view->traces.count; i++) {
            const fd_step_entry *entry = fd_step_entry_of(run_view->traces.items[i], step);
            if (!entry || !first || entry->summary.ending != first->summary.ending) {
                return false;
            }
            roles[side] |= entry->summary.roles;
        }
    }
    return (first && first->summary.ending == FD_STEPPED) ||
           (roles[0] & roles[1]) >> (comparison->has_loss ? FD_LOSS : FD_MODEL_OUTPUT) & 1;
}

static void align_steps(fd_layout_comparison *comparison) {
    fd_analysis *analysis = comparison->analysis;
    const fd_options *options = analysis->options;
    analysis->report->offset = analysis->by_ops      ? analysis->by_ops->offset
                               : options->has_offset ? options->offset
                                                     : fd_offset_across_layouts(comparison);
    /* A loaded step holds its number, so those that were loaded before the shift must go. */
    fd_run_view_close(&analysis->run_views[0]);
    fd_run_view_close(&analysis->run_views[1]);
    analysis->run_views[1].shift = analysis->report->offset;
}

/* Across layouts every parameter's sharding differs, and one example says enough. */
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

void fd_start_layout_search(fd_analysis *analysis, fd_layout_search *search) {
    fd_report *report = analysis->report;
    const char *reason = fd_reason_for_boundaries(analysis);
    report->boundaries = FD_NEW(&report->arena, fd_boundary_scope, 1);
    report->boundaries->reason = reason ? reason : "the runs do not agree to the bit";
    report->boundaries->has_other_ranks =
        reason && (analysis->runs[0].processes.count > 1 || analysis->runs[1].processes.count > 1);
    search->analysis = analysis;
}

bool fd_begin_layout_search(fd_layout_search *search) {
    fd_report *report = search->analysis->report;
    const fd_run_view *run_views = search->analysis->run_views;
    search->comparison = fd_open_comparison(search->analysis);
    search->has_all_ranks = true;
    for (int side = 0; side < 2; side++) {
        const size_t ranks = run_views[side].traces.count;
        report->boundaries->ranks[side] = ranks;
        search->has_all_ranks &=
            (int64_t)ranks >= run_views[side].traces.items[0]->process->world_size;
    }
    fd_add_env_diffs(report, run_views[0].traces.items[0]->process,
                     run_views[1].traces.items[0]->process);
    keep_one_sharding(report);
    /* If a rank is missing, the pieces of the others would look like a fault. */
    if (search->has_all_ranks) {
        align_steps(&search->comparison);
    }
    return search->has_all_ranks;
}

void fd_note_nothing_compared(const fd_layout_search *search, bool has_compared) {
    fd_report *report = search->analysis->report;
    if (!has_compared) {
        fd_add_message(
            report, &report->lacking,
            search->has_all_ranks
                ? "No loss, gradient, parameter or model output could be paired. Record the "
                  "same steps of both runs, and call firstdiff.step() where no torch.optim "
                  "optimizer steps."
                : "Without every rank's pieces, the two layouts cannot be compared.");
    }
}

/* The comparer for a tolerance that is a number. */

typedef struct fixed_search {
    fd_layout_search layouts;
    fd_error_trend trend;
} fixed_search;

static void *start(fd_analysis *analysis) {
    fixed_search *search = FD_NEW(&analysis->arena, fixed_search, 1);
    fd_start_layout_search(analysis, &search->layouts);
    search->trend.comparison = &search->layouts.comparison;
    return search;
}

static bool begin_attempt(void *context, bool is_last) {
    (void)is_last;
    return fd_begin_layout_search(&((fixed_search *)context)->layouts);
}

static fd_step_outcome compare_step(void *context, int64_t step) {
    fixed_search *search = context;
    fd_layout_comparison *comparison = &search->layouts.comparison;
    if (!fd_is_comparable_step(comparison, step)) {
        return FD_STEP_SKIPPED;
    }
    fd_learn_names(comparison, step);
    const fd_boundaries all = fd_gather_boundaries(comparison, step);
    fd_measure_boundaries(comparison, &all);
    fd_judge_step(&search->trend, &all, step);
    fd_count_boundaries(&search->layouts, &all);
    return search->trend.is_concluded && comparison->analysis->report->loss_differs ? FD_STEP_LAST
                                                                                    : FD_STEP_DONE;
}

static void end_steps(void *context) { fd_report_omissions(&((fixed_search *)context)->layouts); }

static void conclude(void *context) {
    const fixed_search *search = context;
    const fd_error_trend *trend = &search->trend;
    if (trend->settings_differ && !trend->is_concluded) {
        fd_warn_of_finding(search->layouts.analysis->report,
                           (fd_remark){.type = FD_WARNING_WITHIN_TOLERANCE},
                           &trend->settings_finding);
    }
    fd_report_unused_map_lines(&search->layouts);
    fd_note_nothing_compared(&search->layouts, trend->has_compared);
}

const fd_comparer fd_boundary_comparer = {.pairing = FD_WHOLE_RUNS,
                                          .start = start,
                                          .begin_attempt = begin_attempt,
                                          .step = compare_step,
                                          .end_steps = end_steps,
                                          .conclude = conclude};
