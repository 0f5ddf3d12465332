/* Of a dropped step there is one digest for each role. That says when the runs part, and neither by
 * how much nor in which tensor. It also differs for harmless reasons: it covers names, and state
 * that one run lacks or that --ignore leaves out. So a role counts only once it has agreed, or
 * where the loss bears it out. */
#include <inttypes.h>

#include "analysis/boundaries/levels.h"
#include "model/location.h"
#include "trace/describe.h"

/* The first dropped step in which a role's digests differ. */
typedef struct parting {
    bool is_found;
    bool had_agreed;
    int64_t step;
    int64_t rank;
    uint64_t ranks;
} parting;

static void compare_digests(const fd_rank_trace *trace, parting partings[FD_ROLE_COUNT]) {
    const fd_process *process = trace->process;
    const uint64_t roles = fd_state_roles(process, trace->partner->process);
    uint64_t agreed = 0;
    uint64_t parted = 0;
    for (size_t i = 0; i < process->steps.count; i++) {
        const fd_step_entry *a = &process->steps.items[i];
        const fd_step_entry *b = fd_step_entry_of(trace->partner, a->number);
        if (!b || !(a->is_dropped || b->is_dropped) || a->summary.ending != b->summary.ending) {
            continue;
        }
        const uint64_t both = roles & a->summary.roles & b->summary.roles & ~parted;
        for (int role = 0; role < FD_ROLE_COUNT; role++) {
            parting *known = &partings[role];
            const uint64_t bit = both & (uint64_t)1 << role;
            if (!bit || a->summary.digests[role] == b->summary.digests[role]) {
                agreed |= bit;
                continue;
            }
            parted |= bit;
            if (!known->is_found || a->number < known->step) {
                *known = (parting){true, agreed & bit, a->number, process->rank, 0};
            }
            known->ranks += a->number == known->step;
        }
    }
}

/* Parameters that differ show in the loss of the same step or the next. */
static bool is_borne_out(const parting *own, const parting *loss) {
    return own->is_found && (own->had_agreed || (loss->is_found && loss->step <= own->step + 1));
}

/* Within a step, in the order in which a difference spreads. */
static fd_role first_to_part(const parting partings[FD_ROLE_COUNT]) {
    static const fd_role order[] = {FD_MODEL_OUTPUT,    FD_LOSS,      FD_LEAF_GRADIENT, FD_GRADIENT,
                                    FD_OPTIMIZER_STATE, FD_PARAMETER, FD_BUFFER};
    fd_role first = FD_NO_ROLE;
    for (size_t i = 0; i < FD_COUNT(order); i++) {
        const parting *own = &partings[order[i]];
        const bool counts =
            order[i] == FD_MODEL_OUTPUT ? own->is_found : is_borne_out(own, &partings[FD_LOSS]);
        if (counts && (!first || own->step < partings[first].step)) {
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

static fd_finding describe(fd_report *report, fd_role role, const parting *first) {
    fd_finding finding = {.cause = FD_CAUSE_UPSTREAM,
                          .confidence = first->ranks > 1 ? FD_LOW : FD_MEDIUM,
                          .step = first->step,
                          .rank = first->rank,
                          .ranks = {first->rank, first->rank},
                          .phase = phase_of(role),
                          .module = "",
                          .relative_error = NAN};
    finding.text.summary = fd_report_format(report,
                                            "The %s digest first differs at step %" PRId64
                                            ", of which --last has kept only the digests.",
                                            fd_role_name(role), first->step);
    if (first->ranks > 1) {
        fd_add_quoted_note(report, &finding,
                           "It differs on %" PRIu64
                           " ranks at once, so the rank on which it is born is not "
                           "known.",
                           first->ranks);
    }
    fd_advise_recording(report, &finding);
    return finding;
}

/* It takes the place of the findings that could only point back at the dropped steps. */
static void put_first(fd_report *report, const fd_finding *finding) {
    FD_PUSH(&report->arena, report->findings, *finding);
    fd_finding *items = report->findings.items;
    memmove(items + 1, items, (report->findings.count - 1) * sizeof *items);
    items[0] = *finding;
    size_t kept = 1;
    for (size_t i = 1; i < report->findings.count; i++) {
        if (items[i].cause != FD_CAUSE_UPSTREAM) {
            items[kept] = items[i];
            fd_add_quoted_note(
                report, &items[kept++],
                "It is seen in the steps that were kept, and may be what began at step "
                "%" PRId64 ".",
                finding->step);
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

void fd_compare_dropped_steps(fd_analysis *analysis) {
    fd_report *report = analysis->report;
    const fd_run_view *run_view = &analysis->run_views[0];
    parting partings[FD_ROLE_COUNT] = {0};
    for (size_t i = 0; i < run_view->traces.count; i++) {
        if (run_view->traces.items[i]->partner) {
            compare_digests(run_view->traces.items[i], partings);
        }
    }
    const fd_role role = first_to_part(partings);
    const bool needs_ops = analysis->options->tolerance > 0 || analysis->options->ignored.count;
    if (role && (!needs_ops || report->findings.count)) {
        const fd_finding finding = describe(report, role, &partings[role]);
        put_first(report, &finding);
        if (partings[FD_LOSS].is_found) {
            report->loss_differs = true;
            report->loss_step = partings[FD_LOSS].step;
            report->losses[0] = report->losses[1] = NAN;
        }
        return;
    }
    for (int other = 0; other < FD_ROLE_COUNT; other++) {
        if (partings[other].is_found) {
            fd_add_message(
                report,
                shares_kept_step(run_view, report->levels->first_kept) ? &report->warnings
                                                                       : &report->lacking,
                "The %s digest differs from step %" PRId64 " on, but a dropped step does not "
                "show in what or by how much. Only the steps that both runs kept can.",
                fd_role_name(other), partings[other].step);
        }
    }
}
