/* The walk's queue, and the life of a candidate: how it is made, keyed, filed and turned into a
 * finding. walk.h has the idea. */
#include "align/steps.h"
#include "analysis/ops/rules.h"

double fd_error_between(fd_walk *walk, fd_value *a, fd_value *b) {
    if (walk->measured.sides[0] != a || walk->measured.sides[1] != b) {
        walk->measured = (fd_pair){{a, b}};
        walk->measured_error = fd_relative_error(a->access, b->access);
    }
    return walk->measured_error;
}

void fd_follow(fd_walk *walk, fd_value *a, fd_value *b, fd_value *downstream) {
    if (!fd_was_seen(a) || !fd_was_seen(b)) {
        fd_follow_measured(walk, (fd_step_graph *const[]){a->node->graph, b->node->graph},
                           (fd_pair){{a, b}}, downstream, fd_error_between(walk, a, b));
    }
}

void fd_walk_from(fd_walk *walk, const fd_pair *state) {
    fd_value *mark = state->sides[0];
    const double error = fd_relative_error(mark->access, state->sides[1]->access);
    fd_edit_link(mark)->error = error;
    fd_remember_state(walk, state);
    const fd_query query = {mark, error, true};
    const fd_read_diff diff = fd_explain_reads(walk, mark, state->sides[1], &query);
    if (diff.unwritten) {
        fd_add_candidate(walk, diff.unwritten);
    }
    fd_drain_queue(walk);
}

void fd_drain_queue(fd_walk *walk) {
    for (size_t next = 0; next < walk->queue.count; next++) {
        const fd_pair writes = walk->queue.items[next];
        fd_explain_writes(walk, writes.sides[0], writes.sides[1]);
    }
    walk->queue.count = 0;
}

fd_walk fd_new_walk(fd_arena *arena, fd_arena *scratch, fd_report *report) {
    return (fd_walk){.arena = arena, .scratch = scratch, .flow.arena = scratch, .report = report};
}

void fd_walk_end_batch(fd_walk *walk) {
    FD_ASSERT(walk->deferred && !walk->queue.count);
    const fd_walk ended = *walk;
    fd_walk_end_step(walk);
    walk->deferred = ended.deferred;
    walk->accumulation_differs = ended.accumulation_differs;
}

void fd_walk_end_step(fd_walk *walk) {
    fd_arena_free(walk->scratch);
    *walk = (fd_walk){.arena = walk->arena,
                      .scratch = walk->scratch,
                      .flow.arena = walk->scratch,
                      .report = walk->report,
                      .amplification = walk->amplification,
                      .past_state = {walk->past_state[0], walk->past_state[1]},
                      .reordered = walk->reordered,
                      .lent = walk->lent,
                      .feedback_places = walk->feedback_places,
                      .stamp = walk->stamp};
}

/* Candidates. */

fd_candidate *fd_new_candidate(fd_walk *walk, fd_finding_type type, fd_node *a, fd_node *b,
                               const fd_query *query) {
    FD_ASSERT(a || b);
    fd_candidate *candidate = FD_NEW(walk->scratch, fd_candidate, 1);
    *candidate = (fd_candidate){.type = type,
                                .cause = fd_cause_of(type),
                                .nodes = {a, b},
                                .downstream = query->downstream,
                                .error = query->effect};
    candidate->step = fd_candidate_node(candidate)->graph->number;
    if (a && b && b->graph->number > candidate->step) {
        candidate->step = b->graph->number;
    }
    /* A helper counts no steps. Its work belongs to the step that uses it. */
    for (const fd_value *user = query->downstream;
         user && fd_is_in_helper(fd_candidate_node(candidate)); user = fd_downstream(user)) {
        if (!fd_is_in_helper(user->node)) {
            candidate->step = user->node->graph->number;
            break;
        }
    }
    return candidate;
}

void fd_retype(fd_candidate *candidate, fd_finding_type type, fd_details_copier *add_details) {
    candidate->type = type;
    candidate->cause = fd_cause_of(type);
    candidate->add_details = add_details;
}

fd_candidates fd_take_candidates(fd_walk *walk) {
    const fd_candidates taken = walk->candidates;
    walk->candidates = (fd_candidates){0};
    return taken;
}

void fd_restore_candidates(fd_walk *walk, const fd_candidates *candidates) {
    for (size_t i = 0; i < candidates->count; i++) {
        FD_PUSH(walk->scratch, walk->candidates, candidates->items[i]);
    }
}

void fd_add_key(fd_walk *walk, fd_candidate *candidate, const char *kind, uint64_t first,
                uint64_t second) {
    FD_PUSH(walk->scratch, candidate->keys, fd_mix(fd_mix(fd_hash_string(kind), first), second));
}

static void add_last_to_derived_keys(fd_walk *walk, fd_candidate *candidate) {
    FD_ASSERT(candidate->keys.count);
    FD_PUSH(walk->scratch, candidate->derived_keys,
            candidate->keys.items[candidate->keys.count - 1]);
}

void fd_add_generator_key(fd_walk *walk, fd_candidate *candidate, const fd_node *draw) {
    const uint64_t generator = draw->op->extras->draw->generator;
    /* Only the default generator has the same number in both runs. */
    fd_add_key(walk, candidate, "generator", generator, generator ? (uint64_t)fd_side_of(draw) : 0);
    add_last_to_derived_keys(walk, candidate);
}

void fd_add_dtype_key(fd_walk *walk, fd_candidate *candidate, fd_dtype a, fd_dtype b) {
    if (a != b) {
        fd_add_key(walk, candidate, "dtype", a < b ? a : b, a < b ? b : a);
    }
}

void fd_add_size_key(fd_walk *walk, fd_candidate *candidate, int64_t a, int64_t b) {
    if (a != b && (a > FD_LARGEST_COMMON_INTEGER || b > FD_LARGEST_COMMON_INTEGER)) {
        fd_add_key(walk, candidate, "size", (uint64_t)a, (uint64_t)b);
    }
}

void fd_add_layout_keys(fd_walk *walk, fd_candidate *candidate, const fd_layout *a,
                        const fd_layout *b) {
    fd_add_dtype_key(walk, candidate, a->dtype, b->dtype);
    for (int dim = 0; a->ndim == b->ndim && dim < a->ndim; dim++) {
        fd_add_size_key(walk, candidate, a->shape[dim], b->shape[dim]);
    }
}

/* One source line in one class of module is one origin, in every step, layer and rank. An argument
 * or a branch affects a whole call, so for those causes all that one module does in one step is one
 * origin too, backward included. */
void fd_add_place_keys(fd_walk *walk, fd_candidate *candidate, const fd_node *node) {
    const fd_site *site = node->op->site;
    const uint64_t line = fd_mix(fd_keys_of(node)->line, fd_hash_string(site->module_class));
    fd_add_key(walk, candidate, "line", line, candidate->cause);
    add_last_to_derived_keys(walk, candidate);
    if (candidate->cause == FD_CAUSE_ARGUMENT || candidate->cause == FD_CAUSE_CODE_PATH) {
        const uint64_t module =
            fd_mix(fd_hash_string(site->module), fd_hash_string(site->module_class));
        fd_add_key(walk, candidate, "call", node->op->module_call ? module : line,
                   (uint64_t)node->graph->number);
    }
    /* What a loader does otherwise shows in each field of each batch, and in what it prefetches. */
    if (node->op->extras->loader &&
        (candidate->cause == FD_CAUSE_INPUT || candidate->cause == FD_CAUSE_RANDOM ||
         candidate->cause == FD_CAUSE_CODE_PATH)) {
        fd_add_loader_keys(walk, candidate, node);
    }
    if (walk->accumulation_differs &&
        (candidate->cause == FD_CAUSE_ARGUMENT || candidate->cause == FD_CAUSE_CODE_PATH)) {
        fd_add_key(walk, candidate, "accumulation", 0, 0);
    }
    if (candidate->cause == FD_CAUSE_OPERATOR) {
        fd_add_key(walk, candidate, "operator", fd_keys_of(node)->name, 0);
    }
}

/* A scaler skips an update because the gradients overflow, and the walk finds why they do. */
static bool follows_from_overflow(const fd_candidate *candidate) {
    const fd_node *node = fd_candidate_node(candidate);
    if (candidate->cause != FD_CAUSE_CODE_PATH || node->op->site->phase != FD_OPTIMIZER) {
        return false;
    }
    const fd_step_graph *other = fd_partner_graph(node->graph);
    return other && fd_was_skipped(other) != fd_was_skipped(node->graph);
}

/* An optimizer that has gradients and never steps keeps a step open. What follows the update then
 * lies in that step in one run, and in the next in the other. */
static bool follows_from_late_end(const fd_candidate *candidate) {
    const fd_node *node = fd_candidate_node(candidate);
    /* Even if both runs end it late, only one may have fetched its next batch by then. */
    if (candidate->type == FD_OTHER_DATA && candidate->values[0]->access->layout->type_key !=
                                                candidate->values[1]->access->layout->type_key) {
        return fd_keys_of(node)->full != fd_keys_of(candidate->nodes[1])->full &&
               fd_is_near_late_end(fd_trace_of(node), node->graph->number);
    }
    return candidate->cause == FD_CAUSE_CODE_PATH && node->op->site->phase == FD_OTHER &&
           fd_bounds_differ(fd_trace_of(node), node->graph->number);
}

void fd_add_candidate(fd_walk *walk, fd_candidate *candidate) {
    fd_retype_for_kernels(walk, candidate);
    fd_retype_for_hyperparameters(walk, candidate);
    if (follows_from_late_end(candidate)) {
        candidate->status = FD_DEPENDENT;
    }
    const bool can_come_through_python = candidate->cause == FD_CAUSE_INPUT ||
                                         candidate->cause == FD_CAUSE_ARGUMENT ||
                                         candidate->cause == FD_CAUSE_CODE_PATH;
    if (can_come_through_python &&
        (follows_from_overflow(candidate) || fd_blame_loader_draw(walk, candidate) ||
         fd_trace_through_python(walk, candidate))) {
        candidate->status = FD_DERIVED;
    }
    fd_add_final_candidate(walk, candidate);
}

void fd_add_final_candidate(fd_walk *walk, fd_candidate *candidate) {
    FD_ASSERT(candidate->cause == fd_cause_of(candidate->type));
    /* A race has a key of its own, the same wherever it shows. */
    for (int side = 0; side < 2; side++) {
        if (candidate->nodes[side] && candidate->cause != FD_CAUSE_RACE) {
            fd_add_place_keys(walk, candidate, candidate->nodes[side]);
        }
    }
    FD_PUSH(walk->scratch, walk->candidates, candidate);
}

/* Findings. */

/* Bounds the time that one finding takes. */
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

/* Whether rounding could account for the error. */
static fd_size size_of(const fd_candidate *candidate) {
    if (isnan(candidate->error) || !candidate->values[0] || !candidate->values[1]) {
        return FD_SIZE_UNKNOWN;
    }
    const double limit = fmax(fd_rounding_limit(candidate->values[0]->access->layout->dtype),
                              fd_rounding_limit(candidate->values[1]->access->layout->dtype));
    if (candidate->error > limit) {
        return fd_size_of_error(candidate->error, limit);
    }
    /* A flipped bit or another epsilon may be as small, and is no rounding. */
    const bool can_round =
        candidate->cause == FD_CAUSE_CODE_PATH || candidate->cause == FD_CAUSE_OPERATOR ||
        candidate->cause == FD_CAUSE_COLLECTIVE ||
        candidate->values[0]->access->layout->dtype != candidate->values[1]->access->layout->dtype;
    return can_round ? FD_ROUNDING : FD_SIZE_UNKNOWN;
}

/* The path from the origin to training state. It starts at the origin's op, unless the first value
 * downstream is that op's own. */
static void add_chain(fd_report *report, const fd_candidate *candidate, fd_finding *finding) {
    const fd_node *origin = fd_candidate_node(candidate);
    if (!candidate->downstream || (candidate->downstream->node != origin &&
                                   candidate->downstream->node != candidate->nodes[1])) {
        fd_add_chain_link(report, finding, origin, NAN);
    }
    for (const fd_value *value = candidate->downstream;
         value && finding->chain.count < LONGEST_CHAIN; value = fd_downstream(value)) {
        fd_add_chain_link(report, finding, value->node, fd_link_of(value).error);
    }
    fd_shorten_chain(finding);
}

/* A count or a scale says most where it is used, so name the first op on the way to training state
 * that multiplies or divides an equal tensor by another number. */
static void add_scaling(fd_report *report, const fd_candidate *candidate, fd_finding *finding) {
    const fd_value *value = candidate->downstream;
    for (size_t hops = 0; value && hops < LONGEST_CHAIN; hops++, value = fd_downstream(value)) {
        fd_node *node = value->node;
        const fd_node *other = fd_node_is(node, FD_OP_SCALE) ? fd_partner(node) : NULL;
        if (!other || node == candidate->nodes[0] || node->op->access_count < 3 ||
            other->op->access_count < 3 ||
            !fd_same_value(node->op->accesses, other->op->accesses)) {
            continue;
        }
        const fd_value *const factors[] = {&node->values[1], &other->values[1]};
        const double numbers[] = {fd_only_element(factors[0]->access),
                                  fd_only_element(factors[1]->access)};
        if (!fd_side_of(node) && isfinite(numbers[0] - numbers[1]) && numbers[0] != numbers[1]) {
            fd_add_related(report, finding,
                           (fd_remark){.type = fd_node_is(node, FD_OP_MULTIPLY) ? FD_LABEL_FACTOR
                                                                                : FD_LABEL_DIVISOR,
                                       .names = {fd_summarize_tensor(report, factors[0]).elements,
                                                 fd_summarize_tensor(report, factors[1]).elements}},
                           node);
            return;
        }
    }
}

static void doubt(fd_finding *finding) {
    finding->confidence = finding->confidence == FD_HIGH ? FD_MEDIUM : finding->confidence;
}

static void note_python_read(fd_report *report, fd_finding *finding, fd_remark_type note,
                             const fd_node *read) {
    doubt(finding);
    fd_add_related(report, finding, (fd_remark){.type = FD_LABEL_PYTHON_READ}, read);
    fd_add_note(report, finding, (fd_remark){.type = note});
}

/* Two calls of one line are paired by a guess if they are not the same in number, and have other
 * inputs. */
static bool is_pairing_open(const fd_candidate *candidate) {
    fd_node *const *nodes = candidate->nodes;
    if (candidate->type == FD_OTHER_TENSOR) {
        const fd_value *const *writes = candidate->evidence;
        /* The walk has gone through copies, and come to two ops that have nothing in common. */
        return fd_keys_of(nodes[0])->name != fd_keys_of(nodes[1])->name ||
               (writes[0] && writes[1] && fd_count_calls(writes[0]->node, false) > 2 &&
                fd_keys_of(writes[0]->node)->near == fd_keys_of(writes[1]->node)->near);
    }
    return candidate->type == FD_OTHER_ARGUMENT && !fd_inputs_agree(nodes[0]->op, nodes[1]->op) &&
           fd_call_number(nodes[0]) != fd_call_number(nodes[1]);
}

static void qualify_confidence(fd_report *report, const fd_candidate *candidate,
                               fd_finding *finding) {
    const bool compares_ops =
        candidate->cause == FD_CAUSE_OPERATOR || candidate->cause == FD_CAUSE_RANDOM;
    if (compares_ops &&
        fd_keys_of(candidate->nodes[0])->line != fd_keys_of(candidate->nodes[1])->line) {
        doubt(finding);
        fd_add_note(report, finding, (fd_remark){.type = FD_NOTE_PAIRED_ACROSS_LINES});
    }
    if (candidate->is_behind_doubtful_pair) {
        doubt(finding);
        fd_add_note(report, finding, (fd_remark){.type = FD_NOTE_BEHIND_DOUBTFUL_PAIR});
    }
    if (is_pairing_open(candidate)) {
        doubt(finding);
        fd_add_note(report, finding, (fd_remark){.type = FD_NOTE_PAIRED_AMONG_CALLS});
    }
    if (candidate->comes_after) {
        note_python_read(report, finding, FD_NOTE_MAY_FOLLOW_FROM_PYTHON, candidate->comes_after);
    } else if (candidate->goes_through) {
        note_python_read(report, finding, FD_NOTE_GOES_THROUGH_PYTHON, candidate->goes_through);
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
        const int64_t step = fd_updates_before(node);
        finding.step = step > finding.step ? step : finding.step;
    }
    if (candidate->add_details) {
        candidate->add_details(walk, candidate, &finding);
    }
    finding.both_run_the_line = fd_count_calls(fd_candidate_node(candidate), true) > 0;
    if (report->question == FD_ASKED_DIFF) {
        add_scaling(report, candidate, &finding);
    }
    qualify_confidence(report, candidate, &finding);
    add_chain(report, candidate, &finding);
    return finding;
}
