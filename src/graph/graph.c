/* Loads a step on demand, and indexes it: each op becomes a node, each access a value, and each
 * value points to the previous write to its storage. That chain is all that dataflow.c needs. */
#include "graph/graph.h"

#include "base/assert.h"
#include "graph/early_load.h"
#include "trace/reader.h"
#include "trace/segments.h"

/* Equal steps are never loaded. Checking all their checksums would read the whole of a long run. */
enum { VERIFIED_BYTES = 64 << 20 };
/* A spare graph that lies in files is not in the way of a step that is so much smaller. */
enum { SMALL_STEP_DIVISOR = 8, MOST_SPARE_USES = 4 };

fd_rank_trace *fd_new_trace(fd_run_view *run_view, const fd_process *process) {
    fd_rank_trace *trace = FD_NEW(run_view->arena, fd_rank_trace, 1);
    trace->run_view = run_view;
    trace->process = process;
    trace->cache_slots = FD_NEW(run_view->arena, fd_cache_slot, process->steps.count);
    return trace;
}

void fd_run_view_open(fd_run_view *run_view, const fd_run *run, int64_t attempt) {
    for (size_t i = 0; i < run->processes.count; i++) {
        if (run->processes.items[i]->attempt == attempt) {
            FD_PUSH(run_view->arena, run_view->traces,
                    fd_new_trace(run_view, run->processes.items[i]));
        }
    }
}

bool fd_pair_ranks(fd_rank_trace *a, fd_rank_trace *b) {
    FD_ASSERT(a != b);
    if (!a->partner && !b->partner) {
        a->partner = b;
        b->partner = a;
    }
    return a->partner == b;
}

fd_rank_trace *fd_find_rank(const fd_rank_traces *traces, int64_t rank) {
    size_t low = 0;
    for (size_t high = traces->count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (traces->items[middle]->process->rank < rank) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    fd_rank_trace *trace = low < traces->count ? traces->items[low] : NULL;
    return trace && trace->process->rank == rank ? trace : NULL;
}

static void set_pinned(fd_rank_trace *trace, bool is_pinned) {
    trace->is_pinned = is_pinned;
    if (trace->partner) {
        trace->partner->is_pinned = is_pinned;
    }
}

void fd_pin(fd_rank_trace *trace) { set_pinned(trace, true); }

void fd_unpin_all(fd_run_view *run_view) {
    for (size_t i = 0; i < run_view->traces.count; i++) {
        set_pinned(run_view->traces.items[i], false);
    }
}

static void number_siblings(fd_value *values, uint32_t count) {
    for (uint32_t start = 0, end = 0; start < count; start = end) {
        while (end < count && values[end].access->slot == values[start].access->slot &&
               values[end].access->use == values[start].access->use) {
            end++;
        }
        for (uint32_t i = start; i < end; i++) {
            values[i].position = i - start;
            values[i].siblings = end - start;
        }
    }
}

/* NULL if the storage is not among the latest. */
static uint32_t *last_new_write(const fd_step_graph *graph, uint64_t storage) {
    const uint64_t age = graph->step.highest_storage - storage;
    return age < graph->step.write_count ? &graph->last_new_writes[age] : NULL;
}

fd_value *fd_last_write(const fd_step_graph *graph, uint64_t storage) {
    const uint32_t *last = last_new_write(graph, storage);
    const uint64_t number = last ? *last : fd_map_get(&graph->last_old_writes, storage);
    return number ? &graph->values[number - 1] : NULL;
}

/* Makes the graph's latest value the last write to its storage, and returns the one that was. */
static fd_value *add_write(fd_step_graph *graph, uint64_t storage) {
    uint32_t *last = last_new_write(graph, storage);
    const uint64_t number =
        last ? *last
             : fd_map_put(&graph->step.arena, &graph->last_old_writes, storage, graph->value_count);
    if (last) {
        *last = (uint32_t)graph->value_count;
    }
    return number ? &graph->values[number - 1] : NULL;
}

__attribute__((flatten)) static void index_graph(fd_step_graph *graph) {
    fd_arena *arena = &graph->step.arena;
    if (graph->step.access_count >= UINT32_MAX) {
        fd_throw_oom();
    }
    graph->last_new_writes = FD_NEW(arena, uint32_t, graph->step.write_count);
    if (!graph->nodes) {
        graph->nodes = fd_take_room(arena, graph->step.op_count, sizeof(fd_node));
        graph->values = fd_take_room(arena, graph->step.access_count, sizeof(fd_value));
    }
    for (size_t i = 0; i < graph->step.op_count; i++) {
        const fd_op *op = &graph->step.ops[i];
        fd_node *node = &graph->nodes[i];
        *node = (fd_node){.op = op, .graph = graph, .values = graph->values + graph->value_count};
        for (uint32_t a = 0; a < op->access_count; a++) {
            const fd_access *access = &op->accesses[a];
            fd_value *value = &graph->values[graph->value_count++];
            *value = (fd_value){.access = access,
                                .node = node,
                                .previous_write = access->use == FD_WRITES && access->storage
                                                      ? add_write(graph, access->storage)
                                                      : fd_last_write(graph, access->storage)};
            if (op->site->kind == FD_MARK || op->site->role == FD_READ_OUT) {
                FD_PUSH(arena, graph->marked[op->site->role], value);
            }
        }
        number_siblings(node->values, op->access_count);
        if (op->extras->collective) {
            FD_PUSH(arena, graph->launch_nodes, node);
        }
    }
}

typedef struct load_request {
    fd_rank_trace *trace;
    const fd_step_entry *entry;
    fd_unpacked_parts *known;
    fd_step_graph *graph;
} load_request;

static fd_step_graph empty_graph(fd_rank_trace *trace, const fd_step_entry *entry, fd_step step) {
    return (fd_step_graph){.step = step,
                           .trace = trace,
                           .entry = entry,
                           .cache_slot = fd_cache_slot_of(trace, entry),
                           .number = entry->number + trace->run_view->shift};
}

/* The graph lives in its own arena. */
static fd_status read_graph(void *context, fd_error *error) {
    load_request *request = context;
    fd_rank_trace *trace = request->trace;
    fd_arena arena = {.spill = trace->process->run->spill};
    fd_step_graph *graph = request->graph = FD_NEW(&arena, fd_step_graph, 1);
    *graph = empty_graph(trace, request->entry, (fd_step){.arena = arena});
    FD_TRY(
        fd_step_load_beside(trace->process, request->entry, &graph->step, request->known, error));
    index_graph(graph);
    return FD_OK;
}

void fd_free_graph(fd_step_graph *graph) {
    fd_arena arena = graph ? graph->step.arena : (fd_arena){0};
    fd_arena_free(&arena);
}

fd_status fd_read_graph(fd_rank_trace *trace, const fd_step_entry *entry, fd_unpacked_parts *known,
                        fd_step_graph **out, fd_error *error) {
    load_request request = {.trace = trace, .entry = entry, .known = known};
    const fd_status status = fd_catch_oom(read_graph, &request, error);
    *out = status == FD_OK ? request.graph : NULL;
    fd_free_graph(*out ? NULL : request.graph);
    return status;
}

/* Of what the graph had, only the decoded ops and the memory are kept. */
static void load_from_spare(fd_rank_trace *trace, fd_step_graph *graph) {
    fd_run_view *run_view = trace->run_view;
    const fd_step_graph old = *graph;
    *graph = empty_graph(trace, old.entry, old.step);
    graph->nodes = old.nodes;
    graph->values = old.values;
    graph->uses = old.uses + 1;
    index_graph(graph);
    FD_PUSH(run_view->arena, run_view->loaded, graph);
    graph->cache_slot->graph = graph;
}

void fd_use_spare(fd_rank_trace *trace, const fd_step_entry *entry) {
    fd_step_graph **spare = trace->run_view->spare;
    if (!spare || !*spare) {
        return;
    }
    if ((*spare)->entry == entry && (*spare)->uses < MOST_SPARE_USES) {
        load_from_spare(trace, *spare);
        *spare = NULL;
    } else if (!(*spare)->step.arena.is_in_files ||
               entry->op_count > (*spare)->step.op_count / SMALL_STEP_DIVISOR) {
        fd_free_graph(*spare);
        *spare = NULL;
    }
}

/* It is no damage if the flight recorder of a running job has dropped the step meanwhile. */
static void mark_unreadable(fd_rank_trace *trace, const fd_step_entry *entry,
                            const fd_error *error) {
    fd_run_view *run_view = trace->run_view;
    fd_cache_slot_of(trace, entry)->is_unreadable = true;
    if (!fd_is_dropped_now(trace->process, entry)) {
        FD_PUSH(run_view->arena, run_view->damage,
                fd_format(run_view->arena, "%s", error->message));
    }
}

static void load_now(fd_rank_trace *trace, const fd_step_entry *entry, fd_cache_slot *cache_slot) {
    fd_run_view *run_view = trace->run_view;
    FD_RESERVE(run_view->arena, run_view->loaded, run_view->loaded.count + 1);
    fd_error error;
    const fd_status status = fd_read_graph(trace, entry, NULL, &cache_slot->graph, &error);
    if (status == FD_NO_MEMORY) {
        fd_throw_oom();
    }
    if (status == FD_OK) {
        run_view->loaded.items[run_view->loaded.count++] = cache_slot->graph;
    } else {
        mark_unreadable(trace, entry, &error);
    }
}

static fd_step_graph *load(fd_rank_trace *trace, const fd_step_entry *entry) {
    fd_cache_slot *cache_slot = entry ? fd_cache_slot_of(trace, entry) : NULL;
    if (!cache_slot || cache_slot->is_unreadable || entry->is_dropped) {
        return NULL;
    }
    if (cache_slot->early_load) {
        fd_hand_over(cache_slot->early_load);
    }
    if (!cache_slot->graph) {
        fd_use_spare(trace, entry);
    }
    if (!cache_slot->graph) {
        load_now(trace, entry, cache_slot);
    }
    if (cache_slot->graph) {
        cache_slot->graph->was_used = true;
    }
    return cache_slot->graph;
}

const fd_step_entry *fd_step_entry_of(const fd_rank_trace *trace, int64_t number) {
    return trace ? fd_find_step(trace->process, number - trace->run_view->shift) : NULL;
}

fd_step_graph *fd_load_step(fd_rank_trace *trace, int64_t number) {
    return trace ? load(trace, fd_step_entry_of(trace, number)) : NULL;
}

void fd_verify_step(fd_rank_trace *trace, int64_t number) {
    const fd_step_entry *entry = fd_step_entry_of(trace, number);
    if (!entry || entry->is_dropped || trace->run_view->verified_bytes >= VERIFIED_BYTES ||
        fd_cache_slot_of(trace, entry)->graph || fd_cache_slot_of(trace, entry)->is_unreadable) {
        return;
    }
    trace->run_view->verified_bytes += entry->end - entry->start;
    fd_error error;
    if (fd_step_verify(trace->process, entry, &error) != FD_OK) {
        mark_unreadable(trace, entry, &error);
    }
}

fd_node *fd_load_node(fd_rank_trace *trace, uint64_t serial) {
    const fd_step_graph *graph = load(trace, fd_find_step_of(trace->process, serial));
    return graph ? &graph->nodes[serial - graph->entry->first_serial] : NULL;
}

fd_node *fd_previous_node(const fd_node *node) {
    const size_t index = fd_index_of(node);
    return index ? &node->graph->nodes[index - 1]
                 : fd_load_node(fd_trace_of(node), node->op->serial - 1);
}

fd_node *fd_next_node(const fd_node *node) {
    const size_t index = fd_index_of(node) + 1;
    return index < node->graph->step.op_count
               ? &node->graph->nodes[index]
               : fd_load_node(fd_trace_of(node), node->op->serial + 1);
}

fd_race_marks *fd_edit_race_marks(const fd_node *node) {
    fd_step_graph *graph = node->graph;
    if (!graph->race_marks) {
        graph->race_marks = FD_NEW(&graph->step.arena, fd_race_marks, graph->step.op_count);
    }
    return &graph->race_marks[fd_index_of(node)];
}

uint64_t fd_content_key(const fd_access *access) {
    return fd_mix(fd_mix(access->digest, access->layout->dtype),
                  (uint64_t)access->layout->elements);
}

static void index_contents(fd_step_graph *graph) {
    enum { AHEAD = 16 };
    fd_map_reserve(&graph->step.arena, &graph->contents, graph->step.write_count);
    for (size_t i = 0; i < graph->value_count; i++) {
        const fd_access *access = graph->values[i].access;
        if (i + AHEAD < graph->value_count) {
            fd_map_prefetch(&graph->contents, fd_content_key(graph->values[i + AHEAD].access));
        }
        if (fd_has_digest(access)) {
            fd_map_put(&graph->step.arena, &graph->contents, fd_content_key(access), 1);
        }
    }
}

bool fd_graph_holds(fd_step_graph *graph, const fd_access *access) {
    if (!graph->contents.capacity) {
        index_contents(graph);
    }
    return fd_has_digest(access) && fd_map_get(&graph->contents, fd_content_key(access));
}
