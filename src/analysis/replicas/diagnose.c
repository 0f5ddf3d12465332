/* Finds the origin of each drift event. The event's two ranks stand in for the two runs of `diff`.
 *
 * A parameter differs because it started so, because its gradient does, or because of what is done
 * between the two. The gradient's path says which, and so where the walk should begin:
 *
 *   initial   It differs before any update. Walk back from its first value.
 *   unsynced  The batches differ, and no collective over both ranks lies on the path. That is a
 *             missing reduction, and needs no walk.
 *   local     No such collective lies on the path, and autograd's results differ though the batches
 *             agree. Walk back from those. If that hits a shard, a reduction is missing after all.
 *   other     Walk back from the parameter. If that hits a batch or a shard, as it does when
 *             gradients are clipped by a local norm, the origin is where that enters the update.
 *
 * The cases run in this order, and what one explains joins the stop set for those that follow. */
#include <inttypes.h>

#include "analysis/races/races.h"
#include "analysis/replicas/diagnose.h"
#include "base/assert.h"

/* Each pair of ranks costs a walk, so only so many are diagnosed in a run and in a step. */
enum { MOST_RANK_PAIRS = 24, MOST_IN_ONE_STEP = 4 };

typedef struct sorted_cases {
    fd_drift_cases initial;  /* it differs before any update */
    fd_drift_cases unsynced; /* the batches differ, and the gradient is not reduced */
    fd_drift_cases local;    /* the batches agree, and autograd's results do not */
    fd_drift_cases other;    /* the difference arises in the reduction or in the update */
} sorted_cases;

/* `kind` is a role or a tensor key. */
static uint64_t mark_key(const fd_param_copy *copy, uint64_t kind) {
    return fd_mix((uintptr_t)copy, kind);
}

static void index_marks(fd_arena *scratch, fd_map *marks, const fd_param_marks *param_marks,
                        fd_values *all) {
    for (size_t i = 0; i < param_marks->count; i++) {
        const fd_param_mark *param_mark = &param_marks->items[i];
        FD_PUSH(scratch, *all, param_mark->value);
        fd_map_put(scratch, marks, mark_key(param_mark->copy, param_mark->role), all->count);
        fd_map_put(scratch, marks, mark_key(param_mark->copy, fd_tensor_key(param_mark)),
                   all->count);
    }
}

static fd_value *mark_at(const fd_map *marks, const fd_values *all, uint64_t key) {
    const uint64_t index = fd_map_get(marks, key);
    return index && index <= all->count ? all->items[index - 1] : NULL;
}

static void find_marks(fd_drift_diagnosis *diagnosis, int side, fd_drift_case *cases,
                       size_t count) {
    fd_arena *scratch = diagnosis->walk->scratch;
    const fd_step_graph *graph = diagnosis->graphs[side];
    fd_map marks = {0};
    fd_values all = {0};
    /* When a job ends, only what has been written since the last step is marked again. */
    const fd_step_graph *before = graph->entry->summary.ending == FD_STEPPED
                                      ? NULL
                                      : fd_load_step(graph->trace, graph->number - 1);
    if (before) {
        const fd_param_marks earlier = fd_find_param_marks(
            diagnosis->table, cases->event->sides[side]->rank_params, before, NULL);
        index_marks(scratch, &marks, &earlier, &all);
    }
    index_marks(scratch, &marks, &diagnosis->param_marks[side], &all);
    for (size_t i = 0; i < count; i++) {
        const fd_drift_event *event = cases[i].event;
        const fd_param_copy *copy = event->sides[side];
        fd_value *state = mark_at(&marks, &all, mark_key(copy, event->tensor_key));
        fd_value *gradient = mark_at(&marks, &all, mark_key(copy, FD_GRADIENT));
        if (state && !(graph->entry->summary.roles & 1U << FD_GRADIENT)) {
            gradient = fd_update_by_hand(state);
        }
        if (state && event->is_initial) {
            fd_value *initial = mark_at(&marks, &all, mark_key(copy, FD_INITIAL_PARAMETER));
            state = fd_start_of(initial ? initial : state);
        }
        cases[i].state.sides[side] = state;
        cases[i].gradient.sides[side] =
            gradient && gradient->node->graph == graph ? gradient : NULL;
    }
}

/* The first pass finds the process groups that reduce on both ranks, and the second stops there. */
static void find_paths(fd_walk *walk, fd_drift_case *drift) {
    fd_gradient_path own[2] = {{.has_race = false}, {.has_race = false}};
    for (int side = 0; side < 2; side++) {
        if (drift->gradient.sides[side]) {
            own[side] = fd_trace_gradient(walk, drift->gradient.sides[side], NULL);
        }
    }
    fd_strings shared = {0};
    for (size_t i = 0; i < own[0].collectives.count; i++) {
        const char *process_group = own[0].collectives.items[i]->op->extras->collective->group;
        for (size_t k = 0; k < own[1].collectives.count; k++) {
            if (fd_equal(process_group,
                         own[1].collectives.items[k]->op->extras->collective->group)) {
                fd_add_once(walk->scratch, &shared, process_group);
            }
        }
    }
    for (int side = 0; side < 2; side++) {
        fd_value *gradient = drift->gradient.sides[side];
        if (gradient) {
            drift->paths[side] = fd_trace_gradient(walk, gradient, &shared);
            drift->paths[side].has_race |=
                fd_race_of(walk->scratch, fd_first_reader(gradient)).earlier != NULL;
        }
    }
}

/* Whether some of what autograd made on each rank reaches the optimizer with no collective that has
 * both ranks in between, and differs. */
static bool has_local_gradient(const fd_drift_case *drift) {
    fd_value *const *gradients = drift->gradient.sides;
    for (int side = 0; side < 2; side++) {
        const fd_gradient_path *path = &drift->paths[side];
        if (path->has_race || path->is_received ||
            (gradients[side] && (gradients[side]->node->op->site->traits & FD_PARTIAL))) {
            return false;
        }
    }
    return (drift->paths[0].sources.count || drift->paths[1].sources.count) &&
           !(gradients[0] && gradients[1] &&
             fd_same_value(gradients[0]->access, gradients[1]->access));
}

static bool sources_pair_up_and_differ(const fd_drift_case *drift) {
    const fd_values *a = &drift->paths[0].sources;
    const fd_values *b = &drift->paths[1].sources;
    bool any_differs = false;
    for (size_t i = 0; a->count == b->count && i < a->count; i++) {
        if (!fd_equal(fd_name_of(a->items[i]->node), fd_name_of(b->items[i]->node)) ||
            !fd_pair_ranks(fd_trace_of(a->items[i]->node), fd_trace_of(b->items[i]->node))) {
            return false;
        }
        any_differs |= fd_values_differ(a->items[i]->access, b->items[i]->access);
    }
    return any_differs;
}

static void classify_case(fd_drift_diagnosis *diagnosis, fd_drift_case *drift,
                          sorted_cases *cases) {
    fd_arena *scratch = diagnosis->walk->scratch;
    find_paths(diagnosis->walk, drift);
    const bool is_unsynced = has_local_gradient(drift) && diagnosis->stop_set.data_differs;
    if (is_unsynced) {
        FD_PUSH(scratch, cases->unsynced, drift);
    }
    if (drift->event->is_initial) {
        /* In a recording that began late, a missing reduction explains the initial difference. */
        if (!is_unsynced || !diagnosis->table->began_late) {
            FD_PUSH(scratch, cases->initial, drift);
        }
    } else if (!is_unsynced && has_local_gradient(drift) && sources_pair_up_and_differ(drift)) {
        FD_PUSH(scratch, cases->local, drift);
    } else if (!is_unsynced) {
        FD_PUSH(scratch, cases->other, drift);
    }
}

static void walk_from_state(fd_drift_diagnosis *diagnosis, const fd_drift_cases *cases) {
    for (size_t i = 0; i < cases->count; i++) {
        fd_walk_from(diagnosis->walk, &cases->items[i]->state);
    }
}

/* A gradient that depends on a rank's own shards is a partial one, whatever else differs on the
 * way: dropout between two shards, for one, is meant to differ. */
static void explain_local_gradients(fd_drift_diagnosis *diagnosis, const fd_drift_cases *cases,
                                    bool follows_drift) {
    fd_walk *walk = diagnosis->walk;
    const fd_candidates earlier = fd_take_candidates(walk);
    diagnosis->stop_set.first_hit = FD_NO_STOP;
    for (size_t i = 0; i < cases->count; i++) {
        const fd_drift_case *drift = cases->items[i];
        FD_ASSERT(drift->paths[0].sources.count == drift->paths[1].sources.count);
        fd_value *state = drift->state.sides[0];
        fd_edit_link(state)->error =
            fd_relative_error(state->access, drift->state.sides[1]->access);
        for (size_t k = 0; k < drift->paths[0].sources.count; k++) {
            const fd_pair source = {
                {drift->paths[0].sources.items[k], drift->paths[1].sources.items[k]}};
            if (fd_values_differ(source.sides[0]->access, source.sides[1]->access)) {
                fd_edit_link(source.sides[0])->downstream = state;
                fd_walk_from(walk, &source);
            }
        }
    }
    const fd_candidates found = fd_take_candidates(walk);
    fd_restore_candidates(walk, &earlier);
    if (!diagnosis->stop_set.first_hit) {
        fd_restore_candidates(walk, &found);
    } else if (!follows_drift) {
        fd_blame_missing_sync(diagnosis, cases);
    }
}

/* Whether the candidate is on the way from the gradient to the parameter. Tensors never grow
 * along that way, so one that feeds a larger tensor, as a norm does, is only an input to it. */
static bool is_on_update_path(const fd_candidate *candidate) {
    const fd_value *value = candidate->values[0] ? candidate->values[0] : candidate->downstream;
    for (const fd_value *next = candidate->downstream; value && next; next = fd_downstream(next)) {
        if (next->access->layout->elements > value->access->layout->elements) {
            return false;
        }
        value = next;
    }
    return value;
}

/* An optimizer is wired alike on all ranks. Where it seems not to be, its ops were paired by values
 * that two parameters have swapped. Such candidates stay only if there is no other. */
static fd_candidates without_optimizer_wiring(fd_arena *scratch, const fd_candidates *found) {
    fd_candidates kept = {0};
    for (size_t i = 0; i < found->count; i++) {
        fd_candidate *candidate = found->items[i];
        if (candidate->type != FD_OTHER_TENSOR ||
            fd_candidate_node(candidate)->op->site->phase != FD_OPTIMIZER) {
            FD_PUSH(scratch, kept, candidate);
        }
    }
    return kept.count ? kept : *found;
}

/* If what differs is made from a rank's own batch or shards, the origin is where it enters the
 * update. */
static void explain_updates(fd_drift_diagnosis *diagnosis, const fd_drift_cases *cases,
                            bool follows_drift) {
    fd_walk *walk = diagnosis->walk;
    const fd_candidates earlier = fd_take_candidates(walk);
    diagnosis->stop_set.first_hit = FD_NO_STOP;
    walk_from_state(diagnosis, cases);
    const fd_candidates all = fd_take_candidates(walk);
    const fd_candidates found = without_optimizer_wiring(walk->scratch, &all);
    fd_restore_candidates(walk, &earlier);
    if (!diagnosis->stop_set.first_hit) {
        fd_restore_candidates(walk, &found);
        return;
    }
    fd_candidates kept = {0};
    for (size_t i = 0; i < found.count; i++) {
        fd_candidate *candidate = found.items[i];
        if (!is_on_update_path(candidate)) {
            continue;
        }
        /* Its value came through Python from a batch or a shard. Those may differ, so the fault
         * is that it is used here. */
        if (candidate->status == FD_DERIVED && !follows_drift) {
            candidate->status = FD_INDEPENDENT;
            candidate->is_certain = true;
        }
        FD_PUSH(walk->scratch, kept, candidate);
    }
    fd_restore_candidates(walk, &kept);
    if (!kept.count && !follows_drift) {
        fd_blame_local_factor(diagnosis);
    }
}

static void stop_at_gradients(fd_drift_diagnosis *diagnosis, const fd_drift_cases *cases) {
    for (size_t i = 0; i < cases->count; i++) {
        const fd_drift_case *drift = cases->items[i];
        if (drift->gradient.sides[0]) {
            fd_add_stop(&diagnosis->stop_set, drift->gradient.sides[0], FD_STOP_EXPLAINED);
        }
    }
}

static void explain_cases(fd_drift_diagnosis *diagnosis, const fd_drift_cases *all) {
    sorted_cases cases = {0};
    bool follows_drift = false;
    for (size_t i = 0; i < all->count; i++) {
        classify_case(diagnosis, all->items[i], &cases);
        follows_drift |= all->items[i]->event->follows_drift;
    }
    if (fd_blame_one_rank_step(diagnosis, all->items[0])) {
        return;
    }
    walk_from_state(diagnosis, &cases.initial);
    for (size_t i = 0; i < cases.initial.count; i++) {
        fd_add_stop(&diagnosis->stop_set, cases.initial.items[i]->state.sides[0],
                    FD_STOP_EXPLAINED);
    }
    for (size_t i = 0; diagnosis->stop_set.data_differs && i < diagnosis->batches[0].reads.count;
         i++) {
        fd_add_stop(&diagnosis->stop_set, diagnosis->batches[0].reads.items[i], FD_STOP_OWN_BATCH);
    }
    diagnosis->walk->stops_at = fd_is_in_stop_set;
    diagnosis->walk->stops_context = &diagnosis->stop_set;
    fd_blame_missing_sync(diagnosis, &cases.unsynced);
    explain_local_gradients(diagnosis, &cases.local, follows_drift);
    stop_at_gradients(diagnosis, &cases.unsynced);
    stop_at_gradients(diagnosis, &cases.local);
    if (!cases.other.count || !fd_blame_one_rank_state(diagnosis)) {
        explain_updates(diagnosis, &cases.other, follows_drift);
    }
}

static bool load_both_ranks(fd_drift_diagnosis *diagnosis, int64_t attempt,
                            const fd_drift_event *first) {
    fd_analysis *analysis = diagnosis->table->analysis;
    fd_rank_trace *traces[2];
    for (int side = 0; side < 2; side++) {
        fd_rank_params *rank_params = first->sides[side]->rank_params;
        traces[side] = fd_open_attempt(analysis, side, attempt)->traces.items[rank_params->index];
        /* A rank that ran no op after its last step has no trace of what came next. */
        const bool has_ended = !fd_step_entry_of(traces[side], first->own_steps[side]);
        fd_step_graph *graph = diagnosis->graphs[side] =
            fd_load_step(traces[side], first->own_steps[side] - has_ended);
        if (!graph) {
            return false;
        }
        diagnosis->param_marks[side] =
            fd_find_param_marks(diagnosis->table, rank_params, graph, NULL);
        diagnosis->batches[side] =
            fd_batches_of(&analysis->scratch, graph, &diagnosis->param_marks[side]);
    }
    const fd_batches *batches = diagnosis->batches;
    diagnosis->stop_set.data_differs =
        batches[0].inputs != batches[1].inputs || batches[0].targets != batches[1].targets;
    return fd_pair_ranks(traces[0], traces[1]);
}

/* After a Join two ranks number one update differently, and their ops cannot be paired. Only the
 * usual fault is recognised then: the optimizer's state of the rank that sat out lacks those steps.
 */
static bool has_state_of_other_steps(const fd_drift_cases *cases) {
    return cases->items[0]->event->sides[0]->group->drifted_state.count > 0;
}

static void diagnose_rank_pair(fd_param_table *table, int64_t attempt, const fd_drift_event *events,
                               size_t count, fd_origins *origins) {
    fd_walk *walk = table->analysis->walk;
    fd_drift_diagnosis diagnosis = {
        .table = table,
        .walk = walk,
        .stop_set = {.table = table, .events = events, .event_count = count}};
    if (!load_both_ranks(&diagnosis, attempt, events)) {
        return;
    }
    fd_drift_case *cases = FD_NEW(walk->scratch, fd_drift_case, count);
    for (size_t i = 0; i < count; i++) {
        cases[i].event = &events[i];
    }
    find_marks(&diagnosis, 0, cases, count);
    find_marks(&diagnosis, 1, cases, count);
    fd_drift_cases all = {0};
    for (size_t i = 0; i < count; i++) {
        if (cases[i].state.sides[0] && cases[i].state.sides[1]) {
            FD_PUSH(walk->scratch, all, &cases[i]);
        }
    }
    if (!all.count) {
        return;
    }
    if (events->own_steps[0] == events->own_steps[1] || has_state_of_other_steps(&all)) {
        explain_cases(&diagnosis, &all);
    }
    if (!fd_walk_has_candidates(walk) && !origins->all.count) {
        fd_value *const *state = all.items[0]->state.sides;
        fd_add_dead_end(walk, state, &(fd_query){state[0], NAN, true});
    }
    fd_group_candidates(origins, walk);
}

static bool same_step_and_ranks(const fd_drift_event *a, const fd_drift_event *b) {
    return a->step == b->step && a->sides[0]->rank_params == b->sides[0]->rank_params &&
           a->sides[1]->rank_params == b->sides[1]->rank_params;
}

/* Moves the events with the same step and ranks as the first to just behind it, and counts them. */
static size_t gather_rank_pair(fd_arena *scratch, fd_drift_event *events, size_t count) {
    fd_drift_events others = {0};
    size_t gathered = 1;
    size_t end = 1;
    for (; end < count && events[end].step == events->step; end++) {
        if (same_step_and_ranks(events, &events[end])) {
            events[gathered++] = events[end];
        } else {
            FD_PUSH(scratch, others, events[end]);
        }
    }
    for (size_t i = 0; i < others.count; i++) {
        events[gathered + i] = others.items[i];
    }
    return gathered;
}

void fd_diagnose_drift(fd_param_table *table, int64_t attempt, fd_origins *origins) {
    fd_walk *walk = table->analysis->walk;
    size_t diagnosed = 0;
    size_t in_this_step = 0;
    for (size_t next = 0, count = 0; next < table->events.count; next += count) {
        fd_drift_event *events = &table->events.items[next];
        if (diagnosed == MOST_RANK_PAIRS) {
            fd_add_message(walk->report, &walk->report->warnings,
                           "Drift that begins at step %" PRId64
                           " or later was not traced to an origin.",
                           events->step);
            return;
        }
        count = gather_rank_pair(walk->scratch, events, table->events.count - next);
        FD_ASSERT(count > 0 && same_step_and_ranks(events, &events[count - 1]));
        in_this_step = next && events[-1].step == events->step ? in_this_step + 1 : 0;
        /* A fault in the code shows in every group of ranks, so a few pairs are enough. */
        if (in_this_step < MOST_IN_ONE_STEP) {
            diagnose_rank_pair(table, attempt, events, count, origins);
            diagnosed++;
        }
        fd_walk_end_step(walk);
    }
}
