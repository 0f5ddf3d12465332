/* Two accesses on different streams race if they share a byte, one of them writes, and no event or
 * synchronization puts the first before the second.
 *
 * A step is swept together with the one before it. Memory is cut into segments wherever an access
 * starts or ends, and each segment remembers every stream's last read and last write of it. Each
 * new access is compared with those of the other streams.
 *
 * One missing wait makes many such pairs. If stream 1 fills x and then y, and stream 2 reads x and
 * then y, one wait before the read of x would order both pairs. So at the first pair the sweep
 * supposes that the wait was there, and counts the pairs that it would have ordered as repeats. */
#include "analysis/races/stream_races.h"
#include "base/assert.h"
#include "base/hash.h"
#include "graph/dataflow.h"
#include "trace/describe.h"
#include <stdlib.h>

typedef struct fd_touch {
    fd_node *node;
    const fd_access *access; /* a wait has its launch's inputs too, which are in use until then */
    const fd_memory *memory;
    uint64_t start; /* an address, or a stand-in for one if the trace has none */
    uint64_t end;
} fd_touch;

typedef FD_VECTOR(fd_touch) fd_touches;

typedef enum fd_clash {
    FD_NO_CLASH,
    FD_SAME_MEMORY,
    FD_REUSED_MEMORY /* the earlier tensor was freed, and its bytes were given to the later one */
} fd_clash;

/* Room for fd_clash_of to work in. Start it with its arena. */
typedef struct fd_clash_room {
    fd_arena *arena;
    fd_spans spans[2];
} fd_clash_room;

static uint32_t fd_stream_of(const fd_node *node) { return node->op->site->stream; }
static bool fd_touch_writes(const fd_touch *touch) { return touch->access->use != FD_READS; }

static void add_accesses(fd_arena *arena, fd_node *node, const fd_op *op, bool reads_only,
                         fd_touches *touches) {
    for (uint32_t i = 0; op->order && i < op->access_count; i++) {
        const fd_access *access = &op->accesses[i];
        const fd_memory *memory = &op->order->memory[i];
        const fd_span hull = fd_access_hull(access);
        const uint64_t base =
            memory->address ? memory->address : access->storage << 40 | 1ULL << 63;
        const fd_touch touch = {node, access, memory, base + (uint64_t)hull.start,
                                base + (uint64_t)hull.end};
        if (memory->is_followed && touch.start < touch.end &&
            (access->use == FD_READS || (!reads_only && fd_changes_memory(op, access)))) {
            FD_PUSH(arena, *touches, touch);
        }
    }
}

static void fd_add_touches(fd_arena *arena, fd_node *node, fd_touches *touches) {
    const fd_node *launch = node->op->order && fd_kind_of(node) == FD_WAIT ? fd_linked(node) : NULL;
    if (launch) {
        add_accesses(arena, node, launch->op, true, touches);
    }
    add_accesses(arena, node, node->op, false, touches);
}

/* Memory that changes pools has been back with the driver, which waits for every stream. */
static fd_clash kinship(const fd_touch *earlier, const fd_touch *later) {
    const fd_memory *a = earlier->memory;
    const fd_memory *b = later->memory;
    if (a->born == b->born) {
        const bool is_same = a->born || earlier->access->storage == later->access->storage;
        return is_same ? FD_SAME_MEMORY : FD_NO_CLASH;
    }
    return a->born && a->born < b->born && a->pool == b->pool ? FD_REUSED_MEMORY : FD_NO_CLASH;
}

static bool share_bytes(fd_clash_room *room, const fd_touch *a, const fd_touch *b) {
    const bool is_exact[] = {fd_access_spans(room->arena, a->access, &room->spans[0]),
                             fd_access_spans(room->arena, b->access, &room->spans[1])};
    /* Two views with very many gaps may well lie in each other's. */
    if (!is_exact[0] && !is_exact[1]) {
        return a->start == b->start;
    }
    const uint64_t shift = b->memory->address - a->memory->address;
    for (size_t i = 0; i < room->spans[1].count; i++) {
        fd_span *span = &room->spans[1].items[i];
        *span = (fd_span){(int64_t)((uint64_t)span->start + shift),
                          (int64_t)((uint64_t)span->end + shift)};
    }
    return fd_spans_overlap(&room->spans[0], &room->spans[1]);
}

/* Whether they share a byte that one of them writes, whatever orders them. */
static fd_clash fd_clash_of(fd_clash_room *room, const fd_touch *earlier, const fd_touch *later) {
    if (earlier->start >= later->end || later->start >= earlier->end ||
        !(fd_touch_writes(earlier) || fd_touch_writes(later))) {
        return FD_NO_CLASH;
    }
    const fd_clash clash = kinship(earlier, later);
    return clash && share_bytes(room, earlier, later) ? clash : FD_NO_CLASH;
}

/* Finds two accesses of these ops that conflict, if it can in the same memory. */
static fd_clash fd_find_clash(fd_arena *arena, fd_node *earlier, fd_node *later,
                              fd_touch found[2]) {
    fd_touches touches[2] = {{0}, {0}};
    fd_add_touches(arena, earlier, &touches[0]);
    fd_add_touches(arena, later, &touches[1]);
    fd_clash_room room = {.arena = arena};
    fd_clash best = FD_NO_CLASH;
    /* From the end, where the writes are, since they say more than the reads of the same bytes. */
    for (size_t k = touches[1].count; k-- > 0 && best != FD_SAME_MEMORY;) {
        for (size_t i = touches[0].count; i-- > 0 && best != FD_SAME_MEMORY;) {
            const fd_clash clash = fd_clash_of(&room, &touches[0].items[i], &touches[1].items[k]);
            if (clash == FD_SAME_MEMORY || (clash && !best)) {
                best = clash;
                found[0] = touches[0].items[i];
                found[1] = touches[1].items[k];
            }
        }
    }
    return best;
}

/* The time up to which the ops of `stream` are over before this op, which has an order, starts. */
static uint64_t fd_waited_until(const fd_node *node, uint32_t stream) {
    const fd_stream_order *order = node->op->order;
    for (uint32_t i = 0; i < order->after_count; i++) {
        if (order->after[i].stream == stream) {
            return order->after[i].time;
        }
    }
    return 0;
}

/* The host's ops are over when they return. */
static bool fd_comes_before(const fd_node *earlier, const fd_node *later) {
    const uint32_t stream = fd_stream_of(earlier);
    return !stream || stream == fd_stream_of(later) ||
           fd_waited_until(later, stream) >= earlier->op->order->time;
}

/* The sweep. */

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
    const fd_finding_type type = clash == FD_REUSED_MEMORY ? FD_FREED_MEMORY_RACE : FD_STREAM_RACE;
    FD_PUSH(&state->arena, state->waits, (missing_wait){.race = {earlier, later, type}});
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

fd_race fd_stream_race_of(fd_arena *scratch, const fd_node *node) {
    fd_race race = {fd_load_node(fd_trace_of(node), node->stream_race[0]),
                    fd_load_node(fd_trace_of(node), node->stream_race[1]), FD_STREAM_RACE};
    fd_touch touches[2];
    if (race.launch && race.access &&
        fd_find_clash(scratch, race.launch, race.access, touches) == FD_REUSED_MEMORY) {
        race.type = FD_FREED_MEMORY_RACE;
    }
    return race;
}

static fd_racing_op racing_op(fd_arena *arena, const fd_node *node, bool only_reads) {
    const uint32_t stream = fd_stream_of(node);
    return (fd_racing_op){only_reads, stream,
                          fd_stream_title(arena, fd_trace_of(node)->process, stream)};
}

fd_race_details fd_stream_race_details(fd_arena *arena, const fd_race *race) {
    fd_touch touches[2];
    const bool is_known = fd_find_clash(arena, race->launch, race->access, touches);
    const uint32_t later_stream = fd_stream_of(race->access);
    return (fd_race_details){
        .earlier = racing_op(arena, race->launch, is_known && !fd_touch_writes(&touches[0])),
        .later = racing_op(arena, race->access, is_known && !fd_touch_writes(&touches[1])),
        .has_reverse_wait = later_stream && fd_waited_until(race->launch, later_stream)};
}
