/* Lines up a run that resumed from a checkpoint, and so counts its steps from 0 again.
 *
 * It starts from parameters that the other run had at the end of some step, and that step gives the
 * offset. Values are compared as a set, since a checkpoint may rename them. */
#include "align/align.h"

#include "align/steps.h"
#include "base/hash.h"
#include "graph/relative_error.h"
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

/* Several steps may start from the same weights: a scaler may skip an update, and a GAN's generator
 * leaves the discriminator as it is. The one that is wanted has the most in common with the resumed
 * run's first. */

/* The steps of the whole run at which the other may resume; none if `last` is 0. */
typedef struct step_range {
    int64_t first;
    int64_t last;
} step_range;

static void extend_range(step_range *range, int64_t step) {
    *range = (step_range){range->last ? range->first : step, step};
}

/* How much of what is wanted a step has. */
typedef struct likeness {
    size_t values; /* that its passes read, and that are not equal by chance */
    size_t hints;  /* other values, and scalars, each at the same op */
} likeness;

/* What loading or the optimizer reads only shows that a step does those. And any two steps that
 * overflow have the same infinities. */
static bool identifies_step(const fd_value *value) {
    const fd_site *site = value->node->op->site;
    const fd_access *access = value->access;
    const fd_value *measured = value->previous_write ? value->previous_write : value;
    return access->use == FD_READS && site->phase != FD_SETUP && site->phase != FD_OPTIMIZER &&
           (site->role == FD_LOSS || is_telling(access)) && !fd_not_finite(measured->access);
}

/* Round 1 fills `wanted`. Each later one counts a key once, as holds_all does. */
static bool visit_key(fd_arena *arena, fd_map *wanted, uint64_t key, uint64_t round) {
    return (round == 1 || fd_map_get(wanted, key)) &&
           fd_map_put(arena, wanted, key, round) != round;
}

static likeness visit_step(fd_arena *arena, fd_map *wanted, const fd_step_graph *graph,
                           uint64_t round) {
    likeness found = {0};
    for (size_t i = 0; graph && i < graph->step.op_count; i++) {
        const fd_op *op = &graph->step.ops[i];
        const uint64_t place = fd_keys_of(&graph->nodes[i])->module;
        found.hints += visit_key(arena, wanted, fd_mix_arguments(place, op), round);
        for (uint32_t k = 0; k < op->access_count; k++) {
            const uint64_t key = fd_content_key(&op->accesses[k]);
            if (identifies_step(&graph->nodes[i].values[k])) {
                found.values += visit_key(arena, wanted, key, round);
            } else if (op->site->kind != FD_MARK) {
                found.hints += visit_key(arena, wanted, fd_mix(place, key), round);
            }
        }
    }
    return found;
}

static fd_offset choose_offset(fd_arena *scratch, fd_rank_trace *whole, fd_rank_trace *resumed,
                               int64_t first_step, step_range range) {
    fd_offset offset = {.steps = range.last ? range.first - first_step : 0};
    if (range.first == range.last) {
        return offset;
    }
    fd_map wanted = {0};
    uint64_t round = 1;
    visit_step(scratch, &wanted, fd_load_step(resumed, first_step), round++);
    likeness best = {0};
    for (int64_t step = range.first; step <= range.last; step++) {
        const likeness own = visit_step(scratch, &wanted, fd_load_step(whole, step), round++);
        if (own.values >= best.values) {
            offset.is_guess = own.values == best.values;
            if (own.values > best.values || own.hints > best.hints) {
                offset.steps = step - first_step;
                best = own;
            }
        }
        fd_run_view_trim(whole->run_view, NULL, step);
    }
    return offset;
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

/* It follows a step that ends with the most of the loaded values. A step's marks of an average lag
 * by one update, and a GAN's cover one of its two models. */
static fd_offset find_offset_by_loads(fd_arena *scratch, fd_rank_trace *whole,
                                      fd_rank_trace *resumed) {
    const fd_step_graph *start = first_graph(resumed);
    const fd_step_graph *other_start = first_graph(whole);
    if (!start || !other_start) {
        return (fd_offset){0};
    }
    const int64_t first_step = start->number;
    const fd_map loaded = loaded_only_by(scratch, start, other_start);
    step_range range = {0};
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
        if (count < most) {
            break;
        }
        if (count) {
            range = count > most ? (step_range){0} : range;
            most = count;
            extend_range(&range, entry->number + 1);
        }
        fd_run_view_trim(whole->run_view, NULL, entry->number);
    }
    return choose_offset(scratch, whole, resumed, first_step, range);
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

fd_offset fd_find_offset(fd_arena *scratch, fd_rank_trace *whole, fd_rank_trace *resumed) {
    const fd_step_entry *start = fd_first_optimizer_step(resumed->process);
    const fd_step_entry *other_start = fd_first_optimizer_step(whole->process);
    if (!start && !other_start) {
        return find_offset_by_loads(scratch, whole, resumed);
    }
    if (!start || !other_start ||
        (start->number == other_start->number &&
         start->summary.digests[FD_INITIAL_PARAMETER] ==
             other_start->summary.digests[FD_INITIAL_PARAMETER])) {
        return (fd_offset){0};
    }
    fd_map wanted =
        contents_of(scratch, fd_load_step(resumed, start->number), FD_INITIAL_PARAMETER);
    uint64_t round = 2;
    if (!wanted.count) {
        return (fd_offset){0};
    }
    if (holds_all(fd_load_step(whole, other_start->number), FD_INITIAL_PARAMETER, &wanted, scratch,
                  round++)) {
        return (fd_offset){.steps = other_start->number - start->number};
    }
    step_range range = {0};
    for (size_t i = 0; i < whole->process->steps.count; i++) {
        const fd_step_entry *entry = &whole->process->steps.items[i];
        if (entry->summary.ending != FD_STEPPED) {
            continue;
        }
        const fd_step_graph *graph = fd_load_step(whole, entry->number);
        /* A step that ends late may have lost a model by then. */
        const bool holds = holds_all(graph, FD_PARAMETER, &wanted, scratch, round++) ||
                           (graph && range.last && fd_ended_late(whole, entry->number));
        if (holds && !(range.last && overwrites_any(graph, &wanted))) {
            extend_range(&range, entry->number + 1);
        } else if (range.last) {
            break;
        }
        fd_run_view_trim(whole->run_view, NULL, entry->number);
    }
    /* Something may have changed a parameter between the load and the first update. */
    return range.last ? choose_offset(scratch, whole, resumed, start->number, range)
                      : find_offset_by_loads(scratch, whole, resumed);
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
