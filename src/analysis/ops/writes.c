/* Why two ops that correspond wrote different values.
 *
 * The walk goes on through each input that differs. That does not clear the ops: one with a
 * differing input may have another argument too, and be a second origin. So whatever differs in the
 * ops themselves also becomes a candidate, whose status says whether the inputs could account for
 * it. */
#include "analysis/ops/rules.h"

/* A sum of hashes does not depend on the order of its terms. */
static bool is_reordered(const fd_values inputs[2]) {
    uint64_t sums[2] = {0, 0};
    bool any_differs = false;
    for (size_t i = 0; i < inputs[0].count; i++) {
        if (inputs[0].items[i]->access->slot != inputs[0].items[0]->access->slot) {
            return false;
        }
        any_differs |= fd_values_differ(inputs[0].items[i]->access, inputs[1].items[i]->access);
        sums[0] += fd_content_key(inputs[0].items[i]->access);
        sums[1] += fd_content_key(inputs[1].items[i]->access);
    }
    return any_differs && sums[0] == sums[1];
}

/* An op such as `stack` may be given the same tensors in another order. Pairing them by position
 * would send the walk off to compare unrelated values. Returns whether that is the case. */
static bool blame_list_order(fd_walk *walk, fd_value *const writes[2], const fd_values inputs[2],
                             const fd_query *query) {
    if (inputs[0].count < 2 || inputs[0].count != inputs[1].count ||
        writes[0]->node->op->extras->loader) {
        return false;
    }
    /* In later steps the tensors themselves differ, which hides their order. So remember the site.
     */
    const uint64_t site = fd_keys_of(writes[0]->node)->full;
    if (!is_reordered(inputs)) {
        return fd_map_get(&walk->reordered, site);
    }
    fd_map_put(walk->arena, &walk->reordered, site, 1);
    fd_candidate *candidate =
        fd_new_candidate(walk, FD_OTHER_LIST_ORDER, writes[0]->node, writes[1]->node, query);
    candidate->values[0] = writes[0];
    candidate->values[1] = writes[1];
    /* The order often matters only to the rounding of a sum. */
    const fd_value *sum = fd_downstream(query->downstream);
    candidate->error = sum ? fd_link_of(sum).error : NAN;
    fd_add_candidate(walk, candidate);
    return true;
}

/* What is known of the inputs of two ops. */
typedef struct operands {
    fd_read_diff inputs; /* of all of them together */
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

/* How well two reads fit: by their values, or else by the ops that made those. */
static int likeness(fd_walk *walk, fd_value *a, fd_value *b) {
    const fd_values x = fd_sources_of(&walk->flow, a).writes;
    const fd_values y = fd_sources_of(&walk->flow, b).writes;
    return 2 * fd_same_value(a->access, b->access) +
           (x.count == 1 && y.count == 1 && fd_partner(x.items[0]->node) == y.items[0]->node);
}

/* Whether one run writes `x + h` and the other `h + x`. */
static bool has_swapped_operands(fd_walk *walk, const fd_values inputs[2]) {
    if (inputs[0].count != 2 || inputs[1].count != 2) {
        return false;
    }
    fd_value *const *a = inputs[0].items;
    fd_value *const *b = inputs[1].items;
    const fd_node *node = a[0]->node;
    const fd_op *op = node->op;
    /* The only scalar of these ops is the `alpha` of a sum. */
    return fd_keys_of(node)->line != fd_keys_of(b[0]->node)->line &&
           (fd_node_is(node, FD_OP_ADD) || fd_node_is(node, FD_OP_MULTIPLY)) &&
           (!op->argument_count || fd_argument_number(op->arguments) == 1) &&
           likeness(walk, a[0], b[1]) + likeness(walk, a[1], b[0]) >
               likeness(walk, a[0], b[0]) + likeness(walk, a[1], b[1]);
}

/* Where one op has more tensors than the other, only the slots that both fill alike are paired. */
static fd_pairs pair_inputs(fd_walk *walk, const fd_values inputs[2]) {
    const bool is_aligned = same_slots(inputs);
    fd_pairs pairs = {0};
    if (is_aligned && has_swapped_operands(walk, inputs)) {
        FD_PUSH(walk->scratch, pairs, (fd_pair){{inputs[0].items[0], inputs[1].items[1]}});
        FD_PUSH(walk->scratch, pairs, (fd_pair){{inputs[0].items[1], inputs[1].items[0]}});
        return pairs;
    }
    for (size_t i = 0, k = 0; i < inputs[0].count && k < inputs[1].count;) {
        fd_value *a = inputs[0].items[i];
        fd_value *b = inputs[1].items[k];
        if (is_aligned || (a->access->slot == b->access->slot && a->siblings == b->siblings)) {
            FD_PUSH(walk->scratch, pairs, (fd_pair){{a, b}});
        }
        i += a->access->slot <= b->access->slot;
        k += b->access->slot <= a->access->slot;
    }
    return pairs;
}

static bool shapes_differ(const fd_layout *a, const fd_layout *b) {
    return a->ndim != b->ndim || memcmp(a->shape, b->shape, (size_t)a->ndim * sizeof(int64_t)) != 0;
}

/* ZeRO pads a buffer with uninitialized memory before a reduce-scatter or an all-gather, and cuts
 * the padding off afterwards. The walk does not follow single bytes through those collectives, so
 * it cannot tell whether unwritten bytes in such a buffer matter. */
static bool may_be_padding(const fd_value *buffer) {
    if (!buffer || !fd_node_is(buffer->node, FD_OP_CAT)) {
        return false;
    }
    for (int hop = 0; buffer && hop < FD_MOST_HOPS_FROM_PADDING;
         hop++, buffer = fd_downstream(buffer)) {
        const fd_node *node = buffer->node;
        const fd_node *launch = fd_kind_of(node) == FD_WAIT ? fd_linked(buffer->node) : node;
        if (launch && launch->op->extras->collective) {
            return launch->op->extras->collective->pattern == FD_EXCHANGE;
        }
    }
    return false;
}

static fd_pairs without_lent_memory(fd_walk *walk, const fd_pairs *pairs) {
    fd_pairs inputs = {0};
    for (size_t i = 0; i < pairs->count; i++) {
        fd_value *const *reads = pairs->items[i].sides;
        if (!fd_values_differ(reads[0]->access, reads[1]->access) ||
            !fd_is_lent(walk, reads[0], reads[1])) {
            FD_PUSH(walk->scratch, inputs, pairs->items[i]);
        }
    }
    return inputs;
}

/* Explains each pair of inputs that differs. */
static operands explain_inputs(fd_walk *walk, const fd_pairs *pairs, fd_query query) {
    operands found = {.inputs.error_is_whole = true};
    size_t differing = 0;
    for (size_t i = 0; i < pairs->count; i++) {
        differing +=
            fd_values_differ(pairs->items[i].sides[0]->access, pairs->items[i].sides[1]->access);
    }
    query.is_sole = differing == 1;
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
        const fd_read_diff diff = fd_explain_reads(walk, a, b, &query);
        found.inputs.error = fd_worse(found.inputs.error, diff.error);
        found.inputs.error_is_whole &= diff.error_is_whole;
        unwritten += diff.unwritten != NULL;
        first_unwritten = first_unwritten ? first_unwritten : diff.unwritten;
    }
    if (first_unwritten) {
        /* `out[rows] = x` takes all of an empty `out`, and that is no fault if `x` differs too. */
        first_unwritten->status = unwritten == differing && !may_be_padding(query.downstream)
                                      ? FD_INDEPENDENT
                                      : FD_DEPENDENT;
        fd_add_candidate(walk, first_unwritten);
    }
    return found;
}

/* Whether the forward op of a backward op has no partner, or one with other shapes. */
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

/* Whether the write fills a tensor whose shape was taken from another, as by empty_like. */
static bool fills_borrowed_shape(const fd_value *write) {
    const fd_value *allocation = write->previous_write;
    return allocation && fd_kind_of(allocation->node) == FD_ALLOCATE &&
           fd_node_is(allocation->node, FD_OP_TAKES_SHAPE);
}

/* With equal inputs, a differing argument is the origin. With unequal ones it is a further origin,
 * unless it could follow from them, as a size does from a shape, or could be another way of saying
 * the same. */
static fd_candidate_status argument_status(const fd_candidate *candidate, const operands *found) {
    fd_node *node = candidate->nodes[0];
    const bool is_backward = *node->op->site->node;
    const bool is_reshaped =
        shapes_differ(candidate->values[0]->access->layout, candidate->values[1]->access->layout);
    if (found->shapes_differ || (is_reshaped && fills_borrowed_shape(candidate->values[0]))) {
        /* A draw of another size moves the generator, and that follows from the shape too. */
        return node->op->extras->draw ? FD_DERIVED : FD_DEPENDENT;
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

/* Lists of different lengths: what feeds them is found as it is for one-sided ops. */
static void blame_lists(fd_walk *walk, fd_value *const writes[2], const fd_query *query) {
    const fd_values alone[2] = {{(fd_value **)&writes[0], 1, 1}, {(fd_value **)&writes[1], 1, 1}};
    fd_blame_code_path(walk, writes, alone, query->effect, query);
}

/* Looks at the two ops themselves, once their inputs have been explained. */
static void blame_op(fd_walk *walk, fd_value *const writes[2], const operands *found,
                     const fd_query *query) {
    fd_node *a = writes[0]->node;
    fd_node *b = writes[1]->node;
    if (!fd_take_turn_for_blame(a, b)) {
        return;
    }
    if (fd_generators_differ(a->op, b->op)) {
        fd_candidate *candidate = fd_random_candidate(walk, a, b, query);
        candidate->values[0] = writes[0];
        candidate->values[1] = writes[1];
        if (!fd_blame_loader_draw(walk, candidate)) {
            fd_add_candidate(walk, candidate);
        }
        return;
    }
    fd_candidate *candidate = fd_argument_candidate(walk, writes, query);
    if (candidate) {
        candidate->status = argument_status(candidate, found);
        candidate->selects_ops = candidate->arguments[0] && candidate->arguments[1] &&
                                 candidate->arguments[0]->type == FD_FLAG && a->op->module_call &&
                                 !*a->op->site->node;
        fd_add_candidate(walk, candidate);
    } else if (found->inputs.differs) {
        if (fd_may_jump(writes[0])) {
            fd_check_jump(walk, writes, &found->inputs, query);
        }
    } else if (found->some_are_unread) {
        fd_add_dead_end(walk, writes, query);
    } else {
        fd_blame_operator(walk, writes, query);
    }
}

static bool has_uneven_list(const fd_values inputs[2], const fd_pairs *pairs) {
    const size_t fewer = inputs[0].count < inputs[1].count ? inputs[0].count : inputs[1].count;
    return pairs->count < fewer;
}

/* The first of these cases holds:
 * 1. The values are entries. If both repeat earlier values, as a checkpoint does, explain those;
 *    else blame the data.
 * 2. They are results of a collective: look at what its members gave.
 * 3. Either op is in a race.
 * 4. Both are exact copies: explain what they copied.
 * 5. The ops are given lists in another order, or of another length.
 * 6. Otherwise explain the inputs, and then blame the first of these that differs: the state of
 *    the generator, an argument, the growth of the error, or with equal inputs the op itself. */
void fd_explain_writes(fd_walk *walk, fd_value *a, fd_value *b) {
    fd_value *const writes[] = {a, b};
    const fd_query query = {a, fd_link_of(a).error, true};
    if (fd_stops_at(walk, writes, &query)) {
        return;
    }
    if (fd_is_entry(a->node)) {
        fd_value *originals[] = {fd_earlier_copy(a), fd_earlier_copy(b)};
        if (originals[0] && originals[1]) {
            fd_explain_reads(walk, originals[0], originals[1], &query);
        } else {
            fd_blame_entry(walk, writes, &query);
        }
        return;
    }
    if (fd_kind_of(a->node) == FD_WAIT) {
        fd_explain_collective(walk, writes, NULL, &query);
        return;
    }
    if (fd_blame_race(walk, a->node, &query) || fd_blame_race(walk, b->node, &query) ||
        fd_follow_plain_writes(walk, writes, &query)) {
        return;
    }
    fd_pair copied = {{fd_copied_from(a), fd_copied_from(b)}};
    if (copied.sides[0] && copied.sides[1]) {
        explain_inputs(walk, &(fd_pairs){&copied, 1, 1}, query);
        return;
    }
    const fd_values inputs[] = {fd_inputs_of(walk->scratch, a), fd_inputs_of(walk->scratch, b)};
    if (blame_list_order(walk, writes, inputs, &query)) {
        return;
    }
    const fd_pairs pairs = pair_inputs(walk, inputs);
    if (has_uneven_list(inputs, &pairs)) {
        blame_lists(walk, writes, &query);
        return;
    }
    const fd_pairs used = without_lent_memory(walk, &pairs);
    const operands found = explain_inputs(walk, &used, query);
    blame_op(walk, writes, &found, &query);
}
