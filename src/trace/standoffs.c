/* Each member of a group numbers its collectives alike, so counts say who has launched which. A
 * group is held up at the oldest one in flight that some member lacks, or has another op for. */
#include <stdlib.h>

#include "base/map.h"
#include "base/text.h"
#include "trace/format.h"
#include "trace/reader.h"
#include "trace/roll.h"

enum { UNKNOWN = -1, MOST_RANKS = 1 << 20 };

typedef struct member {
    int64_t rank;
    const fd_attendee *attendee; /* or NULL */
    int64_t launches;            /* or UNKNOWN */
} member;

typedef FD_VECTOR(member) members;

/* The attendees of one attempt. */
typedef struct party {
    fd_arena *arena;
    const fd_attendee *first;
    size_t count;
} party;

static bool is_of_group(const fd_moment *moment, const char *group) {
    return !fd_is_message(moment->collective.pattern) && fd_equal(moment->collective.group, group);
}

static int64_t launches_of(fd_arena *arena, const fd_attendee *attendee, const char *group) {
    const fd_process *process = attendee->process;
    const fd_last_position *position = attendee->position;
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
        const fd_moment *latest = &position->latest.items[i];
        if (is_of_group(latest, group) && (int64_t)latest->collective.sequence >= launches) {
            launches = (int64_t)latest->collective.sequence + 1;
        }
    }
    return launches;
}

static int by_rank(const void *key, const void *item) {
    const int64_t a = *(const int64_t *)key;
    const int64_t b = ((const fd_attendee *)item)->process->rank;
    return (a > b) - (a < b);
}

static member member_of(const party *all, int64_t rank, const char *group) {
    const fd_attendee *found = bsearch(&rank, all->first, all->count, sizeof *found, by_rank);
    return (member){rank, found, found ? launches_of(all->arena, found, group) : UNKNOWN};
}

static members members_of(const party *all, const fd_attendee *witness, const fd_moment *launch) {
    const char *group = launch->collective.group;
    const char *list =
        fd_fact_at(&witness->position->facts, fd_format(all->arena, "group.%s", group), INT64_MAX);
    const int64_t size = launch->collective.group_size;
    members found = {0};
    if (list) {
        for (const char *at = list; *at; at += strcspn(at, ","), at += *at == ',') {
            FD_PUSH(all->arena, found, member_of(all, strtoll(at, NULL, 10), group));
        }
    } else if (size == witness->process->world_size && size <= MOST_RANKS) {
        for (int64_t rank = 0; rank < size; rank++) {
            FD_PUSH(all->arena, found, member_of(all, rank, group));
        }
    } else {
        for (size_t i = 0; i < all->count; i++) {
            const member one = member_of(all, all->first[i].process->rank, group);
            if (one.launches > 0) {
                FD_PUSH(all->arena, found, one);
            }
        }
    }
    return found;
}

/* Its oldest launch in flight in the group with at least that sequence number, or NULL. */
static const fd_moment *flight_from(const member *one, const char *group, uint64_t sequence) {
    const fd_last_position *position = one->attendee ? one->attendee->position : NULL;
    for (size_t i = 0; position && i < position->in_flight.count; i++) {
        const fd_moment *launch = &position->in_flight.items[i];
        if (is_of_group(launch, group) && launch->collective.sequence >= sequence) {
            return launch;
        }
    }
    return NULL;
}

static const fd_moment *flight_at(const member *one, const char *group, uint64_t sequence) {
    const fd_moment *launch = flight_from(one, group, sequence);
    return launch && launch->collective.sequence == sequence ? launch : NULL;
}

/* A majority vote, if there is a majority. */
static const fd_moment *usual_launch(const members *group, const char *name, uint64_t sequence) {
    const fd_moment *usual = NULL;
    int64_t lead = 0;
    for (size_t i = 0; i < group->count; i++) {
        const fd_moment *launch = flight_at(&group->items[i], name, sequence);
        if (launch) {
            usual = lead ? usual : launch;
            lead += fd_equal(launch->site.name, usual->site.name) ? 1 : -1;
        }
    }
    return usual;
}

static fd_standoff take_sides(fd_arena *arena, const members *group, const fd_moment *usual) {
    const fd_collective *collective = &usual->collective;
    fd_standoff sides = {.launch = usual};
    for (const member *one = group->items; one < group->items + group->count; one++) {
        const fd_moment *launch = flight_at(one, collective->group, collective->sequence);
        fd_rank_list *side = &sides.launched;
        if (launch && !fd_equal(launch->site.name, usual->site.name)) {
            side = &sides.otherwise;
            sides.rival = sides.rival ? sides.rival : launch;
        } else if (!launch && one->launches <= (int64_t)collective->sequence) {
            /* Others have ended the collectives before it, so a lower count cannot be right. */
            side = one->launches < (int64_t)collective->sequence ? &sides.unknown : &sides.absent;
        }
        FD_PUSH(arena, *side, one->rank);
    }
    return sides;
}

static uint64_t next_in_flight(const members *group, const char *name, uint64_t from) {
    uint64_t next = UINT64_MAX;
    for (size_t i = 0; i < group->count; i++) {
        const fd_moment *launch = flight_from(&group->items[i], name, from);
        next = launch && launch->collective.sequence < next ? launch->collective.sequence : next;
    }
    return next;
}

static void examine(const party *all, const fd_attendee *witness, const fd_moment *launch,
                    fd_standoffs *found) {
    const char *name = launch->collective.group;
    const members group = members_of(all, witness, launch);
    fd_standoff best = {0};
    for (uint64_t sequence = next_in_flight(&group, name, 0);
         sequence != UINT64_MAX && !best.absent.count && !best.rival;
         sequence = next_in_flight(&group, name, sequence + 1)) {
        const fd_standoff sides =
            take_sides(all->arena, &group, usual_launch(&group, name, sequence));
        if (sides.absent.count || sides.rival || (sides.unknown.count && !best.launch)) {
            best = sides;
        }
    }
    if (best.launch) {
        best.attempt = witness->process->attempt;
        FD_PUSH(all->arena, *found, best);
    }
}

static void examine_attempt(const party *all, fd_standoffs *found) {
    fd_map examined = {0};
    for (const fd_attendee *witness = all->first; witness < all->first + all->count; witness++) {
        for (size_t i = 0; witness->position && i < witness->position->in_flight.count; i++) {
            const fd_moment *launch = &witness->position->in_flight.items[i];
            const char *group = launch->collective.group;
            /* Groups with no name cannot be told apart. */
            if (*group && is_of_group(launch, group) &&
                !fd_map_put(all->arena, &examined, fd_hash_string(group), 1)) {
                examine(all, witness, launch, found);
            }
        }
    }
}

fd_standoffs fd_find_standoffs(fd_arena *arena, const fd_roll *roll) {
    fd_standoffs found = {0};
    for (size_t start = 0, end = 0; start < roll->count; start = end) {
        while (end < roll->count &&
               roll->items[end].process->attempt == roll->items[start].process->attempt) {
            end++;
        }
        examine_attempt(&(party){arena, &roll->items[start], end - start}, &found);
    }
    return found;
}
