/* Combines the op walk with the comparison by value.
 *
 * The walk names a line exactly, but it stops at every change, meant or not. The comparison by
 * value knows which changes matter, but only between which boundaries they lie. So each of the
 * walk's findings is one of these:
 *
 *   certain   Other data, another draw, a race: a fault whatever its size.
 *   faulty    It lies among the ops that made a boundary fail. The more exact of the two stays.
 *   cleared   The boundaries behind it passed, so it is rounding or changes nothing.
 *   exact     The runs agree to the bit up to a fault, so nothing was hidden from the walk.
 *   unjudged  It comes after the step of the first fault, and has only its own size to go by.
 *
 * Without --tolerance auto, the runs differ and every finding stays. With it, a cleared finding
 * stays only if it is a source of rounding. */
#include "analysis/rounding/rounding.h"

typedef struct merge {
    const fd_rounding_judge *judge;
    fd_analysis *analysis;
    const fd_report *by_values;
    bool is_auto;
    bool is_same_program; /* the runs have the same names, and split their batches alike */
    /* They have no error before a fault, so that stems from a finding of the walk, though none lies
     * among its ops. */
    bool is_walk_exact;
    bool *replaced; /* for each finding by value: one of the walk's takes its place */
} merge;

static const fd_node *node_at(const merge *merging, const fd_location *location) {
    fd_rank_trace *trace =
        location
            ? fd_find_rank(&merging->analysis->run_views[location->side].traces, location->rank)
            : NULL;
    return trace ? fd_load_node(trace, location->serial) : NULL;
}

/* Later ones were only searched for further origins. */
static int64_t last_judged_step(const merge *merging) {
    return merging->judge->has_fault ? merging->judge->fault_step : merging->judge->step;
}

static uint64_t clearance_of(const merge *merging, const fd_location *location) {
    const fd_node *node = node_at(merging, location);
    return node ? fd_map_get(&merging->judge->cleared_sites,
                             fd_site_key(location->side, node->op->site))
                : 0;
}

static uint64_t clearance_of_both(const merge *merging, const fd_finding *finding) {
    return clearance_of(merging, finding->locations[0]) |
           clearance_of(merging, finding->locations[1]);
}

/* An argument whose effect is small cannot be undone, and may be too small for any boundary. The
 * walk has proven it if the runs agree to the bit up to there. Nor has any boundary vouched for
 * code that reaches only other results, such as an average's decay. */
static bool is_small_argument(const merge *merging, const fd_finding *finding, bool is_first) {
    if (finding->cause != FD_CAUSE_ARGUMENT || finding->confidence != FD_HIGH ||
        !merging->is_same_program || finding->phase == FD_SETUP || finding->size == FD_ROUNDING ||
        !(finding->relative_error < FD_SMALL_EFFECT)) {
        return false;
    }
    const bool is_scalar_or_slice = finding->type == FD_OTHER_ARGUMENT ||
                                    finding->type == FD_OTHER_KERNEL_CONSTANT ||
                                    finding->type == FD_OTHER_VIEW;
    return (is_first && finding->size == FD_BEYOND_ROUNDING && is_scalar_or_slice) ||
           (finding->type == FD_OTHER_ARGUMENT && !clearance_of_both(merging, finding) &&
            finding->step <= merging->judge->cleared_until + 1);
}

static bool is_certain(const merge *merging, const fd_finding *finding) {
    switch (finding->cause) {
    case FD_CAUSE_RACE:
    case FD_CAUSE_UNINITIALIZED:
    case FD_CAUSE_UNSEEN_WRITE:
        return true;
    case FD_CAUSE_RANDOM:
    case FD_CAUSE_INPUT:
        /* Set-up may load the same weights in another form, which their comparison has shown. */
        return merging->is_same_program &&
               (finding->phase != FD_SETUP || merging->judge->has_fault);
    default:
        return finding->type == FD_OTHER_HYPERPARAMETERS ||
               (finding->type == FD_OTHER_OPTIMIZER_OPS && merging->judge->settings_differ) ||
               finding->type == FD_BEFORE_RECORDING || finding->type == FD_MISSED_UPDATE ||
               finding->type == FD_MISSED_LAST_UPDATE ||
               (finding->type == FD_OTHER_RESULT && finding->size == FD_BEYOND_ROUNDING);
    }
}

static bool is_same_line(const fd_location *a, const fd_location *b) {
    return a && b && a->user && b->user && a->user->line == b->user->line &&
           fd_equal(a->user->file, b->user->file) && fd_equal(a->module, b->module) &&
           fd_equal(a->op, b->op);
}

/* The number, from 1, of the finding by value whose ops it lies among; or 0. */
static size_t faulty_region_of(const merge *merging, const fd_finding *finding) {
    for (int side = 0; side < 2; side++) {
        const fd_location *location = finding->locations[side];
        const size_t number = location
                                  ? fd_map_get(&merging->judge->faulty_ops,
                                               fd_op_key(side, location->rank, location->serial))
                                  : 0;
        if (number) {
            return number;
        }
        for (size_t i = 0; i < merging->by_values->findings.count; i++) {
            if (is_same_line(location, merging->by_values->findings.items[i].locations[side])) {
                return i + 1;
            }
        }
    }
    /* A result that fails stems from code that training does not run. */
    return merging->judge->result_finding && finding->size != FD_ROUNDING &&
                   finding->phase != FD_SETUP && !clearance_of_both(merging, finding)
               ? merging->judge->result_finding
               : 0;
}

/* Code that only one run has is cleared for all steps once it has passed in one. Other scalars may
 * come at any step.
 */
static bool is_cleared(const merge *merging, const fd_finding *finding) {
    const fd_location *location = finding->locations[!finding->locations[0]];
    if (merging->by_values->lacking.count ||
        (location &&
         location->attempt + 1 < fd_attempt_count(&merging->analysis->runs[location->side]))) {
        return false;
    }
    const uint64_t clearance = clearance_of_both(merging, finding);
    return finding->step <= merging->judge->cleared_until ||
           (clearance == FD_CLEARED_ALONE && finding->cause == FD_CAUSE_CODE_PATH) ||
           (clearance && finding->step == last_judged_step(merging) &&
            finding->size == FD_ROUNDING);
}

static bool is_source_of_rounding(const merge *merging, const fd_finding *finding) {
    const bool can_round = finding->cause == FD_CAUSE_CODE_PATH ||
                           finding->cause == FD_CAUSE_OPERATOR ||
                           finding->cause == FD_CAUSE_COLLECTIVE || finding->size == FD_ROUNDING;
    const fd_node *node = node_at(merging, finding->locations[!finding->locations[0]]);
    return can_round && !(node && fd_kind_of(node) == FD_VIEW) && finding->confidence != FD_LOW &&
           finding->relative_error <= FD_JUMP_LIMIT * merging->judge->rounding_error;
}

/* The walk names the first op that only one run has. An op that is seen to change the value by just
 * the error says more, and so does any finding by value where the walk has paired two programs. */
static bool is_less_exact(const merge *merging, const fd_finding *by_ops,
                          const fd_finding *by_values) {
    const bool names_op = fd_names_faulty_op(by_values->type);
    if ((merging->is_auto && by_ops->cause == FD_CAUSE_UPSTREAM) ||
        (names_op && by_ops->step > by_values->step) ||
        (by_values->type == FD_ATTENTION_SCALE && by_ops->cause == FD_CAUSE_CODE_PATH) ||
        (by_ops->cause == FD_CAUSE_CODE_PATH && by_ops->locations[0] && by_ops->locations[1] &&
         names_op && !is_same_line(by_ops->locations[0], by_values->locations[0]) &&
         !is_same_line(by_ops->locations[1], by_values->locations[1]))) {
        return true;
    }
    return merging->is_auto && (!merging->is_same_program || (by_ops->confidence == FD_LOW &&
                                                              by_ops->cause != FD_CAUSE_ARGUMENT));
}

/* Returns whether it stays. */
static bool classify(const merge *merging, fd_finding *finding, bool is_first) {
    const size_t number = faulty_region_of(merging, finding);
    const fd_finding *by_values = number ? &merging->by_values->findings.items[number - 1] : NULL;
    if (is_certain(merging, finding) || is_small_argument(merging, finding, is_first)) {
        finding->kind = FD_KIND_FAULT;
        return true;
    }
    /* Rounding may share a region with the fault, and is then far smaller. */
    const bool is_too_small = by_values && finding->size == FD_ROUNDING &&
                              by_values->relative_error > FD_JUMP_LIMIT * finding->relative_error;
    if (by_values && !is_too_small) {
        if (is_less_exact(merging, finding, by_values) ||
            (merging->is_auto && merging->replaced[number - 1])) {
            return false;
        }
        const bool is_other_scalar = finding->type == FD_OTHER_ARGUMENT &&
                                     finding->confidence == FD_HIGH &&
                                     finding->size == FD_BEYOND_ROUNDING;
        finding->kind = is_other_scalar ? FD_KIND_FAULT : by_values->kind;
        finding->advice = finding->kind == FD_KIND_UNDECIDED ? by_values->advice : finding->advice;
        /* The walk has no module for a hook's ops. */
        finding->module =
            *finding->module || finding->phase != FD_BACKWARD ? finding->module : by_values->module;
        merging->replaced[number - 1] = true;
        return true;
    }
    if (merging->is_walk_exact && finding->size != FD_ROUNDING &&
        (is_first || finding->step <= merging->judge->cleared_until)) {
        finding->kind = FD_KIND_FAULT;
        return true;
    }
    if (is_too_small || is_cleared(merging, finding)) {
        finding->kind = FD_KIND_ROUNDING;

        return !merging->is_auto || is_source_of_rounding(merging, finding);
    }
    finding->kind = fd_kind_by_size(finding);
    /* With no boundary to go by, other code or other sizes may be another way to the same values.
     */
    if (merging->is_auto && !merging->judge->has_compared) {
        const bool has_other_size =
            finding->cause == FD_CAUSE_ARGUMENT && isnan(finding->relative_error);
        const bool may_be_harmless = (finding->cause == FD_CAUSE_CODE_PATH || has_other_size) &&
                                     finding->kind == FD_KIND_FAULT &&
                                     !merging->analysis->by_ops->differing_result;
        finding->kind = may_be_harmless ? FD_KIND_UNDECIDED : finding->kind;
        return true;
    }
    return !merging->is_auto ||
           (merging->is_same_program && finding->confidence == FD_HIGH &&
            finding->cause == FD_CAUSE_ARGUMENT && finding->step > last_judged_step(merging));
}

/* Where every finding stays, one by value that names no op adds nothing to the walk's. It shows
 * that the last of those before it is no rounding. Returns whether there is one. */
static bool pass_to_op_finding(const merge *merging, const fd_finding *by_values) {
    fd_report *report = merging->analysis->report;
    fd_finding *last = NULL;
    for (size_t i = 0;
         !merging->is_auto && by_values->confidence == FD_LOW && i < report->findings.count; i++) {
        last =
            report->findings.items[i].step <= by_values->step ? &report->findings.items[i] : last;
    }
    if (last && last->kind < by_values->kind) {
        last->kind = last->size == FD_ROUNDING ? FD_KIND_UNDECIDED : by_values->kind;
    }
    return last;
}

/* Training state that agrees to the bit has no fault, as it does before the walk's first finding.
 * The comparison by value has then taken two models for each other. */
static bool is_refuted(const merge *merging, const fd_report *by_ops, const fd_finding *by_values) {
    return !merging->is_auto && merging->analysis->report->findings.count &&
           by_ops->findings.count && !by_ops->lacking.count &&
           by_values->type != FD_BOUNDARY_RESULT &&
           (by_ops->differing_result || by_values->step < by_ops->findings.items[0].step);
}

/* Whether the longer name is the shorter with more words, as "module.head.bias" is "head.bias". */
static bool is_wrapped_name(const char *a, const char *b) {
    const char *shorter = strlen(a) < strlen(b) ? a : b;
    for (const char *longer = shorter == a ? b : a; *longer;) {
        const size_t length = strcspn(longer, ".");
        const size_t dot = longer[length] == '.';
        shorter += strncmp(longer, shorter, length + 1) ? 0 : length + dot;
        longer += length + dot;
    }
    return !*shorter;
}

static bool differ_only_by_wrappers(const fd_boundary_scope *scope) {
    bool are_wrapped = true;
    for (size_t i = 0; i < scope->map.count; i++) {
        const fd_parameter_match *match = &scope->map.items[i];
        are_wrapped &= fd_equal(match->how, "renamed") &&
                       is_wrapped_name(match->names[0].items[0], match->names[1].items[0]);
    }
    return are_wrapped;
}

/* The walk pairs state by name and shape, so it makes nothing of a port. Within a number, the
 * values decide if they lead to the verdict that the number asks for. */
static bool values_decide(const fd_rounding_judge *judge, const fd_report *by_values) {
    const fd_options *options = judge->comparison->analysis->options;
    if (options->tolerance > 0) {
        return by_values->boundaries->map.count &&
               judge->has_fault == (by_values->largest_error > options->tolerance);
    }
    return options->has_auto_tolerance || judge->comparison->arrangements.count;
}

static void note_large_rounding(fd_report *report) {
    for (size_t i = 0; i < report->findings.count; i++) {
        fd_finding *finding = &report->findings.items[i];
        if (finding->kind == FD_KIND_ROUNDING && finding->size == FD_BEYOND_ROUNDING) {
            fd_add_note(report, finding, (fd_remark){.type = FD_NOTE_ONLY_ROUNDING_REMAINS});
        }
    }
}

/* With no tolerance, a port that agrees up to rounding still differs. */
static void require_equal_bits(fd_report *report, const fd_report *by_ops) {
    report->has_auto_tolerance = false;
    if (!report->findings.count && by_ops->findings.count) {
        const fd_finding *first = by_ops->findings.items;
        FD_PUSH(&report->arena, report->findings,
                (fd_finding){.type = FD_OTHER_FORM,
                             .cause = fd_cause_of(FD_OTHER_FORM),
                             .kind = FD_KIND_ROUNDING,
                             .step = first->step,
                             .rank = first->rank,
                             .phase = first->phase,
                             .module = first->module,
                             .relative_error = report->largest_error,
                             .size = FD_ROUNDING,
                             .ranks = {first->ranks[0], first->ranks[1]},
                             .locations = {first->locations[0], first->locations[1]}});
    }
}

void fd_merge_op_findings(const fd_rounding_judge *judge, const fd_report *by_ops) {
    fd_analysis *analysis = judge->comparison->analysis;
    fd_report *report = analysis->report;
    const fd_report by_values = *report;
    const bool is_same_program =
        !judge->has_split_batches && differ_only_by_wrappers(report->boundaries);
    const bool can_pair_ops = !judge->has_split_batches && !judge->comparison->arrangements.count;
    const bool is_auto = values_decide(judge, report);
    merge merging = {.judge = judge,
                     .analysis = analysis,
                     .by_values = &by_values,
                     .is_auto = is_auto,
                     .is_same_program = is_same_program,
                     .is_walk_exact = (can_pair_ops || !is_auto) && judge->has_fault &&
                                      !judge->has_rounding && by_ops->findings.count,
                     .replaced = FD_NEW(&analysis->scratch, bool, by_values.findings.count)};
    for (size_t i = 0; i < by_ops->findings.count; i++) {
        merging.is_walk_exact &= !faulty_region_of(&merging, &by_ops->findings.items[i]);
    }
    const bool agree_to_the_bit = !by_ops->findings.count && !by_ops->lacking.count &&
                                  !by_values.findings.count && !(by_values.largest_error > 0) &&
                                  !judge->results_differ;
    if (!merging.is_auto || agree_to_the_bit) {
        *report = *by_ops;
        report->arena = by_values.arena;
        report->points = by_values.points;
    }
    for (size_t i = 0; i < analysis->race_warnings.count; i++) {
        fd_add_message(report, &report->warnings, "%s", analysis->race_warnings.items[i]);
    }
    report->differing_result =
        report->differing_result ? report->differing_result : by_ops->differing_result;
    memset(&report->findings, 0, sizeof report->findings);

    /* Numbers cannot tell a further fault from the consequences of one that only the walk sees. */
    int64_t first_fault = INT64_MAX;
    for (size_t i = 0; i < by_ops->findings.count; i++) {
        fd_finding finding = by_ops->findings.items[i];
        if (!classify(&merging, &finding, i == 0)) {
            continue;
        }
        FD_PUSH(&report->arena, report->findings, finding);
        const size_t region = is_auto ? faulty_region_of(&merging, &finding) : 0;
        if (finding.kind == FD_KIND_FAULT && !(region && merging.replaced[region - 1]) &&
            finding.step < first_fault) {
            first_fault = finding.step;
        }
    }

    for (size_t i = 0; i < by_values.findings.count; i++) {
        const fd_finding *finding = &by_values.findings.items[i];
        const bool stands_alone =
            (finding->type == FD_SMALL_ARGUMENT || finding->type == FD_ATTENTION_SCALE) &&
            merging.is_auto && !merging.is_same_program;
        const bool adds_nothing = merging.replaced[i] ||
                                  (merging.is_walk_exact && first_fault != INT64_MAX) ||
                                  is_refuted(&merging, by_ops, finding);
        if (!adds_nothing && (stands_alone || finding->step < first_fault) &&
            !pass_to_op_finding(&merging, finding)) {
            FD_PUSH(&report->arena, report->findings, *finding);
        }
    }
    note_large_rounding(report);
    if (!analysis->options->has_auto_tolerance && !(analysis->options->tolerance > 0)) {
        require_equal_bits(report, by_ops);
    }
}
