/* What only one rank does to the whole model: it steps, changes it after the last step, or starts
 * with optimizer state. Pairing the ops of such steps would give many origins for one fault. */
#include <inttypes.h>

#include "analysis/replicas/inquest.h"

enum { LONGEST_COPY_CHAIN = 8 };

/* Not through fd_add_candidate, which would look for the cause in Python, where it is known to be.
 */
static void file_alone(fd_walk *walk, fd_cause cause, fd_node *node, const fd_value *subject,
                       void (*describe)(fd_walk *, const fd_candidate *, fd_finding *)) {
    const int side = fd_side_of(node);
    fd_candidate *candidate = fd_new_candidate(walk, cause, side ? NULL : node, side ? node : NULL,
                                               &(fd_query){NULL, NAN, true});
    candidate->side = side;
    candidate->evidence[0] = subject;
    candidate->describe = describe;
    fd_add_place_keys(walk, candidate, node);
    FD_PUSH(&walk->scratch, walk->candidates, candidate);
}

static void describe_skipped_step(fd_walk *walk, const fd_candidate *candidate,
                                  fd_finding *finding) {
    finding->text.summary = fd_report_format(
        walk->report, "Rank %" PRId64 " makes this optimizer step, and rank %" PRId64 " skips it.",
        finding->ranks[candidate->side], finding->ranks[1 - candidate->side]);
    fd_add_quoted_note(walk->report, finding,
                       "From here on, the two ranks number their steps differently.");
    finding->text.next =
        "Decide on all ranks together whether to step: all-reduce the flag, such as "
        "GradScaler's check for Inf. Give every rank the same number of batches.";
}

static void describe_late_write(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    finding->text.summary = fd_report_format(
        walk->report, "%s changes %s only on rank %" PRId64 ", after the last step.",
        fd_op_title(walk->report, fd_candidate_node(candidate)),
        fd_value_title(walk->report, candidate->evidence[0]), finding->ranks[candidate->side]);
    finding->text.next =
        "Do the same on every rank, unless only this rank's model is used from here on.";
}

static bool has_stepped(const fd_step_graph *graph) {
    return graph->entry->summary.ending == FD_STEPPED;
}

/* The side that stepped while the other went on to its next batch, or -1. Ranks may rightly have
 * unequal numbers of micro-batches, but then their gradients come from the same collective. */
static int side_that_acted_alone(const fd_inquest *inquest, const fd_drift_case *one) {
    fd_step_graph *const *graphs = inquest->graphs;
    const fd_batches *batches = inquest->batches;
    if (graphs[0]->number != graphs[1]->number) {
        return graphs[0]->number < graphs[1]->number;
    }
    if (has_stepped(graphs[0]) != has_stepped(graphs[1])) {
        return has_stepped(graphs[1]);
    }
    if (batches[0].losses == batches[1].losses || one->birth->is_initial ||
        !has_stepped(graphs[0])) {
        return -1;
    }
    const fd_launches *a = &one->routes[0].collectives;
    const fd_launches *b = &one->routes[1].collectives;
    const bool is_behind = a->count && b->count ? a->items[0]->op->collective->sequence !=
                                                      b->items[0]->op->collective->sequence
                                                : batches[0].first == batches[1].first;
    return is_behind ? batches[1].losses < batches[0].losses : -1;
}

bool fd_blame_lone_step(fd_inquest *inquest, const fd_drift_case *first) {
    const int side = side_that_acted_alone(inquest, first);
    if (side < 0 || first->birth->follows_drift) {
        return side >= 0;
    }
    const fd_value *state = first->state.sides[side];
    const fd_value *write =
        state->access->use == FD_READS && state->previous_write ? state->previous_write : state;
    const fd_value *gradient = first->gradient.sides[side];
    file_alone(inquest->walk, FD_CAUSE_CODE_PATH,
               gradient ? fd_first_reader(gradient) : write->node, state,
               has_stepped(inquest->graphs[side]) ? describe_skipped_step : describe_late_write);
    return true;
}

static void describe_lone_state(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    finding->text.summary =
        fd_report_format(walk->report,
                         "The optimizer starts with state on rank %" PRId64
                         ", such as %s, and with none on rank %" PRId64 ".",
                         finding->ranks[candidate->side], fd_name_of(candidate->evidence[0]->node),
                         finding->ranks[1 - candidate->side]);
    finding->text.next = "Load the optimizer's state on every rank. DDP broadcasts only the model.";
}

bool fd_blame_lone_state(fd_inquest *inquest) {
    fd_walk *walk = inquest->walk;
    const fd_values marks[] = {
        fd_marked(&walk->scratch, inquest->graphs[0], FD_INITIAL_OPTIMIZER_STATE),
        fd_marked(&walk->scratch, inquest->graphs[1], FD_INITIAL_OPTIMIZER_STATE)};
    if (!marks[0].count == !marks[1].count) {
        return false;
    }
    const fd_value *mark = marks[marks[1].count > 0].items[0];
    const fd_value *write = mark->previous_write ? mark->previous_write : mark;
    for (int copies = 0; copies < LONGEST_COPY_CHAIN && write->access->use == FD_WRITES; copies++) {
        const fd_value *original = fd_copied_from(write);
        write = original && original->previous_write ? original->previous_write : write;
    }
    file_alone(walk, fd_is_entry(write->node) ? FD_CAUSE_INPUT : FD_CAUSE_CODE_PATH, write->node,
               mark, describe_lone_state);
    return true;
}
