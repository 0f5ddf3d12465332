/* `code_path`: other ops made the value, or an op ran on one side only. */
#include "cause/ancestry.h"

static void describe_paths(fd_walk *walk, const fd_lead *lead, fd_finding *finding) {
    fd_report *report = walk->report;
    if (lead->nodes[0] && lead->nodes[1]) {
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
        "Compare which variable this line is given, and the order of the lines before it.";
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
    if (lead->nodes[0] && lead->nodes[1] && lead->describe == describe_paths &&
        fd_keys_of(lead->nodes[0])->name != fd_keys_of(lead->nodes[1])->name) {
        fd_add_key(walk, lead, "ops", fd_keys_of(lead->nodes[0])->name,
                   fd_keys_of(lead->nodes[1])->name);
    }
}

static fd_lead *make_lead(fd_walk *walk, fd_value *const reads[2], const fd_values writes[2],
                          const fd_ancestry sides[2], const fd_inquiry *why) {
    fd_node *nodes[] = {sides[0].first ? sides[0].first->node : NULL,
                        sides[1].first ? sides[1].first->node : NULL};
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
    const double evident = isnan(error) && why->is_sole ? why->effect : error;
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
    lead->standing = !both.is_tainted || is_jump ? FD_INDEPENDENT : FD_DEPENDENT;
    if (lead->describe == describe_wiring && !why->is_sole && *reads[0]->node->op->site->node) {
        /* Backward formulas swap their operands to suit the strides that forward had. */
        lead->standing = FD_DEPENDENT;
    }
    lead->confidence = both.is_tainted ? FD_MEDIUM : FD_HIGH;
    lead->rests_on_size = both.is_tainted;
    add_keys(walk, lead, sides, writes);
    account_for(writes, lead->error);
    fd_file(walk, lead);
}
