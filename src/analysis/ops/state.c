#include "analysis/ops/state.h"

static fd_magnitude *scale_of(fd_arena *arena, fd_scales *known, const fd_site *site) {
    const char *suffix = site->role == FD_OPTIMIZER_STATE ? strrchr(site->name, '.') : NULL;
    const uint64_t key = fd_mix(site->role, fd_hash_string(suffix ? suffix : ""));
    if (!fd_map_get(&known->by_kind, key)) {
        FD_PUSH(arena, known->sums, (fd_magnitude){0, 0});
        fd_map_put(arena, &known->by_kind, key, known->sums.count);
    }
    return &known->sums.items[fd_map_get(&known->by_kind, key) - 1];
}

void fd_add_to_scale(fd_arena *arena, fd_scales *known, const fd_site *mark, double norm,
                     double elements) {
    if (isfinite(norm)) {
        fd_magnitude *sum = scale_of(arena, known, mark);
        sum->squares += norm * norm;
        sum->elements += elements;
    }
}

double fd_typical_size(fd_arena *arena, fd_scales *known, const fd_site *mark, double elements) {
    const fd_magnitude *sum = scale_of(arena, known, mark);
    return sqrt(sum->squares / sum->elements * elements);
}

static fd_scales measure_scales(fd_arena *arena, const fd_pairs *pairs) {
    fd_scales known = {0};
    for (size_t i = 0; i < pairs->count; i++) {
        const fd_value *value = pairs->items[i].sides[0];
        fd_add_to_scale(arena, &known, value->node->op->site, fd_norm(value->access),
                        (double)value->access->layout->elements);
    }
    return known;
}

static double state_error(fd_arena *arena, fd_scales *known, const fd_pair *pair) {
    const fd_access *a = pair->sides[0]->access;
    const fd_site *site = pair->sides[0]->node->op->site;
    const double typical = fd_typical_size(arena, known, site, (double)a->layout->elements);
    const double floor =
        site->role == FD_LOSS || site->role == FD_BUFFER ? 0 : FD_NOISE_FLOOR * typical;
    if (!fd_dtype_is_float(a->layout->dtype)) {
        return NAN;
    }
    return fd_distance(a, pair->sides[1]->access) / fmax(fd_norm(a), floor);
}

static bool summaries_agree(const fd_summary *a, const fd_summary *b, uint64_t roles) {
    bool agree = a->ending == b->ending && a->ending != FD_CUT && !((a->roles ^ b->roles) & roles);
    for (int role = 0; agree && role < FD_ROLE_COUNT; role++) {
        agree = !(roles >> role & 1) || a->digests[role] == b->digests[role];
    }
    return agree;
}

/* Parameters that nothing computed with say nothing about what two runs compute. */
static bool is_telling(uint64_t roles, const fd_summary *summary) {
    const uint64_t results =
        1U << FD_LOSS | 1U << FD_MODEL_OUTPUT | 1U << FD_LEAF_GRADIENT | 1U << FD_GRADIENT;
    return roles & (summary->ending == FD_STEPPED ? UINT64_MAX : results);
}

static void note_loss(fd_report *report, const fd_pair *pair, int64_t step) {
    if (pair->sides[0]->node->op->site->role == FD_LOSS && !report->loss_differs) {
        report->loss_differs = true;
        report->loss_step = step;
        report->losses[0] = fd_only_element(pair->sides[0]->access);
        report->losses[1] = fd_only_element(pair->sides[1]->access);
    }
}

static void note_lone_state(fd_analysis *analysis, const fd_values *alone) {
    fd_report *report = analysis->report;
    for (size_t i = 0; i < alone->count; i++) {
        const fd_node *mark = alone->items[i]->node;
        const uint64_t key = fd_mix(mark->op->site->role, (uint64_t)fd_side_of(mark));
        if (!fd_ignores_state(analysis->options, mark->op->site) &&
            !fd_map_put(&analysis->arena, &analysis->warned, key, 1)) {
            fd_add_message(report, &report->warnings,
                           "Only run %s has the %s; state that one run lacks is not compared.",
                           fd_run_name(fd_side_of(mark)), fd_op_title(report, mark));
        }
    }
}

static void judge(fd_analysis *analysis, const fd_pair *pair, double error, int64_t step,
                  fd_tally *tally) {
    fd_report *report = analysis->report;
    report->largest_error =
        isfinite(error) ? fmax(report->largest_error, error) : report->largest_error;
    if (analysis->options->tolerance > 0 && error <= analysis->options->tolerance) {
        return;
    }
    tally->first_differing_step = tally->differs ? tally->first_differing_step : step;
    tally->differs = true;
    const double rounding = fd_rounding_limit(pair->sides[0]->access->layout->dtype);
    tally->rounding = fmax(tally->rounding, rounding);
    tally->exceeds_rounding |= !(error <= rounding);
    note_loss(report, pair, step);
}

bool fd_is_known_to_agree(fd_analysis *analysis, fd_rank_trace *trace, int64_t step,
                          fd_tally *tally) {
    fd_report *report = analysis->report;
    const fd_summary *a = &fd_step_entry_of(trace, step)->summary;
    const fd_summary *b = &fd_step_entry_of(trace->partner, step)->summary;
    const uint64_t roles = fd_state_roles(trace->process, trace->partner->process);
    if ((a->unreadable_roles | b->unreadable_roles) & roles) {
        fd_add_message(report, &report->lacking, "Some training state could not be fingerprinted.");
    }
    if (!summaries_agree(a, b, roles)) {
        return false;
    }
    fd_verify_step(trace, step);
    fd_verify_step(trace->partner, step);
    tally->has_compared |= is_telling(a->roles & roles, a);
    return true;
}

fd_pairs fd_compare_state(fd_analysis *analysis, fd_rank_trace *trace, int64_t step,
                          fd_tally *tally) {
    fd_arena *arena = &analysis->walk.scratch;
    const fd_summary *a = &fd_step_entry_of(trace, step)->summary;
    const uint64_t roles = fd_state_roles(trace->process, trace->partner->process);
    fd_pairs differing = {0};
    fd_step_graph *const graphs[] = {fd_load_step(trace, step), fd_load_step(trace->partner, step)};
    if (!graphs[0] || !graphs[1]) {
        return differing;
    }
    const fd_state state = fd_pair_state(arena, graphs, roles);
    note_lone_state(analysis, &state.alone);
    fd_scales known = measure_scales(arena, &state.pairs);
    for (size_t i = 0; i < state.pairs.count; i++) {
        const fd_pair *pair = &state.pairs.items[i];
        const fd_site *site = pair->sides[0]->node->op->site;
        if (fd_ignores_state(analysis->options, site)) {
            continue;
        }
        tally->has_compared |= is_telling((uint64_t)1 << site->role, a);
        if (fd_values_differ(pair->sides[0]->access, pair->sides[1]->access)) {
            judge(analysis, pair, state_error(arena, &known, pair), step, tally);
            FD_PUSH(arena, differing, *pair);
        }
    }
    return differing;
}
