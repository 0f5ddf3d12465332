/* Lines up a run that resumed from a checkpoint, and so counts its steps from 0 again.
 *
 * It starts from parameters that the other run had at the end of some step, and that step gives the
 * offset. Values are compared as a set, since a checkpoint may rename them. */
#include "align/align.h"

#include "align/steps.h"
#include "base/hash.h"
#include "graph/step_cache.h"
#include "trace/extent.h"

const fd_step_entry *fd_first_optimizer_step(const fd_process *process) {
    for (size_t i = 0; i < process->steps.count; i++) {
        if (process->steps.items[i].summary.roles & 1U << FD_INITIAL_PARAMETER) {
            return &process->steps.items[i];
        }
    }
    return NULL;
}

static fd_map contents_of(fd_arena *arena, const fd_step_graph *graph, fd_role role) {
    const fd_values marked = graph ? fd_marked(arena, graph, role) : (fd_values){0};
    fd_map contents = {0};
    for (size_t i = 0; i < marked.count; i++) {
        if (fd_has_digest(marked.items[i]->access)) {
            fd_map_put(arena, &contents, fd_content_key(marked.items[i]->access), 1);
        }
    }
    return contents;
}

/* Whether the step marks every wanted value. `round` must be new for each call: it is stored with
 * each value that is found, so that a repeated one counts once. */
static bool holds_all(const fd_step_graph *graph, fd_role role, fd_map *wanted, fd_arena *arena,
                      uint64_t round) {
    size_t found = 0;
    for (size_t i = 0; graph && i < graph->value_count; i++) {
        const fd_value *value = &graph->values[i];
        if (fd_kind_of(value->node) == FD_MARK && value->node->op->site->role == role) {
            const uint64_t key = fd_content_key(value->access);
            found += fd_map_get(wanted, key) && fd_map_put(arena, wanted, key, round) != round;
        }
    }
    return found == wanted->count;
}

/* Zeros, integers and single numbers are equal by chance. */
static bool is_telling(const fd_access *access) {
    return access->digest && access->layout->elements > 1 &&
           fd_dtype_is_float(access->layout->dtype);
}

/* Whether an optimizer changes a wanted value. Then it is only a copy, such as an average, that
 * still holds it. */
static bool overwrites_any(const fd_step_graph *graph, const fd_map *wanted) {
    for (const fd_value *write = graph->values; write < graph->values + graph->value_count;
         write++) {
        if (write->access->use != FD_WRITES || write->node->op->site->phase != FD_OPTIMIZER) {
            continue;
        }
        for (const fd_value *read = write->node->values; read < write; read++) {
            if (is_telling(read->access) && fd_same_view(read->access, write->access) &&
                read->access->storage == write->access->storage &&
                fd_values_differ(read->access, write->access) &&
                fd_map_get(wanted, fd_content_key(read->access))) {
                return true;
            }
        }
    }
    return false;
}

/* Runs with no optimizer. They mark no initial parameters, so what they load before their
 * first backward pass stands in for those. */

/* Or the step's first value, if it has no loss. */
static const fd_value *first_loss(const fd_step_graph *graph) {
    return graph->marked[FD_LOSS].count ? graph->marked[FD_LOSS].items[0] : graph->values;
}

static fd_step_graph *first_graph(fd_rank_trace *trace) {
    return fd_load_step(trace, trace->process->steps.items[0].number + trace->run_view->shift);
}

/* What `resumed` loads, and `whole` does not start with. */
static fd_map loaded_only_by(fd_arena *arena, const fd_step_graph *resumed,
                             const fd_step_graph *whole) {
    fd_map loaded = {0};
    fd_map known = {0};
    for (const fd_value *value = whole->values; value < first_loss(whole); value++) {
        fd_map_put(arena, &known, fd_content_key(value->access), 1);
    }
    for (const fd_value *value = resumed->values; value < first_loss(resumed); value++) {
        const fd_node *node = value->node;
        if (fd_is_entry(node) && node->op->site->phase != FD_DATA && is_telling(value->access) &&
            !fd_map_get(&known, fd_content_key(value->access))) {
            fd_map_put(arena, &loaded, fd_content_key(value->access), 1);
        }
    }
    return loaded;
}

/* The first step that ends with the most of the loaded values. A step's marks of an average lag by
 * one update, and a GAN's cover one of its two models. */
static int64_t find_offset_by_loads(fd_arena *scratch, fd_rank_trace *whole,
                                    fd_rank_trace *resumed) {
    const fd_step_graph *start = first_graph(resumed);
    const fd_step_graph *other_start = first_graph(whole);
    if (!start || !other_start) {
        return 0;
    }
    const int64_t first_step = start->number;
    const fd_map loaded = loaded_only_by(scratch, start, other_start);
    int64_t offset = 0;
    size_t most = 0;
    for (size_t i = 0; loaded.count && i < whole->process->steps.count; i++) {
        const fd_step_entry *entry = &whole->process->steps.items[i];
        const fd_step_graph *graph =
            entry->summary.ending == FD_STEPPED ? fd_load_step(whole, entry->number) : NULL;
        size_t count = 0;
        for (size_t k = 0; graph && k < graph->marked[FD_PARAMETER].count; k++) {
            count +=
                fd_map_get(&loaded, fd_content_key(graph->marked[FD_PARAMETER].items[k]->access));
        }
        if (count > most) {
            most = count;
            offset = entry->number + 1 - first_step;
        } else if (most) {
            break;
        }
        fd_run_view_trim(whole->run_view, NULL, entry->number);
    }
    return offset;
}

bool fd_resumes_within(fd_arena *scratch, const fd_step_graph *resumed,
                       const fd_step_graph *whole) {
    const fd_map loaded = loaded_only_by(scratch, resumed, whole);
    for (const fd_value *value = first_loss(whole); value < whole->values + whole->value_count;
         value++) {
        if (value->access->use == FD_WRITES && !fd_is_entry(value->node) &&
            fd_map_get(&loaded, fd_content_key(value->access))) {
            return true;
        }
    }
    return false;
}

int64_t fd_find_offset(fd_arena *scratch, fd_rank_trace *whole, fd_rank_trace *resumed) {
    const fd_step_entry *start = fd_first_optimizer_step(resumed->process);
    const fd_step_entry *other_start = fd_first_optimizer_step(whole->process);
    if (!start && !other_start) {
        return find_offset_by_loads(scratch, whole, resumed);
    }
    if (!start || !other_start ||
        (start->number == other_start->number &&
         start->summary.digests[FD_INITIAL_PARAMETER] ==
             other_start->summary.digests[FD_INITIAL_PARAMETER])) {
        return 0;
    }
    fd_map wanted =
        contents_of(scratch, fd_load_step(resumed, start->number), FD_INITIAL_PARAMETER);
    uint64_t round = 2;
    if (!wanted.count) {
        return 0;
    }
    if (holds_all(fd_load_step(whole, other_start->number), FD_INITIAL_PARAMETER, &wanted, scratch,
                  round++)) {
        return other_start->number - start->number;
    }
    /* Several steps may end with these values: a scaler may skip one, and a GAN's generator leaves
     * the discriminator as it is. The one that is wanted is followed by the resumed run's first
     * loss or, failing that, by a change. */
    int64_t offset = 0;
    for (size_t i = 0; i < whole->process->steps.count; i++) {
        const fd_step_entry *entry = &whole->process->steps.items[i];
        if (entry->summary.ending != FD_STEPPED) {
            continue;
        }
        if (offset && entry->summary.roles & start->summary.roles & 1U << FD_LOSS &&
            entry->summary.digests[FD_LOSS] == start->summary.digests[FD_LOSS]) {
            return entry->number - start->number;
        }
        const fd_step_graph *graph = fd_load_step(whole, entry->number);
        /* A step that ends late may have lost a model by then. */
        const bool holds = holds_all(graph, FD_PARAMETER, &wanted, scratch, round++) ||
                           (graph && offset && fd_ended_late(whole, entry->number));
        if (holds && !(offset && overwrites_any(graph, &wanted))) {
            offset = entry->number + 1 - start->number;
        } else if (offset) {
            return offset;
        }
        fd_run_view_trim(whole->run_view, NULL, entry->number);
    }
    /* Something may have changed a parameter between the load and the first update. */
    return offset ? offset : find_offset_by_loads(scratch, whole, resumed);
}

/* Set-up may load a value and never use it, so only what training reads counts. */
static fd_map contents_in_use(fd_arena *arena, const fd_step_graph *graph) {
    fd_map contents = {0};
    for (size_t i = 0; i < graph->value_count; i++) {
        const fd_value *value = &graph->values[i];
        if (value->access->use == FD_READS && value->node->op->site->phase != FD_SETUP) {
            fd_map_put(arena, &contents, fd_content_key(value->access), 1);
        }
    }
    return contents;
}

fd_strings fd_unrestored_state(fd_arena *arena, fd_rank_trace *resumed, int64_t step,
                               fd_role role) {
    fd_strings names = {0};
    const fd_step_graph *before = fd_load_step(resumed->partner, step - 1);
    const fd_step_graph *start = fd_load_step(resumed, step);
    if (!before || !start || !(start->entry->summary.roles & 1U << FD_INITIAL_PARAMETER)) {
        return names;
    }
    const fd_map restored = role == FD_BUFFER
                                ? contents_in_use(arena, start)
                                : contents_of(arena, start, FD_INITIAL_OPTIMIZER_STATE);
    const fd_values saved = fd_marked(arena, before, role);
    /* With several optimizers, the step before was another one's. */
    const fd_values after = fd_marked(arena, start, role);
    fd_map stepped = {0};
    for (size_t i = 0; i < after.count; i++) {
        fd_map_put(arena, &stepped, fd_hash_string(fd_name_of(after.items[i]->node)), 1);
    }
    for (size_t i = 0; i < saved.count; i++) {
        const char *name = fd_name_of(saved.items[i]->node);
        if (fd_has_digest(saved.items[i]->access) && fd_map_get(&stepped, fd_hash_string(name)) &&
            !fd_map_get(&restored, fd_content_key(saved.items[i]->access))) {
            FD_PUSH(arena, names, name);
        }
    }
    return names;
}
