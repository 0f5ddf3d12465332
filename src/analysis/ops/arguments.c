/* `argument`: the two ops were given another scalar, flag, dtype or shape. */
#include "analysis/ops/walk.h"

typedef FD_VECTOR(const fd_argument *) argument_list;

static double number_of(const fd_argument *argument) {
    return argument->type == FD_REAL ? argument->real : (double)argument->integer;
}

static bool same_argument(const fd_argument *a, const fd_argument *b) {
    if (a->type == FD_TEXT || b->type == FD_TEXT) {
        return a->type == b->type && fd_equal(a->text, b->text);
    }
    return a->type == b->type ? a->integer == b->integer : number_of(a) == number_of(b);
}

/* Those that bear on this write. Its own dtype and shape say whether `dtype` and `size` did. */
static argument_list arguments_of(fd_arena *arena, const fd_value *write, bool same_type) {
    const fd_op *op = write->node->op;
    const bool by_index = fd_is_list_op(write->node);
    argument_list list = {0};
    for (uint32_t start = 0, end = 0; start < op->argument_count; start = end) {
        const uint32_t slot = op->arguments[start].slot;
        while (end < op->argument_count && op->arguments[end].slot == slot) {
            end++;
        }
        if (slot >= FD_RESULT_SLOT ||
            (same_type && fd_is_one_of(fd_slot_name(arena, op->site, slot), "dtype output_mask"))) {
            continue;
        }
        const bool takes_one = by_index && end - start == write->siblings;
        for (uint32_t i = start; i < end; i++) {
            if (!takes_one || i - start == write->position) {
                FD_PUSH(arena, list, &op->arguments[i]);
            }
        }
    }
    return list;
}

static const fd_value *tensor_in(const fd_node *node, uint32_t slot) {
    for (uint32_t i = 0; i < node->op->access_count; i++) {
        if (node->values[i].access->slot == slot && node->values[i].access->use == FD_READS) {
            return &node->values[i];
        }
    }
    return NULL;
}

bool fd_slot_is_not_finite(const fd_op *op, uint32_t slot) {
    for (uint32_t i = 0; i < op->argument_count; i++) {
        const fd_argument *argument = &op->arguments[i];
        if (argument->slot == slot && argument->type == FD_REAL && !isfinite(argument->real)) {
            return true;
        }
    }
    return false;
}

static void add_argument_details(fd_walk *walk, const fd_candidate *candidate,
                                 fd_finding *finding) {
    fd_report *report = walk->report;
    fd_arena *arena = &walk->scratch;
    fd_argument_details *argument = &fd_new_op_details(walk, candidate, finding)->argument;
    const uint32_t slot = candidate->slot;
    const int named_side = candidate->arguments[0] || tensor_in(candidate->nodes[0], slot) ? 0 : 1;
    argument->name = fd_report_format(
        report, "%s", fd_slot_name(arena, candidate->nodes[named_side]->op->site, slot));
    for (int side = 0; side < 2; side++) {
        const fd_node *node = candidate->nodes[side];
        const fd_value *tensor = tensor_in(node, slot);
        /* Of a list op's scalars, show only the one that goes with this tensor. */
        const fd_op element = {.arguments = candidate->arguments[side], .argument_count = 1};
        const fd_op *op = fd_is_list_op(node) && candidate->arguments[side] ? &element : node->op;
        argument->is_tensor[side] = tensor != NULL;
        argument->values[side] =
            fd_report_format(report, "%s",
                             tensor ? fd_layout_text(arena, tensor->access->layout)
                                    : fd_argument_text(arena, op, slot));
        finding->shows_not_finite |= !tensor && fd_slot_is_not_finite(op, slot);
    }
}

/* The usual case, which needs no lists. */
static bool are_told_alike(fd_value *const writes[2]) {
    const fd_op *a = writes[0]->node->op;
    const fd_op *b = writes[1]->node->op;
    bool same = a->argument_count == b->argument_count && !a->site->is_list_op &&
                !b->site->is_list_op &&
                (!a->argument_count || fd_equal(a->site->parameters, b->site->parameters));
    for (uint32_t i = 0; same && i < a->argument_count; i++) {
        same = a->arguments[i].slot == b->arguments[i].slot &&
               same_argument(&a->arguments[i], &b->arguments[i]);
    }
    return same;
}

static bool find_differing_scalar(fd_walk *walk, fd_value *const writes[2],
                                  fd_candidate *candidate) {
    if (are_told_alike(writes)) {
        return false;
    }
    const bool same_type =
        writes[0]->access->layout->type_key == writes[1]->access->layout->type_key;
    const argument_list a = arguments_of(&walk->scratch, writes[0], same_type);
    const argument_list b = arguments_of(&walk->scratch, writes[1], same_type);
    for (size_t i = 0; i < a.count || i < b.count; i++) {
        const fd_argument *x = i < a.count ? a.items[i] : NULL;
        const fd_argument *y = i < b.count ? b.items[i] : NULL;
        if (x && y && x->slot == y->slot && same_argument(x, y)) {
            continue;
        }
        const uint32_t slots[] = {x ? x->slot : UINT32_MAX, y ? y->slot : UINT32_MAX};
        candidate->slot = slots[0] < slots[1] ? slots[0] : slots[1];
        candidate->arguments[0] = slots[0] == candidate->slot ? x : NULL;
        candidate->arguments[1] = slots[1] == candidate->slot ? y : NULL;
        return true;
    }
    return false;
}

/* A tensor against None, such as a bias or a mask. */
static bool find_lone_tensor(fd_value *const writes[2], fd_candidate *candidate) {
    for (int side = 0; side < 2; side++) {
        const fd_node *node = writes[side]->node;
        for (uint32_t i = 0; i < node->op->access_count; i += node->values[i].siblings) {
            const fd_access *access = node->values[i].access;
            if (access->use == FD_READS && !tensor_in(writes[1 - side]->node, access->slot)) {
                candidate->slot = access->slot;
                return true;
            }
        }
    }
    return false;
}

/* A constant that was changed once shows at every line that uses it. */
static void add_value_keys(fd_walk *walk, fd_candidate *candidate) {
    const fd_argument *a = candidate->arguments[0];
    const fd_argument *b = candidate->arguments[1];
    if (!a || !b || a->type == FD_TEXT || b->type == FD_TEXT) {
        return;
    }
    if (a->type == FD_INTEGER && b->type == FD_INTEGER) {
        fd_add_size_key(walk, candidate, a->integer, b->integer);
    }
    const uint64_t where = fd_mix(fd_keys_of(candidate->nodes[0])->name, candidate->slot);
    fd_add_key(walk, candidate, "values", fd_mix(where, (uint64_t)a->integer),
               (uint64_t)b->integer);
}

static bool inputs_agree(const fd_op *a, const fd_op *b) {
    for (uint32_t i = 0; i < a->access_count && i < b->access_count; i++) {
        if (a->accesses[i].use != FD_WRITES && fd_values_differ(&a->accesses[i], &b->accesses[i])) {
            return false;
        }
    }
    return true;
}

fd_candidate *fd_argument_candidate(fd_walk *walk, fd_value *const writes[2], const fd_query *why) {
    fd_node *const nodes[] = {writes[0]->node, writes[1]->node};
    const fd_layout *a = writes[0]->access->layout;
    const fd_layout *b = writes[1]->access->layout;
    fd_candidate found = {.type = FD_OTHER_ARGUMENT, .add_details = add_argument_details};
    if (!find_differing_scalar(walk, writes, &found) && !find_lone_tensor(writes, &found)) {
        /* Such as by the default dtype, which is no argument. */
        if (a->type_key == b->type_key || writes[0]->access->slot != writes[1]->access->slot ||
            !inputs_agree(nodes[0]->op, nodes[1]->op)) {
            return NULL;
        }
        fd_retype(&found, FD_OTHER_RESULT_TYPE, fd_add_compared_tensors);
    }
    fd_candidate *candidate = fd_make_candidate(walk, found.type, nodes[0], nodes[1], why);
    candidate->add_details = found.add_details;
    candidate->slot = found.slot;
    for (int side = 0; side < 2; side++) {
        candidate->values[side] = writes[side];
        candidate->arguments[side] = found.arguments[side];
    }
    add_value_keys(walk, candidate);
    fd_add_layout_keys(walk, candidate, a, b);
    /* A draw of another size leaves the generator in another state. */
    if (nodes[0]->op->draw && nodes[1]->op->draw &&
        nodes[0]->op->draw->state_after != nodes[1]->op->draw->state_after) {
        fd_add_generator_key(walk, candidate, nodes[0]);
    }
    return candidate;
}
