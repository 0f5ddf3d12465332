/* Memory that a kernel is only lent is no input.
 *
 * A kernel may be given a workspace, or a generator's state that it has no use for. Those hold
 * whatever the allocator left there. The recorder knows some by their names. This file finds the
 * others by evidence: in another call of the kernel that argument differed too, and the results did
 * not.
 *
 * A kernel can absorb a small error in a real input as well. So the tensor must hold integers, and
 * no op of PyTorch's may have computed it. */
#include "analysis/ops/rules.h"

static bool may_be_junk(fd_walk *walk, fd_value *read) {
    const fd_sources sources = fd_sources_of(&walk->flow, read);
    bool is_computed = sources.has_gap;
    for (size_t i = 0; i < sources.writes.count; i++) {
        const fd_node *writer = sources.writes.items[i]->node;
        is_computed |= fd_kind_of(writer) != FD_COMPUTE || fd_node_is(writer, FD_OP_ATEN);
    }
    return !is_computed;
}

static bool is_same_argument(const fd_value *a, const fd_value *b) {
    return a->access->slot == b->access->slot && a->position == b->position;
}

/* Whether this call gave the same results on both sides, though that argument differed. */
static bool ignores_argument(const fd_node *call, const fd_value *argument) {
    bool differs = false;
    bool has_result = false;
    for (uint32_t i = 0; i < call->op->access_count; i++) {
        const fd_value *value = &call->values[i];
        const fd_value *other = fd_counterpart(value);
        if (is_same_argument(value, argument)) {
            differs |= value->access->use == FD_READS && other &&
                       fd_values_differ(value->access, other->access);
        } else if (value->access->use == FD_WRITES && value->access->slot != FD_HIDDEN_SLOT &&
                   fd_dtype_is_float(value->access->layout->dtype)) {
            if (!other || !fd_same_value(value->access, other->access)) {
                return false;
            }
            /* Zeros, as after a mask, come out whatever goes in. */
            has_result |= value->access->digest && fd_changes_memory(call->op, value->access);
        }
    }
    return differs && has_result;
}

static bool is_ignored_in(const fd_step_graph *graph, const fd_value *argument) {
    const uint64_t kernel = fd_keys_of(argument->node)->name;
    for (size_t i = 0; graph && fd_partner_graph(graph) && i < graph->step.op_count; i++) {
        const fd_node *call = &graph->nodes[i];
        if (fd_keys_of(call)->name == kernel && ignores_argument(call, argument)) {
            return true;
        }
    }
    return false;
}

bool fd_is_lent(fd_walk *walk, fd_value *a, fd_value *b) {
    const fd_node *call = a->node;
    if (fd_kind_of(call) != FD_COMPUTE || fd_node_is(call, FD_OP_ATEN) ||
        a->access->use != FD_READS || fd_dtype_is_float(a->access->layout->dtype) ||
        a->access->layout->type_key != b->access->layout->type_key || !may_be_junk(walk, a) ||
        !may_be_junk(walk, b)) {
        return false;
    }
    const uint64_t key = fd_mix(fd_mix(fd_hash_string("lent"), fd_keys_of(call)->name),
                                fd_mix(a->access->slot, a->position));
    if (fd_map_get(&walk->lent, key)) {
        return true;
    }
    const uint64_t searched = fd_mix(key, (uintptr_t)call->graph);
    if (fd_map_put(walk->scratch, &walk->memo, searched, 1)) {
        return false;
    }
    const bool is_lent = is_ignored_in(call->graph, a) ||
                         is_ignored_in(fd_load_step(fd_trace_of(call), call->graph->number - 1), a);
    if (is_lent) {
        fd_map_put(walk->arena, &walk->lent, key, 1);
    }
    return is_lent;
}
