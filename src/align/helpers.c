/* A helper has no rank to pair it by. Its role is the class of its model, and helpers of one role
 * are paired by their inputs, or else in the order in which they started.
 *
 * No op shows how its data reaches a rank: that may be a pipe, a queue or a socket. But a tensor
 * that arrives is equal to one that the helper made, so the walk can go on from there. */
#include "align/helpers.h"

#include <stdlib.h>

#include "base/occurrence.h"
#include "trace/reader.h"

static uint64_t role_of(const fd_process *process) {
    for (size_t i = 0; i < process->sites.count; i++) {
        const fd_site *site = process->sites.items[i];
        if (site && site->role == FD_MODEL_OUTPUT) {
            return fd_mix(site->class_hash, (uint64_t)process->rank) | 1;
        }
    }
    return 1;
}

static uint64_t digest_of(const fd_process *process, fd_role role) {
    uint64_t digest = 0;
    for (size_t i = 0; i < process->steps.count; i++) {
        digest += process->steps.items[i].summary.digests[role];
    }
    return digest;
}

static int by_start(const void *left, const void *right) {
    const fd_process *a = (*(const fd_rank_trace *const *)left)->process;
    const fd_process *b = (*(const fd_rank_trace *const *)right)->process;
    const int64_t x = fd_number_fact(&a->facts, "process.started", 0);
    const int64_t y = fd_number_fact(&b->facts, "process.started", 0);
    return (x > y) - (x < y);
}

static void open_helpers(fd_run_view *run_view, const fd_run *run) {
    fd_rank_traces *helpers = &run_view->helpers;
    helpers->count = 0;
    for (size_t i = 0; i < run->model_helpers.count; i++) {
        FD_PUSH(run_view->arena, *helpers, fd_new_trace(run_view, run->model_helpers.items[i]));
    }
    if (helpers->count) {
        qsort((void *)helpers->items, helpers->count, sizeof(fd_rank_trace *), by_start);
    }
}

fd_helper_pairs fd_pair_helpers(fd_run_view run_views[2], const fd_run runs[2]) {
    open_helpers(&run_views[0], &runs[0]);
    open_helpers(&run_views[1], &runs[1]);
    const fd_rank_traces sides[] = {run_views[0].helpers, run_views[1].helpers};
    fd_helper_pairs found = {.unpaired = sides[0].count + sides[1].count};
    const fd_occurrences lists =
        fd_occurrences_for(run_views[0].arena, sides[0].count, sides[1].count);
    for (int by_inputs = 1; by_inputs >= 0 && sides[0].count && sides[1].count; by_inputs--) {
        for (int side = 0; side < 2; side++) {
            for (size_t i = 0; i < sides[side].count; i++) {
                const fd_rank_trace *trace = sides[side].items[i];
                const uint64_t inputs = by_inputs ? digest_of(trace->process, FD_MODEL_INPUT) : 0;
                lists.keys[side][i] =
                    trace->partner ? 0 : fd_mix(role_of(trace->process), inputs) | 1;
            }
        }
        fd_pair_by_occurrence(&lists, sides[0].count, sides[1].count, false);
        for (size_t i = 0; i < sides[0].count; i++) {
            fd_rank_trace *a = sides[0].items[i];
            if (lists.matches[i] != FD_NO_MATCH &&
                fd_pair_ranks(a, sides[1].items[lists.matches[i]])) {
                found.unpaired -= 2;
                found.differing += digest_of(a->process, FD_MODEL_OUTPUT) !=
                                   digest_of(a->partner->process, FD_MODEL_OUTPUT);
            }
        }
    }
    return found;
}

fd_value *fd_sent_by_helper(const fd_value *entry) {
    const fd_run_view *run_view = fd_trace_of(entry->node)->run_view;
    for (size_t i = 0; i < run_view->helpers.count && !fd_is_in_helper(entry->node); i++) {
        fd_rank_trace *helper = run_view->helpers.items[i];
        fd_step_graph *graph =
            helper->partner && !run_view->shift && !helper->partner->run_view->shift
                ? fd_load_step(helper, 0)
                : NULL;
        if (!graph || !fd_graph_holds(graph, entry->access)) {
            continue;
        }
        /* If it first came into the helper from outside, the helper did not make it. */
        fd_value *value = graph->values;
        while (!fd_has_digest(value->access) ||
               fd_content_key(value->access) != fd_content_key(entry->access)) {
            value++;
        }
        if (!fd_is_entry(value->node)) {
            return value;
        }
    }
    return NULL;
}
