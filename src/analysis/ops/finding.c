/* Puts a candidate into words, and into a form that outlives its graphs. */
#include "analysis/ops/walk.h"

enum { LONGEST_CHAIN = 1 << 16 };

fd_op_details *fd_new_op_details(fd_walk *walk, const fd_candidate *candidate,
                                 fd_finding *finding) {
    fd_op_details *details = FD_NEW(&walk->report->arena, fd_op_details, 1);
    details->side = candidate->side;
    for (int side = 0; side < 2; side++) {
        if (candidate->values[side]) {
            details->tensors[side] = fd_summarize_tensor(walk->report, candidate->values[side]);
        }
    }
    finding->details.op = details;
    return details;
}

void fd_add_compared_tensors(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    const fd_op_details *details = fd_new_op_details(walk, candidate, finding);
    finding->shows_not_finite = fd_shows_not_finite(details->tensors);
}

static fd_size size_of(const fd_candidate *candidate) {
    if (isnan(candidate->error) || !candidate->values[0] || !candidate->values[1]) {
        return FD_SIZE_UNKNOWN;
    }
    const double limit = fmax(fd_rounding_limit(candidate->values[0]->access->layout->dtype),
                              fd_rounding_limit(candidate->values[1]->access->layout->dtype));
    if (candidate->error > limit) {
        return FD_BEYOND_ROUNDING;
    }
    /* A flipped bit or another epsilon may be as small, and is no rounding. */
    const bool can_round =
        candidate->cause == FD_CAUSE_CODE_PATH || candidate->cause == FD_CAUSE_OPERATOR ||
        candidate->cause == FD_CAUSE_COLLECTIVE ||
        candidate->values[0]->access->layout->dtype != candidate->values[1]->access->layout->dtype;
    return can_round ? FD_ROUNDING : FD_SIZE_UNKNOWN;
}

static void add_chain(fd_report *report, const fd_candidate *candidate, fd_finding *finding) {
    const fd_node *origin = fd_candidate_node(candidate);
    if (!candidate->downstream || (candidate->downstream->node != origin &&
                                   candidate->downstream->node != candidate->nodes[1])) {
        fd_add_chain_link(report, finding, origin, NAN);
    }
    for (const fd_value *value = candidate->downstream;
         value && finding->chain.count < LONGEST_CHAIN; value = value->downstream) {
        fd_add_chain_link(report, finding, value->node, value->error);
    }
    fd_shorten_chain(finding);
}

static void state_confidence(fd_report *report, const fd_candidate *candidate,
                             fd_finding *finding) {
    const bool compares_ops =
        candidate->cause == FD_CAUSE_OPERATOR || candidate->cause == FD_CAUSE_RANDOM;
    if (compares_ops &&
        fd_keys_of(candidate->nodes[0])->line != fd_keys_of(candidate->nodes[1])->line) {
        finding->confidence = finding->confidence == FD_HIGH ? FD_MEDIUM : finding->confidence;
        fd_add_note(report, finding, (fd_remark){.type = FD_NOTE_PAIRED_ACROSS_LINES});
    }
    if (candidate->status == FD_DEPENDENT || candidate->status == FD_DERIVED) {
        finding->confidence = FD_LOW;
        fd_add_note(report, finding, (fd_remark){.type = FD_NOTE_INPUTS_MAY_DIFFER});
    } else if (candidate->rests_on_size) {
        fd_add_note(report, finding, (fd_remark){.type = FD_NOTE_RESTS_ON_SIZE});
    }
}

fd_finding fd_finding_of(fd_walk *walk, const fd_candidate *candidate) {
    fd_report *report = walk->report;
    fd_finding finding = fd_new_finding(report, candidate->type, fd_candidate_node(candidate));
    finding.step = candidate->step;
    finding.confidence = candidate->confidence;
    finding.relative_error = candidate->error;
    finding.error_is_exact = candidate->values[0] && candidate->values[1] &&
                             candidate->values[0]->access->evidence == FD_BYTES &&
                             candidate->values[1]->access->evidence == FD_BYTES;
    finding.size = size_of(candidate);
    for (int side = 0; side < 2; side++) {
        const fd_node *node =
            candidate->nodes[side] ? candidate->nodes[side] : fd_candidate_node(candidate);
        const fd_rank_trace *trace = fd_trace_of(node);
        finding.ranks[side] =
            (candidate->nodes[side] || !trace->partner ? trace : trace->partner)->process->rank;
        finding.locations[side] = fd_location_of(report, candidate->nodes[side]);
    }
    if (candidate->add_details) {
        candidate->add_details(walk, candidate, &finding);
    }
    state_confidence(report, candidate, &finding);
    add_chain(report, candidate, &finding);
    return finding;
}
