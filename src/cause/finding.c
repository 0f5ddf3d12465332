/* Puts a lead into words, and into a form that outlives its pages. */
#include "cause/walk.h"

enum { LONGEST_CHAIN = 1 << 16 };

static fd_size size_of(const fd_lead *lead) {
    if (isnan(lead->error) || !lead->values[0] || !lead->values[1]) {
        return FD_SIZE_UNKNOWN;
    }
    const double limit = fmax(fd_rounding_limit(lead->values[0]->access->layout->dtype),
                              fd_rounding_limit(lead->values[1]->access->layout->dtype));
    if (lead->error > limit) {
        return FD_BEYOND_ROUNDING;
    }
    /* A flipped bit or another epsilon may be as small, and is no rounding. */
    const bool can_round =
        lead->cause == FD_CAUSE_CODE_PATH || lead->cause == FD_CAUSE_OPERATOR ||
        lead->cause == FD_CAUSE_COLLECTIVE ||
        lead->values[0]->access->layout->dtype != lead->values[1]->access->layout->dtype;
    return can_round ? FD_ROUNDING : FD_SIZE_UNKNOWN;
}

static void add_chain(fd_report *report, const fd_lead *lead, fd_finding *finding) {
    const fd_node *origin = fd_lead_node(lead);
    if (!lead->downstream ||
        (lead->downstream->node != origin && lead->downstream->node != lead->nodes[1])) {
        fd_add_hop(report, finding, origin, NAN);
    }
    for (const fd_value *value = lead->downstream; value && finding->chain.count < LONGEST_CHAIN;
         value = value->downstream) {
        fd_add_hop(report, finding, value->node, value->error);
    }
    fd_shorten_chain(finding);
}

static void state_confidence(fd_report *report, const fd_lead *lead, fd_finding *finding) {
    const bool compares_ops = lead->cause == FD_CAUSE_OPERATOR || lead->cause == FD_CAUSE_RANDOM;
    if (compares_ops && fd_keys_of(lead->nodes[0])->line != fd_keys_of(lead->nodes[1])->line) {
        finding->confidence = finding->confidence == FD_HIGH ? FD_MEDIUM : finding->confidence;
        fd_note(report, finding,
                "The two ops are on different source lines, and were paired by what they feed.");
    }
    if (lead->standing == FD_DEPENDENT || lead->standing == FD_DERIVED) {
        finding->confidence = FD_LOW;
        fd_note(
            report, finding,
            "This is the earliest thing found to differ, but what flows into it may differ too.");
    } else if (lead->rests_on_size) {
        fd_note(
            report, finding,
            "Its inputs already differed, by far less, so this rests on the size of the error.");
    }
}

fd_finding fd_finding_of(fd_walk *walk, const fd_lead *lead) {
    fd_report *report = walk->report;
    fd_finding finding = fd_finding_at(report, lead->cause, fd_lead_node(lead));
    finding.step = lead->step;
    finding.confidence = lead->confidence;
    finding.relative_error = lead->error;
    finding.error_is_exact = lead->values[0] && lead->values[1] &&
                             lead->values[0]->access->evidence == FD_BYTES &&
                             lead->values[1]->access->evidence == FD_BYTES;
    finding.size = size_of(lead);
    for (int side = 0; side < 2; side++) {
        const fd_node *node = lead->nodes[side] ? lead->nodes[side] : fd_lead_node(lead);
        const fd_track *track = fd_track_of(node);
        finding.ranks[side] =
            (lead->nodes[side] || !track->partner ? track : track->partner)->process->rank;
        finding.spots[side] = fd_spot_of(report, lead->nodes[side]);
    }
    lead->describe(walk, lead, &finding);
    state_confidence(report, lead, &finding);
    add_chain(report, lead, &finding);
    return finding;
}
