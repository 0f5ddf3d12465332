/* A checkpoint is often resumed on other ranks than those that saved it. Digests add up exactly, so
 * the step that ended with the parameters that it starts from is found however they are cut. */
#include "align/state.h"
#include "analysis/boundaries/boundary.h"

/* Of the distinct shards, so that replicas count once. 0 if the step marks none. */
static uint64_t digest_of(fd_match *match, fd_run_view *run_view, int64_t step, fd_role role,
                          const fd_map *wanted, fd_map *names) {
    fd_map seen = {0};
    uint64_t sum = 0;
    for (size_t i = 0; i < run_view->traces.count; i++) {
        const fd_step_graph *graph = fd_load_step(run_view->traces.items[i], step);
        const fd_values marked = graph ? fd_marked(match->scratch, graph, role) : (fd_values){0};
        for (size_t k = 0; k < marked.count; k++) {
            const fd_access *access = marked.items[k]->access;
            const uint64_t name = fd_hash_string(fd_name_of(marked.items[k]->node));
            if (names) {
                fd_map_put(&match->analysis->arena, names, name, 1);
            }
            if (fd_map_get(wanted, name) &&
                !fd_map_put(match->scratch, &seen, fd_mix(name, access->digest), 1)) {
                sum += (name | 1) * access->digest;
            }
        }
    }
    return sum;
}

static int64_t first_optimizer_step(const fd_run_view *run_view) {
    const fd_process *process = run_view->traces.items[0]->process;
    for (size_t i = 0; i < process->steps.count; i++) {
        if (process->steps.items[i].summary.roles & 1U << FD_INITIAL_PARAMETER) {
            return process->steps.items[i].number;
        }
    }
    return INT64_MAX;
}

/* The step of `whole` that starts as `resumed` does, less that one's first; INT64_MAX if none. */
static int64_t find_start(fd_match *match, fd_run_view *whole, fd_run_view *resumed) {
    const int64_t start = first_optimizer_step(resumed);
    const int64_t first = first_optimizer_step(whole);
    fd_map names = {0};
    const uint64_t wanted = digest_of(match, resumed, start, FD_INITIAL_PARAMETER, &names, &names);
    if (!wanted) {
        return INT64_MAX;
    }
    if (digest_of(match, whole, first, FD_INITIAL_PARAMETER, &names, NULL) == wanted) {
        return first - start;
    }
    for (int64_t step = first; step != INT64_MAX; step = fd_next_step(whole, step + 1)) {
        if (digest_of(match, whole, step, FD_PARAMETER, &names, NULL) == wanted) {
            return step + 1 - start;
        }
        fd_walk_end_step(&match->analysis->walk);
        fd_run_view_trim(whole, NULL, step);
    }
    return INT64_MAX;
}

int64_t fd_offset_across_layouts(fd_match *match) {
    fd_run_view *a = &match->analysis->run_views[0];
    fd_run_view *b = &match->analysis->run_views[1];
    int64_t offset = find_start(match, a, b);
    if (offset != INT64_MAX) {
        return offset;
    }
    offset = find_start(match, b, a);
    return offset == INT64_MAX ? 0 : -offset;
}
