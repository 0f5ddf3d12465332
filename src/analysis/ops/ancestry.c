#include "analysis/ops/ancestry.h"

void fd_merge_ancestry(fd_ancestry *into, const fd_ancestry *other) {
    if (other->is_tainted) {
        into->error = into->is_tainted ? fd_worse(into->error, other->error) : other->error;
        into->is_tainted = true;
    }
    into->is_cut_off |= other->is_cut_off;
    into->draw = into->draw ? into->draw : other->draw;
    if (other->first && (!into->first || other->merit < into->merit ||
                         (other->merit == into->merit &&
                          other->first->node->op->serial < into->first->node->op->serial))) {
        into->first = other->first;
        into->merit = other->merit;
    }
}

static fd_ancestry *attach(fd_value *write) {
    write->ancestry = FD_NEW(&write->node->graph->step.arena, fd_ancestry, 1);
    write->ancestry->merit = FD_NO_OP;
    return write->ancestry;
}

static bool other_run_has(const fd_value *value) {
    fd_step_graph *facing = fd_partner_graph(value->node->graph);
    /* Zeros and single numbers are equal by chance. */
    return facing && value->access->digest && value->access->layout->elements > 1 &&
           !value->node->op->draw && fd_graph_holds(facing, value->access);
}

static void taint(fd_ancestry *ancestry, double error) {
    fd_merge_ancestry(ancestry, &(fd_ancestry){.is_tainted = true, .error = error});
}

static bool faces_lost_step(const fd_step_graph *graph) {
    return !fd_partner_graph(graph) && fd_step_entry_of(graph->trace->partner, graph->number);
}

/* Ops that pack tensors into buffers all look alike, so a pair of them that differs may well be a
 * wrong pair. So may a pair on different lines. Their inputs are a safer guide. */
static fd_value *trusted_counterpart(const fd_value *write) {
    fd_value *counterpart = fd_counterpart(write);
    const bool packs = fd_copied_from(write) || fd_node_is(write->node, FD_OP_CAT) ||
                       fd_node_is(write->node, FD_OP_CHUNK_CAT);
    return counterpart && (packs || !fd_sure_partner(write->node)) &&
                   fd_values_differ(write->access, counterpart->access)
               ? NULL
               : counterpart;
}

/* Settles a write without looking at its inputs, if that can be done. */
static bool settle(fd_walk *walk, fd_value *write, bool is_seed, const fd_query *why) {
    fd_value *counterpart = trusted_counterpart(write);
    if (counterpart) {
        fd_ancestry *ancestry = attach(write);
        ancestry->is_shared = !fd_values_differ(write->access, counterpart->access);
        if (!ancestry->is_shared) {
            fd_value *a = fd_side_of(write->node) ? counterpart : write;
            fd_value *b = fd_side_of(write->node) ? write : counterpart;
            const bool is_smooth = fd_dtype_is_float(a->access->layout->dtype);
            taint(ancestry, is_smooth ? fd_relative_error(a->access, b->access) : NAN);
            fd_follow(walk, a, b, why->downstream);
        }
        return true;
    }
    /* It is from before the other run begins, or is no news to it. */
    if (!fd_partner_graph(write->node->graph) || (!is_seed && other_run_has(write))) {
        fd_ancestry *ancestry = attach(write);
        ancestry->is_cut_off = faces_lost_step(write->node->graph);
        ancestry->is_shared = !ancestry->is_cut_off;
        return true;
    }
    /* An earlier step's walk has been here, and its graphs have been dropped since. */
    if (fd_was_seen(write) && !is_seed && !write->downstream) {
        taint(attach(write), NAN);
        return true;
    }
    return false;
}

/* If the op left the tensor as it found it, as a fused optimizer does a gradient, its read of it.
 */
static fd_value *untouched_read(const fd_values *inputs, const fd_value *write) {
    for (size_t i = 0; i < inputs->count; i++) {
        const fd_access *read = inputs->items[i]->access;
        if (fd_same_view(read, write->access) && fd_same_value(read, write->access)) {
            return inputs->items[i];
        }
    }
    return NULL;
}

static fd_values feeding_reads(fd_walk *walk, const fd_value *write) {
    fd_node *launch = fd_kind_of(write->node) == FD_WAIT ? fd_linked(write->node) : NULL;
    fd_values inputs = fd_inputs_of(&walk->scratch, write);
    for (uint32_t i = 0; launch && i < launch->op->access_count; i++) {
        FD_PUSH(&walk->scratch, inputs, &launch->values[i]);
    }
    size_t kept = 0;
    for (size_t i = 0; i < inputs.count; i++) {
        if (inputs.items[i]->access->use == FD_READS) {
            inputs.items[kept++] = inputs.items[i];
        }
    }
    inputs.count = kept;
    return inputs;
}

/* What has been accounted for before the optimizer or the step began is just a difference that
 * flows in. */
static bool is_old_news(const fd_value *source, const fd_value *write) {
    const bool enters_optimizer = write->node->op->site->phase == FD_OPTIMIZER &&
                                  source->node->op->site->phase != FD_OPTIMIZER;
    return source->ancestry->is_accounted_for &&
           (enters_optimizer || source->node->graph != write->node->graph);
}

/* Sums up the inputs' ancestries. Those that are not known yet go on `pending`, and then it returns
 * false. */
static bool gather(fd_walk *walk, fd_value *write, const fd_query *why, fd_values *pending,
                   fd_ancestry *sum) {
    const size_t waiting = pending->count;
    bool forks = false;
    *sum = (fd_ancestry){.merit = FD_NO_OP};
    fd_values inputs = feeding_reads(walk, write);
    fd_value *untouched = write == pending->items[0] ? NULL : untouched_read(&inputs, write);
    inputs = untouched ? (fd_values){&untouched, 1, 1} : inputs;
    for (size_t i = 0; i < inputs.count; i++) {
        /* Masks and indices are often built in other ways, far from where they take effect. */
        const bool is_data = fd_dtype_is_float(inputs.items[i]->access->layout->dtype) &&
                             inputs.items[i]->access->layout->ndim;
        if (other_run_has(inputs.items[i])) {
            forks |= is_data;
            continue;
        }
        const fd_sources sources = fd_sources_of(&walk->flow, inputs.items[i]);
        const fd_values writes = sources.writes;
        sum->is_cut_off |= sources.is_cut_off;
        for (size_t k = 0; k < writes.count; k++) {
            fd_value *source = writes.items[k];
            if (!source->ancestry && !settle(walk, source, false, why)) {
                FD_PUSH(&walk->scratch, *pending, source);
                continue;
            }
            if (is_old_news(source, write)) {
                forks |= is_data;
                taint(sum, source->error);
            } else {
                forks |= is_data && !source->ancestry->first;
                fd_merge_ancestry(sum, source->ancestry);
            }
        }
    }
    if (pending->count > waiting) {
        return false;
    }
    fd_ancestry own = {.first = write, .merit = forks ? FD_FORKS : FD_COMPUTES};
    own.merit = write->node->op->site->traits & FD_COPIES ? FD_ONLY_MOVES : own.merit;
    own.merit = fd_kind_of(write->node) == FD_WAIT ? FD_COMMUNICATES : own.merit;
    own.draw = write->node->op->draw ? write->node : NULL;
    if (!untouched) {
        fd_merge_ancestry(sum, &own);
    }
    if (fd_blame_race(walk, write->node, why)) {
        taint(sum, NAN);
    }
    return true;
}

bool fd_is_fed_a_difference(fd_walk *walk, fd_value *read, const fd_query *why) {
    const fd_values writes =
        other_run_has(read) ? (fd_values){0} : fd_sources_of(&walk->flow, read).writes;
    bool is_tainted = false;
    for (size_t i = 0; i < writes.count; i++) {
        const fd_value *counterpart = trusted_counterpart(writes.items[i]);
        /* Arithmetic on a whole buffer, such as dividing it by the ranks, is part of the packing.
         */
        const bool is_repacked = counterpart && counterpart->access->layout->elements !=
                                                    writes.items[i]->access->layout->elements;
        const fd_ancestry ancestry = fd_ancestry_of(walk, writes.items[i], is_repacked, why);
        is_tainted |= ancestry.is_tainted || ancestry.is_cut_off;
    }
    return is_tainted;
}

fd_ancestry fd_ancestry_of(fd_walk *walk, fd_value *write, bool as_one_sided, const fd_query *why) {
    if (!as_one_sided && trusted_counterpart(write) &&
        (write->ancestry || settle(walk, write, true, why))) {
        return *write->ancestry;
    }
    if (!as_one_sided && write->ancestry && write->ancestry->first) {
        return *write->ancestry;
    }
    if (!fd_partner_graph(write->node->graph)) {
        const bool is_cut_off = faces_lost_step(write->node->graph);
        return (fd_ancestry){.is_cut_off = is_cut_off, .is_shared = !is_cut_off, .merit = FD_NO_OP};
    }
    /* Writes only depend on earlier ones, so this ends. It keeps its own stack, as chains are long.
     */
    fd_values pending = {0};
    FD_PUSH(&walk->scratch, pending, write);
    fd_ancestry sum = {0};
    while (pending.count) {
        fd_value *top = pending.items[pending.count - 1];
        if (top != write && top->ancestry) {
            pending.count--;
        } else if (gather(walk, top, why, &pending, &sum)) {
            pending.count--;
            if (top != write || !as_one_sided) {
                *attach(top) = sum;
                fd_set_seen(top);
            }
        }
    }
    return sum;
}
