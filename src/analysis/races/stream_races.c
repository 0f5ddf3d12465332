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

/* An access to memory that streams share. */
typedef struct mem_access {
    fd_node *node;
    const fd_access *access; /* a wait has its launch's inputs too, which are in use until then */
    const fd_memory *memory;
    uint64_t start; /* an address, or a stand-in for one if the trace has none */
    uint64_t end;
} mem_access;

typedef FD_VECTOR(mem_access) mem_accesses;

typedef enum conflict_kind {
    NO_CONFLICT,
    SAME_MEMORY,
    REUSED_MEMORY /* the earlier tensor was freed, and its bytes were given to the later one */
} conflict_kind;

/* Buffers that conflict_between reuses. Start it with its arena. */
typedef struct span_buffers {
    fd_arena *arena;
    fd_spans spans[2];
} span_buffers;

static uint32_t stream_of(const fd_node *node) { return node->op->site->stream; }
static bool is_write(const mem_access *use) { return use->access->use != FD_READS; }

static void add_accesses(fd_arena *arena, fd_node *node, const fd_op *op, bool reads_only,
                         mem_accesses *uses) {
    for (uint32_t i = 0; op->extras->order && i < op->access_count; i++) {
        const fd_access *access = &op->accesses[i];
        const fd_memory *memory = &op->extras->order->memory[i];
        const fd_span hull = fd_access_hull(access);
        const uint64_t base =
            memory->address ? memory->address : access->storage << 40 | 1ULL << 63;
        const mem_access use = {node, access, memory, base + (uint64_t)hull.start,
                                base + (uint64_t)hull.end};
        if (memory->is_followed && use.start < use.end &&
            (access->use == FD_READS || (!reads_only && fd_changes_memory(op, access)))) {
            FD_PUSH(arena, *uses, use);
        }
    }
}

static void add_node_accesses(fd_arena *arena, fd_node *node, mem_accesses *uses) {
    const fd_node *launch =
        node->op->extras->order && fd_kind_of(node) == FD_WAIT ? fd_linked(node) : NULL;
    if (launch) {
        add_accesses(arena, node, launch->op, true, uses);
    }
    add_accesses(arena, node, node->op, false, uses);
}

/* Whether two accesses to the same addresses are of one allocation, or the later one reuses the
 * earlier one's memory. Memory that changes pools has been back with the driver, which waits for
 * every stream. */
static conflict_kind allocation_conflict(const mem_access *earlier, const mem_access *later) {
    const fd_memory *a = earlier->memory;
    const fd_memory *b = later->memory;
    if (a->born == b->born) {
        const bool is_same = a->born || earlier->access->storage == later->access->storage;
        return is_same ? SAME_MEMORY : NO_CONFLICT;
    }
    return a->born && a->born < b->born && a->pool == b->pool ? REUSED_MEMORY : NO_CONFLICT;
}

static bool share_bytes(span_buffers *buffers, const mem_access *a, const mem_access *b) {
    const bool is_exact[] = {fd_access_spans(buffers->arena, a->access, &buffers->spans[0]),
                             fd_access_spans(buffers->arena, b->access, &buffers->spans[1])};
    /* Views with too many gaps to list are known only by their hulls. Two of them may interleave
     * and share nothing, so they conflict only if they start at the same byte. */
    if (!is_exact[0] && !is_exact[1]) {
        return a->start == b->start;
    }
    const uint64_t shift = b->memory->address - a->memory->address;
    for (size_t i = 0; i < buffers->spans[1].count; i++) {
        fd_span *span = &buffers->spans[1].items[i];
        *span = (fd_span){(int64_t)((uint64_t)span->start + shift),
                          (int64_t)((uint64_t)span->end + shift)};
    }
    return fd_spans_overlap(&buffers->spans[0], &buffers->spans[1]);
}

/* Whether they share a byte that one of them writes, whatever orders them. */
static conflict_kind conflict_between(span_buffers *buffers, const mem_access *earlier,
                                      const mem_access *later) {
    if (earlier->start >= later->end || later->start >= earlier->end ||
        !(is_write(earlier) || is_write(later))) {
        return NO_CONFLICT;
    }
    const conflict_kind conflict = allocation_conflict(earlier, later);
    return conflict && share_bytes(buffers, earlier, later) ? conflict : NO_CONFLICT;
}

/* Finds two accesses of these ops that conflict, if it can in the same memory. */
static conflict_kind find_conflict(fd_arena *arena, fd_node *earlier, fd_node *later,
                                   mem_access found[2]) {
    mem_accesses uses[2] = {{0}, {0}};
    add_node_accesses(arena, earlier, &uses[0]);
    add_node_accesses(arena, later, &uses[1]);
    span_buffers buffers = {.arena = arena};
    conflict_kind best = NO_CONFLICT;
    /* From the end, where the writes are, since they say more than the reads of the same bytes. */
    for (size_t k = uses[1].count; k-- > 0 && best != SAME_MEMORY;) {
        for (size_t i = uses[0].count; i-- > 0 && best != SAME_MEMORY;) {
            const conflict_kind conflict =
                conflict_between(&buffers, &uses[0].items[i], &uses[1].items[k]);
            if (conflict == SAME_MEMORY || (conflict && !best)) {
                best = conflict;
                found[0] = uses[0].items[i];
                found[1] = uses[1].items[k];
            }
        }
    }
    return best;
}

/* The time up to which the ops of `stream` are over before this op, which has an order, starts. */
static uint64_t waited_until(const fd_node *node, uint32_t stream) {
    const fd_stream_order *order = node->op->extras->order;
    for (uint32_t i = 0; i < order->after_count; i++) {
        if (order->after[i].stream == stream) {
            return order->after[i].time;
        }
    }
    return 0;
}

/* The host's ops are over when they return. */
static bool happens_before(const fd_node *earlier, const fd_node *later) {
    const uint32_t stream = stream_of(earlier);
    return !stream || stream == stream_of(later) ||
           waited_until(later, stream) >= earlier->op->extras->order->time;
}

/* The sweep. */

/* Both bound the time that one access takes. */
enum { MOST_EARLIER_RACERS = 4096, MOST_HOLDS_SOUGHT = 64 };

/* What one stream last did to one segment. */
typedef struct segment_state {
    struct segment_state *next;
    uint32_t stream;
    const mem_access *last[2]; /* its read, and its write */
} segment_state;

/* There is one for each access. */
typedef struct access_links {
    const mem_access *previous;      /* on its stream */
    const mem_access *previous_hold; /* of its allocation */
    const mem_access *last_compared;
} access_links;

typedef struct missing_wait {
    fd_race race;
    const fd_node *last_counted;
    uint64_t count; /* the step's ops that it would have made safe */
} missing_wait;

/* An op whose result a missing wait may have changed. */
typedef struct racing_node {
    fd_node *node;
    size_t wait;
} racing_node;

typedef struct sweep {
    fd_arena arena;
    fd_step_graph *graphs[2];
    fd_race_found *found;
    void *context;
    mem_accesses uses;
    access_links *links;
    FD_VECTOR(uint64_t) bounds;
    segment_state **segments;
    fd_map
        holds; /* by allocation; the last access that holds it, as record_stream() does; from 1 */
    fd_map supposed; /* by pair of streams; the last missing wait, from 1 */
    FD_VECTOR(missing_wait) waits;
    FD_VECTOR(racing_node) racing_nodes;
    span_buffers buffers;
} sweep;

static access_links *links_of(const sweep *state, const mem_access *use) {
    return &state->links[use - state->uses.items];
}

static int compare_bounds(const void *a, const void *b) {
    const uint64_t x = *(const uint64_t *)a;
    const uint64_t y = *(const uint64_t *)b;
    return (x > y) - (x < y);
}

static void make_segments(sweep *state) {
    for (size_t i = 0; i < state->uses.count; i++) {
        FD_PUSH(&state->arena, state->bounds, state->uses.items[i].start);
        FD_PUSH(&state->arena, state->bounds, state->uses.items[i].end);
    }
    uint64_t *bounds = state->bounds.items;
    qsort(bounds, state->bounds.count, sizeof *bounds, compare_bounds);
    size_t kept = 1;
    for (size_t i = 1; i < state->bounds.count; i++) {
        if (bounds[i] != bounds[kept - 1]) {
            bounds[kept++] = bounds[i];
        }
    }
    state->bounds.count = kept;
    state->segments = FD_NEW(&state->arena, segment_state *, kept);
}

static const mem_access *last_hold(const sweep *state, const mem_access *use) {
    const uint64_t number = fd_map_get(&state->holds, use->memory->born);
    return number ? &state->uses.items[number - 1] : NULL;
}

static const fd_collective *collective_of(const fd_node *node) {
    const fd_node *launch = fd_kind_of(node) == FD_WAIT ? fd_linked(node) : node;
    return launch ? launch->op->extras->collective : NULL;
}

/* Whether the allocator waited for this access before it gave the memory away. PyTorch has it do so
 * for the tensors of sends and receives, out of our sight. */
static bool was_held(const sweep *state, const mem_access *use) {
    const mem_access *hold = last_hold(state, use);
    for (int count = 0; hold && count < MOST_HOLDS_SOUGHT; count++) {
        if (happens_before(use->node, hold->node)) {
            return true;
        }
        hold = links_of(state, hold)->previous_hold;
    }
    const fd_collective *collective = collective_of(use->node);
    return hold ||
           (collective && (collective->pattern == FD_SEND || collective->pattern == FD_RECEIVE));
}

/* NCCL runs a group's collectives one after another, whichever streams they come from. */
static bool queue_in_one_group(const fd_node *earlier, const fd_node *later) {
    const fd_collective *a = collective_of(earlier);
    const fd_collective *b = later->op->extras->collective;
    return a && b && a->group == b->group;
}

/* An op that races with a collective in flight is reported as that. */
static conflict_kind race_between(sweep *state, const mem_access *earlier,
                                  const mem_access *later) {
    if (happens_before(earlier->node, later->node) ||
        fd_race_marks_of(earlier->node).raced_launch ||
        fd_race_marks_of(later->node).raced_launch) {
        return NO_CONFLICT;
    }
    const conflict_kind conflict = conflict_between(&state->buffers, earlier, later);
    const bool is_safe = !conflict || queue_in_one_group(earlier->node, later->node) ||
                         (conflict == REUSED_MEMORY && was_held(state, earlier));
    return is_safe ? NO_CONFLICT : conflict;
}

/* The index of the supposed wait that would order the two ops, which is added if there is none. */
static size_t wait_that_orders(sweep *state, fd_node *earlier, fd_node *later,
                               conflict_kind conflict) {
    const uint64_t streams = fd_mix(stream_of(earlier), stream_of(later));
    const uint64_t known = fd_map_get(&state->supposed, streams);
    if (known && earlier->op->serial < state->waits.items[known - 1].race.later->op->serial) {
        return known - 1;
    }
    const fd_finding_type type = conflict == REUSED_MEMORY ? FD_FREED_MEMORY_RACE : FD_STREAM_RACE;
    FD_PUSH(&state->arena, state->waits, (missing_wait){.race = {earlier, later, type}});
    fd_map_put(&state->arena, &state->supposed, streams, state->waits.count);
    return state->waits.count - 1;
}

/* Any of the stream's unfinished ops on those bytes may be the one that is harmed. */
static void add_earlier_racers(sweep *state, const mem_access *earlier, const mem_access *later,
                               size_t wait) {
    for (int count = 0;
         earlier && count < MOST_EARLIER_RACERS && !happens_before(earlier->node, later->node);
         count++) {
        access_links *seen = links_of(state, earlier);
        if (!count || (seen->last_compared != later && race_between(state, earlier, later))) {
            FD_PUSH(&state->arena, state->racing_nodes, (racing_node){earlier->node, wait});
            seen->last_compared = later;
        }
        earlier = seen->previous;
    }
}

static void compare(sweep *state, const mem_access *earlier, const mem_access *later) {
    if (!earlier || links_of(state, earlier)->last_compared == later) {
        return;
    }
    links_of(state, earlier)->last_compared = later;
    const conflict_kind conflict = race_between(state, earlier, later);
    if (!conflict) {
        return;
    }
    const size_t index = wait_that_orders(state, earlier->node, later->node, conflict);
    missing_wait *wait = &state->waits.items[index];
    if (later->node->graph == state->graphs[1]) {
        wait->count += wait->last_counted != later->node;
        wait->last_counted = later->node;
        FD_PUSH(&state->arena, state->racing_nodes, (racing_node){later->node, index});
        add_earlier_racers(state, earlier, later, index);
    }
}

/* Compares the access with the other streams' last ones, and records it. A wait is only recorded,
 * to show how long its collective lasts: its launch has been compared already. */
static void visit_segment(sweep *state, segment_state **segment, const mem_access *use) {
    const uint32_t stream = stream_of(use->node);
    const bool writes = is_write(use);
    segment_state *own = NULL;
    for (segment_state *entry = *segment; entry; entry = entry->next) {
        if (entry->stream == stream) {
            own = entry;
        } else if (fd_kind_of(use->node) != FD_WAIT) {
            compare(state, entry->last[1], use);
            compare(state, writes ? entry->last[0] : NULL, use);
        }
    }
    if (!own) {
        own = FD_NEW(&state->arena, segment_state, 1);
        *own = (segment_state){.next = *segment, .stream = stream};
        *segment = own;
    }
    own->last[writes] = use;
}

static void visit(sweep *state, const mem_access *use, const mem_access **last_on_stream) {
    access_links *own = links_of(state, use);
    if (use->memory->is_held) {
        own->previous_hold = last_hold(state, use);
        fd_map_put(&state->arena, &state->holds, use->memory->born,
                   (uint64_t)(use - state->uses.items) + 1);
    }
    if (fd_kind_of(use->node) == FD_VIEW) {
        return;
    }
    own->previous = *last_on_stream;
    *last_on_stream = use;
    const uint64_t *bounds = state->bounds.items;
    const uint64_t *bound =
        bsearch(&use->start, bounds, state->bounds.count, sizeof *bounds, compare_bounds);
    for (; bound && *bound < use->end; bound++) {
        visit_segment(state, &state->segments[bound - bounds], use);
    }
}

/* Marks the ops that are in a race, and reports each missing wait. */
static void mark_and_report(const sweep *state) {
    for (size_t i = 0; i < state->racing_nodes.count; i++) {
        uint64_t *serials = fd_edit_race_marks(state->racing_nodes.items[i].node)->stream_race;
        const fd_race *race = &state->waits.items[state->racing_nodes.items[i].wait].race;
        if (!serials[0]) {
            serials[0] = race->earlier->op->serial;
            serials[1] = race->later->op->serial;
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
            add_node_accesses(&state->arena, &state->graphs[k]->nodes[i], &state->uses);
        }
    }
    if (!state->uses.count) {
        return FD_OK;
    }
    make_segments(state);
    state->links = FD_NEW(&state->arena, access_links, state->uses.count);
    const mem_access *last_on_stream[FD_MOST_STREAMS] = {0};
    for (size_t i = 0; i < state->uses.count; i++) {
        const mem_access *use = &state->uses.items[i];
        visit(state, use, &last_on_stream[stream_of(use->node)]);
    }
    mark_and_report(state);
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
    sweep state = {.arena.spill = trace->run_view->arena->spill,
                   .graphs = {fd_load_step(trace, step - 1), fd_load_step(trace, step)},
                   .found = found,
                   .context = context};
    state.buffers.arena = &state.arena;
    const fd_status status = fd_catch_oom(run_sweep, &state, NULL);
    fd_arena_free(&state.arena);
    if (status != FD_OK) {
        fd_throw_oom();
    }
}

fd_race fd_stream_race_of(fd_arena *scratch, const fd_node *node) {
    const fd_race_marks marks = fd_race_marks_of(node);
    fd_race race = {fd_load_node(fd_trace_of(node), marks.stream_race[0]),
                    fd_load_node(fd_trace_of(node), marks.stream_race[1]), FD_STREAM_RACE};
    mem_access uses[2];
    if (race.earlier && race.later &&
        find_conflict(scratch, race.earlier, race.later, uses) == REUSED_MEMORY) {
        race.type = FD_FREED_MEMORY_RACE;
    }
    return race;
}

static fd_racing_op racing_op(fd_arena *arena, const fd_node *node, bool only_reads) {
    const uint32_t stream = stream_of(node);
    return (fd_racing_op){only_reads, stream,
                          fd_stream_title(arena, fd_trace_of(node)->process, stream)};
}

fd_race_details fd_stream_race_details(fd_arena *arena, const fd_race *race) {
    mem_access uses[2];
    const bool is_known = find_conflict(arena, race->earlier, race->later, uses);
    const uint32_t later_stream = stream_of(race->later);
    return (fd_race_details){
        .earlier = racing_op(arena, race->earlier, is_known && !is_write(&uses[0])),
        .later = racing_op(arena, race->later, is_known && !is_write(&uses[1])),
        .has_reverse_wait = later_stream && waited_until(race->earlier, later_stream)};
}
