/* Decides which loaded steps to free. Each policy sets `stays` on the graphs to keep, and
 * drop_graphs frees the rest. A graph's nodes point into its partner graph, so the two must stay or
 * go together: every policy decides by step number or by a pin, which partners share. */
#include "graph/step_cache.h"

#include <stdlib.h>

#include "base/spill.h"

enum { DEFAULT_MEGABYTES = 256, MOST_MEGABYTES = 1 << 30, MOST_FAR = 64 };

fd_status fd_memory_budget(size_t *bytes, fd_error *error) {
    const char *text = getenv("FIRSTDIFF_MEMORY_MB");
    const bool is_set = text && *text;
    const unsigned long long megabytes = is_set ? strtoull(text, NULL, 10) : DEFAULT_MEGABYTES;
    if (is_set && (strspn(text, "0123456789") != strlen(text) || megabytes > MOST_MEGABYTES)) {
        return FD_FAIL(error, FD_INVALID,
                       "FIRSTDIFF_MEMORY_MB is '%.40s'; set it to a whole number of megabytes, "
                       "such as 1000, or unset it",
                       text);
    }
    *bytes = (size_t)megabytes << 20;
    return FD_OK;
}

size_t fd_search_budget(const fd_run_view *run_view) {
    const size_t least = (size_t)DEFAULT_MEGABYTES << 20;
    return run_view->budget > least ? run_view->budget : least;
}

static void clear_dangling_links(fd_step_graph *graph) {
    if (graph->ancestries) {
        memset((void *)graph->ancestries, 0, graph->value_count * sizeof(struct fd_ancestry *));
    }
    const size_t count = graph->may_link_outside ? graph->value_count : 0;
    graph->may_link_outside = false;
    for (size_t i = 0; i < count; i++) {
        fd_value **downstream = &graph->links[i].downstream;
        const bool is_own = (uintptr_t)*downstream - (uintptr_t)graph->values <
                            graph->value_count * sizeof(fd_value);
        if (*downstream && !is_own) {
            *downstream = (*downstream)->node->graph->stays ? *downstream : NULL;
            graph->may_link_outside |= *downstream != NULL;
        }
    }
}

static void drop(const fd_run_view *run_view, fd_step_graph *graph) {
    graph->cache_slot->graph = NULL;
    fd_step_graph **spare = run_view->spare;
    if (spare && (!*spare || graph->step.op_count >= (*spare)->step.op_count)) {
        fd_free_graph(*spare);
        *spare = graph;
    } else {
        fd_free_graph(graph);
    }
}

static void free_dropped(fd_run_view *run_view) {
    size_t kept = 0;
    for (size_t i = 0; i < run_view->loaded.count; i++) {
        fd_step_graph *graph = run_view->loaded.items[i];
        // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): no listed graph is NULL
        if (graph->stays) {
            run_view->loaded.items[kept++] = graph;
        } else {
            drop(run_view, graph);
        }
    }
    run_view->loaded.count = kept;
}

/* The graphs of both run views, one after another; NULL beyond the last. */
static fd_step_graph *graph_at(fd_run_view *const run_views[2], size_t index) {
    const size_t first_count = run_views[0]->loaded.count;
    if (index < first_count) {
        return run_views[0]->loaded.items[index];
    }
    return run_views[1] && index - first_count < run_views[1]->loaded.count
               ? run_views[1]->loaded.items[index - first_count]
               : NULL;
}

static void drop_graphs(fd_run_view *const run_views[2]) {
    for (size_t i = 0; graph_at(run_views, i); i++) {
        fd_step_graph *graph = graph_at(run_views, i);
        if (graph->stays) {
            clear_dangling_links(graph);
        }
    }
    for (int side = 0; side < 2 && run_views[side]; side++) {
        free_dropped(run_views[side]);
    }
}

void fd_run_view_close(fd_run_view *run_view) {
    for (size_t i = 0; i < run_view->loaded.count; i++) {
        run_view->loaded.items[i]->stays = false;
    }
    free_dropped(run_view);
}

void fd_run_view_release(fd_run_view *run_view, fd_run_view *other) {
    fd_run_view *const run_views[] = {run_view, other};
    for (size_t i = 0; graph_at(run_views, i); i++) {
        fd_step_graph *graph = graph_at(run_views, i);
        graph->stays = graph->trace->is_pinned;
    }
    drop_graphs(run_views);
}

void fd_run_view_shrink(fd_run_view *run_view, fd_run_view *other) {
    const fd_spill *spill = run_view->arena->spill;
    if (run_view->traces.count > 1 && spill->heap_bytes + spill->file_bytes > spill->budget / 2) {
        fd_run_view_release(run_view, other);
    }
}

/* Earlier steps that are read again and again, such as the one that loaded frozen weights. */
typedef struct far_steps {
    int64_t numbers[MOST_FAR];
    size_t count;
} far_steps;

static bool is_among(const far_steps *far, int64_t number) {
    for (size_t i = 0; i < far->count; i++) {
        if (far->numbers[i] == number) {
            return true;
        }
    }
    return false;
}

void fd_run_view_trim(fd_run_view *run_view, fd_run_view *other, int64_t current_step) {
    fd_run_view *const run_views[] = {run_view, other};
    far_steps far = {.count = 0};
    size_t bytes = 0;
    size_t used_bytes = 0;
    for (size_t i = 0; graph_at(run_views, i); i++) {
        fd_step_graph *graph = graph_at(run_views, i);
        if (graph->was_used && graph->number < current_step - 1 && far.count < MOST_FAR &&
            !is_among(&far, graph->number)) {
            far.numbers[far.count++] = graph->number;
        }
        /* A step that is loaded again can add repeats to a finding. So when steps are dropped
         * does not depend on a small budget. */
        const size_t own_bytes = graph->number <= current_step ? graph->step.arena.bytes : 0;
        bytes += own_bytes;
        used_bytes += graph->was_used ? own_bytes : 0;
        graph->was_used = false;
    }
    /* Trim long before the budget is reached: memory that is reused soon is still in the CPU's
     * cache. */
    if (bytes <= fd_search_budget(run_view) / 16) {
        return;
    }
    far.count = used_bytes <= fd_search_budget(run_view) ? far.count : 0;
    for (size_t i = 0; graph_at(run_views, i); i++) {
        fd_step_graph *graph = graph_at(run_views, i);
        graph->stays = graph->number == current_step || graph->number == current_step + 1 ||
                       is_among(&far, graph->number);
    }
    drop_graphs(run_views);
}
