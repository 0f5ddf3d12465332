/* Each member of a group numbers its collectives alike, so counts say who has launched which. A
 * group is held up at the oldest one in flight that some member lacks, or has another op for.
 * If ranks 0 and 1 have all-reduce number 7 in flight and rank 2 has launched only 0 to 6, the hang
 * is at number 7, and rank 2 is absent. */
#include <stdlib.h>

#include "base/map.h"
#include "base/text.h"
#include "trace/format.h"
#include "trace/rank_status.h"
#include "trace/reader.h"

enum { UNKNOWN = -1, MOST_RANKS = 1 << 20 };

typedef struct member {
    int64_t rank;
    const fd_rank_status *rank_status; /* or NULL */
    int64_t launches;                  /* or UNKNOWN */
} member;

typedef FD_VECTOR(member) members;

/* The ranks of one attempt. */
typedef struct attempt_ranks {
    fd_arena *arena;
    const fd_rank_status *first;
    size_t count;
} attempt_ranks;

static bool is_of_group(const fd_position_op *position_op, const char *group) {
    return !fd_is_message(position_op->collective.pattern) &&
           fd_equal(position_op->collective.group, group);
}

static int64_t launches_of(fd_arena *arena, const fd_rank_status *rank_status, const char *group) {
    const fd_process *process = rank_status->process;
    const fd_last_position *position = rank_status->position;
    if (process->fate == FD_FINISHED) {
        const char *count =
            fd_fact_at(&process->facts, fd_format(arena, FD_LAUNCHES_KEY "%s", group), INT64_MAX);
        const bool went_on = fd_fact_at(&process->facts, "record.reached_end", INT64_MAX);
        return went_on ? UNKNOWN : count ? strtoll(count, NULL, 10) : 0;
    }
    /* A launch that blocks, as NCCL's first does, is not counted yet and may be of any group. */
    if (!position || !position->op ||
        (position->op->is_running && position->op->site.kind == FD_LAUNCH)) {
        return UNKNOWN;
    }
    int64_t launches = 0;
    for (size_t i = 0; i < position->latest.count; i++) {
        const fd_position_op *latest = &position->latest.items[i];
        if (is_of_group(latest, group) && (int64_t)latest->collective.sequence >= launches) {
            launches = (int64_t)latest->collective.sequence + 1;
        }
    }
    return launches;
}

static int by_rank(const void *key, const void *item) {
    const int64_t a = *(const int64_t *)key;
    const int64_t b = ((const fd_rank_status *)item)->process->rank;
    return (a > b) - (a < b);
}

static member member_of(const attempt_ranks *ranks, int64_t rank, const char *group) {
    const fd_rank_status *found =
        bsearch(&rank, ranks->first, ranks->count, sizeof *found, by_rank);
    return (member){rank, found, found ? launches_of(ranks->arena, found, group) : UNKNOWN};
}

static members members_of(const attempt_ranks *ranks, const fd_rank_status *launcher,
                          const fd_position_op *launch) {
    const char *group = launch->collective.group;
    const char *list = fd_fact_at(&launcher->position->facts,
                                  fd_format(ranks->arena, "group.%s", group), INT64_MAX);
    const int64_t size = launch->collective.group_size;
    members found = {0};
    if (list) {
        for (const char *at = list; *at; at += strcspn(at, ","), at += *at == ',') {
            FD_PUSH(ranks->arena, found, member_of(ranks, strtoll(at, NULL, 10), group));
        }
    } else if (size == launcher->process->world_size && size <= MOST_RANKS) {
        for (int64_t rank = 0; rank < size; rank++) {
            FD_PUSH(ranks->arena, found, member_of(ranks, rank, group));
        }
    } else {
        for (size_t i = 0; i < ranks->count; i++) {
            const member group_member = member_of(ranks, ranks->first[i].process->rank, group);
            if (group_member.launches > 0) {
                FD_PUSH(ranks->arena, found, group_member);
            }
        }
    }
    return found;
}

/* Its oldest launch in flight in the group with at least that sequence number, or NULL. */
static const fd_position_op *launch_from(const member *group_member, const char *group,
                                         uint64_t sequence) {
    const fd_last_position *position =
        group_member->rank_status ? group_member->rank_status->position : NULL;
    for (size_t i = 0; position && i < position->in_flight.count; i++) {
        const fd_position_op *launch = &position->in_flight.items[i];
        if (is_of_group(launch, group) && launch->collective.sequence >= sequence) {
            return launch;
        }
    }
    return NULL;
}

static const fd_position_op *launch_at(const member *group_member, const char *group,
                                       uint64_t sequence) {
    const fd_position_op *launch = launch_from(group_member, group, sequence);
    return launch && launch->collective.sequence == sequence ? launch : NULL;
}

/* A majority vote, if there is a majority. */
static const fd_position_op *usual_launch(const members *group, const char *name,
                                          uint64_t sequence) {
    const fd_position_op *usual = NULL;
    int64_t lead = 0;
    for (size_t i = 0; i < group->count; i++) {
        const fd_position_op *launch = launch_at(&group->items[i], name, sequence);
        if (launch) {
            usual = lead ? usual : launch;
            lead += fd_equal(launch->site.name, usual->site.name) ? 1 : -1;
        }
    }
    return usual;
}

static fd_hang classify_ranks(fd_arena *arena, const members *group, const fd_position_op *usual) {
    const fd_collective *collective = &usual->collective;
    fd_hang hang = {.launch = usual};
    for (const member *group_member = group->items; group_member < group->items + group->count;
         group_member++) {
        const fd_position_op *launch =
            launch_at(group_member, collective->group, collective->sequence);
        fd_rank_list *side = &hang.launched;
        if (launch && !fd_equal(launch->site.name, usual->site.name)) {
            side = &hang.otherwise;
            hang.other_launch = hang.other_launch ? hang.other_launch : launch;
        } else if (!launch && group_member->launches <= (int64_t)collective->sequence) {
            /* Others have ended the collectives before it, so a lower count cannot be right. */
            side = group_member->launches < (int64_t)collective->sequence ? &hang.unknown
                                                                          : &hang.absent;
        }
        FD_PUSH(arena, *side, group_member->rank);
    }
    return hang;
}

static uint64_t next_in_flight(const members *group, const char *name, uint64_t from) {
    uint64_t next = UINT64_MAX;
    for (size_t i = 0; i < group->count; i++) {
        const fd_position_op *launch = launch_from(&group->items[i], name, from);
        next = launch && launch->collective.sequence < next ? launch->collective.sequence : next;
    }
    return next;
}

static void examine_group(const attempt_ranks *ranks, const fd_rank_status *launcher,
                          const fd_position_op *launch, fd_hangs *found) {
    const char *name = launch->collective.group;
    const members group = members_of(ranks, launcher, launch);
    fd_hang best = {0};
    for (uint64_t sequence = next_in_flight(&group, name, 0);
         sequence != UINT64_MAX && !best.absent.count && !best.other_launch;
         sequence = next_in_flight(&group, name, sequence + 1)) {
        const fd_hang hang =
            classify_ranks(ranks->arena, &group, usual_launch(&group, name, sequence));
        if (hang.absent.count || hang.other_launch || (hang.unknown.count && !best.launch)) {
            best = hang;
        }
    }
    if (best.launch) {
        best.attempt = launcher->process->attempt;
        FD_PUSH(ranks->arena, *found, best);
    }
}

static void examine_attempt(const attempt_ranks *ranks, fd_hangs *found) {
    fd_map examined = {0};
    for (const fd_rank_status *launcher = ranks->first; launcher < ranks->first + ranks->count;
         launcher++) {
        for (size_t i = 0; launcher->position && i < launcher->position->in_flight.count; i++) {
            const fd_position_op *launch = &launcher->position->in_flight.items[i];
            const char *group = launch->collective.group;
            /* Groups with no name cannot be told apart. */
            if (*group && is_of_group(launch, group) &&
                !fd_map_put(ranks->arena, &examined, fd_hash_string(group), 1)) {
                examine_group(ranks, launcher, launch, found);
            }
        }
    }
}

fd_hangs fd_find_hangs(fd_arena *arena, const fd_rank_statuses *statuses) {
    fd_hangs found = {0};
    for (size_t start = 0, end = 0; start < statuses->count; start = end) {
        while (end < statuses->count &&
               statuses->items[end].process->attempt == statuses->items[start].process->attempt) {
            end++;
        }
        examine_attempt(&(attempt_ranks){arena, &statuses->items[start], end - start}, &found);
    }
    return found;
}
