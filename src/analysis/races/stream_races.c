/* Two accesses on different streams race if they share a byte, one of them writes, and no event or
 * synchronization puts the first before the second.
 *
 * A step is swept together with the one before it. Memory is cut into segments wherever an access
 * starts or ends, and each segment remembers every stream's last read and last write of it. One
 * missing wait makes many such pairs. So at the first, the sweep supposes that the wait was there,
 * and counts the pairs that it would have ordered as repeats. */
#include "analysis/races/stream_races.h"

#include <stdlib.h>

#include "analysis/races/mem_access.h"
#include "base/hash.h"
#include "graph/dataflow.h"

enum { MOST_VICTIMS_SOUGHT = 4096, MOST_HOLDS_SOUGHT = 64 };

/* What one stream last did to one segment. */
typedef struct footprint {
    struct footprint *next;
    uint32_t stream;
    const fd_touch *last[2]; /* its read, and its write */
} footprint;

/* Goes with each touch. */
typedef struct trail {
    const fd_touch *previous;      /* on its stream */
    const fd_touch *previous_hold; /* of its allocation */
    const fd_touch *last_compared;
} trail;

typedef struct missing_wait {
    fd_race race;
    const fd_node *last_counted;
    uint64_t count; /* the step's ops that it would have made safe */
} missing_wait;

typedef struct suspect {
    fd_node *node;
    size_t wait;
} suspect;

typedef struct sweep {
    fd_arena arena;
    fd_step_graph *graphs[2];
    fd_race_found *found;
    void *context;
    fd_touches touches;
    trail *trails;
    FD_VECTOR(uint64_t) cuts;
    footprint **segments;
    fd_map holds;    /* by allocation; the last touch that holds it, from 1 */
    fd_map supposed; /* by pair of streams; the last missing wait, from 1 */
    FD_VECTOR(missing_wait) waits;
    FD_VECTOR(suspect) suspects;
    fd_clash_room room;
} sweep;

static trail *trail_of(const sweep *state, const fd_touch *touch) {
    return &state->trails[touch - state->touches.items];
}

static int compare_cuts(const void *a, const void *b) {
    const uint64_t x = *(const uint64_t *)a;
    const uint64_t y = *(const uint64_t *)b;
    return (x > y) - (x < y);
}

static void cut_memory(sweep *state) {
    for (size_t i = 0; i < state->touches.count; i++) {
        FD_PUSH(&state->arena, state->cuts, state->touches.items[i].start);
        FD_PUSH(&state->arena, state->cuts, state->touches.items[i].end);
    }
    uint64_t *cuts = state->cuts.items;
    qsort(cuts, state->cuts.count, sizeof *cuts, compare_cuts);
    size_t kept = 1;
    for (size_t i = 1; i < state->cuts.count; i++) {
        if (cuts[i] != cuts[kept - 1]) {
            cuts[kept++] = cuts[i];
        }
    }
    state->cuts.count = kept;
    state->segments = FD_NEW(&state->arena, footprint *, kept);
}

static const fd_touch *last_hold(const sweep *state, const fd_touch *touch) {
    const uint64_t number = fd_map_get(&state->holds, touch->memory->born);
    return number ? &state->touches.items[number - 1] : NULL;
}

static const fd_collective *collective_of(const fd_node *node) {
    const fd_node *launch = fd_kind_of(node) == FD_WAIT ? fd_linked(node) : node;
    return launch ? launch->op->collective : NULL;
}

/* Whether the allocator waited for this access before it gave the memory away. PyTorch has it do so
 * for the tensors of sends and receives, out of our sight. */
static bool was_held(const sweep *state, const fd_touch *touch) {
    const fd_touch *hold = last_hold(state, touch);
    for (int count = 0; hold && count < MOST_HOLDS_SOUGHT; count++) {
        if (fd_comes_before(touch->node, hold->node)) {
            return true;
        }
        hold = trail_of(state, hold)->previous_hold;
    }
    const fd_collective *collective = collective_of(touch->node);
    return hold ||
           (collective && (collective->pattern == FD_SEND || collective->pattern == FD_RECEIVE));
}

/* NCCL runs a group's collectives one after another, whichever streams they come from. */
static bool queue_in_one_group(const fd_node *earlier, const fd_node *later) {
    const fd_collective *a = collective_of(earlier);
    const fd_collective *b = later->op->collective;
    return a && b && a->group == b->group;
}

/* An op that races with a collective in flight is reported as that. */
static fd_clash race_between(sweep *state, const fd_touch *earlier, const fd_touch *later) {
    if (fd_comes_before(earlier->node, later->node) || earlier->node->raced_launch ||
        later->node->raced_launch) {
        return FD_NO_CLASH;
    }
    const fd_clash clash = fd_clash_of(&state->room, earlier, later);
    const bool is_safe = !clash || queue_in_one_group(earlier->node, later->node) ||
                         (clash == FD_REUSED_MEMORY && was_held(state, earlier));
    return is_safe ? FD_NO_CLASH : clash;
}

static size_t wait_that_orders(sweep *state, fd_node *earlier, fd_node *later, fd_clash clash) {
    const uint64_t streams = fd_mix(fd_stream_of(earlier), fd_stream_of(later));
    const uint64_t known = fd_map_get(&state->supposed, streams);
    if (known && earlier->op->serial < state->waits.items[known - 1].race.access->op->serial) {
        return known - 1;
    }
    const fd_race_kind kind = clash == FD_REUSED_MEMORY ? FD_AFTER_FREE : FD_BETWEEN_STREAMS;
    FD_PUSH(&state->arena, state->waits, (missing_wait){.race = {earlier, later, kind}});
    fd_map_put(&state->arena, &state->supposed, streams, state->waits.count);
    return state->waits.count - 1;
}

/* Any of the stream's unfinished ops on those bytes may be the one that is harmed. */
static void suspect_earlier_ops(sweep *state, const fd_touch *earlier, const fd_touch *later,
                                size_t wait) {
    for (int count = 0;
         earlier && count < MOST_VICTIMS_SOUGHT && !fd_comes_before(earlier->node, later->node);
         count++) {
        trail *seen = trail_of(state, earlier);
        if (!count || (seen->last_compared != later && race_between(state, earlier, later))) {
            FD_PUSH(&state->arena, state->suspects, (suspect){earlier->node, wait});
            seen->last_compared = later;
        }
        earlier = seen->previous;
    }
}

static void compare(sweep *state, const fd_touch *earlier, const fd_touch *later) {
    if (!earlier || trail_of(state, earlier)->last_compared == later) {
        return;
    }
    trail_of(state, earlier)->last_compared = later;
    const fd_clash clash = race_between(state, earlier, later);
    if (!clash) {
        return;
    }
    const size_t index = wait_that_orders(state, earlier->node, later->node, clash);
    missing_wait *wait = &state->waits.items[index];
    if (later->node->graph == state->graphs[1]) {
        wait->count += wait->last_counted != later->node;
        wait->last_counted = later->node;
        FD_PUSH(&state->arena, state->suspects, (suspect){later->node, index});
        suspect_earlier_ops(state, earlier, later, index);
    }
}

/* A wait only shows how long its collective lasts. What that races with, its launch does. */
static void visit_segment(sweep *state, footprint **segment, const fd_touch *touch) {
    const uint32_t stream = fd_stream_of(touch->node);
    const bool writes = fd_touch_writes(touch);
    footprint *own = NULL;
    for (footprint *print = *segment; print; print = print->next) {
        if (print->stream == stream) {
            own = print;
        } else if (fd_kind_of(touch->node) != FD_WAIT) {
            compare(state, print->last[1], touch);
            compare(state, writes ? print->last[0] : NULL, touch);
        }
    }
    if (!own) {
        own = FD_NEW(&state->arena, footprint, 1);
        *own = (footprint){.next = *segment, .stream = stream};
        *segment = own;
    }
    own->last[writes] = touch;
}

static void visit(sweep *state, const fd_touch *touch, const fd_touch **last_on_stream) {
    trail *own = trail_of(state, touch);
    if (touch->memory->is_held) {
        own->previous_hold = last_hold(state, touch);
        fd_map_put(&state->arena, &state->holds, touch->memory->born,
                   (uint64_t)(touch - state->touches.items) + 1);
    }
    if (fd_kind_of(touch->node) == FD_VIEW) {
        return;
    }
    own->previous = *last_on_stream;
    *last_on_stream = touch;
    const uint64_t *cuts = state->cuts.items;
    const uint64_t *cut =
        bsearch(&touch->start, cuts, state->cuts.count, sizeof *cuts, compare_cuts);
    for (; cut && *cut < touch->end; cut++) {
        visit_segment(state, &state->segments[cut - cuts], touch);
    }
}

static void conclude(const sweep *state) {
    for (size_t i = 0; i < state->suspects.count; i++) {
        fd_node *node = state->suspects.items[i].node;
        const fd_race *race = &state->waits.items[state->suspects.items[i].wait].race;
        if (!node->stream_race[0]) {
            node->stream_race[0] = race->launch->op->serial;
            node->stream_race[1] = race->access->op->serial;
        }
    }
    for (size_t i = 0; state->found && i < state->waits.count; i++) {
        if (state->waits.items[i].count) {
            state->found(state->context, &state->waits.items[i].race, state->waits.items[i].count);
        }
    }
}

static fd_status run_sweep(void *context, fd_error *error) {
    (void)error;
    sweep *state = context;
    for (size_t k = 0; k < FD_COUNT(state->graphs); k++) {
        for (size_t i = 0; state->graphs[k] && i < state->graphs[k]->step.op_count; i++) {
            fd_add_touches(&state->arena, &state->graphs[k]->nodes[i], &state->touches);
        }
    }
    if (!state->touches.count) {
        return FD_OK;
    }
    cut_memory(state);
    state->trails = FD_NEW(&state->arena, trail, state->touches.count);
    const fd_touch *last_on_stream[FD_MOST_STREAMS] = {0};
    for (size_t i = 0; i < state->touches.count; i++) {
        const fd_touch *touch = &state->touches.items[i];
        visit(state, touch, &last_on_stream[fd_stream_of(touch->node)]);
    }
    conclude(state);
    return FD_OK;
}

/* A step that was cut short has no summary to tell by. */
static uint64_t streams_in(const fd_step_entry *entry) {
    return !entry ? 0 : entry->summary.ending == FD_CUT ? UINT64_MAX : entry->summary.streams;
}

void fd_find_stream_races(fd_rank_trace *trace, int64_t step, fd_race_found *found, void *context) {
    const uint64_t own = streams_in(fd_step_entry_of(trace, step));
    const uint64_t streams = own | streams_in(fd_step_entry_of(trace, step - 1));
    if (!own || !(streams & (streams - 1))) {
        return;
    }
    sweep state = {.graphs = {fd_load_step(trace, step - 1), fd_load_step(trace, step)},
                   .found = found,
                   .context = context};
    state.room.arena = &state.arena;
    const fd_status status = fd_catch_oom(run_sweep, &state, NULL);
    fd_arena_free(&state.arena);
    if (status != FD_OK) {
        fd_throw_oom();
    }
}
