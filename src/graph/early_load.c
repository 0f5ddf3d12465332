#include "graph/early_load.h"

fd_early_load *fd_plan_early_load(fd_arena *arena, fd_rank_trace *trace, int64_t step) {
    fd_early_load planned = {.traces = {trace, trace->partner}, .lock = PTHREAD_MUTEX_INITIALIZER};
    for (int side = 0; side < 2; side++) {
        const fd_step_entry *entry = fd_step_entry_of(planned.traces[side], step);
        const fd_cache_slot *slot = entry ? fd_cache_slot_of(planned.traces[side], entry) : NULL;
        if (!slot || entry->is_dropped || slot->is_unreadable) {
            return NULL;
        }
        if (slot->early_load) {
            fd_hand_over(slot->early_load);
        }
        if (!slot->graph) {
            fd_use_spare(planned.traces[side], entry);
        }
        planned.entries[side] = entry;
        planned.graphs[side] = slot->graph;
        planned.is_planned[side] = !slot->graph;
    }
    planned.starts_unloaded = planned.is_planned[0] && planned.is_planned[1];
    fd_early_load *load = fd_copy(arena, &planned, sizeof planned);
    for (int side = 0; side < 2; side++) {
        fd_cache_slot_of(load->traces[side], load->entries[side])->early_load =
            load->is_planned[side] ? load : NULL;
    }
    return load;
}

static void stop_loader(fd_early_load *load) {
    pthread_mutex_lock(&load->lock);
    load->is_over = true;
    pthread_mutex_unlock(&load->lock);
}

/* Returns the graph, which is then the caller's, or NULL. */
static fd_step_graph *take_graph(fd_early_load *load, int side) {
    if (!load->is_planned[side]) {
        return NULL;
    }
    load->is_planned[side] = false;
    fd_cache_slot_of(load->traces[side], load->entries[side])->early_load = NULL;
    return load->graphs[side];
}

void fd_hand_over(fd_early_load *load) {
    stop_loader(load);
    for (int side = 0; side < 2; side++) {
        fd_run_view *run_view = load->traces[side]->run_view;
        FD_RESERVE(run_view->arena, run_view->loaded, run_view->loaded.count + 1);
        fd_step_graph *graph = take_graph(load, side);
        if (graph) {
            run_view->loaded.items[run_view->loaded.count++] = graph->cache_slot->graph = graph;
        }
    }
}

void fd_end_early_load(fd_early_load *load) {
    stop_loader(load);
    fd_free_graph(take_graph(load, 0));
    fd_free_graph(take_graph(load, 1));
}

/* Memory that has run out here will again in fd_load_step. */
static void load_side(fd_early_load *load, int side, fd_unpacked_parts *known) {
    if (load->is_planned[side]) {
        fd_read_graph(load->traces[side], load->entries[side], known, &load->graphs[side], NULL);
    }
}

void fd_load_side_early(fd_early_load *load, int side) { load_side(load, side, NULL); }

void fd_load_both_early(fd_early_load *load) {
    fd_unpacked_parts known = {0};
    load_side(load, 0, &known);
    known.is_filled = true;
    load_side(load, 1, &known);
    fd_arena_free(&known.arena);
}
