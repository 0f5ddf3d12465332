/* Ops are paired by keys, from the most telling to the least: first by where they are and what they
 * compute, which survives any reordering, then by place alone where both runs came there equally
 * often. What is left is paired in order, between those pairs. Each pass is linear. */
#include "align/pair.h"

#include "align/gaps.h"
#include "align/keys.h"
#include "base/hash.h"
#include "base/occurrence.h"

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
    uint64_t arguments;
    uint64_t inputs;
    uint64_t outputs;
    uint64_t names;
    bool may_agree_by_chance; /* an extra draw equals the other run's next one */
} contents;

typedef struct alignment {
    fd_arena scratch;
    fd_step_graph *graphs[2];
    fd_nodes waiting[2];
    contents *contents[2]; /* of each waiting op */
    fd_occurrences alike;
    fd_map state_names[2];    /* by place in memory */
    uint64_t names_marked[2]; /* a hash of them all */
} alignment;

static uint64_t memory_key(const fd_access *access) {
    return fd_mix(access->storage, (uint64_t)access->offset);
}

/* An optimizer runs one line for every parameter, and only their names tell its ops apart. */
static void name_state(alignment *state, const fd_node *mark) {
    const fd_site *site = mark->op->site;
    if (site->role >= FD_GRADIENT && site->role <= FD_OPTIMIZER_STATE && mark->op->access_count) {
        fd_map_put(&state->scratch, &state->state_names[fd_side_of(mark)],
                   memory_key(mark->op->accesses), site->name_hash | 1);
        state->names_marked[fd_side_of(mark)] += site->name_hash;
    }
}

/* Clipping, too, runs one line for every gradient. The name of what such an op changes, or 0. */
static uint64_t state_changed_by(const fd_map *state_names, const fd_op *op) {
    const fd_access *last = op->access_count ? &op->accesses[op->access_count - 1] : NULL;
    return op->site->phase == FD_OTHER && last && last->use == FD_WRITES
               ? fd_map_get(state_names, memory_key(last))
               : 0;
}

static contents contents_of(const fd_map *state_names, const fd_op *op) {
    contents found = {.arguments = fd_mix_arguments(0, op),
                      .names = state_changed_by(state_names, op)};
    bool reads = false;
    for (uint32_t i = 0; i < op->access_count; i++) {
        const fd_access *access = &op->accesses[i];
        uint64_t *values = access->use == FD_WRITES ? &found.outputs : &found.inputs;
        reads |= access->use == FD_READS;
        *values = fd_mix(*values + access->layout->type_key, access->digest);
        if (op->site->phase == FD_OPTIMIZER) {
            found.names = fd_mix(found.names + access->layout->type_key,
                                 fd_map_get(state_names, memory_key(access)));
        }
    }
    found.may_agree_by_chance = !reads || op->draw;
    return found;
}

/* 0 if the op sits this pass out. */
static uint64_t key_of(const fd_node *node, const contents *its, const pass *how) {
    if (how->place != BY_FULL && (how->contents & INPUTS) && its->may_agree_by_chance) {
        return 0;
    }
    const fd_site_keys *keys = fd_keys_of(node);
    const uint64_t places[] = {keys->full, keys->near, keys->module, keys->name};
    const uint64_t sum = (how->contents & ARGUMENTS ? its->arguments : 0) +
                         (how->contents & INPUTS ? 3 * its->inputs : 0) +
                         (how->contents & OUTPUTS ? 5 * its->outputs : 0) +
                         (how->contents & NAMES ? 7 * its->names : 0);
    return fd_mix(places[how->place] + node->op->site->phase, sum) | 1;
}

static void drop_paired(fd_nodes *nodes, contents *theirs) {
    size_t kept = 0;
    for (size_t i = 0; i < nodes->count; i++) {
        if (!nodes->items[i]->partner) {
            theirs[kept] = theirs[i];
            nodes->items[kept++] = nodes->items[i];
        }
    }
    nodes->count = kept;
}

static void run_pass(alignment *state, const pass *how) {
    const fd_nodes *waiting = state->waiting;
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < waiting[side].count; i++) {
            state->alike.keys[side][i] =
                key_of(waiting[side].items[i], &state->contents[side][i], how);
        }
    }
    fd_pair_by_occurrence(&state->alike, waiting[0].count, waiting[1].count,
                          how->needs_equal_counts);
    for (size_t i = 0; i < waiting[0].count; i++) {
        if (state->alike.matches[i] != FD_NO_MATCH) {
            fd_join(waiting[0].items[i], waiting[1].items[state->alike.matches[i]]);
        }
    }
    drop_paired(&state->waiting[0], state->contents[0]);
    drop_paired(&state->waiting[1], state->contents[1]);
}

/* Where both runs have the same names, ops on two different tensors are no pair, however alike. */
static void part_mismatches(const alignment *state) {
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

static fd_status align(void *context, fd_error *error) {
    (void)error;
    alignment *state = context;
    for (int side = 0; side < 2; side++) {
        fd_step_graph *graph = state->graphs[side];
        FD_RESERVE(&state->scratch, state->waiting[side], graph->step.op_count);
        fd_map_reserve(&state->scratch, &state->state_names[side],
                       8 * graph->marked[FD_PARAMETER].count);
        for (size_t i = 0; i < graph->step.op_count; i++) {
            const fd_kind kind = fd_kind_of(&graph->nodes[i]);
            if (kind == FD_MARK) {
                name_state(state, &graph->nodes[i]);
            } else if (kind != FD_VIEW && kind != FD_ALLOCATE) {
                FD_PUSH(&state->scratch, state->waiting[side], &graph->nodes[i]);
            }
        }
        const fd_nodes *waiting = &state->waiting[side];
        state->contents[side] = fd_take_room(&state->scratch, waiting->count, sizeof(contents));
        for (size_t i = 0; i < waiting->count; i++) {
            state->contents[side][i] =
                contents_of(&state->state_names[side], waiting->items[i]->op);
        }
    }
    state->alike =
        fd_occurrences_for(&state->scratch, state->waiting[0].count, state->waiting[1].count);
    for (size_t i = 0; i < FD_COUNT(passes) && state->waiting[0].count && state->waiting[1].count;
         i++) {
        run_pass(state, &passes[i]);
    }
    fd_fill_gaps(&state->scratch, state->graphs[0], state->waiting);
    part_mismatches(state);
    return FD_OK;
}

fd_step_graph *fd_partner_graph(const fd_step_graph *graph) {
    return fd_load_step(graph->trace->partner, graph->number);
}

fd_node *fd_partner(fd_node *node) {
    fd_step_graph *graph = node->graph;
    if (!graph->is_aligned) {
        graph->is_aligned = true;
        fd_step_graph *other = fd_partner_graph(graph);
        if (other) {
            other->is_aligned = true;
            alignment state = {0};
            state.graphs[fd_side_of(node)] = graph;
            state.graphs[1 - fd_side_of(node)] = other;
            const fd_status status = fd_catch_oom(align, &state, NULL);
            fd_arena_free(&state.scratch);
            if (status != FD_OK) {
                fd_throw_oom();
            }
        }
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
