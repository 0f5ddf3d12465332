/* The rules for faults that only two ranks can have, and two runs cannot. diagnose.c calls them.
 *
 * A missing reduction: what rightly differs by rank reaches a replica with no collective on the
 * way. It is either the gradient itself, or a factor such as a local norm that is applied to it.
 *
 * What only one rank does to the whole model: it steps, changes the model after the last step, or
 * starts with optimizer state. Pairing the ops of such steps would give many origins for one fault,
 * so these are recognised before any walk. */
#include "align/steps.h"
#include "analysis/replicas/diagnose.h"
#include "analysis/replicas/sharding.h"
#include "base/assert.h"

/* Missing reductions. */

/* A candidate, with what its details are made from. */
typedef struct sync_candidate {
    fd_candidate base;
    fd_drift_diagnosis *diagnosis;
    const fd_drift_case *drift; /* these two are for an unreduced gradient */
    fd_drift_cases all;
    fd_stop_reason hit; /* these two are the stop set's first hit when it was filed */
    const fd_value *hit_reader;
} sync_candidate;

static sync_candidate *new_sync_candidate(fd_drift_diagnosis *diagnosis, fd_finding_type type,
                                          fd_node *const nodes[2], fd_value *downstream) {
    FD_ASSERT(fd_cause_of(type) == FD_CAUSE_MISSING_SYNC);
    sync_candidate *sync = FD_NEW(diagnosis->walk->scratch, sync_candidate, 1);
    *sync = (sync_candidate){.base = *fd_new_candidate(diagnosis->walk, type, nodes[0], nodes[1],
                                                       &(fd_query){downstream, NAN, true}),
                             .diagnosis = diagnosis,
                             .hit = diagnosis->stop_set.first_hit,
                             .hit_reader = diagnosis->stop_set.first_hit_reader};
    return sync;
}

static fd_replica_details *new_details(fd_report *report, fd_finding *finding) {
    fd_replica_details *details = FD_NEW(&report->arena, fd_replica_details, 1);
    finding->details.replica = details;
    return details;
}

static size_t shared_prefix(const char *a, const char *b) {
    size_t length = 0;
    while (a[length] && a[length] == b[length]) {
        length++;
    }
    return length;
}

static const char *last_part(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot ? dot : name;
}

/* A process group over which the copy's gradient and that of its replica on `other` are reduced. */
static const char *common_reduction_group(const fd_param_copy *copy, const fd_rank_params *other) {
    for (size_t i = 0; copy->group && i < copy->group->copies.count; i++) {
        const fd_param_copy *replica = copy->group->copies.items[i];
        for (size_t k = 0; replica->rank_params == other && k < replica->reductions.count; k++) {
            for (size_t own = 0; own < copy->reductions.count; own++) {
                if (fd_equal(copy->reductions.items[own], replica->reductions.items[k])) {
                    return replica->reductions.items[k];
                }
            }
        }
    }
    return NULL;
}

/* The parameter most like this one whose gradient the two ranks do reduce: by the length of the
 * shared start of their names, then by shape, then by the last part of the name. */
static const fd_param_mark *find_sibling(const sync_candidate *sync) {
    const fd_drift_diagnosis *diagnosis = sync->diagnosis;
    const fd_drift_event *event = sync->drift->event;
    fd_map unsynced = {0};
    for (size_t i = 0; i < sync->all.count; i++) {
        fd_map_put(diagnosis->walk->scratch, &unsynced,
                   (uintptr_t)sync->all.items[i]->event->sides[0], 1);
    }
    const fd_param_copy *own = event->sides[0];
    const fd_param_mark *best = NULL;
    size_t best_similarity = 0;
    for (size_t i = 0; i < diagnosis->param_marks[0].count; i++) {
        const fd_param_mark *param_mark = &diagnosis->param_marks[0].items[i];
        const fd_param_copy *other = param_mark->copy;
        if (param_mark->role != FD_GRADIENT || fd_map_get(&unsynced, (uintptr_t)other) ||
            !common_reduction_group(other, event->sides[1]->rank_params)) {
            continue;
        }
        const size_t similarity = 1 + 4 * shared_prefix(own->name, other->name) +
                                  2 * (size_t)(other->layout->type_key == own->layout->type_key) +
                                  fd_equal(last_part(own->name), last_part(other->name));
        best = similarity > best_similarity ? param_mark : best;
        best_similarity = similarity > best_similarity ? similarity : best_similarity;
    }
    return best;
}

static void add_sibling(const sync_candidate *sync, fd_replica_details *details,
                        fd_finding *finding) {
    const fd_param_mark *sibling = find_sibling(sync);
    if (!sibling) {
        return;
    }
    fd_walk *walk = sync->diagnosis->walk;
    const char *process_group =
        common_reduction_group(sibling->copy, sync->drift->event->sides[1]->rank_params);
    FD_ASSERT(process_group);
    const fd_launches launches = fd_trace_gradient(walk, sibling->value, NULL).collectives;
    for (size_t i = 0; i < launches.count; i++) {
        if (fd_equal(launches.items[i]->op->extras->collective->group, process_group)) {
            fd_add_related(walk->report, finding, (fd_remark){.type = FD_LABEL_SIBLING_REDUCTION},
                           launches.items[i]);
            details->sibling.name = fd_report_format(walk->report, "%s", sibling->copy->name);
            details->sibling.reduction =
                finding->related.items[finding->related.count - 1].location;
            details->sibling.is_under_ddp = sibling->copy->is_under_ddp;
            return;
        }
    }
}

static fd_rank_difference difference_between(const fd_batches batches[2]) {
    if (batches[0].inputs != batches[1].inputs) {
        return FD_INPUTS_DIFFER;
    }
    return batches[0].targets != batches[1].targets ? FD_TARGETS_DIFFER : FD_SHARDS_DIFFER;
}

/* For an unreduced gradient: some other part of it came through a collective that has both ranks.
 */
static bool is_reduced_in_part(const fd_drift_case *drift) {
    return drift->paths[0].collectives.count && drift->paths[1].collectives.count &&
           fd_equal(drift->paths[0].collectives.items[0]->op->extras->collective->group,
                    drift->paths[1].collectives.items[0]->op->extras->collective->group);
}

static void add_gradient_details(fd_walk *walk, const fd_candidate *candidate,
                                 fd_finding *finding) {
    const sync_candidate *sync = (const sync_candidate *)candidate;
    fd_report *report = walk->report;
    const fd_param_copy *copy = sync->drift->event->sides[0];
    fd_replica_details *details = new_details(report, finding);
    details->group = fd_smallest_rank_group(report, walk->scratch, sync->drift->event);
    details->difference = difference_between(sync->diagnosis->batches);
    details->parameter = fd_report_format(report, "%s", copy->name);
    for (size_t i = 0; i < sync->all.count; i++) {
        FD_PUSH(&report->arena, details->parameters,
                fd_report_format(report, "%s", sync->all.items[i]->event->sides[0]->name));
    }
    details->is_partly_reduced = is_reduced_in_part(sync->drift);
    details->is_under_ddp = copy->is_under_ddp;
    details->is_inferred = copy->group->is_inferred;
    /* The op is the optimizer's, so the module is taken from the parameter's name. */
    finding->module =
        fd_copy_string(&report->arena, copy->name, (size_t)(last_part(copy->name) - copy->name));
    add_sibling(sync, details, finding);
    if (details->difference == FD_SHARDS_DIFFER && sync->hit_reader) {
        fd_add_related(report, finding, (fd_remark){.type = FD_LABEL_READS_OWN_SHARD},
                       sync->hit_reader->node);
    }
}

void fd_blame_missing_sync(fd_drift_diagnosis *diagnosis, const fd_drift_cases *cases) {
    for (size_t i = 0; i < cases->count; i++) {
        const fd_drift_case *drift = cases->items[i];
        fd_value *const *gradients = drift->gradient.sides;
        fd_value *state = drift->state.sides[0];
        fd_edit_link(state)->error =
            fd_relative_error(state->access, drift->state.sides[1]->access);
        sync_candidate *sync = new_sync_candidate(
            diagnosis, FD_UNREDUCED_GRADIENT,
            (fd_node *const[]){fd_first_reader(gradients[0]), fd_first_reader(gradients[1])},
            drift->event->is_initial ? NULL : state);
        sync->drift = drift;
        sync->all = *cases;
        sync->base.add_details = add_gradient_details;
        if (!diagnosis->stop_set.data_differs && drift->event->sides[0]->group->is_inferred) {
            sync->base.confidence = FD_MEDIUM;
        }
        if (gradients[0] && gradients[1]) {
            sync->base.values[0] = gradients[0];
            sync->base.values[1] = gradients[1];
            sync->base.error = fd_relative_error(gradients[0]->access, gradients[1]->access);
        }
        fd_add_candidate(diagnosis->walk, &sync->base);
    }
}

static void add_factor_details(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    const sync_candidate *sync = (const sync_candidate *)candidate;
    fd_report *report = walk->report;
    fd_replica_details *details = new_details(report, finding);
    details->op = fd_op_title(report, candidate->nodes[0]);
    details->tensor = fd_summarize_tensor(report, candidate->downstream);
    details->is_from_batch = sync->hit == FD_STOP_OWN_BATCH;
    details->group =
        fd_smallest_rank_group(report, walk->scratch, sync->diagnosis->stop_set.events);
    fd_add_related(report, finding, (fd_remark){.type = FD_LABEL_READS_RANK_VALUE},
                   sync->hit_reader->node);
}

/* The factor enters at the last op after the hit whose result is larger than its input. */
void fd_blame_local_factor(fd_drift_diagnosis *diagnosis) {
    FD_ASSERT(diagnosis->stop_set.first_hit != FD_NO_STOP);
    fd_value *entry = diagnosis->stop_set.first_hit_reader;
    for (const fd_value *value = entry; fd_downstream(value); value = fd_downstream(value)) {
        if (fd_downstream(value)->access->layout->elements > value->access->layout->elements) {
            entry = fd_downstream(value);
        }
    }
    sync_candidate *sync =
        new_sync_candidate(diagnosis, FD_UNREDUCED_FACTOR,
                           (fd_node *const[]){entry->node, fd_partner(entry->node)}, entry);
    sync->base.error = fd_link_of(entry).error;
    sync->base.add_details = add_factor_details;
    fd_add_candidate(diagnosis->walk, &sync->base);
}

/* What only one rank does. */

/* Bounds the search for where optimizer state was copied from. */
enum { LONGEST_COPY_CHAIN = 8 };

typedef struct one_rank_candidate {
    fd_candidate base;
    const fd_value *state; /* that the rank changes, or starts with */
} one_rank_candidate;

static void add_one_rank_details(fd_walk *walk, const fd_candidate *candidate,
                                 fd_finding *finding) {
    const fd_value *state = ((const one_rank_candidate *)candidate)->state;
    const fd_node *node = fd_candidate_node(candidate);
    fd_replica_details *details = new_details(walk->report, finding);
    details->side = fd_side_of(node);
    details->op = fd_op_title(walk->report, node);
    details->tensor = fd_summarize_tensor(walk->report, state);
    details->state_name = fd_report_format(walk->report, "%s", fd_name_of(state->node));
}

/* It is final: the cause is known to be a branch in Python, so no search there can better it. */
static void add_one_rank_candidate(fd_walk *walk, fd_finding_type type, fd_node *node,
                                   const fd_value *state) {
    const int side = fd_side_of(node);
    one_rank_candidate *candidate = FD_NEW(walk->scratch, one_rank_candidate, 1);
    candidate->base = *fd_new_candidate(walk, type, side ? NULL : node, side ? node : NULL,
                                        &(fd_query){NULL, NAN, true});
    candidate->base.add_details = add_one_rank_details;
    candidate->state = state;
    fd_add_final_candidate(walk, &candidate->base);
}

static bool has_stepped(const fd_step_graph *graph) {
    return graph->entry->summary.ending == FD_STEPPED;
}

/* The side that stepped while the other went on to its next batch, or -1. Ranks may rightly have
 * unequal numbers of micro-batches, but then their gradients come from the same collective. */
static int side_that_acted_alone(const fd_drift_diagnosis *diagnosis, const fd_drift_case *drift) {
    fd_step_graph *const *graphs = diagnosis->graphs;
    const fd_batches *batches = diagnosis->batches;
    if (graphs[0]->number != graphs[1]->number) {
        return graphs[0]->number < graphs[1]->number;
    }
    if (has_stepped(graphs[0]) != has_stepped(graphs[1])) {
        return has_stepped(graphs[1]);
    }
    if (!drift->event->is_initial && fd_was_skipped(graphs[0]) != fd_was_skipped(graphs[1])) {
        return fd_was_skipped(graphs[0]);
    }
    if (batches[0].losses == batches[1].losses || drift->event->is_initial ||
        !has_stepped(graphs[0])) {
        return -1;
    }
    const fd_launches *a = &drift->paths[0].collectives;
    const fd_launches *b = &drift->paths[1].collectives;
    const bool is_behind = a->count && b->count ? a->items[0]->op->extras->collective->sequence !=
                                                      b->items[0]->op->extras->collective->sequence
                                                : batches[0].first == batches[1].first;
    return is_behind ? batches[1].losses < batches[0].losses : -1;
}

bool fd_blame_one_rank_step(fd_drift_diagnosis *diagnosis, const fd_drift_case *first) {
    const int side = side_that_acted_alone(diagnosis, first);
    if (side < 0 || first->event->follows_drift) {
        return side >= 0;
    }
    const fd_value *state = first->state.sides[side];
    const fd_value *write =
        state->access->use == FD_READS && state->previous_write ? state->previous_write : state;
    const fd_value *gradient = first->gradient.sides[side];
    add_one_rank_candidate(diagnosis->walk,
                           has_stepped(diagnosis->graphs[side]) ? FD_ONE_RANK_STEPS
                                                                : FD_ONE_RANK_WRITES_LATE,
                           gradient ? fd_first_reader(gradient) : write->node, state);
    return true;
}

bool fd_blame_one_rank_state(fd_drift_diagnosis *diagnosis) {
    fd_walk *walk = diagnosis->walk;
    const fd_values marks[] = {
        fd_marked(walk->scratch, diagnosis->graphs[0], FD_INITIAL_OPTIMIZER_STATE),
        fd_marked(walk->scratch, diagnosis->graphs[1], FD_INITIAL_OPTIMIZER_STATE)};
    if (!marks[0].count == !marks[1].count) {
        return false;
    }
    const fd_value *mark = marks[marks[1].count > 0].items[0];
    const fd_value *write = mark->previous_write ? mark->previous_write : mark;
    for (int copies = 0; copies < LONGEST_COPY_CHAIN && write->access->use == FD_WRITES; copies++) {
        const fd_value *original = fd_copied_from(write);
        write = original && original->previous_write ? original->previous_write : write;
    }
    add_one_rank_candidate(
        walk, fd_is_entry(write->node) ? FD_ONE_RANK_LOADS_STATE : FD_ONE_RANK_MAKES_STATE,
        write->node, mark);
    return true;
}
