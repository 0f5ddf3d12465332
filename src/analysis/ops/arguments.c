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

static const char *slot_text(fd_arena *arena, const fd_candidate *candidate, int side) {
    const fd_node *node = candidate->nodes[side];
    const fd_value *tensor = tensor_in(node, candidate->slot);
    if (tensor) {
        return fd_format(arena, "a tensor, %s", fd_layout_text(arena, tensor->access->layout));
    }
    if (fd_is_list_op(node) && candidate->arguments[side]) {
        const fd_op one = {.arguments = candidate->arguments[side], .argument_count = 1};
        return fd_argument_text(arena, &one, candidate->slot);
    }
    return fd_argument_text(arena, node->op, candidate->slot);
}

static void describe_argument(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    fd_arena *arena = &walk->scratch;
    const int side =
        candidate->arguments[0] || tensor_in(candidate->nodes[0], candidate->slot) ? 0 : 1;
    const char *name = fd_slot_name(arena, candidate->nodes[side]->op->site, candidate->slot);
    finding->text.summary =
        fd_report_format(walk->report, "%s is given %s = %s against %s.",
                         fd_op_title(walk->report, candidate->nodes[0]), name,
                         slot_text(arena, candidate, 0), slot_text(arena, candidate, 1));
    finding->text.next =
        "Find where this value is set in each run: a configuration, a default that "
        "changed, or a count.";
}

static void describe_type(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    finding->text.summary = fd_report_format(
        walk->report, "%s makes %s against %s.", fd_op_title(walk->report, candidate->nodes[0]),
        fd_layout_text(&walk->scratch, candidate->values[0]->access->layout),
        fd_layout_text(&walk->scratch, candidate->values[1]->access->layout));
    finding->text.next =
        "Compare the dtypes, the autocast settings and the sizes that reach this line.";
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
    fd_candidate found = {.describe = describe_argument};
    if (!find_differing_scalar(walk, writes, &found) && !find_lone_tensor(writes, &found)) {
        /* Such as by the default dtype, which is no argument. */
        if (a->type_key == b->type_key || writes[0]->access->slot != writes[1]->access->slot ||
            !inputs_agree(nodes[0]->op, nodes[1]->op)) {
            return NULL;
        }
        found.describe = describe_type;
    }
    fd_candidate *candidate = fd_new_candidate(walk, FD_CAUSE_ARGUMENT, nodes[0], nodes[1], why);
    candidate->describe = found.describe;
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
