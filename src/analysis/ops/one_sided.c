/* `code_path`: other ops made the value, or an op ran on one side only. */
#include "analysis/ops/ancestry.h"

static bool adds_to_an_old_gradient(const fd_node *node) {
    return fd_op_is(node->op->site->node, FD_NODE_ACCUMULATES) &&
           fd_node_is(node, FD_OP_ADD_IN_PLACE) && node->op->access_count &&
           !node->values->previous_write && node->op->accesses->earlier_step >= 0;
}

static void add_path_details(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    fd_op_details *details = fd_new_op_details(walk, candidate, finding);
    fd_node *const *nodes = candidate->nodes;
    details->path = (fd_path_details){
        .ops_have_one_name =
            nodes[0] && nodes[1] && fd_equal(fd_name_of(nodes[0]), fd_name_of(nodes[1])),
        .adds_to_old_gradient = adds_to_an_old_gradient(fd_candidate_node(candidate))};
}

static void add_list_lengths(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    fd_op_details *details = fd_new_op_details(walk, candidate, finding);
    for (int side = 0; side < 2; side++) {
        details->list_lengths[side] = fd_inputs_of(&walk->scratch, candidate->values[side]).count;
    }
}

static void add_producers(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    for (int side = 0; side < 2; side++) {
        if (candidate->evidence[side]) {
            fd_add_related(walk->report, finding, (fd_remark){.type = FD_LABEL_VALUE, .side = side},
                           candidate->evidence[side]->node);
        }
    }
}

static void add_cast_details(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    fd_op_details *details = fd_new_op_details(walk, candidate, finding);
    details->cast =
        (fd_cast_details){.dtypes = {candidate->evidence[0]->access->layout->dtype,
                                     candidate->evidence[1]->access->layout->dtype},
                          .is_under_autocast = fd_candidate_node(candidate)->op->site->autocast};
}

static void add_keys(fd_walk *walk, fd_candidate *candidate, const fd_ancestry sides[2],
                     const fd_values writes[2]) {
    for (int side = 0; side < 2; side++) {
        if (sides[side].draw) {
            fd_add_generator_key(walk, candidate, sides[side].draw);
        }
        /* The last one-sided op of a stretch may be lines away from the first. */
        for (size_t i = 0; i < writes[side].count; i++) {
            fd_node *last = writes[side].items[i]->node;
            if (!fd_partner(last) && fd_partner_graph(last->graph)) {
                fd_add_place_keys(walk, candidate, last);
            }
        }
        const fd_node *node = candidate->nodes[side];
        if (node && node->op->site->autocast &&
            candidate->values[0]->access->layout->dtype !=
                candidate->values[1]->access->layout->dtype) {
            fd_add_dtype_key(walk, candidate, FD_FLOAT32, node->op->site->autocast);
        }
    }
    if (!candidate->nodes[0] || !candidate->nodes[1]) {
        /* An op that was moved is missing at one line, and then extra at another. */
        const fd_node *node = fd_candidate_node(candidate);
        const int side_of_first =
            candidate->rests_on_size ? 1 - fd_side_of(node) : fd_side_of(node);
        fd_add_key(walk, candidate, "moved",
                   fd_mix(fd_keys_of(node)->name, (uint64_t)candidate->step),
                   (uint64_t)side_of_first);
    } else if (candidate->type == FD_OTHER_OPS &&
               fd_keys_of(candidate->nodes[0])->name != fd_keys_of(candidate->nodes[1])->name) {
        fd_add_key(walk, candidate, "ops", fd_keys_of(candidate->nodes[0])->name,
                   fd_keys_of(candidate->nodes[1])->name);
    }
}

static fd_node *first_op(const fd_ancestry *ancestry) {
    fd_node *node = ancestry->first ? ancestry->first->node : NULL;
    fd_node *launch = node && fd_kind_of(node) == FD_WAIT ? fd_linked(node) : NULL;
    return launch ? launch : node;
}

static fd_candidate *make_candidate(fd_walk *walk, fd_value *const reads[2],
                                    const fd_values writes[2], const fd_ancestry sides[2],
                                    const fd_query *why) {
    fd_node *nodes[] = {first_op(&sides[0]), first_op(&sides[1])};
    if (!nodes[0] && !nodes[1] && writes[0].count && writes[1].count) {
        /* Of many equal ops, the alignment cannot tell which one the other run left out. */
        const int64_t step_gap =
            writes[0].items[0]->node->graph->number - writes[1].items[0]->node->graph->number;
        nodes[step_gap < 0] = step_gap ? writes[step_gap < 0].items[0]->node : NULL;
    }
    if (!nodes[0] && !nodes[1]) {
        fd_candidate *candidate =
            fd_make_candidate(walk, FD_OTHER_TENSOR, reads[0]->node, reads[1]->node, why);
        candidate->add_details = add_producers;
        for (int side = 0; side < 2; side++) {
            candidate->evidence[side] = writes[side].count ? writes[side].items[0] : NULL;
        }
        return candidate;
    }
    if (nodes[0] == reads[0]->node && nodes[1] == reads[1]->node &&
        fd_partner(nodes[0]) == nodes[1]) {
        fd_candidate *candidate = fd_make_candidate(
            walk, nodes[0]->op->loader ? FD_OTHER_BATCH_LENGTH : FD_OTHER_LIST_LENGTH, nodes[0],
            nodes[1], why);
        candidate->add_details = add_list_lengths;
        fd_add_layout_keys(walk, candidate, reads[0]->access->layout, reads[1]->access->layout);
        return candidate;
    }
    fd_candidate *candidate = fd_make_candidate(walk, FD_OTHER_OPS, nodes[0], nodes[1], why);
    candidate->add_details = add_path_details;
    const fd_dtype dtypes[] = {reads[0]->access->layout->dtype, reads[1]->access->layout->dtype};
    fd_add_dtype_key(walk, candidate, dtypes[0], dtypes[1]);
    if (sides[0].merit >= FD_ONLY_MOVES && sides[1].merit >= FD_ONLY_MOVES) {
        /* A cast there and back ends in the dtype that it began with. */
        for (int side = 0; side < 2; side++) {
            candidate->evidence[side] =
                dtypes[0] == dtypes[1] && sides[side].first ? sides[side].first : reads[side];
        }
        const fd_dtype a = candidate->evidence[0]->access->layout->dtype;
        const fd_dtype b = candidate->evidence[1]->access->layout->dtype;
        if (a != b) {
            fd_retype(candidate, FD_OTHER_CAST, add_cast_details);
        }
        fd_add_dtype_key(walk, candidate, a, b);
    }
    return candidate;
}

/* A gradient is summed over micro-batches, and then over ranks. */
static bool goes_on_summing(const fd_node *node) {
    const fd_site *site = node->op->site;
    return fd_op_is(site->name, FD_OP_ADD) || fd_op_is(site->node, FD_NODE_ACCUMULATES) ||
           site->role == FD_GRADIENT ||
           (site->phase == FD_BACKWARD && !*site->node && !*site->module);
}

/* Two ways of grouping a sum have quite different partial sums. What counts is the total. */
static double error_of_total(double error, const fd_value *downstream) {
    for (; downstream && goes_on_summing(downstream->node); downstream = downstream->downstream) {
        error = downstream->error < error ? downstream->error : error;
    }
    return error;
}

static void account_for(const fd_values writes[2], double error) {
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < writes[side].count; i++) {
            fd_value *write = writes[side].items[i];
            if (write->ancestry && write->ancestry->first) {
                write->ancestry->is_accounted_for = true;
                write->error = error;
            }
        }
    }
}

/* Autograd orders its operands by forward's strides, and its sums by forward's graph. */
static bool is_autograds_choice(const fd_candidate *candidate, bool is_tainted,
                                const fd_query *why) {
    const fd_site *site = fd_candidate_node(candidate)->op->site;
    if (!*site->node || fd_op_is(site->node, FD_NODE_ACCUMULATES)) {
        return false;
    }
    return (candidate->type == FD_OTHER_TENSOR && !why->is_sole) ||
           (is_tainted && fd_op_is(site->name, FD_OP_ADD));
}

static bool is_lone_entry(const fd_values *writes) {
    return writes->count == 1 && fd_is_entry(writes->items[0]->node) &&
           !fd_partner(writes->items[0]->node) && fd_partner_graph(writes->items[0]->node->graph);
}

/* Both runs load the same bytes, on other lines, and one of them then casts them. */
static bool is_only_cast(fd_value *const reads[2], const fd_value *entry) {
    return reads[0]->access->layout->dtype != reads[1]->access->layout->dtype &&
           fd_graph_holds(fd_partner_graph(entry->node->graph), entry->access);
}

void fd_blame_code_path(fd_walk *walk, fd_value *const reads[2], const fd_values writes[2],
                        double error, const fd_query *why) {
    fd_ancestry sides[2] = {{.merit = FD_NO_OP}, {.merit = FD_NO_OP}};
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < writes[side].count; i++) {
            fd_value *write = writes[side].items[i];
            if (is_lone_entry(&writes[side]) && is_only_cast(reads, write)) {
                continue;
            }
            const bool are_the_ops =
                write == reads[side] && fd_partner(write->node) == reads[1 - side]->node;
            const fd_ancestry ancestry = fd_ancestry_of(walk, write, are_the_ops, why);
            fd_merge_ancestry(&sides[side], &ancestry);
        }
    }
    fd_ancestry both = sides[0];
    fd_merge_ancestry(&both, &sides[1]);
    if (both.is_cut_off) {
        fd_blame_nothing(walk, reads, why);
        return;
    }
    const double evident =
        error_of_total(isnan(error) && why->is_sole ? why->effect : error, why->downstream);
    const bool is_jump = fd_is_jump(both.error, evident, reads[0]->access->layout->dtype) &&
                         fd_is_jump(both.error, evident, reads[1]->access->layout->dtype);
    for (int side = 0; side < 2 && !both.is_tainted; side++) {
        if (is_lone_entry(&writes[side]) && writes[1 - side].count == 1 &&
            !is_only_cast(reads, writes[side].items[0]) &&
            writes[side].items[0]->node->op->site->phase != FD_OPTIMIZER) {
            fd_blame_entry(walk, (fd_value *const[]){writes[0].items[0], writes[1].items[0]}, why);
            return;
        }
    }
    fd_candidate *candidate = make_candidate(walk, reads, writes, sides, why);
    candidate->values[0] = reads[0];
    candidate->values[1] = reads[1];
    candidate->error = isnan(error) ? why->effect : error;
    if (candidate->type == FD_OTHER_TENSOR ||
        fd_op_is(fd_candidate_node(candidate)->op->site->node, FD_NODE_ACCUMULATES)) {
        candidate->error = error_of_total(candidate->error, why->downstream);
    }
    candidate->status = !both.is_tainted || is_jump ? FD_INDEPENDENT : FD_DEPENDENT;
    /* Among several inputs that differ, a mix-up is as likely to be ours, in pairing the ops. */
    const bool may_be_mispaired =
        candidate->type == FD_OTHER_TENSOR && both.is_tainted && !why->is_sole;
    if (may_be_mispaired || is_autograds_choice(candidate, both.is_tainted, why)) {
        candidate->status = FD_DEPENDENT;
    }
    candidate->confidence = both.is_tainted ? FD_MEDIUM : FD_HIGH;
    candidate->rests_on_size = both.is_tainted;
    add_keys(walk, candidate, sides, writes);
    account_for(writes, candidate->error);
    fd_add_candidate(walk, candidate);
}
