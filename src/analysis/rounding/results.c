/* Judges the results that are not training state: what is saved, read out or watched, and the
 * models as they were last left. Training state has passed by then, so a result passes if
 *
 *   - it is a copy of that state, as a checkpoint is;
 *   - its error is within what rounding has come to; or
 *   - both runs made it with the same ops from values that pass. That covers a sum that cancels,
 *     and an accuracy or a generated text in which rounding has flipped a choice.
 *
 * Where the runs split their batches otherwise, a value that is read out may be one piece's own,
 * and counts only if all ranks have it. Watched tensors are then compared as a module's output is.
 */
#include "analysis/ops/results.h"
#include "analysis/rounding/rounding.h"
#include "model/details.h"

/* Of a tensor that both runs have. The gravest comes last. */
typedef enum value_status { PASSES, FOLLOWS_FLIP, FAILS } value_status;

typedef struct result_judge {
    fd_rounding_judge *judge;
    fd_analysis *analysis;
    fd_flow flow;
    bool is_same_layout;
    double level;
    const fd_step_graph *graph; /* of run A: the one that `statuses` is filled for */
    uint8_t *statuses;          /* of its writes */
} result_judge;

/* Copies of training state. */

/* In a pair, it stands for the digest of any state of its run. */
enum { ANY_STATE = 1 };

static void note_state_pair(fd_rounding_judge *judge, uint64_t a, uint64_t b) {
    fd_map_put(&judge->comparison->analysis->arena, &judge->state_pairs[0], fd_mix(a, b), 1);
}

void fd_note_state_digests(fd_rounding_judge *judge, const fd_boundaries *all) {
    const fd_map oldest = judge->state_pairs[1];
    judge->state_pairs[1] = judge->state_pairs[0];
    judge->state_pairs[0] = oldest;
    fd_map_clear(&judge->state_pairs[0]);
    for (size_t i = 0; i < all->count; i++) {
        const fd_boundary *state = all->items[i];
        if (state->judgement != FD_PASSES || fd_is_forward(state)) {
            continue;
        }
        FD_ASSERT(state->method != FD_UNCOMPARED);
        const fd_pieces *pieces = state->pieces;
        const uint64_t wholes[] = {state->assembled[0].items->fingerprint.digest,
                                   state->assembled[1].items->fingerprint.digest};
        note_state_pair(judge, wholes[0], ANY_STATE);
        note_state_pair(judge, ANY_STATE, wholes[1]);
        note_state_pair(judge, wholes[0], wholes[1]);
        note_state_pair(judge, wholes[0], pieces[1].items->access->digest);
        note_state_pair(judge, pieces[0].items->access->digest, wholes[1]);
        for (size_t k = 0; k < pieces[0].count && k < pieces[1].count; k++) {
            note_state_pair(judge, pieces[0].items[k].access->digest,
                            pieces[1].items[k].access->digest);
        }
    }
}

static bool is_state(const result_judge *results, uint64_t a, uint64_t b) {
    const fd_map *pairs = results->judge->state_pairs;
    return fd_map_get(&pairs[0], fd_mix(a, b)) || fd_map_get(&pairs[1], fd_mix(a, b));
}

/* One pair of tensors. */

static bool are_floats(const fd_access *a, const fd_access *b) {
    return fd_dtype_is_float(a->layout->dtype) && fd_dtype_is_float(b->layout->dtype);
}

/* What an optimizer makes of a bias's noisy gradient is not in proportion to anything. */
static double limit_of(const result_judge *results, const fd_access *a, const fd_access *b) {
    const double epsilon =
        fmax(fd_dtype_epsilon(a->layout->dtype), fd_dtype_epsilon(b->layout->dtype));
    const double rms = fd_norm(a) / sqrt((double)a->layout->elements);
    const double bias_error = results->judge->vector_gap / rms / FD_JUMP_LIMIT;
    return FD_JUMP_LIMIT * fmax(fmax(results->level, FD_FLOOR_EPSILONS * epsilon), bias_error);
}

static bool is_near(const result_judge *results, const fd_access *a, const fd_access *b) {
    return fd_same_value(a, b) || is_state(results, a->digest, b->digest) ||
           (are_floats(a, b) ? fd_relative_error(a, b) <= limit_of(results, a, b)
                             : fd_distance(a, b) == 0);
}

static bool is_training(const result_judge *results, const fd_node *node) {
    return fd_map_get(&results->judge->cleared_sites,
                      fd_site_key(fd_side_of(node), node->op->site));
}

static value_status status_of_write(const result_judge *results, const fd_value *write) {
    return write->node->graph == results->graph ? results->statuses[write - results->graph->values]
                                                : FAILS;
}

static value_status graver(value_status a, value_status b) { return a > b ? a : b; }

static bool follows_flip(result_judge *results, fd_value *read) {
    const fd_values writes = fd_sources_of(&results->flow, read).writes;
    bool follows = false;
    for (size_t i = 0; i < writes.count; i++) {
        follows |= status_of_write(results, writes.items[i]) == FOLLOWS_FLIP;
    }
    return follows;
}

/* A read has only a digest, and the write that it sees has the sketch. */
static value_status status_of_reads(result_judge *results, fd_value *a, fd_value *b) {
    if (b && is_near(results, a->access, b->access)) {
        return PASSES;
    }
    const fd_values writes[] = {fd_sources_of(&results->flow, a).writes,
                                b ? fd_sources_of(&results->flow, b).writes : (fd_values){0}};
    value_status gravest = writes[0].count && writes[0].count == writes[1].count ? PASSES : FAILS;
    for (size_t i = 0; i < writes[0].count && gravest != FAILS; i++) {
        const fd_value *own = writes[0].items[i];
        const fd_value *other = writes[1].items[i];
        /* Two ops that both wrote a larger tensor say nothing of which part is read. */
        const bool is_near_write = is_near(results, own->access, other->access) &&
                                   own->access->layout->elements <= a->access->layout->elements;
        const bool is_same_part =
            a->access->offset - own->access->offset == b->access->offset - other->access->offset;
        if (!is_near_write) {
            gravest = graver(gravest,
                             results->is_same_layout && is_same_part && fd_counterpart(own) == other
                                 ? status_of_write(results, own)
                                 : FAILS);
        }
    }
    /* Equal writes that are read as different values were changed unseen, or viewed otherwise. */
    if (gravest == PASSES && writes[0].count == 1 &&
        fd_same_value(writes[0].items[0]->access, writes[1].items[0]->access)) {
        gravest = FAILS;
    }
    return gravest == FAILS && follows_flip(results, a) ? FOLLOWS_FLIP : gravest;
}

/* The ops of a step. */

static bool is_same_function(const fd_node *a, const fd_node *b) {
    return fd_node_is(a, FD_OP_ATEN) && a->op->site->name_hash == b->op->site->name_hash &&
           fd_mix_arguments(0, a->op) == fd_mix_arguments(0, b->op) &&
           (!a->op->extras->draw || !b->op->extras->draw ||
            a->op->extras->draw->state_before == b->op->extras->draw->state_before);
}

/* A choice may be a draw from probabilities, or the cast of a float to an integer. */
static bool makes_choice(const fd_value *write) {
    const fd_op *op = write->node->op;
    return op->access_count > 1 && fd_dtype_is_float(op->accesses->layout->dtype) &&
           (fd_node_is(write->node, FD_OP_DISCONTINUOUS) ||
            !fd_dtype_is_float(write->access->layout->dtype));
}

/* A clock reading that is only put into one list with a loss. */
static bool is_packed_number(result_judge *results, fd_value *read) {
    const fd_values writes = fd_sources_of(&results->flow, read).writes;
    return fd_node_is(read->node, FD_OP_JOINS) &&
           read->access->layout->elements <= FD_MOST_PACKED_NUMBERS && writes.count == 1 &&
           !writes.items[0]->node->op->reads_weights;
}

static value_status judge_write(result_judge *results, fd_value *write) {
    fd_value *other = results->is_same_layout ? fd_counterpart(write) : NULL;
    if (other && (is_near(results, write->access, other->access) ||
                  (is_training(results, write->node) && is_training(results, other->node)))) {
        return PASSES;
    }
    const fd_values inputs = fd_inputs_of(results->flow.arena, write);
    value_status gravest = PASSES;
    bool has_flip = false;
    bool inputs_differ = false;
    for (size_t i = 0; i < inputs.count; i++) {
        fd_value *counterpart = other ? fd_counterpart(inputs.items[i]) : NULL;
        const value_status own = is_packed_number(results, inputs.items[i])
                                     ? PASSES
                                     : status_of_reads(results, inputs.items[i], counterpart);
        gravest = graver(gravest, own);
        has_flip |= own == FOLLOWS_FLIP;
        inputs_differ |=
            counterpart && !fd_same_value(inputs.items[i]->access, counterpart->access);
    }
    if (!other) {
        const bool may_flip =
            !results->is_same_layout && makes_choice(write) && !is_training(results, write->node);
        return has_flip || may_flip ? FOLLOWS_FLIP : FAILS;
    }
    if (gravest != PASSES) {
        return gravest;
    }
    if (!inputs_differ || !is_same_function(write->node, other->node)) {
        return FAILS;
    }
    return makes_choice(write) ? FOLLOWS_FLIP : PASSES;
}

/* In their order, so that each write finds the statuses of those that it was computed from. */
static void judge_writes(result_judge *results, const fd_step_graph *graph) {
    if (results->graph == graph) {
        return;
    }
    results->graph = graph;
    results->statuses = FD_NEW(results->flow.arena, uint8_t, graph->value_count);
    memset(results->statuses, FAILS, graph->value_count);
    for (size_t i = 0; i < graph->value_count; i++) {
        if (graph->values[i].access->use == FD_WRITES) {
            results->statuses[i] = (uint8_t)judge_write(results, &graph->values[i]);
        }
    }
}

/* Findings. */

static void add_finding(result_judge *results, fd_node *const nodes[2], double error, double limit,
                        bool is_sure) {
    fd_rounding_judge *judge = results->judge;
    fd_report *report = results->analysis->report;
    const bool is_fault = is_sure && !(error <= FD_FAULT_SCORE * limit);
    if (judge->has_fault || (judge->result_finding && !is_fault)) {
        return;
    }
    fd_finding finding = fd_new_finding(report, FD_BOUNDARY_RESULT, nodes[1]);
    fd_boundary_details *details = FD_NEW(&report->arena, fd_boundary_details, 1);
    details->result.title = fd_result_title(report, nodes[0]);
    details->result.limit = limit;
    finding.details.boundary = details;
    finding.confidence = FD_LOW;
    finding.relative_error = isfinite(error) ? error : NAN;
    finding.kind = is_fault ? FD_KIND_FAULT : FD_KIND_UNDECIDED;
    finding.size = is_fault ? FD_BEYOND_ROUNDING : FD_SIZE_UNKNOWN;
    for (int side = 0; side < 2; side++) {
        finding.locations[side] = fd_location_of(report, nodes[side]);
        finding.ranks[side] = fd_rank_of(nodes[side]);
    }
    if (!judge->result_finding) {
        FD_PUSH(&report->arena, report->findings, finding);
        judge->result_finding = report->findings.count;
    }
    report->findings.items[judge->result_finding - 1] = finding;
    if (is_fault) {
        fd_note_fault(judge);
    }
    report->differing_result = is_fault ? details->result.title : NULL;
}

/* Whether each rank reads out the same values in the step, so that none of them is its own. */
static bool ranks_read_alike(const fd_run_view *run_view, int64_t step) {
    const fd_step_entry *first = fd_step_entry_of(run_view->traces.items[0], step);
    bool alike = first;
    for (size_t i = 1; alike && i < run_view->traces.count; i++) {
        const fd_step_entry *entry = fd_step_entry_of(run_view->traces.items[i], step);
        alike = entry && entry->summary.digests[FD_READ_OUT] == first->summary.digests[FD_READ_OUT];
    }
    return alike;
}

/* Whether the two tensors are meant to be the same value, and not parts or other forms of one. */
static bool is_comparable(const result_judge *results, const fd_pair *pair) {
    const fd_run_view *views = results->analysis->run_views;
    const fd_node *node = pair->sides[0]->node;
    const fd_layout *a = pair->sides[0]->access->layout;
    const fd_layout *b = pair->sides[1]->access->layout;
    if (node->op->site->role != FD_READ_OUT && node->op->site->role != FD_WATCHED &&
        results->judge->comparison->has_other_forms) {
        return false;
    }
    if (results->is_same_layout) {
        return true;
    }
    if (a->elements != b->elements || a->global_shape || b->global_shape) {
        return false;
    }
    return node->op->site->role == FD_READ_OUT
               ? results->judge->comparison->is_distributed &&
                     ranks_read_alike(&views[0], node->graph->number) &&
                     ranks_read_alike(&views[1], node->graph->number)
               : fd_dtype_is_float(a->dtype);
}

/* An evaluation may run in a shorter dtype than training does. */
static double shortest_epsilon(const fd_step_graph *graph) {
    double epsilon = 0;
    for (size_t i = 0; i < graph->step.op_count; i++) {
        const fd_node *node = &graph->nodes[i];
        const fd_access *result = *node->op->site->module ? fd_float_result(node) : NULL;
        epsilon = result ? fmax(epsilon, fd_dtype_epsilon(result->layout->dtype)) : epsilon;
    }
    return epsilon;
}

static void judge_pairs(result_judge *results, const fd_pairs *differing) {
    if (differing->count) {
        const fd_pair *first = differing->items;
        const double epsilon = fmax(shortest_epsilon(first->sides[0]->node->graph),
                                    shortest_epsilon(first->sides[1]->node->graph));
        results->level = fmax(results->level, FD_FLOOR_EPSILONS * epsilon);
    }
    for (size_t i = 0; i < differing->count && !results->judge->has_fault; i++) {
        const fd_pair *pair = &differing->items[i];
        const fd_access *a = pair->sides[0]->access;
        const fd_access *b = pair->sides[1]->access;
        /* Tensors of other names were paired by their places alone, if rounding has changed them.
         */
        const bool is_guess =
            results->judge->has_rounding && pair->sides[0]->node->op->site->role != FD_READ_OUT &&
            !fd_equal(fd_name_of(pair->sides[0]->node), fd_name_of(pair->sides[1]->node));
        if (is_near(results, a, b) ||
            (is_guess && is_state(results, a->digest, ANY_STATE) &&
             is_state(results, ANY_STATE, b->digest)) ||
            (!results->is_same_layout && pair->sides[0]->node->op->site->role == FD_WATCHED)) {
            continue;
        }
        if (!is_comparable(results, pair)) {
            results->analysis->report->boundaries->omits_results = true;
            continue;
        }
        judge_writes(results, pair->sides[0]->node->graph);
        if (status_of_reads(results, pair->sides[0], pair->sides[1]) == FAILS) {
            add_finding(results, (fd_node *const[]){pair->sides[0]->node, pair->sides[1]->node},
                        are_floats(a, b) ? fd_relative_error(a, b) : NAN, limit_of(results, a, b),
                        results->is_same_layout && !is_guess);
        }
    }
}

static fd_boundaries gather_watched(const result_judge *results, int64_t step) {
    fd_arena *scratch = results->flow.arena;
    fd_boundaries all = {0};
    fd_map by_name = {0};
    FD_RESERVE(scratch, all, 1);
    for (int side = 0; side < 2; side++) {
        const fd_rank_traces *traces = &results->analysis->run_views[side].traces;
        for (size_t i = 0; i < traces->count; i++) {
            const fd_step_graph *graph = fd_load_step(traces->items[i], step);
            for (size_t k = 0; graph && k < graph->marked[FD_WATCHED].count; k++) {
                fd_value *mark = graph->marked[FD_WATCHED].items[k];
                const uint64_t key = fd_mix(mark->node->op->site->name_hash, mark->position);
                if (!fd_map_get(&by_name, key)) {
                    FD_PUSH(scratch, all, FD_NEW(scratch, fd_boundary, 1));
                    fd_map_put(scratch, &by_name, key, all.count);
                }
                fd_boundary *watched = all.items[fd_map_get(&by_name, key) - 1];
                watched->role = FD_MODULE_OUTPUT;
                FD_PUSH(scratch, watched->pieces[side],
                        (fd_piece){mark->node, mark, mark->access, 0});
            }
        }
    }
    return all;
}

static void judge_watched_pieces(result_judge *results, int64_t step) {
    fd_report *report = results->analysis->report;
    const fd_boundaries all = gather_watched(results, step);
    fd_measure_boundaries(results->judge->comparison, &all);
    for (size_t i = 0; i < all.count; i++) {
        const fd_boundary *watched = all.items[i];
        const fd_node *mark = fd_first_mark(watched, !watched->pieces[0].count);
        if (fd_ignores_state(results->analysis->options, mark->op->site)) {
            continue;
        }
        if (watched->method == FD_UNCOMPARED) {
            fd_add_message(report, &report->lacking,
                           "The pieces of %s do not add up to the same size in both runs. Watch it "
                           "on every rank, or leave it out with --ignore.",
                           fd_result_title(report, mark));
            continue;
        }
        const double limit =
            limit_of(results, watched->pieces[0].items->access, watched->pieces[1].items->access);
        if (watched->error > limit) {
            add_finding(results,
                        (fd_node *const[]){fd_first_mark(watched, 0), fd_first_mark(watched, 1)},
                        watched->error, limit, watched->assembled[0].items->elements > 1);
        }
    }
}

static result_judge begin_results(fd_rounding_judge *judge) {
    fd_analysis *analysis = judge->comparison->analysis;
    /* Training that agrees to the bit hands on no rounding, however short its dtype. */
    const double floor = judge->has_rounding || !analysis->by_ops ? judge->floor : 0;
    return (result_judge){
        .judge = judge,
        .analysis = analysis,
        .flow.arena = judge->comparison->scratch,
        .is_same_layout =
            !judge->has_split_batches && (analysis->by_ops || !judge->comparison->is_distributed),
        .level =
            fmax(fmax(FD_ERROR_FLOOR, floor), fmax(judge->forward.error, judge->weight_error))};
}

/* Across layouts only the first ranks are alike in what they save and log. */
static fd_rank_trace *paired_rank(const result_judge *results, size_t index) {
    const fd_run_view *views = results->analysis->run_views;
    return index < views[0].traces.count && index < views[1].traces.count &&
                   (!index || results->is_same_layout) &&
                   fd_pair_ranks(views[0].traces.items[index], views[1].traces.items[index])
               ? views[0].traces.items[index]
               : NULL;
}

void fd_judge_results(fd_rounding_judge *judge, int64_t step) {
    result_judge results = begin_results(judge);
    fd_report *report = results.analysis->report;
    const double state_error = report->largest_error;
    for (size_t i = 0; paired_rank(&results, i); i++) {
        fd_rank_trace *trace = paired_rank(&results, i);
        fd_step_graph *const graphs[] = {fd_load_step(trace, step),
                                         fd_load_step(trace->partner, step)};
        fd_state_diff state_diff = {0};
        fd_pairs differing = {0};
        if (graphs[0] && graphs[1]) {
            fd_compare_results(results.analysis, graphs, &state_diff, &differing);
            judge->has_compared |= state_diff.has_compared && !judge->comparison->has_loss;
            judge->results_differ |= differing.count > 0;
            judge_pairs(&results, &differing);
        }
    }
    if (!results.is_same_layout) {
        judge_watched_pieces(&results, step);
    }
    report->largest_error = state_error;
}

void fd_judge_final_state(fd_rounding_judge *judge) {
    result_judge results = begin_results(judge);
    fd_report *report = results.analysis->report;
    const double state_error = report->largest_error;
    for (size_t i = 0; paired_rank(&results, i); i++) {
        const fd_pairs differing =
            fd_compare_final_state(results.analysis, paired_rank(&results, i), &(fd_state_diff){0});
        judge->results_differ |= differing.count > 0;
        results.graph = NULL;
        judge_pairs(&results, &differing);
    }
    report->largest_error = state_error;
}
