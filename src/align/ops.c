/* Which op of one run's step is which op of the other's.
 *
 * Ops are paired by hashes, in passes that go from the strongest evidence to the weakest. A pass
 * hashes each unpaired op's place in the program, together with some of what it computed, and pairs
 * the n-th op that has a hash with the n-th that has it on the other side.
 *
 *   - Place and all values: the two ops are surely the same, however the runs were reordered.
 *   - Place and inputs, or place alone: only if both runs came there equally often. If run B calls
 * a layer once more, counting could not say which call is the extra one.
 *   - The same again with a looser place, for code that has moved into another function.
 *
 * An op that is alone at its place on both sides would end up with the same partner whatever its
 * values are. Most are, so they are paired first, and their values are never hashed.
 *
 * What is left is paired in order, between the pairs that were found. Every pass is linear.
 *
 * For example, A runs mm, relu, mm and B runs mm, mul, relu, mm. The first mm pairs by its values.
 * The rest have other values, so relu and the second mm pair by place, and mul is left one-sided.
 */
#include "align/align.h"

#include "align/in_order.h"
#include "base/assert.h"
#include "base/hash.h"
#include "base/occurrence.h"

typedef FD_VECTOR(fd_node *) node_list;

enum { BY_FULL, BY_NEAR, BY_MODULE, BY_NAME };
/* NAMES stands for the shapes of an optimizer's tensors, and the names of those that have one. */
enum { ARGUMENTS = 1, INPUTS = 2, OUTPUTS = 4, NAMES = 8 };

typedef struct pass {
    int place;
    int contents;
    bool needs_equal_counts;
} pass;

static const pass passes[] = {
    {BY_FULL, ARGUMENTS | INPUTS | OUTPUTS | NAMES, false},
    {BY_FULL, INPUTS | NAMES, true},
    {BY_FULL, NAMES, true},
    {BY_FULL, ARGUMENTS | INPUTS | OUTPUTS, false},
    {BY_FULL, INPUTS, true},
    {BY_FULL, 0, true},
    {BY_NEAR, ARGUMENTS | INPUTS | OUTPUTS | NAMES, false},
    {BY_NEAR, INPUTS | NAMES, true},
    {BY_NEAR, NAMES, true},
    {BY_NEAR, ARGUMENTS | INPUTS | OUTPUTS, false},
    {BY_NEAR, INPUTS, true},
    {BY_NEAR, 0, true},
    {BY_MODULE, INPUTS, true},
    {BY_NAME, ARGUMENTS | INPUTS | OUTPUTS, false},
};

/* Hashes of what an op computes. */
typedef struct contents {
    const fd_site_keys *keys;
    uint64_t arguments;
    uint64_t inputs;
    uint64_t outputs;
    uint64_t names;
    uint8_t phase;
    bool may_agree_by_chance; /* a constant, or a draw: an extra one equals the other run's next */
} contents;

typedef struct alignment {
    fd_arena scratch;
    fd_step_graph *graphs[2];
    node_list unpaired[2];
    contents *contents[2]; /* of each waiting op */
    fd_occurrences occurrences;
    fd_map state_names[2];    /* by place in memory */
    uint64_t names_marked[2]; /* a hash of all the names */
} alignment;

static void join_nodes(fd_node *a, fd_node *b) {
    FD_ASSERT(!a->partner && !b->partner && a->graph != b->graph);
    a->partner = b;
    b->partner = a;
}

static uint64_t memory_key(const fd_access *access) {
    /* A map mixes its keys. */
    return access->storage * 0x9e3779b97f4a7c15U + (uint64_t)access->offset;
}

/* An optimizer runs one line for every parameter, and only their names tell its ops apart. */
static void name_state(alignment *state, const fd_node *mark) {
    const fd_site *site = mark->op->site;
    if (site->role >= FD_GRADIENT && site->role <= FD_OPTIMIZER_STATE && mark->op->access_count) {
        fd_map_put(&state->scratch, &state->state_names[fd_side_of(mark)],
                   memory_key(mark->op->accesses), fd_state_name(mark) | 1);
        state->names_marked[fd_side_of(mark)] += fd_state_name(mark);
    }
}

/* Clipping, too, runs one line for every gradient. The name of what such an op changes, or 0. */
static uint64_t state_changed_by(const fd_map *state_names, const fd_op *op) {
    const fd_access *last = op->access_count ? &op->accesses[op->access_count - 1] : NULL;
    return op->site->phase == FD_OTHER && last && last->use == FD_WRITES
               ? fd_map_get(state_names, memory_key(last))
               : 0;
}

static uint64_t names_of(const fd_map *state_names, const fd_op *op) {
    uint64_t names = state_changed_by(state_names, op);
    for (uint32_t i = 0; op->site->phase == FD_OPTIMIZER && i < op->access_count; i++) {
        const fd_access *access = &op->accesses[i];
        names =
            fd_mix(names + access->layout->type_key, fd_map_get(state_names, memory_key(access)));
    }
    return names;
}

static void hash_values(const fd_op *op, contents *found) {
    bool reads = false;
    uint64_t values[2] = {0, 0};
    for (uint32_t i = 0; i < op->access_count; i++) {
        const fd_access *access = &op->accesses[i];
        uint64_t *own = &values[access->use == FD_WRITES];
        reads |= access->use == FD_READS;
        *own = fd_mix(*own + access->layout->type_key, access->digest);
    }
    found->arguments = fd_mix_arguments(0, op);
    found->inputs = values[0];
    found->outputs = values[1];
    found->may_agree_by_chance = !reads || op->extras->draw;
}

/* 0 if this pass must not pair the op. */
static uint64_t key_of(const contents *computed, const pass *current_pass) {
    if (current_pass->place != BY_FULL && (current_pass->contents & INPUTS) &&
        computed->may_agree_by_chance) {
        return 0;
    }
    const fd_site_keys *keys = computed->keys;
    const uint64_t places[] = {keys->full, keys->near, keys->module, keys->name};
    const uint64_t sum = (current_pass->contents & ARGUMENTS ? computed->arguments : 0) +
                         (current_pass->contents & INPUTS ? 3 * computed->inputs : 0) +
                         (current_pass->contents & OUTPUTS ? 5 * computed->outputs : 0) +
                         (current_pass->contents & NAMES ? 7 * computed->names : 0);
    return fd_mix(places[current_pass->place] + computed->phase, sum) | 1;
}

static void hash_unpaired(alignment *state, const pass *current_pass) {
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < state->unpaired[side].count; i++) {
            state->occurrences.keys[side][i] = key_of(&state->contents[side][i], current_pass);
        }
    }
}

static void drop_paired(node_list *nodes, contents *computed) {
    size_t kept = 0;
    for (size_t i = 0; i < nodes->count; i++) {
        if (nodes->items[i]) {
            computed[kept] = computed[i];
            nodes->items[kept++] = nodes->items[i];
        }
    }
    nodes->count = kept;
}

static void join_matches(alignment *state) {
    node_list *unpaired = state->unpaired;
    bool has_any = false;
    for (size_t i = 0; i < unpaired[0].count; i++) {
        const uint32_t match = state->occurrences.matches[i];
        if (match != FD_NO_MATCH) {
            join_nodes(unpaired[0].items[i], unpaired[1].items[match]);
            unpaired[0].items[i] = unpaired[1].items[match] = NULL;
            has_any = true;
        }
    }
    for (int side = 0; has_any && side < 2; side++) {
        drop_paired(&unpaired[side], state->contents[side]);
    }
}

static bool has_same_inputs(const fd_op *a, const fd_op *b) {
    bool same = a->access_count == b->access_count;
    for (uint32_t i = 0; same && i < a->access_count; i++) {
        same = a->accesses[i].use != FD_READS || fd_same_value(&a->accesses[i], &b->accesses[i]);
    }
    return same;
}

/* The callbacks of fd_pair_in_order. Their context is each side's array of nodes. */
static uint32_t likeness(void *context, size_t in_a, size_t in_b) {
    fd_node *const *nodes = context;
    const fd_node *a = &nodes[0][in_a];
    const fd_node *b = &nodes[1][in_b];
    const fd_site_keys *x = fd_keys_of(a);
    const fd_site_keys *y = fd_keys_of(b);
    if (x->module != y->module || a->op->site->phase != b->op->site->phase) {
        return 0;
    }
    return 1 + 2 * (x->near == y->near) + 2 * (x->full == y->full) +
           2 * has_same_inputs(a->op, b->op);
}

static size_t partner_position(void *context, size_t in_a) {
    fd_node *const *nodes = context;
    return nodes[0][in_a].partner ? fd_index_of(nodes[0][in_a].partner) : FD_UNPAIRED;
}

static void join_positions(void *context, size_t in_a, size_t in_b) {
    fd_node *const *nodes = context;
    join_nodes(&nodes[0][in_a], &nodes[1][in_b]);
}

static void fill_gaps(fd_arena *scratch, const fd_step_graph *graph_a,
                      const node_list unpaired[2]) {
    if (!unpaired[0].count || !unpaired[1].count) {
        return;
    }
    fd_node *nodes[] = {graph_a->nodes, unpaired[1].items[0]->graph->nodes};
    fd_sequences both = {.context = nodes,
                         .length = graph_a->step.op_count,
                         .partner = partner_position,
                         .likeness = likeness,
                         .join = join_positions};
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < unpaired[side].count; i++) {
            FD_PUSH(scratch, both.waiting[side], fd_index_of(unpaired[side].items[i]));
        }
    }
    fd_pair_in_order(scratch, &both);
}

/* Where both runs have the same names, ops on two different tensors are no pair, however alike. */
static void unpair_mismatches(const alignment *state) {
    const fd_step_graph *graph = state->graphs[0];
    for (size_t i = 0; state->names_marked[0] == state->names_marked[1] && i < graph->step.op_count;
         i++) {
        fd_node *node = &graph->nodes[i];
        const uint64_t own = node->partner ? state_changed_by(&state->state_names[0], node->op) : 0;
        const uint64_t other =
            own ? state_changed_by(&state->state_names[1], node->partner->op) : 0;
        if (other && other != own) {
            node->partner->partner = NULL;
            node->partner = NULL;
        }
    }
}

static void list_ops(alignment *state, int side) {
    fd_step_graph *graph = state->graphs[side];
    node_list *unpaired = &state->unpaired[side];
    fd_map *state_names = &state->state_names[side];
    fd_map_reserve(&state->scratch, state_names, 8 * graph->marked[FD_PARAMETER].count);
    FD_RESERVE(&state->scratch, *unpaired, graph->step.op_count);
    for (size_t i = 0; i < graph->step.op_count; i++) {
        const fd_site *site = graph->step.ops[i].site;
        unpaired->items[unpaired->count] = &graph->nodes[i];
        unpaired->count += fd_can_have_partner(site);
        if (site->kind == FD_MARK) {
            name_state(state, &graph->nodes[i]);
        }
    }
    state->contents[side] = fd_take_room(&state->scratch, unpaired->count, sizeof(contents));
    for (size_t i = 0; i < unpaired->count; i++) {
        const fd_node *node = unpaired->items[i];
        state->contents[side][i] = (contents){.keys = fd_keys_of(node),
                                              .phase = node->op->site->phase,
                                              .names = names_of(state_names, node->op)};
    }
}

static fd_status align(void *context, fd_error *error) {
    (void)error;
    alignment *state = context;
    const node_list *unpaired = state->unpaired;
    list_ops(state, 0);
    list_ops(state, 1);
    state->occurrences = fd_occurrences_for(&state->scratch, unpaired[0].count, unpaired[1].count);
    hash_unpaired(state, &(pass){BY_FULL, NAMES, true});
    fd_pair_unique_keys(&state->occurrences, unpaired[0].count, unpaired[1].count);
    join_matches(state);
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < unpaired[side].count; i++) {
            hash_values(unpaired[side].items[i]->op, &state->contents[side][i]);
        }
    }
    /* The passes that go by names make no mismatches. */
    bool needs_name_check = false;
    for (size_t i = 0; i < FD_COUNT(passes) && unpaired[0].count && unpaired[1].count; i++) {
        needs_name_check |= !(passes[i].contents & NAMES);
        hash_unpaired(state, &passes[i]);
        fd_pair_by_occurrence(&state->occurrences, unpaired[0].count, unpaired[1].count,
                              passes[i].needs_equal_counts);
        join_matches(state);
    }
    fill_gaps(&state->scratch, state->graphs[0], unpaired);
    if (needs_name_check) {
        unpair_mismatches(state);
    }
    return FD_OK;
}

fd_step_graph *fd_partner_graph(const fd_step_graph *graph) {
    return fd_load_step(graph->trace->partner, graph->number);
}

void fd_align(fd_step_graph *const graphs[2]) {
    if (graphs[0]->is_aligned && graphs[1]->is_aligned) {
        return;
    }
    graphs[0]->is_aligned = graphs[1]->is_aligned = true;
    alignment state = {.scratch.spill = graphs[0]->step.arena.spill,
                       .graphs = {graphs[0], graphs[1]}};
    const fd_status status = fd_catch_oom(align, &state, NULL);
    fd_arena_free(&state.scratch);
    if (status != FD_OK) {
        fd_throw_oom();
    }
}

fd_node *fd_partner(fd_node *node) {
    fd_step_graph *graph = node->graph;
    if (!graph->is_aligned) {
        fd_step_graph *graphs[] = {graph, graph};
        graphs[!fd_side_of(node)] = fd_partner_graph(graph);

        if (graphs[0] && graphs[1]) {
            fd_align(graphs);
        }
        graph->is_aligned = true;
    }
    return node->partner;
}

fd_node *fd_sure_partner(fd_node *node) {
    fd_node *partner = fd_partner(node);
    return partner && fd_keys_of(partner)->line == fd_keys_of(node)->line ? partner : NULL;
}

fd_value *fd_counterpart(const fd_value *value) {
    const fd_node *partner = fd_partner(value->node);
    for (uint32_t i = 0; partner && i < partner->op->access_count;) {
        fd_value *first = &partner->values[i];
        if (first->access->slot == value->access->slot &&
            first->access->use == value->access->use) {
            return first->siblings == value->siblings ? first + value->position : NULL;
        }
        i += first->siblings;
    }
    return NULL;
}

uint32_t fd_call_number(fd_node *node) {
    fd_step_graph *graph = node->graph;
    if (!node->call_number) {
        fd_map counts = {0};
        for (size_t i = 0; i < graph->step.op_count; i++) {
            const uint64_t place = fd_keys_of(&graph->nodes[i])->full;
            graph->nodes[i].call_number =
                (uint32_t)fd_count_occurrence(&graph->step.arena, &counts, place) + 1;
        }
    }
    return node->call_number;
}

size_t fd_count_calls(const fd_node *node, bool in_other_run) {
    const fd_step_graph *graph = in_other_run ? fd_partner_graph(node->graph) : node->graph;
    const uint64_t line = fd_keys_of(node)->near;
    size_t count = 0;
    for (size_t i = 0; graph && i < graph->step.op_count; i++) {
        count += fd_keys_of(&graph->nodes[i])->near == line;
    }
    return count;
}
