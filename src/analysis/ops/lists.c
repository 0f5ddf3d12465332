/* `code_path`: an op such as `stack` is given the same tensors in another order. Pairing them by
 * position would send the walk off to compare things that have nothing to do with each other. */
#include "analysis/ops/walk.h"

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

bool fd_blame_order(fd_walk *walk, fd_value *const writes[2], const fd_values inputs[2],
                    const fd_query *why) {
    if (inputs[0].count < 2 || inputs[0].count != inputs[1].count || writes[0]->node->op->loader) {
        return false;
    }
    /* In later steps the tensors differ too, and only the memory of this one shows their order. */
    const uint64_t site = fd_keys_of(writes[0]->node)->full;
    if (!is_reordered(inputs)) {
        return fd_map_get(&walk->reordered, site);
    }
    fd_map_put(walk->arena, &walk->reordered, site, 1);
    fd_candidate *candidate =
        fd_make_candidate(walk, FD_OTHER_LIST_ORDER, writes[0]->node, writes[1]->node, why);

    candidate->values[0] = writes[0];
    candidate->values[1] = writes[1];
    /* The order often matters only to the rounding of a sum. */
    candidate->error = why->downstream->downstream ? why->downstream->downstream->error : NAN;
    fd_add_candidate(walk, candidate);
    return true;
}
