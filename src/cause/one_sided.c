/* `code_path`: other ops made the value, or an op ran on one side only. */
#include "cause/ancestry.h"

static void describe_paths(fd_walk *walk, const fd_lead *lead, fd_finding *finding) {
    fd_report *report = walk->report;
    if (lead->nodes[0] && lead->nodes[1] &&
        fd_equal(fd_name_of(lead->nodes[0]), fd_name_of(lead->nodes[1]))) {
        finding->summary =
            fd_say(report, "Each run computes this value through another call of %s.",
                   fd_op_title(report, lead->nodes[0]));
    } else if (lead->nodes[0] && lead->nodes[1]) {
        finding->summary =
            fd_say(report, "Run A computes this value through %s, and run B through %s.",
                   fd_op_title(report, lead->nodes[0]), fd_op_title(report, lead->nodes[1]));
    } else {
        const fd_node *node = fd_lead_node(lead);
        finding->summary = fd_say(report, "%s runs only in run %s, and changes %s.",
                                  fd_op_title(report, node), fd_run_name(fd_side_of(node)),
                                  fd_value_title(report, lead->values[fd_side_of(node)]));
    }
    const fd_node *node = fd_lead_node(lead);
    if (node->op->site->phase == FD_BACKWARD && !*node->op->site->node) {
        fd_note(report, finding, "It runs during backward, as activation checkpointing makes it.");
    }
    if (finding->size == FD_ROUNDING) {
        finding->next =
            "If the two ways are meant to be equivalent, pass --tolerance to look past them.";
    } else {
        finding->next = "Find the flag, version or branch that selects this code in each run.";
    }
}

static void describe_lists(fd_walk *walk, const fd_lead *lead, fd_finding *finding) {
    finding->summary = fd_say(walk->report, "%s is given %zu tensors against %zu.",
                              fd_op_title(walk->report, lead->nodes[0]),
                              fd_inputs_of(&walk->scratch, lead->values[0]).count,
                              fd_inputs_of(&walk->scratch, lead->values[1]).count);
    finding->next = lead->cause == FD_CAUSE_INPUT
                        ? "Compare the loader's batch size and drop_last, and the dataset's length."
                        : "Compare how the list that this line is given is built.";
}

static void describe_wiring(fd_walk *walk, const fd_lead *lead, fd_finding *finding) {
    fd_report *report = walk->report;
    const char *titles[2];
    for (int side = 0; side < 2; side++) {
        const fd_value *write = lead->evidence[side];
        titles[side] = write ? fd_op_title(report, write->node) : "no such op";
        if (write) {
            fd_relate(report, finding, side ? "run B's value" : "run A's value", write->node);
        }
    }
    finding->summary = fd_say(
        report, "%s takes another tensor in each run: one made by %s against one made by %s.",
        fd_op_title(report, lead->nodes[0]), titles[0], titles[1]);
    finding->next =
        finding->size == FD_ROUNDING
            ? "The terms are combined in another order; look for a set or a dict that decides it."
            : "Compare which variable this line is given, and the order of the lines before it.";
}

static void describe_cast(fd_walk *walk, const fd_lead *lead, fd_finding *finding) {
    const fd_node *node = fd_lead_node(lead);
    finding->summary = fd_say(walk->report, "This value is computed in %s against %s%s.",
                              fd_dtype_name(lead->evidence[0]->access->layout->dtype),
                              fd_dtype_name(lead->evidence[1]->access->layout->dtype),
                              node->op->site->autocast ? ", under autocast" : "");
    finding->next = "Compare the autocast settings and the casts of the model and the data.";
}

static void add_keys(fd_walk *walk, fd_lead *lead, const fd_ancestry sides[2],
                     const fd_values writes[2]) {
    for (int side = 0; side < 2; side++) {
        if (sides[side].draw) {
            fd_add_generator_key(walk, lead, sides[side].draw);
        }
        /* The last one-sided op of a stretch may be lines away from the first. */
        for (size_t i = 0; i < writes[side].count; i++) {
            fd_node *last = writes[side].items[i]->node;
            if (!fd_partner(last) && fd_facing_page(last->page)) {
                fd_add_place_keys(walk, lead, last);
            }
        }
        const fd_node *node = lead->nodes[side];
        if (node && node->op->site->autocast &&
            lead->values[0]->access->layout->dtype != lead->values[1]->access->layout->dtype) {
            fd_add_dtype_key(walk, lead, FD_FLOAT32, node->op->site->autocast);
        }
    }
    if (!lead->nodes[0] || !lead->nodes[1]) {
        /* An op that was moved is missing at one line, and then extra at another. */
        const fd_node *node = fd_lead_node(lead);
        const int side_of_first = lead->rests_on_size ? 1 - fd_side_of(node) : fd_side_of(node);
        fd_add_key(walk, lead, "moved", fd_mix(fd_keys_of(node)->name, (uint64_t)lead->step),
                   (uint64_t)side_of_first);
    } else if (lead->describe == describe_paths &&
               fd_keys_of(lead->nodes[0])->name != fd_keys_of(lead->nodes[1])->name) {
        fd_add_key(walk, lead, "ops", fd_keys_of(lead->nodes[0])->name,
                   fd_keys_of(lead->nodes[1])->name);
    }
}

static fd_node *first_op(const fd_ancestry *ancestry) {
    fd_node *node = ancestry->first ? ancestry->first->node : NULL;
    fd_node *launch = node && fd_kind_of(node) == FD_WAIT ? fd_linked(node) : NULL;
    return launch ? launch : node;
}

static fd_lead *make_lead(fd_walk *walk, fd_value *const reads[2], const fd_values writes[2],
                          const fd_ancestry sides[2], const fd_inquiry *why) {
    fd_node *nodes[] = {first_op(&sides[0]), first_op(&sides[1])};
    if (!nodes[0] && !nodes[1] && writes[0].count && writes[1].count) {
        /* Of many equal ops, the alignment cannot tell which one the other run left out. */
        const int64_t lead =
            writes[0].items[0]->node->page->number - writes[1].items[0]->node->page->number;
        nodes[lead < 0] = lead ? writes[lead < 0].items[0]->node : NULL;
    }
    if (!nodes[0] && !nodes[1]) {
        fd_lead *lead = fd_new_lead(walk, FD_CAUSE_CODE_PATH, reads[0]->node, reads[1]->node, why);
        lead->describe = describe_wiring;
        for (int side = 0; side < 2; side++) {
            lead->evidence[side] = writes[side].count ? writes[side].items[0] : NULL;
        }
        return lead;
    }
    if (nodes[0] == reads[0]->node && nodes[1] == reads[1]->node &&
        fd_partner(nodes[0]) == nodes[1]) {
        fd_lead *lead = fd_new_lead(walk, nodes[0]->op->loader ? FD_CAUSE_INPUT : FD_CAUSE_ARGUMENT,
                                    nodes[0], nodes[1], why);
        lead->describe = describe_lists;
        fd_add_layout_keys(walk, lead, reads[0]->access->layout, reads[1]->access->layout);
        return lead;
    }
    fd_lead *lead = fd_new_lead(walk, FD_CAUSE_CODE_PATH, nodes[0], nodes[1], why);
    lead->describe = describe_paths;
    const fd_dtype dtypes[] = {reads[0]->access->layout->dtype, reads[1]->access->layout->dtype};
    fd_add_dtype_key(walk, lead, dtypes[0], dtypes[1]);
    if (sides[0].merit >= FD_ONLY_MOVES && sides[1].merit >= FD_ONLY_MOVES) {
        /* A cast there and back ends in the dtype that it began with. */
        for (int side = 0; side < 2; side++) {
            lead->evidence[side] =
                dtypes[0] == dtypes[1] && sides[side].first ? sides[side].first : reads[side];
        }
        const fd_dtype a = lead->evidence[0]->access->layout->dtype;
        const fd_dtype b = lead->evidence[1]->access->layout->dtype;
        lead->cause = a != b ? FD_CAUSE_ARGUMENT : lead->cause;
        lead->describe = a != b ? describe_cast : lead->describe;
        fd_add_dtype_key(walk, lead, a, b);
    }
    return lead;
}

/* A gradient is summed over micro-batches, and then over ranks. */
static bool goes_on_summing(const fd_node *node) {
    const fd_site *site = node->op->site;
    return fd_is_one_of(site->name, "aten::add aten::add_") ||
           fd_ends_with(site->node, "AccumulateGrad") || site->role == FD_GRADIENT ||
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

/* Autograd swaps operands to suit forward's strides, and groups its sums to suit forward's graph.
 */
static bool is_autograds_choice(const fd_lead *lead, bool is_tainted, const fd_inquiry *why) {
    const fd_site *site = fd_lead_node(lead)->op->site;
    if (!*site->node || fd_ends_with(site->node, "AccumulateGrad")) {
        return false;
    }
    return (lead->describe == describe_wiring && !why->is_sole) ||
           (is_tainted && fd_is_one_of(site->name, "aten::add aten::add_"));
}

static bool is_lone_entry(const fd_values *writes) {
    return writes->count == 1 && fd_is_entry(writes->items[0]->node) &&
           !fd_partner(writes->items[0]->node) && fd_facing_page(writes->items[0]->node->page);
}

void fd_blame_code_path(fd_walk *walk, fd_value *const reads[2], const fd_values writes[2],
                        double error, const fd_inquiry *why) {
    fd_ancestry sides[2] = {{.merit = FD_NO_OP}, {.merit = FD_NO_OP}};
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < writes[side].count; i++) {
            fd_value *write = writes[side].items[i];
            const bool are_the_ops =
                write == reads[side] && fd_partner(write->node) == reads[1 - side]->node;
            const fd_ancestry ancestry = fd_ancestry_of(walk, write, are_the_ops, why);
            fd_merge_ancestry(&sides[side], &ancestry);
        }
    }
    fd_ancestry both = sides[0];
    fd_merge_ancestry(&both, &sides[1]);
    const double evident =
        error_of_total(isnan(error) && why->is_sole ? why->effect : error, why->downstream);
    const bool is_jump = fd_is_jump(both.error, evident, reads[0]->access->layout->dtype) &&
                         fd_is_jump(both.error, evident, reads[1]->access->layout->dtype);
    for (int side = 0; side < 2 && !both.is_tainted; side++) {
        if (is_lone_entry(&writes[side]) && writes[1 - side].count == 1 &&
            writes[side].items[0]->node->op->site->phase != FD_OPTIMIZER) {
            fd_blame_entry(walk, (fd_value *const[]){writes[0].items[0], writes[1].items[0]}, why);
            return;
        }
    }
    fd_lead *lead = make_lead(walk, reads, writes, sides, why);
    lead->values[0] = reads[0];
    lead->values[1] = reads[1];
    lead->error = isnan(error) ? why->effect : error;
    if (lead->describe == describe_wiring ||
        fd_ends_with(fd_lead_node(lead)->op->site->node, "AccumulateGrad")) {
        lead->error = error_of_total(lead->error, why->downstream);
    }
    lead->standing = !both.is_tainted || is_jump ? FD_INDEPENDENT : FD_DEPENDENT;
    /* Among several inputs that differ, a mix-up is as likely to be ours, in pairing the ops. */
    const bool may_be_mispaired =
        lead->describe == describe_wiring && both.is_tainted && !why->is_sole;
    if (may_be_mispaired || is_autograds_choice(lead, both.is_tainted, why)) {
        lead->standing = FD_DEPENDENT;
    }
    lead->confidence = both.is_tainted ? FD_MEDIUM : FD_HIGH;
    lead->rests_on_size = both.is_tainted;
    add_keys(walk, lead, sides, writes);
    account_for(writes, lead->error);
    fd_file(walk, lead);
}
