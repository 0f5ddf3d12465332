/* The two sides made a value with different ops.
 *
 *     run A: y = gelu(h)
 *     run B: t = mul(h, 1.702); s = sigmoid(t); y = mul(h, s)
 *
 * No op here has a partner, so the walk cannot go on in pairs. Instead each side is searched by
 * itself, back through its one-sided ops, until it meets values that both sides have: here `h`.
 * What the search finds is the ancestry of `y`, and it answers two questions. Does anything that
 * differs flow in? If `h` agrees, the code path is an origin; if not, the walk goes on from `h`.
 * And which op stands for the stretch? Here that is the first `mul`, where the paths fork. */
#include "analysis/ops/rules.h"

/* How well an op stands for a stretch of one-sided ops, the best first. */
typedef enum op_priority {
    COMMUNICATES,
    FORKS, /* it takes data that both sides have */
    COMPUTES,
    ONLY_COPIES,
    NO_OP
} op_priority;

/* It is kept with each write, so that no stretch is searched twice. */
typedef struct fd_ancestry {
    bool inputs_differ;    /* a value that differs between the sides flows in */
    double error;          /* the largest such difference */
    bool is_cut_off;       /* a value flows in from a step that one side has lost, and may differ */
    bool is_accounted_for; /* a candidate has been filed for it, and the value has its error */
    fd_value *first;       /* the write that stands for the one-sided ops, or NULL */
    op_priority priority;
    fd_node *draw; /* one of them that draws, or NULL */
} fd_ancestry;

/* The searches behind two reads. */
typedef struct search {
    const fd_query *query;
    fd_values met; /* the writes at which they ended, and which differ from their counterparts */
} search;

/* Of two ops that could stand for the stretch, keeps the one of better priority, and then the
 * earlier. */
static void merge_ancestry(fd_ancestry *into, const fd_ancestry *other) {
    if (other->inputs_differ) {
        into->error = into->inputs_differ ? fd_worse(into->error, other->error) : other->error;
        into->inputs_differ = true;
    }
    into->is_cut_off |= other->is_cut_off;
    into->draw = into->draw ? into->draw : other->draw;
    if (other->first && (!into->first || other->priority < into->priority ||
                         (other->priority == into->priority &&
                          other->first->node->op->serial < into->first->node->op->serial))) {
        into->first = other->first;
        into->priority = other->priority;
    }
}

/* NULL until it has been worked out. */
static fd_ancestry *known_ancestry(const fd_value *write) {
    const fd_step_graph *graph = write->node->graph;
    return graph->ancestries ? graph->ancestries[write - graph->values] : NULL;
}

static fd_ancestry *attach_ancestry(fd_value *write) {
    fd_step_graph *graph = write->node->graph;
    if (!graph->ancestries) {
        graph->ancestries = FD_NEW(&graph->step.arena, fd_ancestry *, graph->value_count);
    }
    fd_ancestry *ancestry = FD_NEW(&graph->step.arena, fd_ancestry, 1);
    ancestry->priority = NO_OP;
    graph->ancestries[write - graph->values] = ancestry;
    return ancestry;
}

/* Zeros, counts and round numbers are equal by chance. A computed float is not. */
static bool is_rare(const fd_access *access) {
    const fd_dtype dtype = access->layout->dtype;
    if (!access->digest || access->layout->elements != 1) {
        return access->digest && access->layout->elements;
    }
    const double number = fd_only_element(access);
    return isfinite(number) &&
           (dtype == FD_FLOAT32 ? !fd_float_has_few_digits((float)number)
                                : dtype == FD_FLOAT64 && !fd_has_few_digits(number));
}

/* By chance or not. */
static bool other_side_holds(const fd_value *value) {
    fd_step_graph *partner_graph = fd_partner_graph(value->node->graph);
    if (!partner_graph) {
        return false;
    }
    if (fd_graph_holds(partner_graph, value->access)) {
        return true;
    }
    /* What a resumed run loads, the other has made in the step before. */
    const int64_t before = partner_graph->number - 1;
    fd_step_graph *earlier = value->node->op->site->phase == FD_SETUP &&
                                     !fd_step_entry_of(fd_trace_of(value->node), before)
                                 ? fd_load_step(partner_graph->trace, before)
                                 : NULL;
    return earlier && fd_graph_holds(earlier, value->access);
}

static bool other_side_has(const fd_value *value) {
    return is_rare(value->access) && !value->node->op->extras->draw && other_side_holds(value);
}

static bool is_loaded(const fd_value *write) {
    return fd_node_is(write->node, FD_OP_FROM_WORKER) && write->node->op->site->phase != FD_DATA;
}

static void add_differing_input(fd_ancestry *ancestry, double error) {
    merge_ancestry(ancestry, &(fd_ancestry){.inputs_differ = true, .error = error});
}

/* Whether the other side ran this step, but its trace of it cannot be loaded. */
static bool partner_step_is_lost(const fd_step_graph *graph) {
    return !fd_partner_graph(graph) && fd_step_entry_of(graph->trace->partner, graph->number);
}

/* The aligned counterpart of a write, unless the two differ and may be wrongly paired: ops that
 * pack tensors into buffers all look alike, and a pair on different lines is a guess. Such a write
 * counts as one-sided, so that its inputs decide. */
static fd_value *trusted_counterpart(const fd_value *write) {
    fd_value *counterpart = fd_counterpart(write);
    const bool packs = fd_copied_from(write) || fd_node_is(write->node, FD_OP_CAT) ||
                       fd_node_is(write->node, FD_OP_CHUNK_CAT);
    return counterpart && (packs || !fd_sure_partner(write->node)) &&
                   fd_values_differ(write->access, counterpart->access)
               ? NULL
               : counterpart;
}

/* Gives a write its ancestry without looking at its inputs, and returns whether that could be done.
 * `is_start` says that the search starts at this write. */
static bool resolve_directly(fd_walk *walk, fd_value *write, bool is_start, search *state) {
    fd_value *counterpart = trusted_counterpart(write);
    if (counterpart) {
        fd_ancestry *ancestry = attach_ancestry(write);
        if (fd_values_differ(write->access, counterpart->access)) {
            fd_value *a = fd_side_of(write->node) ? counterpart : write;
            fd_value *b = fd_side_of(write->node) ? write : counterpart;
            const bool is_smooth = fd_dtype_is_float(a->access->layout->dtype);
            add_differing_input(ancestry,
                                is_smooth ? fd_relative_error(a->access, b->access) : NAN);
            FD_PUSH(walk->scratch, state->met, write);
        }
        return true;
    }
    /* Stop at a write from a step that the other side lacks, and at a value that it holds too. */
    if (!fd_partner_graph(write->node->graph) || (!is_start && other_side_has(write))) {
        attach_ancestry(write)->is_cut_off = partner_step_is_lost(write->node->graph);
        return true;
    }
    /* The walk of an earlier step found a difference here. Its graphs have been reloaded since, so
     * the size is lost. */
    if (fd_was_seen(write) && !is_start && !fd_downstream(write)) {
        add_differing_input(attach_ancestry(write), NAN);
        return true;
    }
    return false;
}

/* The op's read of the tensor, if it left that as it found it, as a fused optimizer does a
 * gradient. */
static fd_value *untouched_read(const fd_values *inputs, const fd_value *write) {
    for (size_t i = 0; i < inputs->count; i++) {
        const fd_access *read = inputs->items[i]->access;
        if (fd_same_view(read, write->access) && fd_same_value(read, write->access)) {
            return inputs->items[i];
        }
    }
    return NULL;
}

fd_values fd_feeding_reads(fd_walk *walk, const fd_value *write) {
    fd_node *launch = fd_kind_of(write->node) == FD_WAIT ? fd_linked(write->node) : NULL;
    fd_values inputs = fd_inputs_of(walk->scratch, write);
    for (uint32_t i = 0; launch && i < launch->op->access_count; i++) {
        FD_PUSH(walk->scratch, inputs, &launch->values[i]);
    }
    size_t kept = 0;
    for (size_t i = 0; i < inputs.count; i++) {
        if (inputs.items[i]->access->use == FD_READS) {
            inputs.items[kept++] = inputs.items[i];
        }
    }
    inputs.count = kept;
    return inputs;
}

/* One-sided ops that already have a candidate, in an earlier step or before the optimizer, are not
 * blamed again. Their result counts as a differing input. */
static bool is_already_blamed(const fd_value *source, const fd_value *write) {
    const bool enters_optimizer = write->node->op->site->phase == FD_OPTIMIZER &&
                                  source->node->op->site->phase != FD_OPTIMIZER;
    return known_ancestry(source)->is_accounted_for &&
           (enters_optimizer || source->node->graph != write->node->graph);
}

/* Merges the ancestries of the write's inputs, and its own op, into `sum`. If some are not known
 * yet, puts them on `pending` and returns false. */
static bool resolve_from_inputs(fd_walk *walk, fd_value *write, search *state, fd_values *pending,
                                fd_ancestry *sum) {
    const size_t waiting = pending->count;
    bool forks = false;
    *sum = (fd_ancestry){.priority = NO_OP};
    fd_values inputs = fd_feeding_reads(walk, write);
    fd_value *untouched = write == pending->items[0] ? NULL : untouched_read(&inputs, write);
    inputs = untouched ? (fd_values){&untouched, 1, 1} : inputs;
    for (size_t i = 0; i < inputs.count; i++) {
        /* Only float tensors show where the paths fork. Masks and indices are often built in other
         * ways, far from where they take effect. */
        const bool is_data = fd_dtype_is_float(inputs.items[i]->access->layout->dtype) &&
                             inputs.items[i]->access->layout->ndim;
        if (other_side_has(inputs.items[i])) {
            forks |= is_data;
            continue;
        }
        const fd_sources sources = fd_sources_of(&walk->flow, inputs.items[i]);
        const fd_values writes = sources.writes;
        sum->is_cut_off |= sources.is_cut_off;
        for (size_t k = 0; k < writes.count; k++) {
            fd_value *source = writes.items[k];
            if (!known_ancestry(source) && !resolve_directly(walk, source, false, state)) {
                FD_PUSH(walk->scratch, *pending, source);
                continue;
            }
            if (is_already_blamed(source, write)) {
                forks |= is_data;
                add_differing_input(sum, fd_link_of(source).error);
            } else {
                forks |= is_data && known_ancestry(source)->priority >= ONLY_COPIES;
                merge_ancestry(sum, known_ancestry(source));
            }
        }
    }
    if (pending->count > waiting) {
        return false;
    }
    fd_ancestry own = {.first = write, .priority = forks ? FORKS : COMPUTES};
    /* A load of a count or of zeros probably restores what the other side has. */
    if ((write->node->op->site->traits & FD_COPIES) ||
        (is_loaded(write) && other_side_holds(write))) {
        own.priority = ONLY_COPIES;
    }
    own.priority = fd_kind_of(write->node) == FD_WAIT ? COMMUNICATES : own.priority;
    own.draw = write->node->op->extras->draw ? write->node : NULL;
    if (!untouched) {
        merge_ancestry(sum, &own);
    }
    if (fd_blame_race(walk, write->node, state->query)) {
        add_differing_input(sum, NAN);
    }
    return true;
}

/* With `as_one_sided`, the op that made `write` counts as one-sided even if it has a partner. */
static fd_ancestry ancestry_of(fd_walk *walk, fd_value *write, bool as_one_sided, search *state) {
    if (!as_one_sided && trusted_counterpart(write) &&
        (known_ancestry(write) || resolve_directly(walk, write, true, state))) {
        return *known_ancestry(write);
    }
    if (!as_one_sided && known_ancestry(write) && known_ancestry(write)->first) {
        return *known_ancestry(write);
    }
    if (!fd_partner_graph(write->node->graph)) {
        return (fd_ancestry){.is_cut_off = partner_step_is_lost(write->node->graph),
                             .priority = NO_OP};
    }
    /* A depth-first search, with its own stack since chains are long. It ends because writes depend
     * only on earlier ones. */
    fd_values pending = {0};
    FD_PUSH(walk->scratch, pending, write);
    fd_ancestry sum = {0};
    while (pending.count) {
        fd_value *top = pending.items[pending.count - 1];
        if (top != write && known_ancestry(top)) {
            pending.count--;
        } else if (resolve_from_inputs(walk, top, state, &pending, &sum)) {
            pending.count--;
            if (top != write || !as_one_sided) {
                *attach_ancestry(top) = sum;
                fd_set_seen(top);
            }
        }
    }
    return sum;
}

/* Sends the walk on to the differing values that flow in. Only the alignment pairs those, and among
 * calls that all differ it may take an evaluation for a training pass. So a pair is in doubt unless
 * the counterpart feeds the other side's read too. `reads` is NULL if that side has none. */
static void follow_met(fd_walk *walk, const search *state, fd_value *const reads[2]) {
    for (size_t i = 0; i < state->met.count; i++) {
        const int side = fd_side_of(state->met.items[i]->node);
        fd_value *counterpart = fd_counterpart(state->met.items[i]);
        fd_pair pair;
        pair.sides[side] = state->met.items[i];
        pair.sides[!side] = counterpart;
        if (!reads || !walk->defers_doubtful_pairs || known_ancestry(counterpart) ||
            (fd_was_seen(pair.sides[0]) && fd_was_seen(pair.sides[1])) ||
            fd_descent_of(walk, reads[!side], counterpart->node) != FD_DOES_NOT_DESCEND) {
            fd_follow(walk, pair.sides[0], pair.sides[1], state->query->downstream);
        } else {
            FD_PUSH(walk->scratch, walk->doubtful_pairs,
                    (fd_doubtful_pair){pair, state->query->downstream});
        }
    }
}

bool fd_has_differing_source(fd_walk *walk, fd_value *read, const fd_query *query) {
    search state = {.query = query};
    const fd_values writes =
        other_side_has(read) ? (fd_values){0} : fd_sources_of(&walk->flow, read).writes;
    bool inputs_differ = false;
    for (size_t i = 0; i < writes.count; i++) {
        const fd_value *counterpart = trusted_counterpart(writes.items[i]);
        /* Arithmetic on a whole buffer, such as dividing it by the ranks, is part of the packing.
         */
        const bool is_repacked = counterpart && counterpart->access->layout->elements !=
                                                    writes.items[i]->access->layout->elements;
        const fd_ancestry ancestry = ancestry_of(walk, writes.items[i], is_repacked, &state);
        inputs_differ |= ancestry.inputs_differ || ancestry.is_cut_off;
    }
    follow_met(walk, &state, NULL);
    return inputs_differ;
}

void fd_follow_doubtful_pairs(fd_walk *walk) {
    const size_t earlier = walk->candidates.count;
    for (size_t i = 0; i < walk->doubtful_pairs.count; i++) {
        const fd_doubtful_pair *pair = &walk->doubtful_pairs.items[i];
        fd_follow(walk, pair->writes.sides[0], pair->writes.sides[1], pair->downstream);
    }
    fd_drain_queue(walk);
    for (size_t i = earlier; i < walk->candidates.count; i++) {
        walk->candidates.items[i]->is_behind_doubtful_pair = true;
    }
}

/* The rule. */

static bool adds_to_an_old_gradient(const fd_node *node) {
    return fd_op_is(node->op->site->node, FD_NODE_ACCUMULATES) &&
           fd_node_is(node, FD_OP_ADD_IN_PLACE) && node->op->access_count &&
           !node->values->previous_write && node->op->accesses->steps_back;
}

static size_t count_backward_ops(const fd_node *forward) {
    const fd_step_graph *graph = forward->graph;
    size_t count = 0;
    for (size_t i = fd_index_of(forward); i < graph->step.op_count; i++) {
        count += graph->nodes[i].op->link == forward->op->serial;
    }
    return count;
}

static bool is_same_op(const fd_node *a, const fd_node *b) {
    return fd_keys_of(a)->module == fd_keys_of(b)->module;
}

static bool ever_runs(const fd_rank_trace *trace, const char *name) {
    for (size_t i = 0; trace && i < trace->process->sites.count; i++) {
        const fd_site *site = trace->process->sites.items[i];
        if (site && fd_equal(site->name, name)) {
            return true;
        }
    }
    return false;
}

/* That an op has no partner does not mean that the other run never runs it. */
static void look_in_other_run(fd_walk *walk, fd_node *node, fd_path_details *path,
                              fd_finding *finding) {
    const int side = fd_side_of(node);
    path->calls[side] = fd_count_calls(node, false);
    path->calls[!side] = fd_count_calls(node, true);
    fd_node *forward = *node->op->site->node ? fd_linked(node) : NULL;
    path->is_detached = forward && fd_sure_partner(forward) &&
                        !fd_op_is(node->op->site->node, FD_NODE_ACCUMULATES) &&
                        count_backward_ops(fd_partner(forward)) < count_backward_ops(forward);
    path->is_run_by_both = ever_runs(fd_trace_of(node)->partner, fd_name_of(node));
    /* What follows the optimizer's step lies in the next one. */
    for (int64_t step = node->graph->number; step <= node->graph->number + 1; step++) {
        const fd_step_graph *graph = fd_load_step(fd_trace_of(node)->partner, step);
        for (size_t i = 0; graph && i < graph->step.op_count; i++) {
            fd_node *other = &graph->nodes[i];

            if (!path->calls[!side] && is_same_op(other, node) && !fd_sure_partner(other) &&
                !fd_count_calls(other, true)) {
                fd_add_related(walk->report, finding, (fd_remark){.type = FD_LABEL_CALL_ELSEWHERE},
                               other);
                return;
            }
        }
    }
}

static void add_path_details(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    fd_op_details *details = fd_new_op_details(walk, candidate, finding);
    fd_node *const *nodes = candidate->nodes;
    details->path = (fd_path_details){
        .ops_have_one_name =
            nodes[0] && nodes[1] && fd_equal(fd_name_of(nodes[0]), fd_name_of(nodes[1])),
        .adds_to_old_gradient = adds_to_an_old_gradient(fd_candidate_node(candidate))};
    if (!nodes[0] || !nodes[1]) {
        look_in_other_run(walk, fd_candidate_node(candidate), &details->path, finding);
    }
}

static void add_list_lengths(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    fd_op_details *details = fd_new_op_details(walk, candidate, finding);
    for (int side = 0; side < 2; side++) {
        details->list_lengths[side] = fd_inputs_of(walk->scratch, candidate->values[side]).count;
    }
}

static void add_producers(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    for (int side = 0; side < 2; side++) {
        if (candidate->evidence[side]) {
            fd_add_related(walk->report, finding, (fd_remark){.type = FD_LABEL_VALUE, .side = side},
                           candidate->evidence[side]->node);
        }
    }
}

static void add_cast_details(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    fd_op_details *details = fd_new_op_details(walk, candidate, finding);
    details->cast =
        (fd_cast_details){.dtypes = {candidate->evidence[0]->access->layout->dtype,
                                     candidate->evidence[1]->access->layout->dtype},
                          .is_under_autocast = fd_candidate_node(candidate)->op->site->autocast};
}

static void add_keys(fd_walk *walk, fd_candidate *candidate, const fd_ancestry sides[2],
                     const fd_values writes[2]) {
    for (int side = 0; side < 2; side++) {
        if (sides[side].draw) {
            fd_add_generator_key(walk, candidate, sides[side].draw);
        }
        /* The last one-sided op of a stretch may be lines away from the first. */
        for (size_t i = 0; i < writes[side].count; i++) {
            fd_node *last = writes[side].items[i]->node;
            if (!fd_partner(last) && fd_partner_graph(last->graph)) {
                fd_add_place_keys(walk, candidate, last);
            }
        }
        const fd_node *node = candidate->nodes[side];
        if (node && node->op->site->autocast &&
            candidate->values[0]->access->layout->dtype !=
                candidate->values[1]->access->layout->dtype) {
            fd_add_dtype_key(walk, candidate, FD_FLOAT32, node->op->site->autocast);
        }
    }
    if (!candidate->nodes[0] || !candidate->nodes[1]) {
        /* An op that was moved is missing at one line, and then extra at another. */
        const fd_node *node = fd_candidate_node(candidate);
        const int side_of_first =
            candidate->rests_on_size ? 1 - fd_side_of(node) : fd_side_of(node);
        fd_add_key(walk, candidate, "moved",
                   fd_mix(fd_keys_of(node)->name, (uint64_t)candidate->step),
                   (uint64_t)side_of_first);
    } else if (candidate->type == FD_OTHER_OPS &&
               fd_keys_of(candidate->nodes[0])->name != fd_keys_of(candidate->nodes[1])->name) {
        fd_add_key(walk, candidate, "ops", fd_keys_of(candidate->nodes[0])->name,
                   fd_keys_of(candidate->nodes[1])->name);
    }
}

/* The op to blame, or NULL. For a collective that is its launch. */
static fd_node *first_op(const fd_ancestry *ancestry) {
    fd_node *node = ancestry->first ? ancestry->first->node : NULL;
    fd_node *launch = node && fd_kind_of(node) == FD_WAIT ? fd_linked(node) : NULL;
    return launch ? launch : node;
}

/* Then the file is right, and the two sides use its value at different points. */
static bool loads_what_other_side_has(const fd_value *write) {
    return is_loaded(write) && other_side_has(write);
}

/* As when its optimizer has another implementation. */
static bool is_update_of_both(const fd_value *write) {
    return write->node->op->site->phase == FD_OPTIMIZER && other_side_has(write);
}

/* Whether the other side surely makes this write too, and its read just does not see it: it reads
 * another tensor, or the same one earlier. `other` is the write that it does see. */
static bool is_made_by_both(const fd_value *write, const fd_value *other) {
    const fd_value *counterpart = fd_counterpart(write);
    if (loads_what_other_side_has(write) || (!counterpart && is_update_of_both(write))) {
        return true;
    }
    return counterpart && fd_same_value(write->access, counterpart->access) &&
           (counterpart->access->storage == other->access->storage || other_side_has(write));
}

/* The copy that this side alone made, in an earlier step, and has read since in place of what the
 * other side reads; or NULL. It restarts an average, for one, and the search has seen through it.
 */
static fd_node *replacing_copy(fd_walk *walk, const fd_value *other_read,
                               const fd_values *other_writes) {
    fd_value *own_read = fd_counterpart(other_read);
    const fd_values writes =
        own_read ? fd_sources_of(&walk->flow, own_read).writes : (fd_values){0};
    fd_node *copy =
        writes.count == 1 && fd_copied_from(writes.items[0]) ? writes.items[0]->node : NULL;
    return copy && !fd_partner(copy) && copy->graph != own_read->node->graph &&
                   other_writes->count == 1 &&
                   copy->graph->number == other_writes->items[0]->node->graph->number
               ? copy
               : NULL;
}

/* Chooses among the last four cases of fd_blame_code_path. */
static fd_candidate *path_candidate(fd_walk *walk, fd_value *const reads[2],
                                    const fd_values writes[2], const fd_ancestry sides[2],
                                    const fd_query *query) {
    fd_node *nodes[] = {first_op(&sides[0]), first_op(&sides[1])};
    /* One line that runs in different steps has been moved. The runs part at the earlier call. */
    if (nodes[0] && nodes[1] && nodes[0]->graph->number != nodes[1]->graph->number &&
        fd_keys_of(nodes[0])->near == fd_keys_of(nodes[1])->near) {
        nodes[nodes[0]->graph->number < nodes[1]->graph->number] = NULL;
    }
    if (!nodes[0] && !nodes[1] && writes[0].count && writes[1].count) {
        /* Both writes have partners. If they are of different steps, blame the later one: among
         * many equal ops, the alignment cannot tell which one the other side left out. */
        const int64_t step_gap =
            writes[0].items[0]->node->graph->number - writes[1].items[0]->node->graph->number;
        const int side = step_gap < 0;
        fd_value *later = writes[side].items[0];
        nodes[side] =
            step_gap && !is_made_by_both(later, writes[!side].items[0]) ? later->node : NULL;
    }
    for (int side = 0; side < 2 && !nodes[0] && !nodes[1]; side++) {
        nodes[side] = replacing_copy(walk, reads[!side], &writes[!side]);
    }
    if (!nodes[0] && !nodes[1]) {
        fd_candidate *candidate =
            fd_new_candidate(walk, FD_OTHER_TENSOR, reads[0]->node, reads[1]->node, query);
        candidate->add_details = add_producers;
        for (int side = 0; side < 2; side++) {
            candidate->evidence[side] = writes[side].count ? writes[side].items[0] : NULL;
        }
        /* Another model has other weights in every layer, each of which is read on its own line. */
        if (candidate->evidence[0] && candidate->evidence[1]) {
            fd_add_key(walk, candidate, "producers", fd_keys_of(candidate->evidence[0]->node)->line,
                       fd_keys_of(candidate->evidence[1]->node)->line);
        }
        return candidate;
    }
    if (nodes[0] == reads[0]->node && nodes[1] == reads[1]->node &&
        fd_partner(nodes[0]) == nodes[1]) {
        fd_candidate *candidate = fd_new_candidate(
            walk, nodes[0]->op->extras->loader ? FD_OTHER_BATCH_LENGTH : FD_OTHER_LIST_LENGTH,
            nodes[0], nodes[1], query);
        candidate->add_details = add_list_lengths;
        fd_add_layout_keys(walk, candidate, reads[0]->access->layout, reads[1]->access->layout);
        return candidate;
    }
    fd_candidate *candidate = fd_new_candidate(walk, FD_OTHER_OPS, nodes[0], nodes[1], query);
    candidate->add_details = add_path_details;
    const fd_dtype dtypes[] = {reads[0]->access->layout->dtype, reads[1]->access->layout->dtype};
    fd_add_dtype_key(walk, candidate, dtypes[0], dtypes[1]);
    /* Under autocast in one run, the ops behind the casts may have found no partners. */
    const bool is_one_op = nodes[0] && nodes[1] &&
                           fd_keys_of(nodes[0])->name == fd_keys_of(nodes[1])->name &&
                           (is_same_op(nodes[0], nodes[1]) ||
                            fd_keys_of(nodes[0])->line == fd_keys_of(nodes[1])->line);
    if (is_one_op || (sides[0].priority >= ONLY_COPIES && sides[1].priority >= ONLY_COPIES)) {
        /* Only copies differ, so this may be a cast. One there and back ends in the dtype that it
         * began with, so then look at the first copy. */
        for (int side = 0; side < 2; side++) {
            candidate->evidence[side] = (is_one_op || dtypes[0] == dtypes[1]) && sides[side].first
                                            ? sides[side].first
                                            : reads[side];
        }
        const fd_dtype a = candidate->evidence[0]->access->layout->dtype;
        const fd_dtype b = candidate->evidence[1]->access->layout->dtype;
        /* copy.deepcopy copies a tensor as bytes, which is no cast. */
        const bool moves_bytes =
            (a == FD_UINT8 || b == FD_UINT8) &&
            (dtypes[0] == dtypes[1] || candidate->evidence[0]->access->layout->elements !=
                                           candidate->evidence[1]->access->layout->elements);
        if (a != b && !moves_bytes) {
            fd_retype(candidate, FD_OTHER_CAST, add_cast_details);
            fd_add_dtype_key(walk, candidate, a, b);
        }
    }
    return candidate;
}

/* Whether the op is part of summing a gradient, over micro-batches and then over ranks. */
static bool goes_on_summing(const fd_node *node) {
    const fd_site *site = node->op->site;
    return fd_op_is(site->name, FD_OP_ADD) || fd_op_is(site->node, FD_NODE_ACCUMULATES) ||
           site->role == FD_GRADIENT ||
           (site->phase == FD_BACKWARD && !*site->node && !*site->module);
}

/* Two ways of grouping a sum have quite different partial sums. What counts is the total. */
static double error_of_total(double error, const fd_value *downstream) {
    for (; downstream && goes_on_summing(downstream->node);
         downstream = fd_downstream(downstream)) {
        const double own = fd_link_of(downstream).error;
        error = own < error ? own : error;
    }
    return error;
}

/* Notes that these writes have a candidate, so that what is computed from them gets no other. */
static void account_for(const fd_values writes[2], double error) {
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < writes[side].count; i++) {
            fd_value *write = writes[side].items[i];
            if (known_ancestry(write) && known_ancestry(write)->first) {
                known_ancestry(write)->is_accounted_for = true;
                fd_edit_link(write)->error = error;
            }
        }
    }
}

/* Autograd chooses the order of its operands by the strides in forward, and the order of its sums
 * by the graph of forward. So such a difference in backward follows from one in forward. */
static bool is_autograds_choice(const fd_candidate *candidate, bool inputs_differ,
                                const fd_query *query) {
    const fd_site *site = fd_candidate_node(candidate)->op->site;
    if (!*site->node || fd_op_is(site->node, FD_NODE_ACCUMULATES)) {
        return false;
    }
    return (candidate->type == FD_OTHER_TENSOR && !query->is_sole) ||
           (inputs_differ && fd_op_is(site->name, FD_OP_ADD));
}

/* Whether the only write is an entry that the other side does not have. */
static bool is_lone_entry(const fd_values *writes) {
    return writes->count == 1 && fd_is_entry(writes->items[0]->node) &&
           !trusted_counterpart(writes->items[0]) &&
           fd_partner_graph(writes->items[0]->node->graph);
}

/* Whether both sides load the same bytes, on different lines, and only one of them then casts them.
 */
static bool is_only_cast(fd_value *const reads[2], const fd_value *entry) {
    return reads[0]->access->layout->dtype != reads[1]->access->layout->dtype &&
           fd_graph_holds(fd_partner_graph(entry->node->graph), entry->access);
}

/* The first of these cases holds:
 * 1. Something flows in from a step that one side has lost: a dead end.
 * 2. One side takes the value from outside, and nothing that differs flows in: other data.
 * 3. No op is one-sided, so the reads take results of different ops that both sides have:
 *    FD_OTHER_TENSOR.
 * 4. The one-sided ops are the two partners themselves, whose lists differ in length:
 *    FD_OTHER_LIST_LENGTH, or in a loader FD_OTHER_BATCH_LENGTH.
 * 5. The one-sided ops only copy, to different dtypes: FD_OTHER_CAST.
 * 6. Otherwise other ops made the value: FD_OTHER_OPS.
 *
 * In cases 3 to 6 the candidate is independent if nothing that differs flows in, or if the error is
 * far larger than what does. It is dependent otherwise, and also where autograd or the alignment
 * may account for it. */
void fd_blame_code_path(fd_walk *walk, fd_value *const reads[2], const fd_values writes[2],
                        double error, const fd_query *query) {
    fd_ancestry sides[2] = {{.priority = NO_OP}, {.priority = NO_OP}};
    search state = {.query = query};
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < writes[side].count; i++) {
            fd_value *write = writes[side].items[i];
            if (is_lone_entry(&writes[side]) &&
                (is_only_cast(reads, write) || loads_what_other_side_has(write))) {
                continue;
            }
            if (!fd_partner(write->node) && is_update_of_both(write)) {
                continue;
            }
            const bool are_the_ops =
                write == reads[side] && fd_partner(write->node) == reads[1 - side]->node;
            const fd_ancestry ancestry = ancestry_of(walk, write, are_the_ops, &state);
            merge_ancestry(&sides[side], &ancestry);
        }
    }
    follow_met(walk, &state, reads);
    fd_ancestry both = sides[0];
    merge_ancestry(&both, &sides[1]);
    if (both.is_cut_off) {
        fd_add_dead_end(walk, reads, query);
        return;
    }
    const double total_error =
        error_of_total(isnan(error) && query->is_sole ? query->effect : error, query->downstream);
    const bool is_jump = fd_is_jump(both.error, total_error, reads[0]->access->layout->dtype) &&
                         fd_is_jump(both.error, total_error, reads[1]->access->layout->dtype);
    for (int side = 0; side < 2 && !both.inputs_differ; side++) {
        if (is_lone_entry(&writes[side]) && writes[1 - side].count == 1 &&
            !is_only_cast(reads, writes[side].items[0]) &&
            !loads_what_other_side_has(writes[side].items[0]) &&
            writes[side].items[0]->node->op->site->phase != FD_OPTIMIZER) {
            fd_blame_entry(walk, (fd_value *const[]){writes[0].items[0], writes[1].items[0]},
                           query);
            return;
        }
    }
    fd_candidate *candidate = path_candidate(walk, reads, writes, sides, query);
    for (int side = 0; side < 2; side++) {
        const bool is_replaced =
            candidate->type == FD_OTHER_OPS &&
            fd_candidate_node(candidate) == replacing_copy(walk, reads[!side], &writes[!side]);
        candidate->values[side] = is_replaced ? fd_counterpart(reads[!side]) : reads[side];
    }
    candidate->error = isnan(error) ? query->effect : error;
    if (candidate->type == FD_OTHER_TENSOR ||
        fd_op_is(fd_candidate_node(candidate)->op->site->node, FD_NODE_ACCUMULATES)) {
        candidate->error = error_of_total(candidate->error, query->downstream);
    }
    candidate->status = !both.inputs_differ || is_jump ? FD_INDEPENDENT : FD_DEPENDENT;
    /* If several inputs differ, the alignment may have paired the wrong ops. */
    const bool may_be_mispaired =
        candidate->type == FD_OTHER_TENSOR && both.inputs_differ && !query->is_sole;
    if (may_be_mispaired || is_autograds_choice(candidate, both.inputs_differ, query)) {
        candidate->status = FD_DEPENDENT;
    }
    candidate->confidence = both.inputs_differ ? FD_MEDIUM : FD_HIGH;
    candidate->rests_on_size = both.inputs_differ;
    add_keys(walk, candidate, sides, writes);
    account_for(writes, candidate->error);
    fd_add_candidate(walk, candidate);
}
