/* Finds the ops of a step that reach training state. An extra evaluation or a logged statistic does
 * not, and must not be compared with whatever the other run computes under the same module's name.
 *
 * One pass goes back through the step with a set of wanted storages. A mark of state wants its
 * storage, and an op that writes a wanted one wants its inputs. What a copy overwrites before
 * anything wants it is not wanted: an average that is swapped in for an evaluation, for one. */
#include "analysis/rounding/rounding.h"
#include "base/number_set.h"

#include "graph/dataflow.h"

/* Gradients that no optimizer takes count only where none does. A pipeline computes some from
 * unwritten memory, to learn their shapes. */
static bool is_training_state(const fd_layout_comparison *comparison, fd_role role) {
    switch (role) {
    case FD_MODEL_OUTPUT:
        return !comparison->has_loss;
    case FD_LEAF_GRADIENT:
        return !comparison->has_gradients;
    default:
        return role != FD_MODULE_OUTPUT && role != FD_MODEL_INPUT && role < FD_FINAL_STATE;
    }
}

typedef struct wanted_memory {
    fd_number_set storages;
    /* For storages that a copy overwrites: that write or an earlier read, as an index from 1. */
    fd_map next_uses;
} wanted_memory;

static bool is_overwritten(const fd_step_graph *graph, const wanted_memory *wanted,
                           const fd_access *access) {
    const uint64_t number = fd_map_get(&wanted->next_uses, access->storage);
    const fd_access *next = number ? graph->values[number - 1].access : NULL;
    return next && next->use == FD_WRITES && fd_covers(next, access);
}

/* For a live op. */
static void want_inputs(fd_arena *arena, const fd_node *node, wanted_memory *wanted) {
    for (uint32_t i = node->op->access_count; i-- > 0;) {
        const fd_value *value = &node->values[i];
        const uint64_t storage = value->access->storage;
        const bool reads = value->access->use == FD_READS;
        if (reads) {
            fd_set_add(arena, &wanted->storages, storage);
        }
        if (reads ? fd_map_get(&wanted->next_uses, storage) != 0
                  : value->previous_write && fd_copied_from(value)) {
            fd_map_put(arena, &wanted->next_uses, storage,
                       (uint64_t)(value - node->graph->values) + 1);
        }
    }
}

static bool touches_wanted(const fd_node *node, const wanted_memory *wanted) {
    const fd_op *op = node->op;
    for (uint32_t i = 0; i < op->access_count; i++) {
        const fd_access *access = &op->accesses[i];
        const bool counts = op->site->kind == FD_MARK || access->use == FD_WRITES;
        if (counts && (!access->storage || (fd_set_has(&wanted->storages, access->storage) &&
                                            !is_overwritten(node->graph, wanted, access)))) {
            return true;
        }
    }
    return false;
}

/* Where ops are missing, so is the dataflow through them. */
static bool has_gaps(const fd_report *report, const fd_step_graph *graph) {
    for (size_t i = 0; i < graph->step.op_count; i++) {
        if (fd_hides_work(graph->step.ops[i].site)) {
            return true;
        }
    }
    return fd_is_light(report);
}

static void add_live_ops(fd_rounding_judge *judge, const fd_step_graph *graph, fd_nodes *live) {
    fd_layout_comparison *comparison = judge->comparison;
    const bool keeps_all = has_gaps(comparison->analysis->report, graph);
    bool *is_live = FD_NEW(comparison->scratch, bool, graph->step.op_count);
    wanted_memory wanted = {0};
    for (size_t i = graph->step.op_count; i-- > 0;) {
        const fd_op *op = graph->nodes[i].op;
        const bool is_mark = op->site->kind == FD_MARK;
        /* What a collective is given may reach a result on another rank. */
        const bool is_root = is_mark ? is_training_state(comparison, op->site->role)
                                     : op->extras->collective != NULL;
        is_live[i] = keeps_all || is_root || touches_wanted(&graph->nodes[i], &wanted);
        if (is_live[i]) {
            want_inputs(comparison->scratch, &graph->nodes[i], &wanted);
        } else if (is_mark) {
            fd_map_put(comparison->scratch, &comparison->unused, (uintptr_t)&graph->nodes[i], 1);
        }
    }
    for (size_t i = 0; i < graph->step.op_count; i++) {
        if (is_live[i] && fd_kind_of(&graph->nodes[i]) == FD_COMPUTE) {
            FD_PUSH(comparison->scratch, *live, &graph->nodes[i]);
        }
    }
}

/* A number or two in a short dtype, such as a cast loss, does not round the whole step. */
static double shortest_epsilon(const fd_nodes *live) {
    double epsilon = 0;
    for (size_t i = 0; i < live->count; i++) {
        const fd_access *result = fd_float_result(live->items[i]);
        if (result && result->layout->elements > 2 && live->items[i]->op->site->phase != FD_SETUP) {
            epsilon = fmax(epsilon, fd_dtype_epsilon(result->layout->dtype));
        }
    }
    return epsilon;
}

void fd_find_live_ops(fd_rounding_judge *judge) {
    fd_layout_comparison *comparison = judge->comparison;
    comparison->unused = (fd_map){0};
    double epsilon = 0;
    for (int side = 0; side < 2; side++) {
        const fd_run_view *run_view = &comparison->analysis->run_views[side];
        judge->live[side] = (fd_nodes){0};
        for (size_t i = 0; i < run_view->traces.count; i++) {
            const fd_step_graph *graph = fd_load_step(run_view->traces.items[i], judge->step);
            if (graph) {
                add_live_ops(judge, graph, &judge->live[side]);
            }
        }
        const bool has_ops =
            judge->live[side].count > 0 && !fd_uses_tf32(run_view->traces.items[0]->process);
        epsilon = fmax(epsilon, has_ops ? shortest_epsilon(&judge->live[side])
                                        : fd_dtype_epsilon(fd_precision_of(comparison, side)));
    }
    judge->floor = fmax(FD_ERROR_FLOOR, FD_FLOOR_EPSILONS * epsilon);
}
