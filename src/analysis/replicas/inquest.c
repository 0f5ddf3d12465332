/* A parameter differs because it started so, because its gradient does, or because of what is done
 * between the two. The gradient's route says which, and where the walk of `diff` should begin. */
#include "analysis/replicas/inquest.h"

#include <inttypes.h>

#include "analysis/ops/one_sided_words.h"
#include "analysis/races/races.h"

enum { MOST_INQUESTS = 24, MOST_IN_ONE_STEP = 4 };

typedef struct docket {
    fd_drift_cases initial;
    fd_drift_cases unsynced; /* the batches differ, and the gradient is not reduced */
    fd_drift_cases local;    /* the batches agree, and autograd's results do not */
    fd_drift_cases other;
} docket;

static uint64_t mark_key(const fd_holding *holding, uint64_t kind) {
    return fd_mix((uintptr_t)holding, kind);
}

static void index_marks(fd_arena *scratch, fd_map *marks, const fd_sightings *seen,
                        fd_values *all) {
    for (size_t i = 0; i < seen->count; i++) {
        const fd_sighting *sighting = &seen->items[i];
        FD_PUSH(scratch, *all, sighting->mark);
        fd_map_put(scratch, marks, mark_key(sighting->holding, sighting->role), all->count);
        fd_map_put(scratch, marks, mark_key(sighting->holding, fd_quantity_key(sighting)),
                   all->count);
    }
}

static fd_value *mark_at(const fd_map *marks, const fd_values *all, uint64_t key) {
    const uint64_t index = fd_map_get(marks, key);
    return index && index <= all->count ? all->items[index - 1] : NULL;
}

static void find_marks(fd_inquest *inquest, int side, fd_drift_case *cases, size_t count) {
    fd_arena *scratch = &inquest->walk->scratch;
    const fd_step_graph *graph = inquest->graphs[side];
    fd_map marks = {0};
    fd_values all = {0};
    /* When a job ends, only what has been written since the last step is marked again. */
    const fd_step_graph *before = graph->entry->summary.ending == FD_STEPPED
                                      ? NULL
                                      : fd_load_step(graph->trace, graph->number - 1);
    if (before) {
        const fd_sightings earlier =
            fd_sight(inquest->roster, cases->birth->sides[side]->member, before, NULL);
        index_marks(scratch, &marks, &earlier, &all);
    }
    index_marks(scratch, &marks, &inquest->seen[side], &all);
    for (size_t i = 0; i < count; i++) {
        const fd_birth *birth = cases[i].birth;
        const fd_holding *holding = birth->sides[side];
        fd_value *state = mark_at(&marks, &all, mark_key(holding, birth->quantity));
        fd_value *gradient = mark_at(&marks, &all, mark_key(holding, FD_GRADIENT));
        if (state && !(graph->entry->summary.roles & 1U << FD_GRADIENT)) {
            gradient = fd_update_by_hand(state);
        }
        if (state && birth->is_initial) {
            fd_value *initial = mark_at(&marks, &all, mark_key(holding, FD_INITIAL_PARAMETER));
            state = fd_start_of(initial ? initial : state);
        }
        cases[i].state.sides[side] = state;
        cases[i].gradient.sides[side] =
            gradient && gradient->node->graph == graph ? gradient : NULL;
    }
}

static void find_routes(fd_walk *walk, fd_drift_case *one) {
    fd_route own[2] = {{.has_race = false}, {.has_race = false}};
    for (int side = 0; side < 2; side++) {
        if (one->gradient.sides[side]) {
            own[side] = fd_route_of(walk, one->gradient.sides[side], NULL);
        }
    }
    fd_strings shared = {0};
    for (size_t i = 0; i < own[0].collectives.count; i++) {
        const char *group = own[0].collectives.items[i]->op->collective->group;
        for (size_t k = 0; k < own[1].collectives.count; k++) {
            if (fd_equal(group, own[1].collectives.items[k]->op->collective->group)) {
                fd_add_once(&walk->scratch, &shared, group);
            }
        }
    }
    for (int side = 0; side < 2; side++) {
        fd_value *gradient = one->gradient.sides[side];

        if (gradient) {
            one->routes[side] = fd_route_of(walk, gradient, &shared);
            one->routes[side].has_race |=
                fd_race_of(&walk->scratch, fd_first_reader(gradient)).launch != NULL;
        }
    }
}

/* Whether some of what autograd made on each rank reaches the optimizer with no collective that has
 * both ranks in between, and differs. */
static bool has_local_gradient(const fd_drift_case *one) {
    fd_value *const *gradients = one->gradient.sides;
    for (int side = 0; side < 2; side++) {
        const fd_route *route = &one->routes[side];
        if (route->has_race || route->is_received ||
            (gradients[side] && (gradients[side]->node->op->site->traits & FD_PARTIAL))) {
            return false;
        }
    }
    return (one->routes[0].sources.count || one->routes[1].sources.count) &&
           !(gradients[0] && gradients[1] &&
             fd_same_value(gradients[0]->access, gradients[1]->access));
}

static bool sources_pair_up_and_differ(const fd_drift_case *one) {
    const fd_values *a = &one->routes[0].sources;
    const fd_values *b = &one->routes[1].sources;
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

static void file_case(fd_inquest *inquest, fd_drift_case *one, docket *cases) {
    fd_arena *scratch = &inquest->walk->scratch;
    find_routes(inquest->walk, one);
    const bool is_unsynced = has_local_gradient(one) && inquest->fence.data_differs;
    if (is_unsynced) {
        FD_PUSH(scratch, cases->unsynced, one);
    }
    if (one->birth->is_initial) {
        /* A recording that began late has not seen the start, and what it does see explains this.
         */
        if (!is_unsynced || !inquest->roster->began_late) {
            FD_PUSH(scratch, cases->initial, one);
        }
    } else if (!is_unsynced && has_local_gradient(one) && sources_pair_up_and_differ(one)) {
        FD_PUSH(scratch, cases->local, one);
    } else if (!is_unsynced) {
        FD_PUSH(scratch, cases->other, one);
    }
}

static void walk_from_state(fd_inquest *inquest, const fd_drift_cases *cases) {
    for (size_t i = 0; i < cases->count; i++) {
        fd_walk_from(inquest->walk, &cases->items[i]->state);
    }
}

/* A gradient that depends on a rank's own shards is a partial one, whatever else differs on the
 * way: dropout between two shards is meant to. */
static void explain_local_gradients(fd_inquest *inquest, const fd_drift_cases *cases,
                                    bool follows_drift) {
    fd_walk *walk = inquest->walk;
    const size_t earlier_candidates = walk->candidates.count;
    inquest->fence.met = FD_OPEN;
    for (size_t i = 0; i < cases->count; i++) {
        const fd_drift_case *one = cases->items[i];
        fd_value *state = one->state.sides[0];
        state->error = fd_relative_error(state->access, one->state.sides[1]->access);
        for (size_t k = 0; k < one->routes[0].sources.count; k++) {
            const fd_pair source = {
                {one->routes[0].sources.items[k], one->routes[1].sources.items[k]}};
            if (fd_values_differ(source.sides[0]->access, source.sides[1]->access)) {
                source.sides[0]->downstream = state;
                fd_walk_from(walk, &source);
            }
        }
    }
    if (inquest->fence.met) {
        walk->candidates.count = earlier_candidates;
        if (!follows_drift) {
            fd_blame_missing_sync(inquest, cases);
        }
    }
}

/* Whether the candidate is on the way from the gradient to the parameter, and not in what feeds it.
 */
static bool is_on_the_spine(const fd_candidate *candidate) {
    const fd_value *value = candidate->values[0] ? candidate->values[0] : candidate->downstream;
    for (const fd_value *next = candidate->downstream; value && next; next = next->downstream) {
        if (next->access->layout->elements > value->access->layout->elements) {
            return false;
        }
        value = next;
    }
    return value;
}

/* An optimizer is wired alike on all ranks. Where it seems not to be, its ops were paired by values
 * that two parameters have swapped. */
static void drop_rewirings(fd_walk *walk, size_t first) {
    size_t kept = first;
    for (size_t i = first; i < walk->candidates.count; i++) {
        fd_candidate *candidate = walk->candidates.items[i];
        if (candidate->describe != fd_describe_wiring ||
            fd_candidate_node(candidate)->op->site->phase != FD_OPTIMIZER) {
            walk->candidates.items[kept++] = candidate;
        }
    }
    walk->candidates.count = kept > first ? kept : walk->candidates.count;
}

/* If what differs is made from a rank's own batch or shards, the origin is where it is let in. */
static void explain_updates(fd_inquest *inquest, const fd_drift_cases *cases, bool follows_drift) {
    fd_walk *walk = inquest->walk;
    const size_t earlier_candidates = walk->candidates.count;
    inquest->fence.met = FD_OPEN;
    walk_from_state(inquest, cases);
    drop_rewirings(walk, earlier_candidates);
    if (!inquest->fence.met) {
        return;
    }
    size_t kept = earlier_candidates;
    for (size_t i = earlier_candidates; i < walk->candidates.count; i++) {
        fd_candidate *candidate = walk->candidates.items[i];
        if (is_on_the_spine(candidate)) {
            const bool is_let_in = candidate->status == FD_DERIVED && !follows_drift;
            candidate->status = is_let_in ? FD_INDEPENDENT : candidate->status;
            candidate->is_certain |= is_let_in;
            walk->candidates.items[kept++] = candidate;
        }
    }
    walk->candidates.count = kept;
    if (kept == earlier_candidates && !follows_drift) {
        fd_blame_local_factor(inquest);
    }
}

static void fence_gradients(fd_inquest *inquest, const fd_drift_cases *cases) {
    for (size_t i = 0; i < cases->count; i++) {
        const fd_drift_case *one = cases->items[i];
        if (one->gradient.sides[0]) {
            fd_fence_off(&inquest->fence, one->gradient.sides[0], FD_ACCOUNTED_FOR);
        }
    }
}

static void hear_cases(fd_inquest *inquest, const fd_drift_cases *all) {
    docket cases = {0};
    bool follows_drift = false;
    for (size_t i = 0; i < all->count; i++) {
        file_case(inquest, all->items[i], &cases);
        follows_drift |= all->items[i]->birth->follows_drift;
    }
    if (fd_blame_lone_step(inquest, all->items[0])) {
        return;
    }
    walk_from_state(inquest, &cases.initial);
    for (size_t i = 0; i < cases.initial.count; i++) {
        fd_fence_off(&inquest->fence, cases.initial.items[i]->state.sides[0], FD_ACCOUNTED_FOR);
    }
    for (size_t i = 0; inquest->fence.data_differs && i < inquest->batches[0].reads.count; i++) {
        fd_fence_off(&inquest->fence, inquest->batches[0].reads.items[i], FD_OWN_DATA);
    }
    inquest->walk->stops_at = fd_is_fenced_off;
    inquest->walk->stops_context = &inquest->fence;
    fd_blame_missing_sync(inquest, &cases.unsynced);
    explain_local_gradients(inquest, &cases.local, follows_drift);
    fence_gradients(inquest, &cases.unsynced);
    fence_gradients(inquest, &cases.local);
    if (!cases.other.count || !fd_blame_lone_state(inquest)) {
        explain_updates(inquest, &cases.other, follows_drift);
    }
}

static bool open_inquest(fd_inquest *inquest, int64_t attempt, const fd_birth *first) {
    fd_analysis *analysis = inquest->roster->analysis;
    fd_rank_trace *traces[2];
    for (int side = 0; side < 2; side++) {
        fd_member *member = first->sides[side]->member;
        traces[side] = fd_open_attempt(analysis, side, attempt)->traces.items[member->index];
        /* A rank that ran no op after its last step has no trace of what came next. */
        const bool has_ended = !fd_step_entry_of(traces[side], first->step);
        fd_step_graph *graph = inquest->graphs[side] =
            fd_load_step(traces[side], first->step - has_ended);
        if (!graph) {
            return false;
        }
        inquest->seen[side] = fd_sight(inquest->roster, member, graph, NULL);
        inquest->batches[side] =
            fd_batches_of(&analysis->walk.scratch, graph, &inquest->seen[side]);
    }
    const fd_batches *batches = inquest->batches;
    inquest->fence.data_differs =
        batches[0].inputs != batches[1].inputs || batches[0].targets != batches[1].targets;
    return fd_pair_ranks(traces[0], traces[1]);
}

static void hold_inquest(fd_roster *roster, int64_t attempt, const fd_birth *births, size_t count,
                         fd_origins *origins) {
    fd_walk *walk = &roster->analysis->walk;
    fd_inquest inquest = {.roster = roster,
                          .walk = walk,
                          .fence = {.roster = roster, .births = births, .birth_count = count}};
    if (!open_inquest(&inquest, attempt, births)) {
        return;
    }
    fd_drift_case *cases = FD_NEW(&walk->scratch, fd_drift_case, count);
    for (size_t i = 0; i < count; i++) {
        cases[i].birth = &births[i];
    }
    find_marks(&inquest, 0, cases, count);
    find_marks(&inquest, 1, cases, count);
    fd_drift_cases all = {0};
    for (size_t i = 0; i < count; i++) {
        if (cases[i].state.sides[0] && cases[i].state.sides[1]) {
            FD_PUSH(&walk->scratch, all, &cases[i]);
        }
    }
    if (!all.count) {
        return;
    }
    hear_cases(&inquest, &all);
    if (!walk->candidates.count && !origins->all.count) {
        fd_value *const *state = all.items[0]->state.sides;
        fd_blame_nothing(walk, state, &(fd_query){state[0], NAN, true});
    }
    fd_group_candidates(origins, walk);
}

static bool go_together(const fd_birth *a, const fd_birth *b) {
    return a->step == b->step && a->sides[0]->member == b->sides[0]->member &&
           a->sides[1]->member == b->sides[1]->member;
}

/* Moves the births that go with the first to just behind it, and counts them. */
static size_t gather(fd_arena *scratch, fd_birth *births, size_t count) {
    FD_VECTOR(fd_birth) others = {0};
    size_t gathered = 1;
    size_t end = 1;
    for (; end < count && births[end].step == births->step; end++) {
        if (go_together(births, &births[end])) {
            births[gathered++] = births[end];
        } else {
            FD_PUSH(scratch, others, births[end]);
        }
    }
    for (size_t i = 0; i < others.count; i++) {
        births[gathered + i] = others.items[i];
    }
    return gathered;
}

void fd_hold_inquests(fd_roster *roster, int64_t attempt, fd_origins *origins) {
    fd_walk *walk = &roster->analysis->walk;
    size_t held = 0;
    size_t in_this_step = 0;
    for (size_t next = 0, count = 0; next < roster->births.count; next += count) {
        fd_birth *births = &roster->births.items[next];
        if (held == MOST_INQUESTS) {
            fd_add_message(walk->report, &walk->report->warnings,
                           "Drift that begins at step %" PRId64
                           " or later was not traced to an origin.",
                           births->step);
            return;
        }
        count = gather(&walk->scratch, births, roster->births.count - next);
        in_this_step = next && births[-1].step == births->step ? in_this_step + 1 : 0;
        /* A fault in the code shows in every group of ranks, and a few of them tell enough. */
        if (in_this_step < MOST_IN_ONE_STEP) {
            hold_inquest(roster, attempt, births, count, origins);
            held++;
        }
        fd_walk_end_step(walk);
    }
}
