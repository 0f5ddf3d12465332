/* Two ops that correspond wrote different values. The walk goes on through each input that differs,
 * and whatever differs in the ops themselves becomes a candidate. */
#include "analysis/ops/walk.h"

typedef struct operands {
    fd_answer inputs; /* of all of them together */
    bool shapes_differ;
    bool some_are_unread;
} operands;

static bool same_slots(const fd_values inputs[2]) {
    bool same = inputs[0].count == inputs[1].count;
    for (size_t i = 0; same && i < inputs[0].count; i++) {
        same = inputs[0].items[i]->access->slot == inputs[1].items[i]->access->slot;
    }
    return same;
}

/* Where one op has more tensors than the other, only the slots that both fill alike are paired. */
static fd_pairs pair_inputs(fd_walk *walk, const fd_values inputs[2]) {
    const bool is_aligned = same_slots(inputs);
    fd_pairs pairs = {0};
    for (size_t i = 0, k = 0; i < inputs[0].count && k < inputs[1].count;) {
        fd_value *a = inputs[0].items[i];
        fd_value *b = inputs[1].items[k];
        if (is_aligned || (a->access->slot == b->access->slot && a->siblings == b->siblings)) {
            FD_PUSH(&walk->scratch, pairs, (fd_pair){{a, b}});
        }
        i += a->access->slot <= b->access->slot;
        k += b->access->slot <= a->access->slot;
    }
    return pairs;
}

static bool shapes_differ(const fd_layout *a, const fd_layout *b) {
    return a->ndim != b->ndim || memcmp(a->shape, b->shape, (size_t)a->ndim * sizeof(int64_t)) != 0;
}

/* Bytes are not followed through a reduce-scatter or an all-gather. So what is joined to a buffer
 * for one, as ZeRO's padding is, may well be cut off again on the other side. */
static bool may_be_padding(const fd_value *buffer) {
    if (!buffer || !fd_node_is(buffer->node, FD_OP_CAT)) {
        return false;
    }
    for (int hop = 0; buffer && hop < FD_MOST_HOPS_FROM_PADDING;
         hop++, buffer = buffer->downstream) {
        const fd_node *node = buffer->node;
        const fd_node *launch = fd_kind_of(node) == FD_WAIT ? fd_linked(buffer->node) : node;
        if (launch && launch->op->collective) {
            return launch->op->collective->pattern == FD_EXCHANGE;
        }
    }
    return false;
}

static operands explain_inputs(fd_walk *walk, const fd_pairs *pairs, fd_query why) {
    operands found = {.inputs.error_is_whole = true};
    size_t differing = 0;
    for (size_t i = 0; i < pairs->count; i++) {
        differing +=
            fd_values_differ(pairs->items[i].sides[0]->access, pairs->items[i].sides[1]->access);
    }
    why.is_sole = differing == 1;
    size_t unwritten = 0;
    fd_candidate *first_unwritten = NULL;
    for (size_t i = 0; i < pairs->count; i++) {
        fd_value *a = pairs->items[i].sides[0];
        fd_value *b = pairs->items[i].sides[1];
        found.some_are_unread |=
            a->access->evidence == FD_UNREADABLE || b->access->evidence == FD_UNREADABLE;
        if (!fd_values_differ(a->access, b->access)) {
            continue;
        }
        found.inputs.differs = true;
        found.shapes_differ |= shapes_differ(a->access->layout, b->access->layout);
        if (!a->access->storage && a->access->use == FD_VIEW_BASE) {
            continue;
        }
        const fd_answer answer = fd_explain_reads(walk, a, b, &why);
        found.inputs.error = fd_worse(found.inputs.error, answer.error);
        found.inputs.error_is_whole &= answer.error_is_whole;
        unwritten += answer.unwritten != NULL;
        first_unwritten = first_unwritten ? first_unwritten : answer.unwritten;
    }
    if (first_unwritten) {
        /* `out[rows] = x` takes all of an empty `out`, and that is no fault if `x` differs too. */
        first_unwritten->status = unwritten == differing && !may_be_padding(why.downstream)
                                      ? FD_INDEPENDENT
                                      : FD_DEPENDENT;
        fd_add_candidate(walk, first_unwritten);
    }
    return found;
}

static bool forward_ops_differ_in_form(fd_node *backward) {
    fd_node *forward = fd_linked(backward);
    const fd_node *partner = forward ? fd_partner(forward) : NULL;
    if (!forward || !partner) {
        return forward != NULL;
    }
    bool differ = forward->op->access_count != partner->op->access_count;
    for (uint32_t i = 0; !differ && i < forward->op->access_count; i++) {
        differ = shapes_differ(forward->op->accesses[i].layout, partner->op->accesses[i].layout);
    }
    return differ;
}

static bool fills_borrowed_shape(const fd_value *write) {
    const fd_value *allocation = write->previous_write;
    return allocation && fd_kind_of(allocation->node) == FD_ALLOCATE &&
           fd_node_is(allocation->node, FD_OP_TAKES_SHAPE);
}

/* With equal inputs, an argument is the origin. With unequal ones it is another origin, unless it
 * could follow from them or could be the same thing said in another way. */
static fd_candidate_status weigh_argument(const fd_candidate *candidate, const operands *found) {
    fd_node *node = candidate->nodes[0];
    const bool is_backward = *node->op->site->node;
    const bool is_reshaped =
        shapes_differ(candidate->values[0]->access->layout, candidate->values[1]->access->layout);
    if (found->shapes_differ || (is_reshaped && fills_borrowed_shape(candidate->values[0]))) {
        /* A draw of another size moves the generator, and that follows from the shape too. */
        return node->op->draw ? FD_DERIVED : FD_DEPENDENT;
    }
    if (is_backward && forward_ops_differ_in_form(node)) {
        return FD_DEPENDENT;
    }
    if (!found->inputs.differs || fd_is_jump(found->inputs.error, candidate->error,
                                             candidate->values[0]->access->layout->dtype)) {
        return FD_INDEPENDENT;
    }
    const bool is_plain = candidate->arguments[0] && candidate->arguments[1] && !is_backward &&
                          fd_partner(node) == candidate->nodes[1];
    return is_plain ? FD_INDEPENDENT : FD_DEPENDENT;
}

static bool generators_differ(const fd_op *a, const fd_op *b) {
    return a->draw && b->draw && a->draw->state_before != b->draw->state_before;
}

/* Lists of different lengths: what feeds them is found as it is for one-sided ops. */
static void blame_lists(fd_walk *walk, fd_value *const writes[2], const fd_query *why) {
    const fd_values alone[2] = {{(fd_value **)&writes[0], 1, 1}, {(fd_value **)&writes[1], 1, 1}};
    fd_blame_code_path(walk, writes, alone, why->effect, why);
}

static void blame_op(fd_walk *walk, fd_value *const writes[2], const operands *found,
                     const fd_query *why) {
    fd_node *a = writes[0]->node;
    fd_node *b = writes[1]->node;
    /* An op with several results is blamed once, unless each has inputs of its own. */
    if (a->is_blamed && b->is_blamed) {
        return;
    }
    a->is_blamed = b->is_blamed = !fd_is_list_op(a);
    if (generators_differ(a->op, b->op)) {
        fd_candidate *candidate = fd_random_candidate(walk, a, b, why);
        candidate->values[0] = writes[0];
        candidate->values[1] = writes[1];
        if (!fd_charge_to_loader(walk, candidate)) {
            fd_add_candidate(walk, candidate);
        }
        return;
    }
    fd_candidate *candidate = fd_argument_candidate(walk, writes, why);
    if (candidate) {
        candidate->status = weigh_argument(candidate, found);
        candidate->steers_call = candidate->arguments[0] && candidate->arguments[1] &&
                                 candidate->arguments[0]->type == FD_FLAG && a->op->module_call &&
                                 !*a->op->site->node;
        fd_add_candidate(walk, candidate);
    } else if (found->inputs.differs) {
        fd_check_jump(walk, writes, &found->inputs, why);
    } else if (found->some_are_unread) {
        fd_blame_nothing(walk, writes, why);
    } else {
        fd_blame_operator(walk, writes, why);
    }
}

static bool has_uneven_list(const fd_values inputs[2], const fd_pairs *pairs) {
    const size_t fewer = inputs[0].count < inputs[1].count ? inputs[0].count : inputs[1].count;
    return pairs->count < fewer;
}

void fd_explain_writes(fd_walk *walk, fd_value *a, fd_value *b) {
    fd_value *const writes[] = {a, b};
    const fd_query why = {a, a->error, true};
    if (fd_stops_at(walk, writes, &why)) {
        return;
    }
    if (fd_is_entry(a->node)) {
        fd_value *twins[] = {fd_earlier_twin(a), fd_earlier_twin(b)};
        if (twins[0] && twins[1]) {
            fd_explain_reads(walk, twins[0], twins[1], &why);
        } else {
            fd_blame_entry(walk, writes, &why);
        }
        return;
    }
    if (fd_kind_of(a->node) == FD_WAIT) {
        fd_cross_collective(walk, writes, NULL, &why);
        return;
    }
    if (fd_blame_race(walk, a->node, &why) || fd_blame_race(walk, b->node, &why)) {
        return;
    }
    fd_pair copied = {{fd_copied_from(a), fd_copied_from(b)}};
    if (copied.sides[0] && copied.sides[1]) {
        explain_inputs(walk, &(fd_pairs){&copied, 1, 1}, why);
        return;
    }
    const fd_values inputs[] = {fd_inputs_of(&walk->scratch, a), fd_inputs_of(&walk->scratch, b)};
    if (fd_blame_order(walk, writes, inputs, &why)) {
        return;
    }
    const fd_pairs pairs = pair_inputs(walk, inputs);
    if (has_uneven_list(inputs, &pairs)) {
        blame_lists(walk, writes, &why);
        return;
    }
    const operands found = explain_inputs(walk, &pairs, why);
    blame_op(walk, writes, &found, &why);
}
