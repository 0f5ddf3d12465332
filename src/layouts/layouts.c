#include "layouts/layouts.h"

#include <inttypes.h>

#include "cause/contrasts.h"
#include "layouts/blame.h"
#include "layouts/course.h"
#include "layouts/scope.h"
#include "replicas/words.h"
#include "trace/reader.h"

static const fd_process *last_process(const fd_run *run) {
    return run->processes.items[run->processes.count - 1];
}

static int64_t world_size(const fd_run *run) { return last_process(run)->world_size; }

/* Of how each parameter is placed on which mesh, whatever the mesh's dimensions are called. */
static uint64_t placements_key(const fd_process *process) {
    uint64_t key = 0;
    for (size_t i = 0; i < process->facts.count; i++) {
        const fd_fact *fact = &process->facts.items[i];
        const char *words = fd_starts_with(fact->key, "sharding.") ? fact->value : "";
        const char *placements = strstr(words, "placements=");
        const char *mesh = strstr(words, " mesh=");
        if (!placements || !mesh) {
            continue;
        }
        uint64_t own = fd_hash_bytes(placements, strcspn(placements, " "));
        for (mesh += strcspn(mesh, ":@"); *mesh == ':'; mesh += 1 + strcspn(mesh + 1, ":@")) {
            own = fd_mix(own, fd_hash_bytes(mesh, strcspn(mesh, ",@")));
        }
        /* One bit for each kind, so that a model with one more layer has the same layout. */
        key |= (uint64_t)1 << own % 64 | (uint64_t)1 << (own >> 8) % 64;
    }
    return key;
}

/* FSDP1 and ZeRO declare no placements. ZeRO's stages all have shards, of different things. */
static uint64_t sharding_key(const fd_process *process) {
    const char *stage = fd_fact_at(&process->facts, "setting.deepspeed.stage", INT64_MAX);
    bool has_shards = false;
    for (size_t i = 0; i < process->layouts.count; i++) {
        has_shards |= process->layouts.items[i] && process->layouts.items[i]->global_shape;
    }
    return fd_mix(fd_mix(placements_key(process), has_shards), fd_hash_string(stage ? stage : "0"));
}

static bool placements_differ(const fd_run runs[2]) {
    const fd_process *a = last_process(&runs[0]);
    const fd_process *b = last_process(&runs[1]);
    return a->world_size > 1 && a->rank == b->rank &&
           (a->roles & b->roles) >> FD_INITIAL_PARAMETER & 1 && sharding_key(a) != sharding_key(b);
}

static bool is_compiled(const fd_run *run) {
    const fd_process *process = last_process(run);
    for (size_t i = 0; i < process->steps.count; i++) {
        if (process->steps.items[i].summary.kinds >> FD_REGION & 1) {
            return true;
        }
    }
    return false;
}

const char *fd_reason_for_boundaries(fd_study *study) {
    const fd_run *runs = study->runs;
    if (!runs[0].processes.count || !runs[1].processes.count) {
        return NULL;
    }
    if (world_size(&runs[0]) != world_size(&runs[1])) {
        return fd_say(study->report, "A has %" PRId64 " rank%s and B has %" PRId64,
                      world_size(&runs[0]), world_size(&runs[0]) == 1 ? "" : "s",
                      world_size(&runs[1]));
    }
    if (placements_differ(runs)) {
        return "the runs shard their parameters differently";
    }
    if (study->options->tolerance > 0 && is_compiled(&runs[0]) != is_compiled(&runs[1])) {
        return fd_say(study->report, "only %s is compiled", fd_run_name(is_compiled(&runs[1])));
    }
    return study->options->wants_boundaries ? "that was asked for" : NULL;
}

static bool rounds_more(fd_dtype a, fd_dtype b) {
    return fd_dtype_epsilon(a) > fd_dtype_epsilon(b);
}

/* The shortest floating-point type that the run's modules return. TF32 has float16's digits. */
static fd_dtype precision_of(fd_match *match, int side) {
    const fd_cohort *cohort = &match->study->cohorts[side];
    const fd_process *process = cohort->tracks.items[0]->process;
    fd_dtype shortest = FD_FLOAT64;
    for (size_t i = 0; i < process->layouts.count; i++) {
        const fd_layout *layout = process->layouts.items[i];
        if (layout && layout->elements > 1 && rounds_more(layout->dtype, shortest)) {
            shortest = layout->dtype;
        }
    }
    const char *products =
        fd_fact_at(&process->facts, "setting.float32_matmul_precision", INT64_MAX);
    const bool has_tf32 = products && !fd_equal(products, "highest") &&
                          fd_fact_at(&process->facts, "gpu.model", INT64_MAX);
    return has_tf32 && rounds_more(FD_FLOAT16, shortest) ? FD_FLOAT16 : shortest;
}

static double default_tolerance(fd_dtype dtype) {
    if (rounds_more(dtype, FD_FLOAT16)) {
        return rounds_more(dtype, FD_BFLOAT16) ? 0.25 : 0.1;
    }
    return rounds_more(dtype, FD_FLOAT32) ? 0.02 : 1e-4;
}

/* The default is the more precise run's, so that a precision that was lost shows. */
static void choose_tolerance(fd_match *match) {
    fd_report *report = match->study->report;
    const fd_dtype dtypes[] = {precision_of(match, 0), precision_of(match, 1)};
    const int finer = rounds_more(dtypes[0], dtypes[1]);
    const double given = match->study->options->tolerance;
    match->tolerance = report->tolerance = given > 0 ? given : default_tolerance(dtypes[finer]);
    match->rounding = fmin(match->tolerance, fd_rounding_limit(dtypes[given > 0 ? !finer : finer]));
    report->boundaries->default_for = given > 0 ? "" : fd_dtype_name(dtypes[finer]);
}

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

/* Names of state that could not be compared in full. */
typedef struct omissions {
    fd_strings lone;
    fd_strings misfit;
    fd_strings by_magnitude;
    bool has_parameters; /* some were compared */
} omissions;

static void count_boundary(fd_match *match, const fd_boundary *boundary, omissions *left) {
    fd_study *study = match->study;
    fd_boundary_scope *scope = study->report->boundaries;
    scope->by_sketch += boundary->method == FD_BY_SKETCH;
    scope->by_magnitude += boundary->method == FD_BY_MAGNITUDE;
    scope->uncompared += boundary->method == FD_UNCOMPARED;
    left->has_parameters |= boundary->role == FD_PARAMETER && boundary->method != FD_UNCOMPARED;
    if (boundary->is_noise && !study->report->findings.count &&
        !fd_map_put(&study->arena, &study->warned, boundary->key, 1)) {
        FD_PUSH(&study->report->arena, scope->noisy, fd_say(study->report, "%s", boundary->name));
    }
    const bool is_lone = !boundary->pieces[0].count || !boundary->pieces[1].count;
    if (boundary->method == FD_BY_SKETCH || !fd_is_state(match, boundary) ||
        (boundary->role == FD_LOSS && !is_lone)) {
        return;
    }
    fd_strings *list = boundary->method == FD_BY_MAGNITUDE ? &left->by_magnitude
                       : is_lone                           ? &left->lone
                                                           : &left->misfit;
    const uint64_t key =
        fd_mix(fd_mix(fd_hash_string(boundary->name), boundary->role), (uintptr_t)list);
    if (!fd_map_put(&study->arena, &study->warned, key, 1)) {
        FD_PUSH(&study->arena, *list, fd_boundary_title(study->report, boundary));
    }
}

static void tell_omissions(fd_study *study, const omissions *left) {
    fd_report *report = study->report;
    if (left->misfit.count) {
        fd_tell(report, &report->lacking,
                "Some state could not be compared, since it has no fingerprint or its pieces do "
                "not add up to the same size in both runs: %s.",
                fd_names_text(&study->arena, &left->misfit));
    }
    if (left->lone.count) {
        fd_tell(report, &report->warnings, "State that one run lacks is not compared: %s.",
                fd_names_text(&study->arena, &left->lone));
    }
    if (left->by_magnitude.count) {
        fd_tell(report, &report->warnings,
                "Some state is cut into plain tensors, which do not say where they lie, and was "
                "compared by magnitude alone: %s.",
                fd_names_text(&study->arena, &left->by_magnitude));
    }
    if (report->steps && !left->has_parameters) {
        fd_tell(report, &report->lacking,
                "No parameter could be compared. Give the modules the same names in both runs.");
    }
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
    omissions left = {0};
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
            count_boundary(match, all.items[i], &left);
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
    tell_omissions(study, &left);
    if (last_step(a) != last_step(b)) {
        fd_tell(study->report, &study->report->warnings,
                "Run A ends after step %" PRId64 " and run B after step %" PRId64
                "; only the steps that both have were compared.",
                last_step(a), last_step(b));
    }
}

static bool has_role(const fd_cohort *cohort, fd_role role) {
    bool found = false;
    for (size_t i = 0; i < cohort->tracks.count; i++) {
        found |= cohort->tracks.items[i]->process->roles >> role & 1;
    }
    return found;
}

static fd_match open_match(fd_study *study) {
    const fd_run *runs = study->runs;
    const fd_cohort *a = fd_study_open(study, 0, fd_attempt_count(&runs[0]) - 1);
    const fd_cohort *b = fd_study_open(study, 1, fd_attempt_count(&runs[1]) - 1);
    const bool has_equal_ranks = world_size(&runs[0]) == world_size(&runs[1]);
    return (fd_match){.study = study,
                      .scratch = &study->walk.scratch,
                      .guide = has_equal_ranks ? is_compiled(&runs[0]) && !is_compiled(&runs[1])
                                               : world_size(&runs[1]) < world_size(&runs[0]),
                      .cuts_differ = world_size(&runs[0]) > 1 || world_size(&runs[1]) > 1,
                      .has_loss = has_role(a, FD_LOSS) && has_role(b, FD_LOSS)};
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

void fd_compare_at_boundaries(fd_study *study, const char *reason) {
    fd_report *report = study->report;
    fd_match match = open_match(study);
    fd_course course = {.match = &match};
    const fd_cohort *cohorts = study->cohorts;
    report->boundaries = FD_NEW(&report->arena, fd_boundary_scope, 1);
    report->boundaries->reason = reason;
    bool is_whole = true;
    for (int side = 0; side < 2; side++) {
        const size_t ranks = cohorts[side].tracks.count;
        report->boundaries->ranks[side] = ranks;
        report->ranks = ranks > report->ranks ? ranks : report->ranks;
        is_whole &= (int64_t)ranks >= world_size(&study->runs[side]);
    }
    fd_add_contrasts(report, cohorts[0].tracks.items[0]->process,
                     cohorts[1].tracks.items[0]->process);
    choose_tolerance(&match);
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
