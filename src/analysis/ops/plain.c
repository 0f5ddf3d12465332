/* Plain ops: those that only pass a difference on.
 *
 * Once two runs have parted, nearly every op is the same op on both sides, with the same scalars,
 * and each of its inputs comes straight from such an op. No rule of reads.c or writes.c has
 * anything to say about it, yet trying them would be most of the walk's work. Whether an op is
 * plain does not depend on the walk, so threads work that out beforehand, with the errors of its
 * inputs, and the walk only follows the links. This changes no result: a new rule that applies to
 * such an op must make it fail a test here.
 *
 * Parameters and the optimizer's state were written in the step before. Those writes are carried
 * over when the walk has been at them, so that their step need not be loaded again. */
#include "analysis/ops/rules.h"

/* What `plain` of a graph of run A says about each value. */
enum {
    NOT_PLAIN, /* also a read that agrees */
    OTHER_READ,
    PLAIN_READ,   /* the error of its link is that of its source */
    EARLIER_READ, /* of something that its step has not written */
    PLAIN_WRITE,
    MAY_JUMP, /* a plain write for fd_check_jump */
    FOLLOWED  /* the walk has followed the inputs of its op, for another result */
};

/* Two last writes of a step. Their accesses have no `values`. */
typedef struct carried_write {
    fd_access sides[2];
    double error;
} carried_write;

typedef struct fd_carried_writes {
    int64_t steps[2];  /* in each run's own count */
    fd_map by_storage; /* of run A; indices, from 1 */
    FD_VECTOR(carried_write) all;
} fd_carried_writes;

/* Reads. */

static bool are_plain_sources(const fd_value *a, const fd_value *b) {
    return a && b && fd_kind_of(a->node) == FD_COMPUTE && fd_sure_partner(a->node) == b->node &&
           a->access->slot == b->access->slot && a->position == b->position &&
           fd_values_differ(a->access, b->access) &&
           fd_same_arrangement(a->access->layout, b->access->layout);
}

static bool sees_unchanged(const fd_access *read, const fd_access *write) {
    if (read->use != FD_READS) {
        return false;
    }
    return fd_covers(write, read) && (read->digest == write->digest || !fd_has_digest(read) ||
                                      !fd_has_digest(write) || !fd_same_view(read, write));
}

/* Whether each read sees its write alone, and both see the same part. */
static bool see_alike(const fd_access *a, const fd_access *b, const fd_access *write_a,
                      const fd_access *write_b) {
    return a->offset - write_a->offset == b->offset - write_b->offset &&
           sees_unchanged(a, write_a) && sees_unchanged(b, write_b) &&
           fd_same_arrangement(a->layout, b->layout);
}

static bool are_plain_reads(const fd_value *a, const fd_value *b) {
    return are_plain_sources(a->previous_write, b->previous_write) &&
           see_alike(a->access, b->access, a->previous_write->access, b->previous_write->access);
}

static const carried_write *carried_source(const fd_value *a, const fd_value *b) {
    const fd_rank_trace *trace = fd_trace_of(a->node);
    const fd_carried_writes *carried = trace->carried;
    if (!carried || a->previous_write || b->previous_write ||
        trace->partner != fd_trace_of(b->node) || fd_earlier_step(a) != carried->steps[0] ||
        fd_earlier_step(b) != carried->steps[1]) {
        return NULL;
    }
    const uint64_t number = fd_map_get(&carried->by_storage, a->access->storage);
    const carried_write *write = number ? &carried->all.items[number - 1] : NULL;
    return write && write->sides[1].storage == b->access->storage &&
                   see_alike(a->access, b->access, &write->sides[0], &write->sides[1])
               ? write
               : NULL;
}

/* Reads that have no sketches take the error of the writes. */
static fd_read_diff diff_of(const fd_access *a, const fd_access *b, const fd_access *write,
                            double write_error) {
    const double own = a->evidence >= FD_STATISTICS ? fd_relative_error(a, b) : NAN;
    const double error = isnan(own) ? write_error : own;
    return (fd_read_diff){.differs = true,
                          .error = fd_dtype_is_float(a->layout->dtype) ? error : NAN,
                          .error_is_whole =
                              !isnan(own) || a->layout->elements == write->layout->elements};
}

bool fd_follow_plain_reads(fd_walk *walk, fd_value *a, fd_value *b, const fd_query *query,
                           fd_read_diff *diff) {
    if (are_plain_reads(a, b)) {
        fd_value *write = a->previous_write;
        const double error = fd_error_between(walk, write, b->previous_write);
        fd_follow_measured(walk, (fd_step_graph *const[]){a->node->graph, b->node->graph},
                           (fd_pair){{write, b->previous_write}}, query->downstream, error);
        *diff = diff_of(a->access, b->access, write->access, error);
        return true;
    }
    const carried_write *carried = carried_source(a, b);
    if (carried) {
        *diff = diff_of(a->access, b->access, &carried->sides[0], carried->error);
    }
    return carried;
}

static bool is_last_write(const fd_value *write) {
    return fd_last_write(write->node->graph, write->access->storage) == write;
}

/* A pair of marks that are of other steps than those carried so far replaces them. */
void fd_carry_writes(fd_walk *walk, const fd_pair *state) {
    fd_value *const writes[] = {state->sides[0]->previous_write, state->sides[1]->previous_write};
    const fd_role role = state->sides[0]->node->op->site->role;
    if ((role != FD_PARAMETER && role != FD_BUFFER && role != FD_OPTIMIZER_STATE) ||
        !are_plain_sources(writes[0], writes[1])) {
        return;
    }
    carried_write added = {.error = fd_error_between(walk, writes[0], writes[1])};
    int64_t steps[2];
    for (int side = 0; side < 2; side++) {
        if (!fd_was_seen(writes[side]) || !is_last_write(writes[side])) {
            return;
        }
        added.sides[side] = *writes[side]->access;
        added.sides[side].values = NULL;
        steps[side] = writes[side]->node->graph->entry->number;
    }
    fd_rank_trace *trace = fd_trace_of(writes[0]->node);
    trace->carried = trace->carried ? trace->carried : FD_NEW(walk->arena, fd_carried_writes, 1);
    fd_carried_writes *carried = trace->carried;
    if (carried->steps[0] != steps[0] || carried->steps[1] != steps[1]) {
        memcpy(carried->steps, steps, sizeof steps);
        carried->all.count = 0;
        fd_map_clear(&carried->by_storage);
    }
    FD_PUSH(walk->arena, carried->all, added);
    fd_map_put(walk->arena, &carried->by_storage, added.sides[0].storage, carried->all.count);
}

/* Ops, before the walk. */

static bool have_same_form(const fd_node *a, const fd_node *b) {
    bool same = a->op->access_count == b->op->access_count && fd_have_same_scalars(a->op, b->op) &&
                !fd_generators_differ(a->op, b->op);
    for (uint32_t i = 0; same && i < a->op->access_count; i++) {
        const fd_access *x = &a->op->accesses[i];
        const fd_access *y = &b->op->accesses[i];
        same = x->slot == y->slot && x->use == y->use && x->layout->type_key == y->layout->type_key;
    }
    return same;
}

static uint8_t kind_of_read(fd_value *a, const fd_value *b) {
    if (a->access->use == FD_READS && !(fd_has_digest(a->access) && fd_has_digest(b->access))) {
        return OTHER_READ;
    }
    if (!fd_values_differ(a->access, b->access)) {
        return NOT_PLAIN;
    }
    if (!a->previous_write) {
        return EARLIER_READ;
    }
    if (!are_plain_reads(a, b)) {
        return OTHER_READ;
    }
    /* fd_edit_link would have the graph searched for dangling links, and this sets no link. */
    a->node->graph->links[a - a->node->graph->values].error =
        fd_relative_error(a->previous_write->access, b->previous_write->access);
    return PLAIN_READ;
}

/* The values that fd_inputs_of gives for a write are among those from `start` to `end` of each list
 * of its op. */
typedef struct input_range {
    uint32_t start;
    uint32_t end;
    uint32_t next_list;
} input_range;

/* Moves a range, which is all zeros at first, to the next list. Returns false after the last. */
static bool next_inputs(const fd_value *write, input_range *range) {
    const fd_node *node = write->node;
    const uint32_t first = range->next_list;
    if (first == node->op->access_count) {
        return false;
    }
    const uint32_t count =
        fd_is_list_op(node) ? node->values[first].siblings : node->op->access_count;
    const bool takes_one = fd_is_list_op(node) && count == write->siblings;
    *range = (input_range){first + (takes_one ? write->position : 0),
                           first + (takes_one ? write->position + 1 : count), first + count};
    return true;
}

/* Whether some input differs, and all that do are plain. Inputs that are one list may be the same
 * tensors in another order. */
static bool has_plain_inputs(const fd_value *write, const uint8_t *plain) {
    const fd_access *accesses[] = {write->node->op->accesses, write->node->partner->op->accesses};
    bool any_differs = false;
    uint64_t surplus = 0;
    for (input_range range = {0}; next_inputs(write, &range);) {
        for (uint32_t i = range.start; i < range.end; i++) {
            if (plain[i] == OTHER_READ) {
                return false;
            }
            any_differs |= plain[i] == PLAIN_READ || plain[i] == EARLIER_READ;
            surplus +=
                accesses[0][i].use == FD_WRITES ? 0 : accesses[0][i].digest - accesses[1][i].digest;
        }
    }
    return any_differs && surplus;
}

static void note_op(fd_node *node, uint8_t *plain) {
    const fd_node *other = fd_sure_partner(node);
    if (!other || fd_kind_of(node) != FD_COMPUTE || (node->op->site->traits & FD_COPIES) ||
        !have_same_form(node, other) || !fd_node_is(node, FD_OP_ATEN)) {
        return;
    }
    const fd_access *accesses = node->op->accesses;
    for (uint32_t i = 0; i < node->op->access_count; i++) {
        if (accesses[i].use == FD_READS || accesses[i].use == FD_VIEW_BASE) {
            plain[i] = kind_of_read(&node->values[i], &other->values[i]);
        }
    }
    bool is_plain = false;
    bool is_known = false;
    for (uint32_t i = 0; i < node->op->access_count; i++) {
        const fd_value *write = &node->values[i];
        if (accesses[i].use != FD_WRITES || accesses[i].slot == FD_HIDDEN_SLOT) {
            continue;
        }
        is_plain = is_known ? is_plain : has_plain_inputs(write, plain);
        is_known = !fd_is_list_op(node);
        if (is_plain) {
            plain[i] = fd_may_jump(write) ? MAY_JUMP : PLAIN_WRITE;
        }
    }
}

void fd_find_plain_ops(fd_step_graph *graph, size_t first, size_t end) {
    for (fd_node *node = graph->nodes + first; node < graph->nodes + end; node++) {
        if (node->partner) {
            note_op(node, graph->plain + (node->values - graph->values));
        }
    }
}

/* Ops, during the walk. */

/* Returns false if an input comes from an earlier step and was not carried over. */
static bool measure_inputs(const fd_value *write, const uint8_t *plain, fd_read_diff *inputs) {
    *inputs = (fd_read_diff){.differs = true, .error_is_whole = true};
    const bool is_needed = plain[write - write->node->values] == MAY_JUMP;
    for (input_range range = {0}; next_inputs(write, &range);) {
        for (uint32_t i = range.start; i < range.end; i++) {
            const fd_value *a = &write->node->values[i];
            const fd_value *b = &write->node->partner->values[i];
            const carried_write *carried = plain[i] == EARLIER_READ ? carried_source(a, b) : NULL;
            if (plain[i] == EARLIER_READ && !carried) {
                return false;
            }
            if (is_needed && (carried || plain[i] == PLAIN_READ)) {
                const fd_read_diff diff =
                    carried ? diff_of(a->access, b->access, &carried->sides[0], carried->error)
                            : diff_of(a->access, b->access, a->previous_write->access,
                                      fd_link_of(a).error);
                inputs->error = fd_worse(inputs->error, diff.error);
                inputs->error_is_whole &= diff.error_is_whole;
            }
        }
    }
    return true;
}

static void follow_inputs(fd_walk *walk, fd_value *write, const uint8_t *plain) {
    const fd_value *values = write->node->values;
    const fd_value *others = write->node->partner->values;
    fd_step_graph *const graphs[] = {write->node->graph, write->node->partner->graph};
    const fd_link *links = graphs[0]->links + (values - graphs[0]->values);
    for (input_range range = {0}; next_inputs(write, &range);) {
        for (uint32_t i = range.start; i < range.end; i++) {
            if (plain[i] == PLAIN_READ) {
                fd_follow_measured(walk, graphs,
                                   (fd_pair){{values[i].previous_write, others[i].previous_write}},
                                   write, links[i].error);
            }
        }
    }
}

bool fd_follow_plain_writes(fd_walk *walk, fd_value *const writes[2], const fd_query *query) {
    fd_node *node = writes[0]->node;
    const fd_step_graph *graph = node->graph;
    const ptrdiff_t index = writes[0] - node->values;
    if (!graph->plain || node->partner != writes[1]->node ||
        writes[1] - node->partner->values != index || walk->stops_at || walk->reordered.count) {
        return false;
    }
    uint8_t *plain = graph->plain + (node->values - graph->values);
    fd_read_diff inputs;
    if (plain[index] == FOLLOWED) {
        return true;
    }
    if (plain[index] < PLAIN_WRITE || !measure_inputs(writes[0], plain, &inputs)) {
        return false;
    }
    follow_inputs(walk, writes[0], plain);
    if (fd_take_turn_for_blame(node, node->partner) && plain[index] == MAY_JUMP) {
        fd_check_jump(walk, writes, &inputs, query);
    }
    for (uint32_t i = 0; !fd_is_list_op(node) && i < node->op->access_count; i++) {
        plain[i] = plain[i] >= PLAIN_WRITE ? FOLLOWED : plain[i];
    }
    return true;
}
