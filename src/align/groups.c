#include "align/groups.h"

#include <stdlib.h>

#include "trace/reader.h"

typedef struct fd_group {
    fd_tracks in_group_order;
    fd_tracks by_rank;
} fd_group;

static int by_rank(const void *left, const void *right) {
    const int64_t a = (*(fd_track *const *)left)->process->rank;
    const int64_t b = (*(fd_track *const *)right)->process->rank;
    return (a > b) - (a < b);
}

/* A member whose trace is missing is NULL in the group's order. */
static fd_group read_group(fd_cohort *cohort, const char *ranks) {
    fd_group group = {{0}, {0}};
    for (char *end = NULL; *ranks; ranks = end + (*end == ',')) {
        const int64_t rank = strtoll(ranks, &end, 10);
        if (end == ranks) {
            break;
        }
        fd_track *track = fd_find_rank(&cohort->tracks, rank);
        FD_PUSH(cohort->arena, group.in_group_order, track);
        if (track) {
            FD_PUSH(cohort->arena, group.by_rank, track);
        }
    }
    if (group.by_rank.count) {
        qsort((void *)group.by_rank.items, group.by_rank.count, sizeof(fd_track *), by_rank);
    }
    return group;
}

/* NULL unless the trace lists the members. A name that was used for several groups lists none. */
static const char *listed_ranks(const fd_process *process, const char *name) {
    static const char prefix[] = "group.";
    const char *ranks = NULL;
    for (const fd_fact *fact = process->facts.items;
         fact < process->facts.items + process->facts.count; fact++) {
        if (strncmp(fact->key, prefix, sizeof prefix - 1) == 0 &&
            strcmp(fact->key + sizeof prefix - 1, name) == 0) {
            if (ranks) {
                return NULL;
            }
            ranks = fact->value;
        }
    }
    return ranks;
}

static const fd_group *group_of(const fd_node *launch) {
    const fd_track *track = fd_track_of(launch);
    fd_cohort *cohort = track->cohort;
    const char *name = launch->op->collective->group;
    const uint64_t own_key = fd_mix((uintptr_t)track, (uintptr_t)name);
    uint64_t number = fd_map_get(&cohort->group_numbers, own_key);
    if (!number) {
        const char *ranks = listed_ranks(track->process, name);
        const uint64_t key = fd_hash_string(ranks ? ranks : "");
        number = fd_map_get(&cohort->group_numbers, key);
        if (!number) {
            const fd_group group = read_group(cohort, ranks ? ranks : "");
            FD_PUSH(cohort->arena, cohort->groups, fd_copy(cohort->arena, &group, sizeof group));
            number = cohort->groups.count;
            fd_map_put(cohort->arena, &cohort->group_numbers, key, number);
        }
        fd_map_put(cohort->arena, &cohort->group_numbers, own_key, number);
    }
    return cohort->groups.items[number - 1];
}

static bool has_one_source(const fd_collective *collective) {
    return collective->pattern == FD_RECEIVE || collective->pattern == FD_BROADCAST;
}

fd_tracks fd_sources_of_launch(const fd_node *launch) {
    const fd_collective *collective = launch->op->collective;
    const fd_group *group = group_of(launch);
    const fd_tracks *members = &group->in_group_order;
    if (members->count != collective->group_size || collective->group_rank >= members->count ||
        members->items[collective->group_rank] != fd_track_of(launch)) {
        return fd_track_of(launch)->cohort->tracks;
    }
    if (has_one_source(collective)) {
        const uint32_t root = (uint32_t)collective->peer;
        const size_t count = root < members->count && members->items[root];
        return (fd_tracks){count ? &members->items[root] : NULL, count, count};
    }
    return group->by_rank;
}

size_t fd_contributor_count(const fd_node *launch) {
    const fd_collective *collective = launch->op->collective;
    return has_one_source(collective) ? 1 : collective->group_size;
}

/* Equal for all the launches of one collective, and for a send and its receive. */
static uint64_t meeting_key(const fd_collective *collective) {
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

static fd_node *find_launch(const fd_node *launch, fd_track *track, size_t near) {
    const int64_t step = launch->page->number + nearby_steps[near];
    const fd_step_entry *entry = fd_track_entry(track, step);
    const bool may_launch =
        entry && (entry->summary.ending == FD_CUT || entry->summary.kinds & 1U << FD_LAUNCH);
    fd_page *page = may_launch ? fd_track_page(track, step) : NULL;
    if (!page) {
        return NULL;
    }
    if (!page->launches.capacity) {
        fd_map_reserve(&page->step.arena, &page->launches, 1);
        for (size_t i = 0; i < page->step.op_count; i++) {
            const fd_collective *collective = page->step.ops[i].collective;
            if (collective) {
                fd_map_put(&page->step.arena, &page->launches, meeting_key(collective), i + 1);
            }
        }
    }
    const fd_collective *wanted = launch->op->collective;
    const uint64_t index = fd_map_get(&page->launches, meeting_key(wanted));
    fd_node *member = index ? &page->nodes[index - 1] : NULL;
    const bool is_other_receiver = member && has_one_source(wanted) &&
                                   member->op->collective->group_rank != (uint32_t)wanted->peer;
    return is_other_receiver ? NULL : member;
}

fd_node *fd_contribution(const fd_node *launch, fd_track *track) {
    fd_node *member = NULL;
    for (size_t near = 0; near < FD_COUNT(nearby_steps) && !member; near++) {
        member = find_launch(launch, track, near);
    }
    return member;
}

fd_launches fd_contributors(fd_arena *arena, const fd_node *launch, bool *is_complete) {
    const size_t expected = fd_contributor_count(launch);
    const fd_tracks tracks = fd_sources_of_launch(launch);
    fd_launches found = {0};
    for (size_t near = 0; near < FD_COUNT(nearby_steps) && found.count < expected; near++) {
        for (size_t i = 0; i < tracks.count && found.count < expected; i++) {
            fd_node *member = find_launch(launch, tracks.items[i], near);
            if (member) {
                FD_PUSH(arena, found, member);
            }
        }
    }
    *is_complete = found.count == expected;
    return found;
}
