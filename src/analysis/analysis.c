#include "analysis/analysis.h"

#include "base/hash.h"
#include "base/text.h"

int64_t fd_attempt_count(const fd_run *run) {
    return run->processes.count ? run->processes.items[run->processes.count - 1]->attempt + 1 : 0;
}

fd_run_view *fd_open_attempt(fd_analysis *analysis, int side, int64_t attempt) {
    fd_run_view *run_view = &analysis->run_views[side];
    fd_run_view_close(run_view);
    *run_view = (fd_run_view){.arena = &analysis->arena,
                              .side = side,
                              .budget = analysis->budget,
                              .spare = &analysis->spares[side]};
    /* For `replicas`, one run stands on both sides. */
    fd_run_view_open(
        run_view, &analysis->runs[analysis->report->question == FD_ASKED_DIFF ? side : 0], attempt);
    return run_view;
}

fd_rank_trace *fd_first_paired(const fd_run_view *run_view) {
    for (size_t i = 0; i < run_view->traces.count; i++) {
        if (run_view->traces.items[i]->partner) {
            return run_view->traces.items[i];
        }
    }
    return NULL;
}

int64_t fd_next_step(const fd_run_view *run_view, int64_t step) {
    int64_t next = INT64_MAX;
    for (size_t i = 0; i < run_view->traces.count && next > step; i++) {
        const fd_rank_trace *trace = run_view->traces.items[i];
        if (fd_step_entry_of(trace, step)) {
            return step;
        }
        for (size_t k = 0; k < trace->process->steps.count; k++) {
            const int64_t number = trace->process->steps.items[k].number + run_view->shift;
            if (number >= step) {
                next = number < next ? number : next;
                break;
            }
        }
    }
    return next;
}

bool fd_summaries_agree(const fd_summary *a, const fd_summary *b, uint64_t roles) {
    bool agree = a->ending == b->ending && a->ending != FD_CUT && !((a->roles ^ b->roles) & roles);
    for (int role = 0; agree && role < FD_ROLE_COUNT; role++) {
        agree = !(roles >> role & 1) || a->digests[role] == b->digests[role];
    }
    return agree;
}

void fd_verify_all_ranks(const fd_run_view *run_view, int64_t step) {
    for (size_t i = 0; i < run_view->traces.count; i++) {
        fd_verify_step(run_view->traces.items[i], step);
    }
}

static fd_magnitude *scale_of(fd_arena *arena, fd_scales *scales, const fd_site *site) {
    const char *suffix = site->role == FD_OPTIMIZER_STATE ? strrchr(site->name, '.') : NULL;
    const uint64_t key = fd_mix(site->role, fd_hash_string(suffix ? suffix : ""));
    if (!fd_map_get(&scales->by_kind, key)) {
        FD_PUSH(arena, scales->sums, (fd_magnitude){0, 0});
        fd_map_put(arena, &scales->by_kind, key, scales->sums.count);
    }
    return &scales->sums.items[fd_map_get(&scales->by_kind, key) - 1];
}

void fd_add_to_scale(fd_arena *arena, fd_scales *scales, const fd_site *mark, double norm,
                     double elements) {
    if (isfinite(norm)) {
        fd_magnitude *sum = scale_of(arena, scales, mark);
        sum->squares += norm * norm;
        sum->elements += elements;
    }
}

double fd_typical_size(fd_arena *arena, fd_scales *scales, const fd_site *mark, double elements) {
    const fd_magnitude *sum = scale_of(arena, scales, mark);
    return sqrt(sum->squares / sum->elements * elements);
}
