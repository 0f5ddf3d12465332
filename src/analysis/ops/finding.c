/* Puts a candidate into words, and into a form that outlives its graphs. */
#include "analysis/ops/walk.h"

enum { LONGEST_CHAIN = 1 << 16 };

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
        fd_add_quoted_note(
            report, finding,
            "The two ops are on different source lines, and were paired by what they feed.");
    }
    if (candidate->status == FD_DEPENDENT || candidate->status == FD_DERIVED) {
        finding->confidence = FD_LOW;
        fd_add_quoted_note(
            report, finding,
            "This is the earliest thing found to differ, but what flows into it may differ too.");
    } else if (candidate->rests_on_size) {
        fd_add_quoted_note(
            report, finding,
            "Its inputs already differed, by far less, so this rests on the size of the error.");
    }
}

fd_finding fd_finding_of(fd_walk *walk, const fd_candidate *candidate) {
    fd_report *report = walk->report;
    fd_finding finding = fd_finding_at(report, candidate->cause, fd_candidate_node(candidate));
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
    if (candidate->describe) {
        candidate->describe(walk, candidate, &finding);
    } else {
        finding.type = candidate->type;
        if (candidate->add_details) {
            candidate->add_details(walk, candidate, &finding);
        }
    }
    state_confidence(report, candidate, &finding);
    add_chain(report, candidate, &finding);
    return finding;
}
