/* Finds a step's boundaries. It collects the marks of all ranks under the names that names.c gives
 * them, and sorts them in the order in which a difference spreads: initial state, forward, the
 * loss, backward, and the optimizer. */
#include <stdlib.h>

#include "align/align.h"
#include "analysis/boundaries/producers.h"
#include "base/occurrence.h"
#include "graph/dataflow.h"

enum { MOST_HOOK_OPS = 4 };

typedef struct boundary_gatherer {
    fd_layout_comparison *comparison;
    fd_arena *arena;
    fd_boundaries all;
    fd_map by_key; /* indices into `all`, from 1 */
    fd_map calls;
    fd_map first_outputs; /* by module: the order of its first output */
    uint32_t microbatches[2];
} boundary_gatherer;

/* What one rank does in a step, as far as it bears on which values are boundaries. */
typedef struct rank_activity {
    fd_map messages; /* by storage and pattern */
    fd_map returned; /* module calls that have a marked output */
    fd_map nameless; /* the addresses of marks; see find_nameless_outputs */
} rank_activity;

/* A module that belongs to no model, such as a function wrapped in one, is recorded under the name
 * of the module that calls it. What it returns is not that module's output. */
static fd_map find_nameless_outputs(fd_arena *arena, const fd_step_graph *graph) {
    fd_map nameless = {0};
    fd_map enclosing = {0}; /* by name: the call that returns next */
    fd_map returned = {0};
    const fd_values *outputs = &graph->marked[FD_MODULE_OUTPUT];
    for (size_t i = outputs->count; i-- > 0;) {
        const fd_op *op = outputs->items[i]->node->op;
        const uint64_t name = fd_hash_string(op->site->module);
        const uint64_t outer = fd_map_get(&enclosing, name);
        const uint64_t digest = outputs->items[i]->access->digest;
        if (!outer || op->module_call <= outer) {
            fd_map_put(arena, &enclosing, name, op->module_call);
            fd_map_put(arena, &returned, fd_mix(op->module_call, digest), 1);
        } else if (*op->site->module && !fd_map_get(&returned, fd_mix(outer, digest))) {
            fd_map_put(arena, &nameless, (uintptr_t)outputs->items[i], 1);
        }
    }
    return nameless;
}

static rank_activity activity_of(fd_arena *arena, const fd_step_graph *graph) {
    rank_activity found = {.nameless = find_nameless_outputs(arena, graph)};
    for (const fd_op *op = graph->step.ops; op < graph->step.ops + graph->step.op_count; op++) {
        const fd_collective *collective = op->extras->collective;
        for (uint32_t i = 0; collective && i < op->access_count; i++) {
            fd_map_put(arena, &found.messages, fd_mix(op->accesses[i].storage, collective->pattern),
                       1);
        }
        if (!collective && op->access_count &&
            (op->site->role == FD_MODULE_OUTPUT || op->site->role == FD_MODEL_OUTPUT)) {
            fd_map_put(arena, &found.returned, op->module_call, 1);
        }
    }
    return found;
}

/* A row-parallel layer returns a tensor that its reduction is still filling, and so has no mark.
 * For the wait that ends such a reduction, gives the launch, which stands in for one; else NULL. */
static fd_node *returning_launch(const rank_activity *activity, const fd_value *result) {
    fd_node *launch = fd_kind_of(result->node) == FD_WAIT && result->siblings == 1
                          ? fd_linked(result->node)
                          : NULL;
    const bool is_returned = launch && launch->graph == result->node->graph &&
                             fd_is_reduction(launch) && launch->op->site->phase == FD_FORWARD &&
                             *launch->op->site->module &&
                             !fd_map_get(&activity->returned, launch->op->module_call) &&
                             result->node->op->module_call != launch->op->module_call;
    return is_returned ? launch : NULL;
}

/* What passes between pipeline stages is not the model's input, output or loss. */
static bool is_boundary(const rank_activity *activity, const fd_value *value) {
    const fd_site *site = value->node->op->site;
    const uint64_t storage = value->access->storage;
    const bool is_sent = fd_map_get(&activity->messages, fd_mix(storage, FD_SEND));
    switch (site->role) {
    case FD_MODEL_INPUT:
        return site->phase != FD_BACKWARD &&
               !fd_map_get(&activity->messages, fd_mix(storage, FD_RECEIVE));
    case FD_MODEL_OUTPUT:
    case FD_MODULE_OUTPUT:
        return site->phase != FD_BACKWARD && (*site->module || !is_sent) &&
               !fd_map_get(&activity->nameless, (uintptr_t)value);
    case FD_LOSS:
        return !is_sent;
    default:
        return site->role != FD_NO_ROLE && site->role != FD_LEAF_GRADIENT &&
               site->role < FD_FINAL_STATE;
    }
}

static bool is_optimizer_state(fd_role role) {
    return role == FD_OPTIMIZER_STATE || role == FD_INITIAL_OPTIMIZER_STATE;
}

/* Optimizer state is named after its parameter, as in "up.weight.exp_avg". */
static void identify_state(const boundary_gatherer *gatherer, const fd_node *mark, const char *name,
                           fd_boundary *out) {
    const char *parameter =
        is_optimizer_state(out->role) ? fd_parent_name(gatherer->arena, name) : name;
    const char *common = fd_common_parameter(gatherer->comparison, fd_trace_of(mark), parameter);
    out->module = fd_parent_name(gatherer->arena, common);
    out->name = fd_equal(common, parameter)
                    ? name
                    : fd_format(gatherer->arena, "%s%s", common, name + strlen(parameter));
    out->arrangement = fd_arrangement_of(gatherer->comparison, common);
}

/* Sets the role, module and name. Returns false if the other run's name for it is unknown. */
static bool identify(const boundary_gatherer *gatherer, const fd_node *mark, fd_boundary *out) {
    const fd_site *site = mark->op->site;
    const bool is_output = site->role == FD_MODEL_OUTPUT || site->kind == FD_LAUNCH;
    *out = (fd_boundary){.role = is_output ? FD_MODULE_OUTPUT : site->role,
                         .module = site->module,
                         .name = site->kind == FD_LAUNCH ? "" : site->name};
    if (out->role == FD_LOSS) {
        out->module = "";
        return true;
    }
    if (fd_is_forward(out)) {
        /* A loss module belongs to no model, and so has no name but its class's. */
        const bool is_loss = !*site->module && fd_ends_with(site->module_class, "Loss");
        out->module = is_loss
                          ? site->module_class
                          : fd_common_module(gatherer->comparison, fd_trace_of(mark), site->module);
        return out->module;
    }
    identify_state(gatherer, mark, site->name, out);
    return true;
}

/* Each boundary is measured across all ranks. With copies, that does not go through the steps of
 * all ranks again and again, which may lie in files. */
static const fd_access *copy_access(fd_arena *arena, const fd_access *access) {
    const size_t size = access->evidence == FD_STATISTICS ? sizeof(fd_statistics)
                        : access->evidence == FD_BYTES    ? (size_t)access->layout->elements *
                                                                fd_dtype_size(access->layout->dtype)
                                                          : 0;
    fd_access *copy = fd_copy(arena, access, sizeof *access);
    copy->values = size ? fd_copy(arena, access->values, size) : access->values;
    return copy;
}

static fd_piece piece_of(const boundary_gatherer *gatherer, fd_node *mark, fd_value *value) {
    return (fd_piece){.mark = mark,
                      .access = gatherer->comparison->is_distributed
                                    ? copy_access(gatherer->arena, value->access)
                                    : value->access,
                      .value = value};
}

static void add_piece(boundary_gatherer *gatherer, const fd_boundary *named, uint32_t position,
                      uint64_t own_name, fd_piece piece) {
    const uint64_t key = fd_mix(fd_mix(fd_hash_string(named->module), fd_hash_string(named->name)),
                                fd_mix(named->role, position));
    FD_RESERVE(gatherer->arena, gatherer->all, gatherer->all.count + 1);
    if (!fd_map_get(&gatherer->by_key, key)) {
        FD_PUSH(gatherer->arena, gatherer->all, fd_copy(gatherer->arena, named, sizeof *named));
        fd_map_put(gatherer->arena, &gatherer->by_key, key, gatherer->all.count);
    }
    fd_boundary *boundary = gatherer->all.items[fd_map_get(&gatherer->by_key, key) - 1];
    boundary->key = key;
    boundary->is_model_output |= piece.mark->op->site->role == FD_MODEL_OUTPUT;
    fd_pieces *pieces = &boundary->pieces[fd_side_of(piece.mark)];
    const fd_piece *last = pieces->count ? &pieces->items[pieces->count - 1] : NULL;
    /* A wrapper has the name of the module inside it, and returns the same tensor again. */
    if (last && last->mark->graph == piece.mark->graph && named->role == FD_MODULE_OUTPUT &&
        piece.mark->op->module_call < last->mark->op->module_call) {
        return;
    }
    /* The parts of a fused layer are one boundary, and each has calls of its own. */
    const uint64_t caller = fd_mix(fd_mix(key, (uintptr_t)piece.mark->graph), own_name);
    piece.call = (uint32_t)fd_count_occurrence(gatherer->arena, &gatherer->calls, caller);
    FD_PUSH(gatherer->arena, *pieces, piece);
}

/* Autograd delivers a gradient without a name. It is that of a parameter which the forward op of
 * its producer read; where several have its size, the n-th such result goes with the n-th of them.
 */
static const char *parameter_of(fd_flow *flow, const fd_map *parameters, fd_value *gradient) {
    fd_values writes = fd_sources_of(flow, gradient).writes;
    /* A hook's ops have no forward op. */
    for (int hop = 0; hop < MOST_HOOK_OPS && writes.count && !fd_linked(writes.items[0]->node);
         hop++) {
        const fd_values inputs = fd_inputs_of(flow->arena, writes.items[0]);
        writes = inputs.count ? fd_sources_of(flow, inputs.items[0]).writes : inputs;
    }
    const fd_node *forward = writes.count ? fd_linked(writes.items[0]->node) : NULL;
    if (!forward) {
        return NULL;
    }
    const int64_t elements = gradient->access->layout->elements;
    size_t earlier = 0;
    for (const fd_value *other = writes.items[0]->node->values; other < writes.items[0]; other++) {
        earlier += other->access->use == FD_WRITES && other->access->layout->elements == elements;
    }
    for (uint32_t i = 0; i < forward->op->access_count; i++) {
        const fd_access *read = &forward->op->accesses[i];
        const uint64_t index = read->use == FD_WRITES ? 0 : fd_map_get(parameters, read->storage);
        const fd_value *mark =
            index ? fd_last_parameters(gradient->node->graph)->items[index - 1] : NULL;
        if (mark && mark->access->layout->elements == elements && !earlier--) {
            return fd_name_of(mark->node);
        }
    }
    return NULL;
}

/* With no optimizer, they stand for the gradients. */
static void read_leaf_gradients(boundary_gatherer *gatherer, const fd_step_graph *graph) {
    fd_map parameters = {0};
    const fd_values *marks = fd_last_parameters(graph);
    for (size_t i = 0; i < marks->count; i++) {
        fd_map_put(gatherer->arena, &parameters, marks->items[i]->access->storage, i + 1);
    }
    fd_flow flow = {.arena = gatherer->arena};
    for (size_t i = 0; i < graph->marked[FD_LEAF_GRADIENT].count; i++) {
        fd_value *gradient = graph->marked[FD_LEAF_GRADIENT].items[i];
        const char *name = parameter_of(&flow, &parameters, gradient);
        fd_boundary named = {.role = FD_GRADIENT};
        identify_state(gatherer, gradient->node, name ? name : "a tensor outside modules", &named);
        add_piece(gatherer, &named, 0, fd_hash_string(name ? name : ""),
                  piece_of(gatherer, gradient->node, gradient));
    }
}

static void read_value(boundary_gatherer *gatherer, const rank_activity *activity,
                       fd_value *value) {
    fd_node *mark = fd_kind_of(value->node) == FD_MARK && is_boundary(activity, value)
                        ? value->node
                        : returning_launch(activity, value);
    fd_boundary named;
    if (mark && !fd_map_get(&gatherer->comparison->unused, (uintptr_t)mark) &&
        identify(gatherer, mark, &named)) {
        const fd_site *site = mark->op->site;
        add_piece(gatherer, &named, value->position,
                  fd_is_forward(&named) ? fd_hash_string(site->module) : site->name_hash,
                  piece_of(gatherer, mark, value));
    }
}

static void read_graph(boundary_gatherer *gatherer, const fd_step_graph *graph) {
    const rank_activity activity = activity_of(gatherer->arena, graph);
    for (size_t i = 0; i < graph->step.op_count; i++) {
        const fd_op *op = &graph->step.ops[i];
        const bool may_be_boundary = op->site->kind == FD_MARK || op->site->kind == FD_WAIT;
        for (uint32_t k = 0; may_be_boundary && k < op->access_count; k++) {
            read_value(gatherer, &activity, &graph->nodes[i].values[k]);
        }
    }
    if (!gatherer->comparison->has_gradients) {
        read_leaf_gradients(gatherer, graph);
    }
}

static uint32_t most_calls(const fd_pieces *pieces) {
    uint32_t most = 0;
    for (size_t i = 0; i < pieces->count; i++) {
        most = pieces->items[i].call >= most ? pieces->items[i].call + 1 : most;
    }
    return most;
}

static void count_microbatches(boundary_gatherer *gatherer) {
    for (int side = 0; side < 2; side++) {
        gatherer->microbatches[side] = 1;
        for (size_t i = 0; i < gatherer->all.count; i++) {
            const fd_boundary *loss = gatherer->all.items[i];
            const uint32_t calls = loss->role == FD_LOSS ? most_calls(&loss->pieces[side]) : 0;
            gatherer->microbatches[side] =
                calls > gatherer->microbatches[side] ? calls : gatherer->microbatches[side];
        }
    }
}

/* A block may call one activation or dropout twice. It is 1 unless both runs agree on the number.
 */
static uint32_t calls_in_microbatch(const boundary_gatherer *gatherer, const uint32_t calls[2]) {
    const uint32_t each = calls[0] / gatherer->microbatches[0];
    return each && calls[0] == each * gatherer->microbatches[0] &&
                   calls[1] == each * gatherer->microbatches[1]
               ? each
               : 1;
}

/* A value that is marked several times in a step is one boundary for each call. But microbatches
 * are one more way to split a batch, so their calls at one place stay together as the pieces of
 * one. */
static void split_by_call(boundary_gatherer *gatherer, fd_boundary *boundary, fd_boundaries *out) {
    const bool is_microbatched = gatherer->microbatches[0] + gatherer->microbatches[1] > 2;
    const uint32_t calls[] = {most_calls(&boundary->pieces[0]), most_calls(&boundary->pieces[1])};

    const bool is_batch = fd_is_forward(boundary) || boundary->role == FD_LOSS;
    const bool calls_split_batch =
        calls[0] == calls[1]
            ? is_microbatched && gatherer->comparison->is_distributed
            : gatherer->comparison->has_loss || gatherer->comparison->is_distributed;
    const uint32_t most = is_batch && calls_split_batch ? calls_in_microbatch(gatherer, calls)
                                                        : calls[calls[1] > calls[0]];
    if (most <= 1) {
        FD_PUSH(gatherer->arena, *out, boundary);
        return;
    }
    fd_boundary *parts = FD_NEW(gatherer->arena, fd_boundary, most);
    for (uint32_t call = 0; call < most; call++) {
        parts[call] = *boundary;
        parts[call].key = fd_mix(boundary->key, call);
        parts[call].call = is_batch && calls_split_batch ? call + 1 : 0;
        parts[call].pieces[0] = parts[call].pieces[1] = (fd_pieces){0};
        FD_PUSH(gatherer->arena, *out, &parts[call]);
    }
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < boundary->pieces[side].count; i++) {
            const fd_piece *piece = &boundary->pieces[side].items[i];

            FD_PUSH(gatherer->arena, parts[piece->call % most].pieces[side], *piece);
        }
    }
}

static int stage_of(fd_role role) {
    static const int stages[FD_ROLE_COUNT] = {[FD_INITIAL_OPTIMIZER_STATE] = 1,
                                              [FD_MODEL_INPUT] = 2,
                                              [FD_MODULE_OUTPUT] = 2,
                                              [FD_LOSS] = 3,
                                              [FD_GRADIENT] = 4,
                                              [FD_OPTIMIZER_STATE] = 5,
                                              [FD_PARAMETER] = 6,
                                              [FD_BUFFER] = 7};
    return stages[role];
}

static int by_stage_and_order(const void *left, const void *right) {
    const fd_boundary *a = *(const fd_boundary *const *)left;
    const fd_boundary *b = *(const fd_boundary *const *)right;
    if (stage_of(a->role) != stage_of(b->role)) {
        return stage_of(a->role) - stage_of(b->role);
    }
    return a->order != b->order ? (a->order > b->order) - (a->order < b->order)
                                : (a->key > b->key) - (a->key < b->key);
}

/* Lower ranks come first, as the earlier stages of a pipeline do. */
static size_t order_of(const boundary_gatherer *gatherer, const fd_boundary *boundary) {
    const int reference = gatherer->comparison->reference;
    const fd_node *mark =
        fd_first_mark(boundary, boundary->pieces[reference].count ? reference : !reference);
    return ((size_t)fd_rank_of(mark) << 32) + fd_index_of(mark) + 1;
}

/* Gradients go in the reverse order of their modules' outputs, as backward computes them. It is not
 * known when a parameter of an outermost module, or of one that was never called, is used. Its
 * gradient comes last, so that it is not blamed for a difference that began earlier. */
static void put_in_order(boundary_gatherer *gatherer, fd_boundaries *all) {
    for (size_t i = 0; i < all->count; i++) {
        fd_boundary *boundary = all->items[i];
        boundary->order = order_of(gatherer, boundary);
        const uint64_t module = fd_hash_string(boundary->module);
        if (boundary->role == FD_MODULE_OUTPUT && *boundary->module &&
            boundary->pieces[gatherer->comparison->reference].count &&
            !fd_map_get(&gatherer->first_outputs, module)) {
            fd_map_put(gatherer->arena, &gatherer->first_outputs, module, boundary->order);
        }
    }
    for (size_t i = 0; i < all->count; i++) {
        fd_boundary *boundary = all->items[i];
        if (boundary->role == FD_GRADIENT) {
            const size_t returned =
                fd_map_get(&gatherer->first_outputs, fd_hash_string(boundary->module));
            boundary->order = SIZE_MAX / 2 + (returned ? SIZE_MAX / 4 : SIZE_MAX / 2) -
                              (returned ? returned : boundary->order);
        }
    }
    if (all->count) {
        qsort((void *)all->items, all->count, sizeof(fd_boundary *), by_stage_and_order);
    }
}

fd_boundaries fd_gather_boundaries(fd_layout_comparison *comparison, int64_t step) {
    boundary_gatherer gatherer = {.comparison = comparison, .arena = comparison->scratch};
    for (int side = 0; side < 2; side++) {
        const fd_run_view *run_view = &comparison->analysis->run_views[side];
        for (size_t i = 0; i < run_view->traces.count; i++) {
            const fd_step_graph *graph = fd_load_step(run_view->traces.items[i], step);
            if (!graph) {
                return (fd_boundaries){0};
            }
            read_graph(&gatherer, graph);
        }
    }
    count_microbatches(&gatherer);
    fd_boundaries all = {0};
    for (size_t i = 0; i < gatherer.all.count; i++) {
        split_by_call(&gatherer, gatherer.all.items[i], &all);
    }
    put_in_order(&gatherer, &all);
    return all;
}
