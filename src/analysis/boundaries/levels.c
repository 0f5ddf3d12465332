/* Keeps a report from claiming more than its runs recorded. A light run has no ops, and a run with
 * --last has dropped those of its early steps. Both show when a difference begins and not why, so
 * the report says which steps to record in full.
 *
 * Of a dropped step there is one digest for each role, such as the loss or all gradients. Comparing
 * those gives the step at which two runs part, but neither the tensor nor the size of the error. */
#include <inttypes.h>

#include "analysis/boundaries/boundaries.h"
#include "base/assert.h"
#include "base/text.h"
#include "model/details.h"
#include "model/location.h"
#include "trace/describe.h"
#include "trace/reader.h"

static bool is_light(const fd_process *process) {
    const char *level = fd_fact_at(&process->facts, "record.level", INT64_MAX);
    return level && fd_equal(level, "light");
}

bool fd_is_light_rank(const fd_report *report, const fd_rank_trace *trace) {
    return fd_is_light(report) && (!report->levels->has_full_ranks || is_light(trace->process) ||
                                   (trace->partner && is_light(trace->partner->process)));
}

/* Whether some rank is in full in all the runs. */
static bool shares_full_rank(fd_analysis *analysis) {
    fd_map full = {0};
    const int last_side = analysis->runs[1].processes.count != 0;
    for (int side = 0; side <= last_side; side++) {
        const fd_run *run = &analysis->runs[side];
        for (size_t i = 0; i < run->processes.count; i++) {
            const fd_process *process = run->processes.items[i];
            const uint64_t key = (uint64_t)process->rank + 1;
            if (is_light(process)) {
                continue;
            }
            if (side == last_side && (!side || fd_map_get(&full, key))) {
                return true;
            }
            if (!side) {
                fd_map_put(&analysis->arena, &full, key, 1);
            }
        }
    }
    return false;
}

void fd_note_levels(fd_analysis *analysis) {
    fd_level_scope scope = {0};
    for (int side = 0; side < 2; side++) {
        const fd_run *run = &analysis->runs[side];
        for (size_t i = 0; i < run->processes.count; i++) {
            const fd_process *process = run->processes.items[i];
            scope.is_light |= is_light(process);
            scope.has_dropped_steps |= process->steps.items[0].is_dropped;
        }
    }
    scope.has_full_ranks = scope.is_light && shares_full_rank(analysis);
    if (scope.is_light || scope.has_dropped_steps) {
        analysis->report->levels = fd_copy(&analysis->report->arena, &scope, sizeof scope);
    }
}

/* The value for --steps. It includes the step before, in which a loader may have fetched the batch
 * or a draw may have moved a generator. */
static const char *range_around(fd_report *report, int64_t step) {
    return fd_report_format(report, "%" PRId64 ":%" PRId64, step > 0 ? step - 1 : 0, step + 1);
}

void fd_advise_recording(fd_report *report, fd_finding *finding) {
    FD_ASSERT(report->levels);
    const char **again = report->levels->again;
    again[0] = range_around(report, finding->step);
    if (report->question == FD_ASKED_DIFF) {
        again[1] = range_around(report, finding->step - report->offset);
    }
    finding->advice = (fd_remark){.type = FD_ADVICE_RECORD_IN_FULL,
                                  .names = {again[0], again[1]},
                                  .numbers = {finding->rank, finding->type == FD_LIGHT_FIRST_MARK}};
}

/* The digests of dropped steps. */

/* The first dropped step in which a role's digests differ. */
typedef struct digest_difference {
    bool is_found;
    bool had_agreed; /* in an earlier dropped step */
    int64_t step;
    int64_t rank;
    uint64_t ranks; /* on how many it differs in that step */
} digest_difference;

static void compare_digests(const fd_rank_trace *trace,
                            digest_difference differences[FD_ROLE_COUNT]) {
    const fd_process *process = trace->process;
    const uint64_t roles = fd_state_roles(process, trace->partner->process);
    uint64_t agreed = 0;
    uint64_t differed = 0;
    for (size_t i = 0; i < process->steps.count; i++) {
        const fd_step_entry *a = &process->steps.items[i];
        const fd_step_entry *b = fd_step_entry_of(trace->partner, a->number);
        if (!b || !(a->is_dropped || b->is_dropped) || a->summary.ending != b->summary.ending) {
            continue;
        }
        const uint64_t both = roles & a->summary.roles & b->summary.roles & ~differed;
        for (int role = 0; role < FD_ROLE_COUNT; role++) {
            digest_difference *difference = &differences[role];
            const uint64_t bit = both & (uint64_t)1 << role;
            if (!bit || a->summary.digests[role] == b->summary.digests[role]) {
                agreed |= bit;
                continue;
            }
            differed |= bit;
            if (!difference->is_found || a->number < difference->step) {
                *difference = (digest_difference){true, agreed & bit, a->number, process->rank, 0};
            }
            difference->ranks += a->number == difference->step;
        }
    }
}

/* A digest also differs for harmless reasons: it covers names, and state that one run lacks or that
 * --ignore leaves out. So a role counts only if it has agreed before, or if the loss differs by the
 * next step, as it does when parameters really differ. */
static bool is_confirmed(const digest_difference *own, const digest_difference *loss) {
    return own->is_found && (own->had_agreed || (loss->is_found && loss->step <= own->step + 1));
}

/* Within a step, in the order in which a difference spreads. */
static fd_role first_role_to_differ(const digest_difference differences[FD_ROLE_COUNT]) {
    static const fd_role order[] = {FD_MODEL_OUTPUT,    FD_LOSS,      FD_LEAF_GRADIENT, FD_GRADIENT,
                                    FD_OPTIMIZER_STATE, FD_PARAMETER, FD_BUFFER};
    fd_role first = FD_NO_ROLE;
    for (size_t i = 0; i < FD_COUNT(order); i++) {
        const digest_difference *own = &differences[order[i]];
        const bool counts =
            order[i] == FD_MODEL_OUTPUT ? own->is_found : is_confirmed(own, &differences[FD_LOSS]);
        if (counts && (!first || own->step < differences[first].step)) {
            first = order[i];
        }
    }
    return first;
}

static fd_phase phase_of(fd_role role) {
    switch (role) {
    case FD_GRADIENT:
    case FD_LEAF_GRADIENT:
        return FD_BACKWARD;
    case FD_PARAMETER:
    case FD_OPTIMIZER_STATE:
        return FD_OPTIMIZER;
    default:
        return FD_FORWARD;
    }
}

static fd_finding dropped_step_finding(fd_report *report, fd_role role,
                                       const digest_difference *first) {
    fd_boundary_details *details = FD_NEW(&report->arena, fd_boundary_details, 1);
    details->dropped.role = role;
    details->dropped.ranks = first->ranks;
    fd_finding finding = {.type = FD_DROPPED_DIGEST,
                          .cause = fd_cause_of(FD_DROPPED_DIGEST),
                          .confidence = first->ranks > 1 ? FD_LOW : FD_MEDIUM,
                          .step = first->step,
                          .rank = first->rank,
                          .ranks = {first->rank, first->rank},
                          .phase = phase_of(role),
                          .module = "",
                          .relative_error = NAN,
                          .details.boundary = details};
    fd_advise_recording(report, &finding);
    return finding;
}

/* Findings whose cause is `upstream` only point back at the dropped steps, so this replaces them.
 */
static void put_first(fd_report *report, const fd_finding *finding) {
    FD_PUSH(&report->arena, report->findings, *finding);
    fd_finding *items = report->findings.items;
    memmove(items + 1, items, (report->findings.count - 1) * sizeof *items);
    items[0] = *finding;
    size_t kept = 1;
    for (size_t i = 1; i < report->findings.count; i++) {
        if (items[i].cause != FD_CAUSE_UPSTREAM) {
            items[kept] = items[i];
            fd_add_note(
                report, &items[kept++],
                (fd_remark){.type = FD_NOTE_MAY_BEGIN_AT_DROPPED_STEP, .numbers = {finding->step}});
        }
    }
    report->findings.count = kept;
}

/* Whether some rank has the ops of a step in both runs, which then says more than digests can. */
static bool shares_kept_step(const fd_run_view *run_view, int64_t first_kept) {
    for (size_t i = 0; i < run_view->traces.count; i++) {
        const fd_rank_trace *trace = run_view->traces.items[i];
        const fd_step_entry *a = fd_step_entry_of(trace, first_kept);
        const fd_step_entry *b = fd_step_entry_of(trace->partner, first_kept);
        if (a && b && a->summary.ending == FD_STEPPED && b->summary.ending == FD_STEPPED) {
            return true;
        }
    }
    return false;
}

static void compare_dropped_steps(fd_analysis *analysis) {
    fd_report *report = analysis->report;
    const fd_run_view *run_view = &analysis->run_views[0];
    digest_difference differences[FD_ROLE_COUNT] = {0};
    for (size_t i = 0; i < run_view->traces.count; i++) {
        if (run_view->traces.items[i]->partner) {
            compare_digests(run_view->traces.items[i], differences);
        }
    }
    const fd_role role = first_role_to_differ(differences);
    /* A digest can apply neither a tolerance nor --ignore, so with those it needs other evidence.
     */
    const bool needs_ops = analysis->options->tolerance > 0 || analysis->options->ignored.count;
    if (role && (!needs_ops || report->findings.count)) {
        const fd_finding finding = dropped_step_finding(report, role, &differences[role]);
        put_first(report, &finding);
        report->differing_result = NULL;
        if (differences[FD_LOSS].is_found) {
            report->loss_differs = true;
            report->loss_step = differences[FD_LOSS].step;
            report->losses[0] = report->losses[1] = NAN;
        }
        return;
    }
    for (int other = 0; other < FD_ROLE_COUNT; other++) {
        if (differences[other].is_found) {
            fd_add_message(
                report,
                shares_kept_step(run_view, report->levels->first_kept) ? &report->warnings
                                                                       : &report->lacking,
                "The %s digest differs from step %" PRId64 " on, but a dropped step does not "
                "show in what or by how much. Only the steps that both runs kept can.",
                fd_role_name(other), differences[other].step);
        }
    }
}

/* What is left of the other comparers' findings. */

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

/* The other comparers take the absence of an op as evidence, and a light run has none. So of their
 * findings only the step can be trusted. */
static void reduce_to_step(fd_report *report, fd_finding *first) {
    int64_t step = report->question == FD_ASKED_REPLICAS ? INT64_MAX : first->step;
    for (size_t i = 0; i < report->replicated.count; i++) {
        const int64_t since = report->replicated.items[i].since;
        step = since >= 0 && since < step ? since : step;
    }
    step = step == INT64_MAX ? first->step : step;
    const bool is_nan = first->cause == FD_CAUSE_NOT_FINITE;
    const fd_finding_type type =
        is_nan ? FD_LIGHT_NOT_FINITE_FROM_STEP : FD_LIGHT_DIFFERS_FROM_STEP;
    *first = (fd_finding){.type = type,
                          .cause = fd_cause_of(type),
                          .confidence = FD_LOW,
                          .step = step,
                          .rank = first->rank,
                          .ranks = {first->ranks[0], first->ranks[1]},
                          .phase = FD_OTHER,
                          .module = "",
                          .relative_error = NAN,
                          .shows_not_finite = is_nan};
    fd_advise_recording(report, first);
}

/* A spike rests on tensors' sizes alone, so it stays as it is. */
static void reduce_findings_to_step(fd_report *report) {
    if (report->question != FD_ASKED_SPIKES && report->findings.count) {
        report->findings.count = 1;
    }
    for (size_t i = 0; i < report->findings.count; i++) {
        if (report->findings.items[i].cause != FD_CAUSE_SPIKE) {
            reduce_to_step(report, &report->findings.items[i]);
        }
    }
}

/* What is wrong in the first step that was kept may have been wrong for long. */
static void doubt_first_kept_step(fd_report *report) {
    fd_finding *first = report->findings.items;
    if (report->findings.count && first->step <= report->levels->first_kept) {
        first->confidence = FD_LOW;
        fd_add_note(report, first, (fd_remark){.type = FD_NOTE_EARLIER_STEPS_DROPPED});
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
            reduce_findings_to_step(report);
        }
    }
    if (scope->has_dropped_steps && pairs_ranks) {
        compare_dropped_steps(analysis);
    } else if (scope->has_dropped_steps) {
        fd_add_message(report, &report->warnings,
                       "The steps before %" PRId64 " were dropped by --last, and are not examined.",
                       scope->first_kept);
        if (report->question != FD_ASKED_RACES) {
            doubt_first_kept_step(report);
        }
    }
}
