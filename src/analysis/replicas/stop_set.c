/* Where the walk must stop when it compares two ranks.
 *
 * Two runs are meant to agree in everything. Two ranks are not: each has its own batch and its own
 * shards, and a walk that went behind those would report them as origins. So would one that went
 * behind drift that has an origin already. The stop set holds the memory of all three. It also
 * notes where the walk first hit a batch or a shard, which shows that a reduction is missing.
 *
 * Shards are known from the parameter table, and the model's inputs are marked. Targets are not:
 * they are what enters an op outside the model, beside something that the model made, and goes on
 * to a loss. A validation batch goes to none, and so does not count. */
#include "analysis/replicas/diagnose.h"
#include "base/assert.h"

/* Finding a rank's batches. */

/* What a storage holds. An op's result is of the highest kind among its inputs. */
enum { DATA = 1, NOISE, MODEL_MADE };

typedef struct batch_scan {
    fd_arena *arena;
    fd_map kinds;     /* by storage */
    fd_map launches;  /* the kinds of their inputs, by serial */
    bool is_mid_pass; /* the model has begun to run, and its loss is still to come */
    bool *is_data;    /* for each of the graph's values */
} batch_scan;

static bool runs_forward(const fd_node *node) {
    return node->op->site->phase != FD_BACKWARD && node->op->site->phase != FD_OPTIMIZER;
}

static bool is_in_loss(const fd_node *node) {
    return fd_ends_with(node->op->site->module_class, "Loss");
}

static uint64_t kind_of_inputs(const batch_scan *scan, const fd_op *op) {
    uint64_t kind = op->site->kind == FD_WAIT ? fd_map_get(&scan->launches, op->link) : DATA;
    for (uint32_t i = 0; i < op->access_count; i++) {
        const uint64_t input_kind = fd_map_get(&scan->kinds, op->accesses[i].storage);
        kind = op->accesses[i].use == FD_READS && input_kind > kind ? input_kind : kind;
    }
    /* A dropout mask is drawn while the pass is under way, and a batch before it. */
    return kind < NOISE && op->extras->draw && scan->is_mid_pass ? NOISE : kind ? kind : DATA;
}

static bool is_target(const batch_scan *scan, const fd_value *read) {
    const fd_access *access = read->access;
    const uint64_t kind = fd_map_get(&scan->kinds, access->storage);
    const bool is_compared =
        fd_node_is(read->node, FD_OP_COMPARES_TARGET) || !fd_dtype_is_float(access->layout->dtype);
    return access->use == FD_READS && access->layout->ndim &&
           (kind <= DATA || (kind == NOISE && is_compared));
}

static void scan_op(batch_scan *scan, const fd_node *node, bool is_in_model) {
    const fd_op *op = node->op;
    const uint64_t kind = is_in_model ? MODEL_MADE : kind_of_inputs(scan, op);
    const size_t first = (size_t)(node->values - node->graph->values);
    for (uint32_t i = 0; !is_in_model && kind == MODEL_MADE && i < op->access_count; i++) {
        scan->is_data[first + i] =
            op->site->kind == FD_COMPUTE && is_target(scan, &node->values[i]);
    }
    for (uint32_t i = 0; i < op->access_count; i++) {
        if (op->accesses[i].use == FD_WRITES) {
            fd_map_put(scan->arena, &scan->kinds, op->accesses[i].storage, kind);
        }
    }
    if (op->extras->collective) {
        fd_map_put(scan->arena, &scan->launches, op->serial, kind);
    }
    scan->is_mid_pass |= kind == MODEL_MADE && op->site->phase == FD_FORWARD;
}

static void find_data(batch_scan *scan, const fd_step_graph *graph,
                      const fd_param_marks *param_marks) {
    fd_map parameters = {0};
    for (size_t i = 0; i < param_marks->count; i++) {
        if (param_marks->items[i].role == FD_PARAMETER) {
            fd_map_put(scan->arena, &parameters, param_marks->items[i].value->access->storage, 1);
        }
    }
    for (size_t i = 0; i < graph->step.op_count; i++) {
        const fd_node *node = &graph->nodes[i];
        const fd_site *site = node->op->site;
        for (uint32_t k = 0; k < node->op->access_count; k++) {
            const uint64_t storage = node->op->accesses[k].storage;
            if (fd_map_get(&parameters, storage) || site->role == FD_MODEL_OUTPUT) {
                fd_map_put(scan->arena, &scan->kinds, storage, MODEL_MADE);
            }
            if (site->role == FD_MODEL_INPUT) {
                scan->is_data[node->values + k - graph->values] =
                    fd_map_get(&scan->kinds, storage) != MODEL_MADE;
            }
        }
        scan->is_mid_pass &= site->role != FD_LOSS;
        if (site->kind != FD_MARK && runs_forward(node)) {
            scan_op(scan, node, *site->module || (*site->module_class && !is_in_loss(node)));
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

fd_batches fd_batches_of(fd_arena *scratch, const fd_step_graph *graph,
                         const fd_param_marks *param_marks) {
    batch_scan scan = {.arena = scratch, .is_data = FD_NEW(scratch, bool, graph->value_count)};
    find_data(&scan, graph, param_marks);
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
            if (scan.is_data[value - graph->values]) {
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

/* The stop set. */

static uint64_t storage_key(const fd_value *value) {
    return fd_mix((uint64_t)fd_rank_of(value->node), value->access->storage);
}

void fd_add_stop(fd_stop_set *stop_set, const fd_value *value, fd_stop_reason reason) {
    fd_arena *scratch = &stop_set->table->analysis->scratch;
    FD_ASSERT(reason != FD_NO_STOP);
    const size_t next =
        fd_map_put(scratch, &stop_set->by_storage, storage_key(value), stop_set->regions.count + 1);
    FD_PUSH(scratch, stop_set->regions,
            (fd_stop_region){fd_access_hull(value->access), reason, next});
}

static bool is_shared_with(const fd_param_copy *copy, const fd_process *other) {
    for (size_t i = 0; copy->group && i < copy->group->copies.count; i++) {
        if (copy->group->copies.items[i]->rank_params->process == other) {
            return true;
        }
    }
    return false;
}

static fd_rank_params *rank_params_of(const fd_param_table *table, const fd_rank_trace *trace) {
    size_t index = 0;
    while (table->ranks.items[index]->process != trace->process) {
        index++;
        FD_ASSERT(index < table->ranks.count);
    }
    return table->ranks.items[index];
}

/* A collective can take the walk to further ranks, so each is added when it is first reached. */
static void add_rank_state(fd_stop_set *stop_set, fd_rank_trace *trace,
                           const fd_rank_trace *other) {
    fd_arena *scratch = &stop_set->table->analysis->scratch;
    const fd_step_graph *graph = fd_load_step(trace, stop_set->events->step);
    if (!graph || fd_map_put(scratch, &stop_set->added_traces, (uintptr_t)trace, 1)) {
        return;
    }
    fd_map being_explained = {0};
    for (size_t i = 0; i < stop_set->event_count; i++) {
        fd_map_put(scratch, &being_explained, (uintptr_t)stop_set->events[i].sides[0], 1);
    }
    const fd_param_marks param_marks =
        fd_find_param_marks(stop_set->table, rank_params_of(stop_set->table, trace), graph, NULL);
    for (size_t i = 0; i < param_marks.count; i++) {
        const fd_param_mark *param_mark = &param_marks.items[i];
        if (param_mark->role == FD_BUFFER ||
            fd_map_get(&being_explained, (uintptr_t)param_mark->copy)) {
            continue;
        }
        if (!is_shared_with(param_mark->copy, other->process)) {
            fd_add_stop(stop_set, param_mark->value, FD_STOP_OWN_SHARD);
        } else if (param_mark->role != FD_GRADIENT) {
            fd_add_stop(stop_set, param_mark->value, FD_STOP_EXPLAINED);
        }
    }
}

/* A reduce-scatter or an all-to-all is meant to give each of its members something else. */
static bool are_scattered(fd_value *const values[2]) {
    const fd_node *launches[2];
    for (int side = 0; side < 2; side++) {
        const fd_node *node = values[side]->node;
        launches[side] = fd_kind_of(node) == FD_WAIT ? fd_linked(node) : NULL;
        if (!launches[side] || !launches[side]->op->extras->collective) {
            return false;
        }
    }
    return fd_equal(launches[0]->op->extras->collective->group,
                    launches[1]->op->extras->collective->group) &&
           !fd_node_is(launches[0], FD_OP_SAME_ON_ALL_RANKS);
}

static fd_stop_reason stop_reason_of(const fd_stop_set *stop_set, fd_value *const values[2]) {
    for (size_t next = fd_map_get(&stop_set->by_storage, storage_key(values[0])); next;) {
        const fd_stop_region *region = &stop_set->regions.items[next - 1];
        if (fd_span_overlaps(region->bytes, fd_access_hull(values[0]->access))) {
            return region->reason;
        }
        next = region->next;
    }
    const fd_phase phase = values[0]->node->op->site->phase;
    if (stop_set->data_differs && (phase == FD_FORWARD || phase == FD_DATA)) {
        return FD_STOP_OWN_BATCH;
    }
    return are_scattered(values) ? FD_STOP_OWN_SHARD : FD_NO_STOP;
}

bool fd_is_in_stop_set(void *context, fd_value *const values[2], const fd_query *query) {
    fd_stop_set *stop_set = context;
    add_rank_state(stop_set, fd_trace_of(values[0]->node), fd_trace_of(values[1]->node));
    const fd_stop_reason reason = stop_reason_of(stop_set, values);
    if (reason && reason != FD_STOP_EXPLAINED && !stop_set->first_hit) {
        stop_set->first_hit = reason;
        stop_set->first_hit_reader = query->downstream;
    }
    return reason;
}
