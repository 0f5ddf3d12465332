/* Finds the other ranks' launches of a collective. Every member of a process group numbers that
 * group's collectives alike, so the group's name and that number identify one on all ranks. A send
 * and its receive are numbered for their pair of ranks and their tag. */
#include "graph/collectives.h"

#include <stdlib.h>

#include "base/text.h"
#include "trace/reader.h"

typedef struct fd_group {
    fd_rank_traces in_group_order;
    fd_rank_traces by_rank;
} fd_group;

static int by_rank(const void *left, const void *right) {
    const int64_t a = (*(fd_rank_trace *const *)left)->process->rank;
    const int64_t b = (*(fd_rank_trace *const *)right)->process->rank;
    return (a > b) - (a < b);
}

/* A member whose trace is missing is NULL in the group's order. */
static fd_group read_group(fd_run_view *run_view, const char *ranks) {
    fd_group group = {{0}, {0}};
    for (char *end = NULL; *ranks; ranks = end + (*end == ',')) {
        const int64_t rank = strtoll(ranks, &end, 10);
        if (end == ranks) {
            break;
        }
        fd_rank_trace *trace = fd_find_rank(&run_view->traces, rank);
        FD_PUSH(run_view->arena, group.in_group_order, trace);
        if (trace) {
            FD_PUSH(run_view->arena, group.by_rank, trace);
        }
    }
    if (group.by_rank.count) {
        qsort((void *)group.by_rank.items, group.by_rank.count, sizeof(fd_rank_trace *), by_rank);
    }
    return group;
}

static const char group_prefix[] = "group.";

size_t fd_widest_group(const fd_process *process, size_t most_members) {
    size_t widest = 0;
    for (size_t i = 0; i < process->facts.count; i++) {
        const fd_fact *fact = &process->facts.items[i];
        size_t members = fd_starts_with(fact->key, group_prefix);
        for (const char *at = fact->value; members && *at; at++) {
            members += *at == ',';
        }
        widest = members > widest && members <= most_members ? members : widest;
    }
    return widest;
}

/* NULL unless the trace lists the members. A name that was used for several groups lists none. */
static const char *listed_ranks(const fd_process *process, const char *name) {
    const char *ranks = NULL;
    for (const fd_fact *fact = process->facts.items;
         fact < process->facts.items + process->facts.count; fact++) {
        if (fd_starts_with(fact->key, group_prefix) &&
            strcmp(fact->key + sizeof group_prefix - 1, name) == 0) {
            if (ranks) {
                return NULL;
            }
            ranks = fact->value;
        }
    }
    return ranks;
}

static const fd_group *group_of(const fd_node *launch) {
    const fd_rank_trace *trace = fd_trace_of(launch);
    fd_run_view *run_view = trace->run_view;
    const char *name = launch->op->extras->collective->group;
    const uint64_t own_key = fd_mix((uintptr_t)trace, (uintptr_t)name);
    uint64_t number = fd_map_get(&run_view->group_numbers, own_key);
    if (!number) {
        const char *ranks = listed_ranks(trace->process, name);
        const uint64_t key = fd_hash_string(ranks ? ranks : "");
        number = fd_map_get(&run_view->group_numbers, key);
        if (!number) {
            const fd_group group = read_group(run_view, ranks ? ranks : "");
            FD_PUSH(run_view->arena, run_view->groups,
                    fd_copy(run_view->arena, &group, sizeof group));
            number = run_view->groups.count;
            fd_map_put(run_view->arena, &run_view->group_numbers, key, number);
        }
        fd_map_put(run_view->arena, &run_view->group_numbers, own_key, number);
    }
    return run_view->groups.items[number - 1];
}

static bool has_one_source(const fd_collective *collective) {
    return collective->pattern == FD_RECEIVE || collective->pattern == FD_BROADCAST;
}

fd_rank_traces fd_sources_of_launch(const fd_node *launch) {
    const fd_collective *collective = launch->op->extras->collective;
    const fd_group *group = group_of(launch);
    const fd_rank_traces *members = &group->in_group_order;
    if (members->count != collective->group_size || collective->group_rank >= members->count ||
        members->items[collective->group_rank] != fd_trace_of(launch)) {
        return fd_trace_of(launch)->run_view->traces;
    }
    if (has_one_source(collective)) {
        const uint32_t root = (uint32_t)collective->peer;
        const size_t count = root < members->count && members->items[root];
        return (fd_rank_traces){count ? &members->items[root] : NULL, count, count};
    }
    return group->by_rank;
}

size_t fd_contributor_count(const fd_node *launch) {
    const fd_collective *collective = launch->op->extras->collective;
    return has_one_source(collective) ? 1 : collective->group_size;
}

/* Equal for all the launches of one collective, and for a send and its receive. */
static uint64_t collective_key(const fd_collective *collective) {
    const uint64_t key = fd_mix(fd_hash_string(collective->group), collective->sequence);
    if (collective->pattern != FD_SEND && collective->pattern != FD_RECEIVE) {
        return key;
    }
    const uint32_t ends[] = {collective->group_rank, (uint32_t)collective->peer};
    const int sender = collective->pattern == FD_RECEIVE;
    return fd_mix(fd_mix(fd_mix(key, ends[sender]), ends[1 - sender]), (uint32_t)collective->tag);
}

/* The stages of a pipeline are not always in the same step. */
static const int nearby_steps[] = {0, -1, 1};

static fd_node *find_launch(const fd_node *launch, fd_rank_trace *trace, size_t near) {
    const int64_t step = launch->graph->number + nearby_steps[near];
    const fd_step_entry *entry = fd_step_entry_of(trace, step);
    const bool may_launch =
        entry && (entry->summary.ending == FD_CUT || entry->summary.kinds & 1U << FD_LAUNCH);
    fd_step_graph *graph = may_launch ? fd_load_step(trace, step) : NULL;
    if (!graph) {
        return NULL;
    }
    if (!graph->launches.capacity) {
        fd_map_reserve(&graph->step.arena, &graph->launches, 1);
        for (size_t i = 0; i < graph->launch_nodes.count; i++) {
            fd_map_put(&graph->step.arena, &graph->launches,
                       collective_key(graph->launch_nodes.items[i]->op->extras->collective), i + 1);
        }
    }
    const fd_collective *wanted = launch->op->extras->collective;
    const uint64_t index = fd_map_get(&graph->launches, collective_key(wanted));
    fd_node *member = index ? graph->launch_nodes.items[index - 1] : NULL;
    const bool is_other_receiver =
        member && has_one_source(wanted) &&
        member->op->extras->collective->group_rank != (uint32_t)wanted->peer;
    return is_other_receiver ? NULL : member;
}

fd_node *fd_contribution(const fd_node *launch, fd_rank_trace *trace) {
    fd_node *member = NULL;
    for (size_t near = 0; near < FD_COUNT(nearby_steps) && !member; near++) {
        member = find_launch(launch, trace, near);
    }
    return member;
}

fd_launches fd_contributors(fd_arena *arena, const fd_node *launch, bool *is_complete) {
    const size_t expected = fd_contributor_count(launch);
    const fd_rank_traces traces = fd_sources_of_launch(launch);
    fd_launches found = {0};
    for (size_t near = 0; near < FD_COUNT(nearby_steps) && found.count < expected; near++) {
        for (size_t i = 0; i < traces.count && found.count < expected; i++) {
            fd_node *member = find_launch(launch, traces.items[i], near);
            if (member) {
                FD_PUSH(arena, found, member);
            }
        }
    }
    *is_complete = found.count == expected;
    return found;
}
