/* One pass carries a context along with each activation: the weight that last multiplied it, which
 * a collective clears, and whether an all-to-all has dealt it out to this rank. A zero bias that
 * meets the product of a sharded weight is a shard, and so is any parameter of an expert. */
#include "analysis/replicas/usage.h"

typedef struct context {
    fd_holding *weight;
    uint64_t route;
} context;

typedef struct scan {
    fd_arena *arena;
    const fd_sightings *seen;
    fd_map parameters; /* by place in memory, with their casts; indices into `seen`, from 1 */
    FD_VECTOR(context) contexts;
    fd_map by_storage; /* indices into `contexts`, from 1 */
    fd_map by_launch;
    fd_map routes; /* by module */
} scan;

static uint64_t memory_key(const fd_access *access) {
    return fd_mix(access->storage, (uint64_t)access->offset);
}

static fd_holding *parameter_in(const scan *pass, const fd_access *access) {
    const uint64_t index =
        access->use == FD_READS ? fd_map_get(&pass->parameters, memory_key(access)) : 0;
    return index ? pass->seen->items[index - 1].holding : NULL;
}

static context context_at(const scan *pass, const fd_map *map, uint64_t key) {
    const uint64_t index = fd_map_get(map, key);
    return index && index <= pass->contexts.count ? pass->contexts.items[index - 1] : (context){0};
}

static context context_of_reads(const scan *pass, const fd_op *op) {
    context all = {0};
    fd_holding *own_weight = NULL;
    for (uint32_t i = 0; i < op->access_count; i++) {
        const fd_access *access = &op->accesses[i];
        fd_holding *parameter = parameter_in(pass, access);
        if (parameter && !fd_starts_constant(parameter)) {
            own_weight = !own_weight || parameter->layout->ndim > 1 ? parameter : own_weight;
        } else if (access->use == FD_READS && fd_dtype_is_float(access->layout->dtype)) {
            const context one = context_at(pass, &pass->by_storage, access->storage);
            all = (context){all.weight ? all.weight : one.weight, all.route | one.route};
        }
    }
    return (context){own_weight ? own_weight : all.weight, all.route};
}

static void set_context(scan *pass, const fd_op *op, context made) {
    FD_PUSH(pass->arena, pass->contexts, made);
    if (op->collective) {
        fd_map_put(pass->arena, &pass->by_launch, op->serial, pass->contexts.count);
    }
    for (uint32_t i = 0; i < op->access_count; i++) {
        if (op->accesses[i].use == FD_WRITES) {
            fd_map_put(pass->arena, &pass->by_storage, op->accesses[i].storage,
                       pass->contexts.count);
        }
    }
}

/* The second all-to-all brings the tokens back. */
static void pass_collective(scan *pass, const fd_op *op) {
    context made =
        op->collective ? context_of_reads(pass, op) : context_at(pass, &pass->by_launch, op->link);
    if (op->collective && fd_op_is(op->site->name, FD_OP_ALL_TO_ALL)) {
        made.route = made.route ? 0 : op->collective->group_rank + 1;
    }
    set_context(pass, op, (context){NULL, made.route});
}

static fd_usage usage_in(const scan *pass, const fd_op *op, const fd_holding *parameter) {
    const char *name = op->site->name;
    if (fd_op_is(name, FD_OP_NORM) || strstr(op->site->module_class, "Norm") ||
        (fd_op_is(name, FD_OP_MULTIPLY) && parameter->start.digest &&
         fd_starts_constant(parameter))) {
        return FD_NORMALISES;
    }
    if (fd_op_is(name, FD_OP_EMBEDDING)) {
        return FD_EMBEDS;
    }
    /* A bias beside a matrix of zeros is as much in doubt as the matrix. */
    bool has_blank_matrix = false;
    for (uint32_t i = 0; i < op->access_count; i++) {
        const fd_holding *other = parameter_in(pass, &op->accesses[i]);
        has_blank_matrix |= other && other->layout->ndim > 1 && fd_starts_constant(other);
    }
    const bool is_product = fd_op_is(name, FD_OP_WEIGHT_PRODUCT);
    return is_product && (parameter->layout->ndim > 1 || has_blank_matrix) ? FD_MULTIPLIES
                                                                           : FD_ADDED;
}

static bool passes_on_a_parameter(scan *pass, const fd_op *op) {
    if (!(op->site->traits & FD_COPIES) || !op->access_count || !parameter_in(pass, op->accesses)) {
        return false;
    }
    const fd_access *copy = &op->accesses[op->access_count - 1];
    if (op->access_count == 2 && !fd_map_get(&pass->parameters, memory_key(copy))) {
        fd_map_put(pass->arena, &pass->parameters, memory_key(copy),
                   fd_map_get(&pass->parameters, memory_key(op->accesses)));
    }
    return true;
}

static void pass_op(scan *pass, const fd_op *op) {
    const context made = context_of_reads(pass, op);
    for (uint32_t i = 0; op->site->phase == FD_FORWARD && i < op->access_count; i++) {
        fd_holding *parameter = parameter_in(pass, &op->accesses[i]);
        if (parameter && parameter->usage == FD_NOT_USED) {
            parameter->usage = usage_in(pass, op, parameter);
            parameter->follows = made.weight == parameter ? NULL : made.weight;
            parameter->route = made.route;
        }
    }
    if (made.route && *op->site->module) {
        fd_map_put(pass->arena, &pass->routes, fd_hash_string(op->site->module), made.route);
    }
    set_context(pass, op, made);
}

void fd_note_usage(fd_arena *scratch, const fd_step_graph *graph, const fd_sightings *seen) {
    scan pass = {.arena = scratch, .seen = seen};
    for (size_t i = 0; i < seen->count; i++) {
        if (seen->items[i].role == FD_PARAMETER) {
            fd_map_put(scratch, &pass.parameters, memory_key(seen->items[i].mark->access), i + 1);
        }
    }
    for (size_t i = 0; i < graph->step.op_count; i++) {
        const fd_op *op = &graph->step.ops[i];
        if (op->site->phase == FD_BACKWARD || op->site->phase == FD_OPTIMIZER) {
            continue;
        }
        if (op->site->kind == FD_LAUNCH || op->site->kind == FD_WAIT) {
            pass_collective(&pass, op);
        } else if (op->site->kind == FD_COMPUTE && !passes_on_a_parameter(&pass, op)) {
            pass_op(&pass, op);
        }
    }
    /* Under FSDP, ops read a gathered copy, and only the module's name says whose it is. */
    for (size_t i = 0; i < seen->count; i++) {
        fd_holding *holding = seen->items[i].holding;
        const char *dot = strrchr(holding->name, '.');
        if (holding->usage == FD_NOT_USED && dot) {
            const char *module =
                fd_copy_string(scratch, holding->name, (size_t)(dot - holding->name));
            holding->route = fd_map_get(&pass.routes, fd_hash_string(module));
        }
    }
}
