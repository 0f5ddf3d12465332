/* Finds a step's boundaries. It collects the marks of all ranks under names that both runs use, and
 * sorts them in the order in which a difference spreads: initial state, forward, the loss,
 * backward, and the optimizer.
 *
 * Names need care, since a pipeline stage or a rank's share of experts often numbers its modules
 * from 0 again. Such a module is known by its weights. If rank 1's "0.up.weight" starts with the
 * bytes of the reference's "blocks.4.up.weight", then on that rank "0" is an alias of "blocks.4".
 */
#include <stdlib.h>

#include "align/align.h"
#include "analysis/boundaries/producers.h"
#include "graph/dataflow.h"

/* The values of a map from a parameter's contents to its name in the reference. */
enum { AMBIGUOUS = 1, FIRST_INDEX = 2 };

/* The key with no module is set for each rank that has any alias. */
static uint64_t alias_key(const fd_rank_trace *trace, const char *module) {
    return fd_mix((uintptr_t)trace, module ? fd_hash_string(module) : 0);
}

static void set_alias(fd_layout_comparison *comparison, const fd_rank_trace *trace, const char *own,
                      const char *common) {
    fd_arena *arena = &comparison->analysis->arena;
    FD_PUSH(arena, comparison->alias_names, fd_copy_string(arena, common, strlen(common)));
    fd_map_put(arena, &comparison->aliases, alias_key(trace, own), comparison->alias_names.count);
}

static const char *last_component(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot ? dot + 1 : name;
}

/* If "1.mlp.up" is "blocks.5.mlp.up", then "1.mlp" and "1" have their names too. */
static void set_aliases(fd_layout_comparison *comparison, const fd_rank_trace *trace,
                        const char *own, const char *common) {
    while (*own && fd_equal(last_component(own), last_component(common))) {
        own = fd_parent_name(comparison->scratch, own);
        common = fd_parent_name(comparison->scratch, common);
        if (*own) {
            set_alias(comparison, trace, own, common);
        }
    }
}

static fd_values first_parameters(fd_layout_comparison *comparison, fd_rank_trace *trace,
                                  int64_t step) {
    const fd_step_graph *graph = fd_load_step(trace, step);
    return graph ? fd_marked(comparison->scratch, graph, FD_INITIAL_PARAMETER) : (fd_values){0};
}

/* A constant, such as a norm's weight, may be any module's. */
static bool is_distinctive(const fd_access *access) {
    fd_fingerprint fingerprint;
    return fd_access_fingerprint(access, &fingerprint) && !access->layout->global_shape &&
           fingerprint.norm < FD_CONSTANT_TENSOR_RATIO * fingerprint.max_abs *
                                  sqrt((double)access->layout->elements);
}

static void learn_rank_aliases(fd_layout_comparison *comparison, fd_rank_trace *trace, int64_t step,
                               const fd_map *by_content, const fd_strings *names) {
    const fd_values own = first_parameters(comparison, trace, step);
    const char **common_names = FD_NEW(comparison->scratch, const char *, own.count);
    bool renames = false;
    for (size_t i = 0; i < own.count; i++) {
        const uint64_t found = fd_map_get(by_content, fd_content_key(own.items[i]->access));
        common_names[i] = found >= FIRST_INDEX ? names->items[found - FIRST_INDEX] : NULL;
        renames |= common_names[i] && !fd_equal(common_names[i], fd_name_of(own.items[i]->node));
    }
    for (size_t i = 0; renames && i < own.count; i++) {
        if (common_names[i]) {
            set_alias(comparison, trace, NULL, "");
            set_aliases(comparison, trace, fd_name_of(own.items[i]->node), common_names[i]);
        }
    }
}

void fd_learn_aliases(fd_layout_comparison *comparison, int64_t step) {
    const fd_run_view *reference = &comparison->analysis->run_views[comparison->reference];
    const fd_run_view *other = &comparison->analysis->run_views[!comparison->reference];
    fd_map by_content = {0};
    fd_strings names = {0};
    FD_RESERVE(comparison->scratch, names, 1);
    for (size_t i = 0; i < reference->traces.count; i++) {
        const fd_values marked = first_parameters(comparison, reference->traces.items[i], step);
        for (size_t k = 0; k < marked.count; k++) {
            const char *name = fd_name_of(marked.items[k]->node);
            const uint64_t key = fd_content_key(marked.items[k]->access);
            const uint64_t known = fd_map_get(&by_content, key);
            if (!known && is_distinctive(marked.items[k]->access)) {
                fd_map_put(comparison->scratch, &by_content, key, names.count + FIRST_INDEX);
                FD_PUSH(comparison->scratch, names, name);
            } else if (known >= FIRST_INDEX && !fd_equal(names.items[known - FIRST_INDEX], name)) {
                fd_map_put(comparison->scratch, &by_content, key, AMBIGUOUS);
            }
        }
    }
    for (size_t i = 0; names.count && i < other->traces.count; i++) {
        learn_rank_aliases(comparison, other->traces.items[i], step, &by_content, &names);
    }
}

/* The reference's name for a module of this rank; NULL if that cannot be told. */
static const char *common_name(const fd_layout_comparison *comparison, const fd_rank_trace *trace,
                               const char *module) {
    if (!*module || !fd_map_get(&comparison->aliases, alias_key(trace, NULL))) {
        return module;
    }
    for (const char *outer = module; *outer; outer = fd_parent_name(comparison->scratch, outer)) {
        const uint64_t found = fd_map_get(&comparison->aliases, alias_key(trace, outer));
        if (found) {
            return fd_format(comparison->scratch, "%s%s", comparison->alias_names.items[found - 1],
                             module + strlen(outer));
        }
    }
    return NULL;
}

typedef struct boundary_gatherer {
    fd_layout_comparison *comparison;
    fd_arena *arena;
    fd_boundaries all;
    fd_map by_key;        /* indices into `all`, from 1 */
    fd_map first_outputs; /* by module: the order of its first output */
} boundary_gatherer;

/* What one rank does in a step, as far as it bears on which values are boundaries. */
typedef struct rank_activity {
    fd_map messages; /* by storage and pattern */
    fd_map returned; /* module calls that have a marked output */
} rank_activity;

static rank_activity activity_of(fd_arena *arena, const fd_step_graph *graph) {
    rank_activity found = {0};
    for (size_t i = 0; i < graph->value_count; i++) {
        const fd_op *op = graph->values[i].node->op;
        if (op->collective) {
            fd_map_put(arena, &found.messages,
                       fd_mix(graph->values[i].access->storage, op->collective->pattern), 1);
        } else if (op->site->role == FD_MODULE_OUTPUT || op->site->role == FD_MODEL_OUTPUT) {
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
        return site->phase != FD_BACKWARD && (*site->module || !is_sent);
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
        out->module = is_loss ? site->module_class
                              : common_name(gatherer->comparison, fd_trace_of(mark), site->module);
        return out->module;
    }
    const char *own = fd_parent_name(gatherer->arena, site->name);
    own = is_optimizer_state(site->role) ? fd_parent_name(gatherer->arena, own) : own;
    const char *common = common_name(gatherer->comparison, fd_trace_of(mark), own);
    out->module = common ? common : own;
    if (!fd_equal(out->module, own)) {
        out->name = fd_format(gatherer->arena, "%s%s%s", common, *common ? "." : "",
                              site->name + strlen(own) + (*own != '\0'));
    }
    return true;
}

static void add_piece(boundary_gatherer *gatherer, const fd_boundary *named, uint32_t position,
                      fd_piece piece) {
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
    if (last && last->mark->graph == piece.mark->graph) {
        /* A wrapper has the name of the module inside it, and returns the same tensor again. */
        if (named->role == FD_MODULE_OUTPUT &&
            piece.mark->op->module_call < last->mark->op->module_call) {
            return;
        }
        piece.call = last->call + 1;
    }
    FD_PUSH(gatherer->arena, *pieces, piece);
}

static void read_graph(boundary_gatherer *gatherer, const fd_step_graph *graph) {
    const rank_activity activity = activity_of(gatherer->arena, graph);
    for (size_t i = 0; i < graph->value_count; i++) {
        const fd_value *value = &graph->values[i];
        fd_node *mark = fd_kind_of(value->node) == FD_MARK && is_boundary(&activity, value)
                            ? value->node
                            : returning_launch(&activity, value);
        fd_boundary named;
        if (mark && identify(gatherer, mark, &named)) {
            add_piece(gatherer, &named, value->position, (fd_piece){mark, value->access, 0});
        }
    }
}

static uint32_t most_calls(const fd_pieces *pieces) {
    uint32_t most = 0;
    for (size_t i = 0; i < pieces->count; i++) {
        most = pieces->items[i].call >= most ? pieces->items[i].call + 1 : most;
    }
    return most;
}

static bool has_microbatches(const fd_boundaries *all) {
    for (size_t i = 0; i < all->count; i++) {
        const fd_boundary *loss = all->items[i];
        if (loss->role == FD_LOSS &&
            (most_calls(&loss->pieces[0]) > 1 || most_calls(&loss->pieces[1]) > 1)) {
            return true;
        }
    }
    return false;
}

/* A value that is marked several times in a step is one boundary for each call. But microbatches
 * are one more way to split a batch, so their calls stay together as the pieces of one. */
static void split_by_call(boundary_gatherer *gatherer, fd_boundary *boundary, bool is_microbatched,
                          fd_boundaries *out) {
    const uint32_t calls[] = {most_calls(&boundary->pieces[0]), most_calls(&boundary->pieces[1])};
    const uint32_t most = calls[calls[1] > calls[0]];
    const bool is_batch = fd_is_forward(boundary) || boundary->role == FD_LOSS;
    const bool calls_split_batch =
        calls[0] == calls[1]
            ? is_microbatched && gatherer->comparison->is_distributed
            : gatherer->comparison->has_loss || gatherer->comparison->is_distributed;
    if (most == 1 || (is_batch && calls_split_batch)) {
        FD_PUSH(gatherer->arena, *out, boundary);
        return;
    }
    fd_boundary *parts = FD_NEW(gatherer->arena, fd_boundary, most);
    for (uint32_t call = 0; call < most; call++) {
        parts[call] = *boundary;
        parts[call].key = fd_mix(boundary->key, call);
        parts[call].pieces[0] = parts[call].pieces[1] = (fd_pieces){0};
        FD_PUSH(gatherer->arena, *out, &parts[call]);
    }
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < boundary->pieces[side].count; i++) {
            const fd_piece *piece = &boundary->pieces[side].items[i];
            FD_ASSERT(piece->call < most);
            FD_PUSH(gatherer->arena, parts[piece->call].pieces[side], *piece);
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
    const bool is_microbatched = has_microbatches(&gatherer.all);
    fd_boundaries all = {0};
    for (size_t i = 0; i < gatherer.all.count; i++) {
        split_by_call(&gatherer, gatherer.all.items[i], is_microbatched, &all);
    }
    put_in_order(&gatherer, &all);
    return all;
}
