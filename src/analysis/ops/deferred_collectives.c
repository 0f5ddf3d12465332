#include "analysis/ops/deferred_collectives.h"

/* Its graphs are pinned, and it has its own copies of what lay in the walk's scratch memory. */
typedef struct fd_open_crossing {
    fd_crossing cross;
    fd_value *results[2];
    fd_value *parts[2];
    fd_query why;
    fd_rank_traces members;
    fd_answers so_far;
} fd_open_crossing;

static fd_value *lasting_copy(fd_arena *arena, const fd_value *value) {
    fd_value *copy = fd_copy(arena, value, sizeof *value);
    copy->access = fd_copy(arena, value->access, sizeof *value->access);
    return copy;
}

void fd_postpone(fd_walk *walk, const fd_crossing *cross) {
    fd_postponed *postponed = walk->postponed;
    fd_arena *arena = &postponed->arena;
    bool has_race = fd_blame_race(walk, cross->launches[0], cross->why);
    has_race |= fd_blame_race(walk, cross->launches[1], cross->why);
    if (has_race || fd_map_put(arena, &postponed->known, fd_question_key(cross), 1)) {
        return;
    }
    fd_open_crossing *open = FD_NEW(arena, fd_open_crossing, 1);
    open->why = *cross->why;
    open->members = fd_sources_of_launch(cross->launches[0]);
    open->cross = (fd_crossing){open->results,
                                cross->parts ? open->parts : NULL,
                                {cross->launches[0], cross->launches[1]},
                                &open->why};
    for (int side = 0; side < 2; side++) {
        open->results[side] = cross->results[side];
        open->parts[side] = cross->parts ? lasting_copy(arena, cross->parts[side]) : NULL;
        fd_pin(fd_trace_of(cross->launches[side]));
    }
    if (open->why.downstream) {
        fd_pin(fd_trace_of(open->why.downstream->node));
    }
    FD_PUSH(arena, postponed->crossings, open);
}

bool fd_is_too_wide(const fd_walk *walk, const fd_crossing *cross) {
    const fd_node *launch = cross->launches[0];
    const fd_pattern pattern = launch->op->collective->pattern;
    return walk->postponed && (pattern == FD_ELEMENTWISE || pattern == FD_EXCHANGE) &&
           fd_sources_of_launch(launch).count > walk->postponed->most_members;
}

static bool has_member(const fd_open_crossing *open, const fd_rank_trace *trace) {
    return fd_find_rank(&open->members, trace->process->rank);
}

bool fd_is_asked(const fd_postponed *postponed, size_t first, const fd_rank_trace *trace) {
    for (size_t i = first; i < postponed->crossings.count; i++) {
        if (has_member(postponed->crossings.items[i], trace)) {
            return true;
        }
    }
    return false;
}

static void ask_member(fd_walk *walk, fd_open_crossing *open, fd_rank_trace *trace) {
    const fd_crossing *cross = &open->cross;
    fd_node *const member[] = {fd_contribution(cross->launches[0], trace),
                               trace->partner ? fd_contribution(cross->launches[1], trace->partner)
                                              : NULL};
    fd_answers *said = &open->so_far;
    bool has_race = false;
    for (int side = 0; side < 2; side++) {
        said->counts[side] += member[side] != NULL;
        has_race |= member[side] && fd_blame_race(walk, member[side], cross->why);
    }
    said->has_race |= has_race;
    said->has_other_members |= member[0] && !member[1];
    if (member[0] && member[1] && !has_race) {
        said->any_differs |= fd_explain_member(walk, cross, member);
    }
}

void fd_answer_crossings(fd_walk *walk, size_t first, fd_rank_trace *trace) {
    walk->flow.arena = &walk->scratch;
    for (size_t i = first; i < walk->postponed->crossings.count; i++) {
        fd_open_crossing *open = walk->postponed->crossings.items[i];
        if (has_member(open, trace)) {
            ask_member(walk, open, trace);
            fd_walk_on(walk);
        }
    }
}

void fd_settle_crossings(fd_walk *walk) {
    const fd_postponed *postponed = walk->postponed;
    walk->flow.arena = &walk->scratch;
    for (size_t i = 0; i < postponed->crossings.count; i++) {
        const fd_open_crossing *open = postponed->crossings.items[i];
        if (!open->so_far.has_race) {
            fd_judge_collective(walk, &open->cross, &open->so_far);
        }
    }
    fd_walk_on(walk);
}
