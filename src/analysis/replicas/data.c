/* Targets are not marked. They are what enters an op outside the model, beside something that the
 * model made, and goes on to a loss. A validation batch goes to none, and so does not count. */
#include "analysis/replicas/data.h"

enum { DATA = 1, NOISE, MODEL_MADE };

typedef struct scan {
    fd_arena *arena;
    fd_map kinds; /* by storage */
    fd_map launches;
    bool is_mid_pass;
    bool *is_data; /* for each of the graph's values */
} scan;

static bool runs_forward(const fd_node *node) {
    return node->op->site->phase != FD_BACKWARD && node->op->site->phase != FD_OPTIMIZER;
}

static bool is_in_loss(const fd_node *node) {
    return fd_ends_with(node->op->site->module_class, "Loss");
}

static uint64_t kind_of_inputs(const scan *pass, const fd_op *op) {
    uint64_t kind = op->site->kind == FD_WAIT ? fd_map_get(&pass->launches, op->link) : DATA;
    for (uint32_t i = 0; i < op->access_count; i++) {
        const uint64_t own = fd_map_get(&pass->kinds, op->accesses[i].storage);
        kind = op->accesses[i].use == FD_READS && own > kind ? own : kind;
    }
    /* A dropout mask is drawn while the pass is under way, and a batch before it. */
    return kind < NOISE && op->draw && pass->is_mid_pass ? NOISE : kind ? kind : DATA;
}

static bool is_target(const scan *pass, const fd_value *read) {
    const fd_access *access = read->access;
    const uint64_t kind = fd_map_get(&pass->kinds, access->storage);
    const bool is_compared =
        fd_node_is(read->node, FD_OP_COMPARES_TARGET) || !fd_dtype_is_float(access->layout->dtype);
    return access->use == FD_READS && access->layout->ndim &&
           (kind <= DATA || (kind == NOISE && is_compared));
}

static void pass_op(scan *pass, const fd_node *node, bool is_in_model) {
    const fd_op *op = node->op;
    const uint64_t kind = is_in_model ? MODEL_MADE : kind_of_inputs(pass, op);
    const size_t first = (size_t)(node->values - node->graph->values);
    for (uint32_t i = 0; !is_in_model && kind == MODEL_MADE && i < op->access_count; i++) {
        pass->is_data[first + i] =
            op->site->kind == FD_COMPUTE && is_target(pass, &node->values[i]);
    }
    for (uint32_t i = 0; i < op->access_count; i++) {
        if (op->accesses[i].use == FD_WRITES) {
            fd_map_put(pass->arena, &pass->kinds, op->accesses[i].storage, kind);
        }
    }
    if (op->collective) {
        fd_map_put(pass->arena, &pass->launches, op->serial, kind);
    }
    pass->is_mid_pass |= kind == MODEL_MADE && op->site->phase == FD_FORWARD;
}

static void find_data(scan *pass, const fd_step_graph *graph, const fd_sightings *seen) {
    fd_map parameters = {0};
    for (size_t i = 0; i < seen->count; i++) {
        if (seen->items[i].role == FD_PARAMETER) {
            fd_map_put(pass->arena, &parameters, seen->items[i].mark->access->storage, 1);
        }
    }
    for (size_t i = 0; i < graph->step.op_count; i++) {
        const fd_node *node = &graph->nodes[i];
        const fd_site *site = node->op->site;
        for (uint32_t k = 0; k < node->op->access_count; k++) {
            const uint64_t storage = node->op->accesses[k].storage;
            if (fd_map_get(&parameters, storage) || site->role == FD_MODEL_OUTPUT) {
                fd_map_put(pass->arena, &pass->kinds, storage, MODEL_MADE);
            }
            if (site->role == FD_MODEL_INPUT) {
                pass->is_data[node->values + k - graph->values] =
                    fd_map_get(&pass->kinds, storage) != MODEL_MADE;
            }
        }
        pass->is_mid_pass &= site->role != FD_LOSS;
        if (site->kind != FD_MARK && runs_forward(node)) {
            pass_op(pass, node, *site->module || (*site->module_class && !is_in_loss(node)));
        }
    }
}

/* Which loss an op's results go to, from 1; 0 if none. */
static uint64_t loss_fed_by(const fd_map *needed, const fd_op *op) {
    uint64_t loss = 0;
    for (uint32_t i = 0; !loss && i < op->access_count; i++) {
        const fd_use use = op->accesses[i].use;
        if (use == FD_WRITES || use == FD_WILL_RECEIVE || op->site->role == FD_MODEL_INPUT) {
            loss = fd_map_get(needed, op->accesses[i].storage);
        }
    }
    return loss;
}

fd_batches fd_batches_of(fd_arena *scratch, const fd_step_graph *graph, const fd_sightings *seen) {
    scan pass = {.arena = scratch, .is_data = FD_NEW(scratch, bool, graph->value_count)};
    find_data(&pass, graph, seen);
    fd_batches batches = {.losses = fd_marked(scratch, graph, FD_LOSS).count};
    fd_map needed = {0};
    bool feeds_loss_module = false;
    for (size_t i = graph->step.op_count, losses_left = batches.losses; i-- > 0;) {
        fd_node *node = &graph->nodes[i];
        const fd_role role = node->op->site->role;
        feeds_loss_module = role ? feeds_loss_module : is_in_loss(node);
        uint64_t loss = batches.losses ? loss_fed_by(&needed, node->op) : 1;
        loss = role == FD_LOSS && losses_left ? losses_left-- : loss;
        for (uint32_t k = 0;
             loss && (runs_forward(node) || role == FD_LOSS) && k < node->op->access_count; k++) {
            fd_value *value = &node->values[k];
            if (value->access->use == FD_READS) {
                fd_map_put(scratch, &needed, value->access->storage, loss);
            }
            if (pass.is_data[value - graph->values]) {
                const uint64_t key = fd_content_key(value->access);
                /* A mark does not say which module it enters, and the op after it does. */
                const bool is_input = role == FD_MODEL_INPUT && !feeds_loss_module;
                *(is_input ? &batches.inputs : &batches.targets) += key;
                batches.first += loss == 1 ? key : 0;
                FD_PUSH(scratch, batches.reads, value);
            }
        }
    }
    return batches;
}
