/* Infers how the model is split over the ranks from the ops of a step, for jobs that do not say.
 * That tells a shard from a replica where both have the same name and the same starting values.
 *
 * Tensor and expert parallelism: one pass carries two facts along with each activation, the weight
 * that last multiplied it and whether an all-to-all has sent it to this rank. In
 *
 *   h = x @ up.weight + up.bias;  y = all_reduce(h @ down.weight) + down.bias
 *
 * both biases start as zeros on every rank. up.bias meets the product of up.weight, and so is
 * sharded as that is. down.bias comes after a collective, and is a replica. A parameter that is
 * used between two all-to-alls is an expert's.
 *
 * Pipeline parallelism: a pipeline is a chain of ranks that send each other messages, of which some
 * start their backward pass from a gradient and not from a loss. That tells it from a ring, whose
 * ranks are all alike. Its stages hold different parameters, often under the same names.
 *
 * Uneven inputs: inside a Join, a rank that has run out of batches takes no steps, so from then on
 * the ranks number one update differently. Its collectives still have one number on all of them. */
#include "analysis/replicas/param_table.h"

/* How parameters are used. */

typedef struct activation {
    fd_param_copy *weight; /* that last multiplied it, if no collective has come since */
    uint64_t expert_rank;  /* as in fd_param_copy */
} activation;

typedef struct usage_scan {
    fd_arena *arena;
    const fd_param_marks *param_marks;
    fd_map
        parameters; /* by place in memory, with their casts; indices into `param_marks`, from 1 */
    FD_VECTOR(activation) activations;
    fd_map by_storage; /* indices into `activations`, from 1 */
    fd_map by_launch;
    fd_map expert_ranks; /* by module */
} usage_scan;

static uint64_t memory_key(const fd_access *access) {
    return fd_mix(access->storage, (uint64_t)access->offset);
}

static fd_param_copy *parameter_in(const usage_scan *scan, const fd_access *access) {
    const uint64_t index =
        access->use == FD_READS ? fd_map_get(&scan->parameters, memory_key(access)) : 0;
    return index ? scan->param_marks->items[index - 1].copy : NULL;
}

static activation activation_at(const usage_scan *scan, const fd_map *map, uint64_t key) {
    const uint64_t index = fd_map_get(map, key);
    return index && index <= scan->activations.count ? scan->activations.items[index - 1]
                                                     : (activation){0};
}

static activation activation_of_reads(const usage_scan *scan, const fd_op *op) {
    activation merged = {0};
    fd_param_copy *own_weight = NULL;
    for (uint32_t i = 0; i < op->access_count; i++) {
        const fd_access *access = &op->accesses[i];
        fd_param_copy *parameter = parameter_in(scan, access);
        if (parameter && !fd_starts_constant(parameter)) {
            own_weight = !own_weight || parameter->layout->ndim > 1 ? parameter : own_weight;
        } else if (access->use == FD_READS && fd_dtype_is_float(access->layout->dtype)) {
            const activation input = activation_at(scan, &scan->by_storage, access->storage);
            merged = (activation){merged.weight ? merged.weight : input.weight,
                                  merged.expert_rank | input.expert_rank};
        }
    }
    return (activation){own_weight ? own_weight : merged.weight, merged.expert_rank};
}

static void set_activation(usage_scan *scan, const fd_op *op, activation output) {
    FD_PUSH(scan->arena, scan->activations, output);
    if (op->extras->collective) {
        fd_map_put(scan->arena, &scan->by_launch, op->serial, scan->activations.count);
    }
    for (uint32_t i = 0; i < op->access_count; i++) {
        if (op->accesses[i].use == FD_WRITES) {
            fd_map_put(scan->arena, &scan->by_storage, op->accesses[i].storage,
                       scan->activations.count);
        }
    }
}

/* The second all-to-all brings the tokens back. */
static void scan_collective(usage_scan *scan, const fd_op *op) {
    activation output = op->extras->collective ? activation_of_reads(scan, op)
                                               : activation_at(scan, &scan->by_launch, op->link);
    if (op->extras->collective && fd_op_is(op->site->name, FD_OP_ALL_TO_ALL)) {
        output.expert_rank = output.expert_rank ? 0 : op->extras->collective->group_rank + 1;
    }
    set_activation(scan, op, (activation){NULL, output.expert_rank});
}

static fd_usage usage_in(const usage_scan *scan, const fd_op *op, const fd_param_copy *parameter) {
    const char *name = op->site->name;
    if (fd_op_is(name, FD_OP_NORM) || strstr(op->site->module_class, "Norm") ||
        (fd_op_is(name, FD_OP_MULTIPLY) && parameter->start.digest &&
         fd_starts_constant(parameter))) {
        return FD_NORMALISES;
    }
    if (fd_op_is(name, FD_OP_EMBEDDING)) {
        return FD_EMBEDS;
    }
    /* A constant matrix does not show whether it is a shard, so its bias is treated as it is. */
    bool has_constant_matrix = false;
    for (uint32_t i = 0; i < op->access_count; i++) {
        const fd_param_copy *other = parameter_in(scan, &op->accesses[i]);
        has_constant_matrix |= other && other->layout->ndim > 1 && fd_starts_constant(other);
    }
    const bool is_product = fd_op_is(name, FD_OP_WEIGHT_PRODUCT);
    return is_product && (parameter->layout->ndim > 1 || has_constant_matrix) ? FD_MULTIPLIES
                                                                              : FD_ADDED;
}

/* Returns whether the op copies or casts a parameter. Its result then stands for the parameter. */
static bool note_parameter_copy(usage_scan *scan, const fd_op *op) {
    if (!(op->site->traits & FD_COPIES) || !op->access_count || !parameter_in(scan, op->accesses)) {
        return false;
    }
    const fd_access *target = &op->accesses[op->access_count - 1];
    if (op->access_count == 2 && !fd_map_get(&scan->parameters, memory_key(target))) {
        fd_map_put(scan->arena, &scan->parameters, memory_key(target),
                   fd_map_get(&scan->parameters, memory_key(op->accesses)));
    }
    return true;
}

static void scan_op(usage_scan *scan, const fd_op *op) {
    const activation output = activation_of_reads(scan, op);
    for (uint32_t i = 0; op->site->phase == FD_FORWARD && i < op->access_count; i++) {
        fd_param_copy *parameter = parameter_in(scan, &op->accesses[i]);
        if (parameter && parameter->usage == FD_NOT_USED) {
            parameter->usage = usage_in(scan, op, parameter);
            parameter->preceding_weight = output.weight == parameter ? NULL : output.weight;
            parameter->expert_rank = output.expert_rank;
        }
    }
    if (output.expert_rank && *op->site->module) {
        fd_map_put(scan->arena, &scan->expert_ranks, fd_hash_string(op->site->module),
                   output.expert_rank);
    }
    set_activation(scan, op, output);
}

void fd_note_usage(fd_arena *scratch, const fd_step_graph *graph,
                   const fd_param_marks *param_marks) {
    usage_scan scan = {.arena = scratch, .param_marks = param_marks};
    for (size_t i = 0; i < param_marks->count; i++) {
        if (param_marks->items[i].role == FD_PARAMETER) {
            fd_map_put(scratch, &scan.parameters, memory_key(param_marks->items[i].value->access),
                       i + 1);
        }
    }
    for (size_t i = 0; i < graph->step.op_count; i++) {
        const fd_op *op = &graph->step.ops[i];
        if (op->site->phase == FD_BACKWARD || op->site->phase == FD_OPTIMIZER) {
            continue;
        }
        if (op->site->kind == FD_LAUNCH || op->site->kind == FD_WAIT) {
            scan_collective(&scan, op);
        } else if (op->site->kind == FD_COMPUTE && !note_parameter_copy(&scan, op)) {
            scan_op(&scan, op);
        }
    }
    /* Under FSDP, ops read a gathered copy, and only the module's name says whose it is. */
    for (size_t i = 0; i < param_marks->count; i++) {
        fd_param_copy *copy = param_marks->items[i].copy;
        const char *dot = strrchr(copy->name, '.');
        if (copy->usage == FD_NOT_USED && dot) {
            const char *module = fd_copy_string(scratch, copy->name, (size_t)(dot - copy->name));
            copy->expert_rank = fd_map_get(&scan.expert_ranks, fd_hash_string(module));
        }
    }
}

/* Pipeline stages. */

void fd_note_peers(fd_param_table *table, fd_rank_params *rank_params, const fd_step_graph *graph) {
    fd_map known = {0};
    for (size_t i = 0; i < graph->step.op_count; i++) {
        const fd_op *op = &graph->step.ops[i];
        const fd_collective *message = op->extras->collective;
        if (op->site->role == FD_LOSS && op->access_count) {
            rank_params->has_scalar_loss |= op->accesses->layout->elements == 1;
        }
        if (!message || (message->pattern != FD_SEND && message->pattern != FD_RECEIVE)) {
            continue;
        }
        /* The sum and the product are the same from either end. */
        const uint64_t ends[] = {message->group_rank, (uint32_t)message->peer};
        const uint64_t link =
            fd_mix(fd_mix(fd_hash_string(message->group), ends[0] + ends[1]), ends[0] * ends[1]);
        if (!fd_map_put(&table->analysis->scratch, &known, link, 1)) {
            FD_PUSH(table->arena, rank_params->peer_keys, link);
        }
    }
}

/* Sets of the ranks that are connected by messages, by their indices. */
static fd_union_find find_chains(const fd_param_table *table, fd_arena *scratch) {
    fd_union_find chains = fd_union_find_of(scratch, table->ranks.count);
    fd_map other_ends = {0};
    for (size_t i = 0; i < table->ranks.count; i++) {
        const fd_keys *peer_keys = &table->ranks.items[i]->peer_keys;
        for (size_t k = 0; k < peer_keys->count; k++) {
            const uint64_t other = fd_map_put(scratch, &other_ends, peer_keys->items[k], i + 1);
            if (other) {
                fd_union(&chains, other - 1, i);
            }
        }
    }
    return chains;
}

void fd_find_stages(fd_param_table *table) {
    fd_arena *scratch = &table->analysis->scratch;
    const size_t count = table->ranks.count;
    const fd_union_find chains = find_chains(table, scratch);
    bool *is_pipeline = FD_NEW(scratch, bool, count);
    uint64_t *chain_lengths = FD_NEW(scratch, uint64_t, count);
    uint64_t *stage_sizes = FD_NEW(scratch, uint64_t, count);
    for (size_t i = 0; i < count; i++) {
        is_pipeline[fd_find_root(&chains, i)] |= !table->ranks.items[i]->has_scalar_loss;
    }
    for (size_t i = 0; i < count; i++) {
        fd_rank_params *rank_params = table->ranks.items[i];
        const size_t chain = fd_find_root(&chains, i);
        rank_params->stage = is_pipeline[chain] ? chain_lengths[chain]++ : 0;
        rank_params->rank_in_stage = stage_sizes[rank_params->stage]++;
    }
}

/* Uneven inputs. */

/* A rank that still has a batch calls this in each forward pass, and it launches an all-reduce. */
static const char join_function[] = "notify_join_context";

bool fd_uses_join(const fd_run_view *run_view) {
    for (size_t i = 0; i < run_view->traces.count; i++) {
        const fd_process *process = run_view->traces.items[i]->process;
        for (size_t k = 0; k < process->frames.count; k++) {
            const fd_frame *frame = process->frames.items[k];
            if (frame && fd_equal(frame->function, join_function)) {
                return true;
            }
        }
    }
    return false;
}

/* The step's last such all-reduce, or NULL. */
static const fd_collective *last_join_notice(const fd_step_graph *graph) {
    for (size_t i = graph ? graph->step.op_count : 0; i-- > 0;) {
        const fd_op *op = &graph->step.ops[i];
        for (const fd_frame *frame = op->site->stack; op->extras->collective && frame;
             frame = frame->caller) {
            if (fd_equal(frame->function, join_function)) {
                return op->extras->collective;
            }
        }
    }
    return NULL;
}

void fd_line_up_joined(fd_param_table *table, fd_run_view *run_view, int64_t update) {
    fd_arena *scratch = &table->analysis->scratch;
    uint64_t *notices = FD_NEW(scratch, uint64_t, table->ranks.count); /* sequences, from 1 */
    fd_map earliest = {0};                                             /* by process group */
    for (size_t i = 0; i < table->ranks.count; i++) {
        fd_rank_params *rank_params = table->ranks.items[i];
        rank_params->step = update - rank_params->lag;
        const fd_collective *notice =
            last_join_notice(fd_load_step(run_view->traces.items[i], rank_params->step));
        if (notice) {
            rank_params->join_group = fd_hash_string(notice->group);
            notices[i] = notice->sequence + 1;
            const uint64_t least = fd_map_get(&earliest, rank_params->join_group);
            fd_map_put(scratch, &earliest, rank_params->join_group,
                       least && least < notices[i] ? least : notices[i]);
        }
        fd_run_view_close(run_view);
    }
    for (size_t i = 0; i < table->ranks.count; i++) {
        fd_rank_params *rank_params = table->ranks.items[i];
        if (notices[i] != fd_map_get(&earliest, rank_params->join_group)) {
            rank_params->step = -1;
            rank_params->lag++;
        }
    }
}
