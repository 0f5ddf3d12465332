#include "analysis/ops/one_sided_words.h"

static bool adds_to_an_old_gradient(const fd_node *node) {
    return fd_op_is(node->op->site->node, FD_NODE_ACCUMULATES) &&
           fd_node_is(node, FD_OP_ADD_IN_PLACE) && node->op->access_count &&
           !node->values->previous_write && node->op->accesses->earlier_step >= 0;
}

void fd_describe_paths(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    fd_report *report = walk->report;
    if (candidate->nodes[0] && candidate->nodes[1] &&
        fd_equal(fd_name_of(candidate->nodes[0]), fd_name_of(candidate->nodes[1]))) {
        finding->text.summary =
            fd_report_format(report, "Each run computes this value through another call of %s.",
                             fd_op_title(report, candidate->nodes[0]));
    } else if (candidate->nodes[0] && candidate->nodes[1]) {
        finding->text.summary = fd_report_format(
            report, "Run A computes this value through %s, and run B through %s.",
            fd_op_title(report, candidate->nodes[0]), fd_op_title(report, candidate->nodes[1]));
    } else {
        const fd_node *node = fd_candidate_node(candidate);
        finding->text.summary =
            fd_report_format(report, "%s runs only in run %s, and changes %s.",
                             fd_op_title(report, node), fd_run_name(fd_side_of(node)),
                             fd_value_title(report, candidate->values[fd_side_of(node)]));
    }
    const fd_node *node = fd_candidate_node(candidate);
    if (node->op->site->phase == FD_BACKWARD && !*node->op->site->node) {
        fd_add_quoted_note(report, finding,
                           "It runs during backward, as activation checkpointing makes it.");
    }
    if (adds_to_an_old_gradient(node)) {
        finding->text.next = fd_report_format(
            report,
            "Run %s adds to a gradient that is left from an earlier step; call zero_grad() first.",
            fd_run_name(fd_side_of(node)));
    } else if (finding->size == FD_ROUNDING) {
        finding->text.next =
            "If the two ways are meant to be equivalent, pass --tolerance to look past them.";
    } else {
        finding->text.next = "Find the flag, version or branch that selects this code in each run.";
    }
}

void fd_describe_lists(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    finding->text.summary =
        fd_report_format(walk->report, "%s is given %zu tensors against %zu.",
                         fd_op_title(walk->report, candidate->nodes[0]),
                         fd_inputs_of(&walk->scratch, candidate->values[0]).count,
                         fd_inputs_of(&walk->scratch, candidate->values[1]).count);
    finding->text.next =
        candidate->cause == FD_CAUSE_INPUT
            ? "Compare the loader's batch size and drop_last, and the dataset's length."
            : "Compare how the list that this line is given is built.";
}

void fd_describe_wiring(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    fd_report *report = walk->report;
    const char *titles[2];
    for (int side = 0; side < 2; side++) {
        const fd_value *write = candidate->evidence[side];
        titles[side] = write ? fd_op_title(report, write->node) : "no such op";
        if (write) {
            fd_add_quoted_related(report, finding, side ? "run B's value" : "run A's value",
                                  write->node);
        }
    }
    finding->text.summary = fd_report_format(
        report, "%s takes another tensor in each run: one made by %s against one made by %s.",
        fd_op_title(report, candidate->nodes[0]), titles[0], titles[1]);
    finding->text.next =
        finding->size == FD_ROUNDING
            ? "The terms are combined in another order; look for a set or a dict that decides it."
            : "Compare which variable this line is given, and the order of the lines before it.";
}

void fd_describe_cast(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    const fd_node *node = fd_candidate_node(candidate);
    finding->text.summary =
        fd_report_format(walk->report, "This value is computed in %s against %s%s.",
                         fd_dtype_name(candidate->evidence[0]->access->layout->dtype),
                         fd_dtype_name(candidate->evidence[1]->access->layout->dtype),
                         node->op->site->autocast ? ", under autocast" : "");
    finding->text.next = "Compare the autocast settings and the casts of the model and the data.";
}
