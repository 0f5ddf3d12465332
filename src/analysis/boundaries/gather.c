/* Collects the marks of all ranks under names that both runs use, and puts them in the order in
 * which a difference spreads: the start, forward, the loss, backward, and the optimizer. */
#include <stdlib.h>

#include "analysis/boundaries/lineage.h"
#include "graph/dataflow.h"

typedef struct gathering {
    fd_match *match;
    fd_arena *arena;
    fd_boundaries all;
    fd_map by_key;  /* indices into `all`, from 1 */
    fd_map returns; /* by module: the place of its first output */
} gathering;

/* What one rank does in a step, as far as it bears on which values are boundaries. */
typedef struct traffic {
    fd_map messages; /* by storage and pattern */
    fd_map returned; /* module calls that have a marked output */
} traffic;

static traffic traffic_of(fd_arena *arena, const fd_step_graph *graph) {
    traffic found = {0};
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
static fd_node *returning_launch(const traffic *known, const fd_value *result) {
    fd_node *launch = fd_kind_of(result->node) == FD_WAIT && result->siblings == 1
                          ? fd_linked(result->node)
                          : NULL;
    const bool returns = launch && launch->graph == result->node->graph &&
                         fd_is_reduction(launch) && launch->op->site->phase == FD_FORWARD &&
                         *launch->op->site->module &&
                         !fd_map_get(&known->returned, launch->op->module_call) &&
                         result->node->op->module_call != launch->op->module_call;
    return returns ? launch : NULL;
}

/* What passes between pipeline stages is not the model's input, output or loss. */
static bool is_boundary(const traffic *known, const fd_value *value) {
    const fd_site *site = value->node->op->site;
    const uint64_t storage = value->access->storage;
    const bool is_sent = fd_map_get(&known->messages, fd_mix(storage, FD_SEND));
    switch (site->role) {
    case FD_MODEL_INPUT:
        return site->phase != FD_BACKWARD &&
               !fd_map_get(&known->messages, fd_mix(storage, FD_RECEIVE));
    case FD_MODEL_OUTPUT:
    case FD_MODULE_OUTPUT:
        return site->phase != FD_BACKWARD && (*site->module || !is_sent);
    case FD_LOSS:
        return !is_sent;
    default:
        return site->role != FD_NO_ROLE && site->role != FD_LEAF_GRADIENT;
    }
}

static bool is_optimizer_state(fd_role role) {
    return role == FD_OPTIMIZER_STATE || role == FD_INITIAL_OPTIMIZER_STATE;
}

/* Sets the role, module and name. Returns false if the other run's name for it is unknown. */
static bool identify(const gathering *the, const fd_node *mark, fd_boundary *out) {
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
                              : fd_common_name(the->match, fd_trace_of(mark), site->module);
        return out->module;
    }
    const char *own = fd_parent_name(the->arena, site->name);
    own = is_optimizer_state(site->role) ? fd_parent_name(the->arena, own) : own;
    const char *common = fd_common_name(the->match, fd_trace_of(mark), own);
    out->module = common ? common : own;
    if (!fd_equal(out->module, own)) {
        out->name = fd_format(the->arena, "%s%s%s", common, *common ? "." : "",
                              site->name + strlen(own) + (*own != '\0'));
    }
    return true;
}

static void add_piece(gathering *the, const fd_boundary *named, uint32_t position, fd_piece piece) {
    const uint64_t key = fd_mix(fd_mix(fd_hash_string(named->module), fd_hash_string(named->name)),
                                fd_mix(named->role, position));
    FD_RESERVE(the->arena, the->all, the->all.count + 1);
    if (!fd_map_get(&the->by_key, key)) {
        FD_PUSH(the->arena, the->all, fd_copy(the->arena, named, sizeof *named));
        fd_map_put(the->arena, &the->by_key, key, the->all.count);
    }
    fd_boundary *boundary = the->all.items[fd_map_get(&the->by_key, key) - 1];
    boundary->key = key;
    boundary->is_result |= piece.mark->op->site->role == FD_MODEL_OUTPUT;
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
    FD_PUSH(the->arena, *pieces, piece);
}

static void read_graph(gathering *the, const fd_step_graph *graph) {
    const traffic known = traffic_of(the->arena, graph);
    for (size_t i = 0; i < graph->value_count; i++) {
        const fd_value *value = &graph->values[i];
        fd_node *mark = fd_kind_of(value->node) == FD_MARK && is_boundary(&known, value)
                            ? value->node
                            : returning_launch(&known, value);
        fd_boundary named;
        if (mark && identify(the, mark, &named)) {
            add_piece(the, &named, value->position, (fd_piece){mark, value->access, 0});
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

/* Microbatches are one more way to cut a batch, so their calls stay together as pieces. */
static void split_by_call(gathering *the, fd_boundary *boundary, bool is_microbatched,
                          fd_boundaries *out) {
    const uint32_t calls[] = {most_calls(&boundary->pieces[0]), most_calls(&boundary->pieces[1])};
    const uint32_t most = calls[calls[1] > calls[0]];
    const bool is_batch = fd_is_forward(boundary) || boundary->role == FD_LOSS;
    const bool is_cut = calls[0] == calls[1] ? is_microbatched && the->match->cuts_differ
                                             : the->match->has_loss || the->match->cuts_differ;
    if (most == 1 || (is_batch && is_cut)) {
        FD_PUSH(the->arena, *out, boundary);
        return;
    }
    fd_boundary *parts = FD_NEW(the->arena, fd_boundary, most);
    for (uint32_t call = 0; call < most; call++) {
        parts[call] = *boundary;
        parts[call].key = fd_mix(boundary->key, call);
        parts[call].pieces[0] = parts[call].pieces[1] = (fd_pieces){0};
        FD_PUSH(the->arena, *out, &parts[call]);
    }
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < boundary->pieces[side].count; i++) {
            const fd_piece *piece = &boundary->pieces[side].items[i];
            FD_PUSH(the->arena, parts[piece->call].pieces[side], *piece);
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

static int by_stage_and_place(const void *left, const void *right) {
    const fd_boundary *a = *(const fd_boundary *const *)left;
    const fd_boundary *b = *(const fd_boundary *const *)right;
    if (stage_of(a->role) != stage_of(b->role)) {
        return stage_of(a->role) - stage_of(b->role);
    }
    return a->place != b->place ? (a->place > b->place) - (a->place < b->place)
                                : (a->key > b->key) - (a->key < b->key);
}

/* Lower ranks come first, as the earlier stages of a pipeline do. */
static size_t place_of(const gathering *the, const fd_boundary *boundary) {
    const int guide = the->match->guide;
    const fd_node *mark = fd_first_mark(boundary, boundary->pieces[guide].count ? guide : !guide);
    return ((size_t)fd_rank_of(mark) << 32) + fd_index_of(mark) + 1;
}

/* Backward meets the modules in reverse. Where a parameter of an outermost module, or of one that
 * was not called, is used is unknown: it comes last, so as not to take the blame for others. */
static void put_in_order(gathering *the, fd_boundaries *all) {
    for (size_t i = 0; i < all->count; i++) {
        fd_boundary *boundary = all->items[i];
        boundary->place = place_of(the, boundary);
        const uint64_t module = fd_hash_string(boundary->module);
        if (boundary->role == FD_MODULE_OUTPUT && *boundary->module &&
            boundary->pieces[the->match->guide].count && !fd_map_get(&the->returns, module)) {
            fd_map_put(the->arena, &the->returns, module, boundary->place);
        }
    }
    for (size_t i = 0; i < all->count; i++) {
        fd_boundary *boundary = all->items[i];
        if (boundary->role == FD_GRADIENT) {
            const size_t returned = fd_map_get(&the->returns, fd_hash_string(boundary->module));
            boundary->place = SIZE_MAX / 2 + (returned ? SIZE_MAX / 4 : SIZE_MAX / 2) -
                              (returned ? returned : boundary->place);
        }
    }
    if (all->count) {
        qsort((void *)all->items, all->count, sizeof(fd_boundary *), by_stage_and_place);
    }
}

fd_boundaries fd_gather_boundaries(fd_match *match, int64_t step) {
    gathering the = {.match = match, .arena = match->scratch};
    for (int side = 0; side < 2; side++) {
        const fd_run_view *run_view = &match->analysis->run_views[side];
        for (size_t i = 0; i < run_view->traces.count; i++) {
            const fd_step_graph *graph = fd_load_step(run_view->traces.items[i], step);
            if (!graph) {
                return (fd_boundaries){0};
            }
            read_graph(&the, graph);
        }
    }
    const bool is_microbatched = has_microbatches(&the.all);
    fd_boundaries all = {0};
    for (size_t i = 0; i < the.all.count; i++) {
        split_by_call(&the, the.all.items[i], is_microbatched, &all);
    }
    put_in_order(&the, &all);
    return all;
}
