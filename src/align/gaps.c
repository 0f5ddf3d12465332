#include "align/gaps.h"

#include "align/keys.h"
#include "align/order.h"

void fd_join(fd_node *a, fd_node *b) {
    a->partner = b;
    b->partner = a;
}

static bool has_same_inputs(const fd_op *a, const fd_op *b) {
    bool same = a->access_count == b->access_count;
    for (uint32_t i = 0; same && i < a->access_count; i++) {
        same = a->accesses[i].use != FD_READS || fd_same_value(&a->accesses[i], &b->accesses[i]);
    }
    return same;
}

/* In these three, the context is each run's nodes. */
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

static size_t partner(void *context, size_t in_a) {
    fd_node *const *nodes = context;
    return nodes[0][in_a].partner ? fd_index_of(nodes[0][in_a].partner) : FD_UNPAIRED;
}

static void join(void *context, size_t in_a, size_t in_b) {
    fd_node *const *nodes = context;
    fd_join(&nodes[0][in_a], &nodes[1][in_b]);
}

void fd_fill_gaps(fd_arena *scratch, const fd_step_graph *graph_a, const fd_nodes waiting[2]) {
    if (!waiting[0].count || !waiting[1].count) {
        return;
    }
    fd_node *nodes[] = {graph_a->nodes, waiting[1].items[0]->graph->nodes};
    fd_sequences both = {.context = nodes,
                         .length = graph_a->step.op_count,
                         .partner = partner,
                         .likeness = likeness,
                         .join = join};
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < waiting[side].count; i++) {
            FD_PUSH(scratch, both.waiting[side], fd_index_of(waiting[side].items[i]));
        }
    }
    fd_pair_in_order(scratch, &both);
}
