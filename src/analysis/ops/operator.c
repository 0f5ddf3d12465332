/* `operator`: the same op, inputs and arguments gave another result. */
#include "analysis/ops/walk.h"
#include "model/env_diff.h"

/* After rounding has made all inputs differ, a faulty op shows only as a jump in the error. Since
 * cancellation and thresholds make jumps too, the op must be a smooth one, on many elements, that
 * has a record of never magnifying errors so much. */
enum { FEWEST_ELEMENTS = 16, FEWEST_SIGHTINGS = 2, SIGHTING_BITS = 8 };
static const double least_magnification = 300;
static const double least_rise = 50;

static void note_environment(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    const char *differences =
        fd_numeric_env_diffs(&walk->scratch, candidate->nodes[0], candidate->nodes[1]);
    const bool is_listed = candidate->nodes[0]->op->site->traits & FD_NONDETERMINISTIC;
    if (is_listed) {
        fd_add_quoted_note(walk->report, finding, "PyTorch lists this op as nondeterministic.");
    }
    if (*differences) {
        fd_add_quoted_note(walk->report, finding, "What may choose another kernel: %s.",
                           differences);
    }
    if (is_listed) {
        finding->text.next =
            "Record with --deterministic, or call torch.use_deterministic_algorithms(True).";
    } else if (*differences) {
        finding->text.next = "Make those settings equal, and record again.";
    } else {
        fd_add_quoted_note(
            walk->report, finding,
            "Versions, flags, threads and hardware model are the same, and PyTorch does not list "
            "this op as nondeterministic.");
        finding->text.next =
            "Run `firstdiff check` on each host: a difference that follows one host is "
            "its hardware, and one that follows the op is its kernel.";
    }
}

static void describe_operator(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    const fd_node *node = candidate->nodes[0];
    finding->text.summary =
        fd_report_format(walk->report, "%s gives another result from the same inputs: %s.",
                         fd_op_title(walk->report, node),
                         fd_both_values(walk->report, candidate->values[0], candidate->values[1]));
    note_environment(walk, candidate, finding);
    if (!fd_node_is(node, FD_OP_ATEN)) {
        fd_add_quoted_note(
            walk->report, finding,
            "firstdiff cannot see into this op, which may depend on state that is not among its "
            "inputs.");
    }
    for (uint32_t i = 0; i < node->op->access_count && i < candidate->nodes[1]->op->access_count;
         i++) {
        const fd_access *access = &node->op->accesses[i];
        if (access->use == FD_READS &&
            !fd_same_arrangement(access->layout, candidate->nodes[1]->op->accesses[i].layout)) {
            fd_add_quoted_note(walk->report, finding,
                               "Its input `%s` has other strides, which can choose another kernel.",
                               fd_slot_name(&walk->scratch, node->op->site, access->slot));
            finding->text.next =
                "Give that input the same memory layout in both runs, with contiguous().";
            break;
        }
    }
}

static fd_candidate *operator_candidate(fd_walk *walk, fd_value *const writes[2],
                                        const fd_query *why) {
    fd_candidate *candidate =
        fd_new_candidate(walk, FD_CAUSE_OPERATOR, writes[0]->node, writes[1]->node, why);
    candidate->values[0] = writes[0];
    candidate->values[1] = writes[1];
    return candidate;
}

void fd_blame_operator(fd_walk *walk, fd_value *const writes[2], const fd_query *why) {
    fd_candidate *candidate = operator_candidate(walk, writes, why);
    candidate->describe = describe_operator;
    candidate->confidence = fd_node_is(writes[0]->node, FD_OP_ATEN) ? FD_HIGH : FD_MEDIUM;
    fd_add_candidate(walk, candidate);
}

static void describe_jump(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    finding->text.summary =
        fd_report_format(walk->report,
                         "%s magnifies the difference in its inputs far more than it ever did "
                         "before: %s.",
                         fd_op_title(walk->report, candidate->nodes[0]),
                         fd_both_values(walk->report, candidate->values[0], candidate->values[1]));
    fd_add_quoted_note(
        walk->report, finding,
        "Its inputs already differed slightly, so this rests on the size of the error alone.");
    finding->text.next =
        "Remove the earlier difference and record again, to see this op on equal inputs.";
}

void fd_check_jump(fd_walk *walk, fd_value *const writes[2], const fd_answer *inputs,
                   const fd_query *why) {
    const fd_node *node = writes[0]->node;
    const fd_layout *layout = writes[0]->access->layout;
    const char *name = fd_name_of(node);
    const double magnification = why->effect / fmax(inputs->error, FD_ERROR_FLOOR);
    if (!inputs->error_is_whole || isnan(inputs->error) || !isfinite(magnification) ||
        layout->elements < FEWEST_ELEMENTS || node->op->site->phase == FD_OPTIMIZER ||
        (fd_op_is(name, FD_OP_ATEN) && !fd_op_is(name, FD_OP_SMOOTH))) {
        return;
    }
    const uint64_t key = fd_mix(fd_keys_of(node)->full, layout->type_key + writes[0]->position);
    const uint64_t record = fd_map_get(&walk->amplification, key);
    const uint64_t sightings = record & ((1U << SIGHTING_BITS) - 1);
    const double most = (double)(record >> SIGHTING_BITS);
    if (sightings >= FEWEST_SIGHTINGS && magnification > least_magnification &&
        magnification > least_rise * most &&
        fd_is_jump(inputs->error, why->effect, layout->dtype)) {
        fd_candidate *candidate = operator_candidate(walk, writes, why);
        candidate->describe = describe_jump;
        candidate->confidence = FD_MEDIUM;
        fd_add_candidate(walk, candidate);
    }
    const uint64_t new_most = (uint64_t)fmin(fmax(most, ceil(magnification)), 1e15);
    fd_map_put(walk->arena, &walk->amplification, key,
               new_most << SIGHTING_BITS | (sightings + (sightings < FEWEST_SIGHTINGS)));
}
