/* One step of a thousand ranks does not fit in memory, so the ranks take turns. In each, a few are
 * loaded, searched and dropped. What a wide collective asks of ranks that have had their turn gives
 * them another, until nothing is left to ask. */
#include "analysis/ops/rank_batches.h"

#include "align/prepare.h"
#include "analysis/boundaries/boundaries.h"
#include "analysis/ops/deferred_collectives.h"
#include "graph/step_cache.h"

/* Of the memory's budget. The rest is for pinned ranks, and the members of narrow collectives. */
enum { SHARE_OF_A_TURN = 4, SHARE_OF_A_COLLECTIVE = 2 };

typedef struct search {
    fd_analysis *analysis;
    int64_t step;
    fd_tally *tally;
    fd_origins *origins;
    bool follows_difference; /* the walk will look into the step before */
    fd_pair first_differing;
    fd_postponed postponed;
} search;

static fd_pairs compare_ranks(search *state, const fd_rank_traces *traces) {
    fd_pairs differing = {0};
    for (size_t i = 0; i < traces->count; i++) {
        const fd_pairs found =
            fd_compare_state(state->analysis, traces->items[i], state->step, state->tally);
        for (size_t k = 0; k < found.count; k++) {
            FD_PUSH(&state->analysis->walk.scratch, differing, found.items[k]);
        }
    }
    return differing;
}

/* Every rank's loss goes first, so that a finding's chain candidates to a loss where one can. */
static void walk_back(search *state, const fd_pairs *differing) {
    fd_walk *walk = &state->analysis->walk;
    if (differing->count && !state->first_differing.sides[0]) {
        state->first_differing = differing->items[0];
        fd_value *const *first = state->first_differing.sides;
        fd_pin(fd_trace_of(first[0]->node));
        walk->splits_batches_otherwise =
            !state->origins->all.count && first[0]->node->graph->marked[FD_LOSS].count !=
                                              first[1]->node->graph->marked[FD_LOSS].count;
    }
    for (int round = 0; round < 2; round++) {
        for (size_t i = 0; i < differing->count; i++) {
            if ((differing->items[i].sides[0]->node->op->site->role == FD_LOSS) == (round == 0)) {
                fd_walk_from(walk, &differing->items[i]);
            }
        }
    }
}

static void conclude(search *state) {
    fd_walk *walk = &state->analysis->walk;
    fd_value *const *first = state->first_differing.sides;
    if (first[0] && !walk->candidates.count && !fd_has_any_candidate(state->origins)) {
        fd_blame_nothing(walk, first, &(fd_query){first[0], first[0]->error, true});
    }
    fd_group_candidates(state->origins, walk);
}

/* Returns false if none of these ranks had anything to do. `answered` counts, for each trace of run
 * A, the crossings that it has seen. */
static bool take_turn(search *state, size_t start, size_t end, bool *is_pending, size_t *answered) {
    fd_analysis *analysis = state->analysis;
    fd_walk *walk = &analysis->walk;
    fd_rank_trace *const *all = analysis->run_views[0].traces.items;
    fd_rank_traces compared = {0};
    fd_rank_traces needed = {0};
    for (size_t i = start; i < end; i++) {
        if (is_pending[i]) {
            FD_PUSH(&walk->scratch, compared, all[i]);
        }
        if (is_pending[i] ||
            (all[i]->partner && fd_is_asked(&state->postponed, answered[i], all[i]))) {
            FD_PUSH(&walk->scratch, needed, all[i]);
        }
        is_pending[i] = false;
    }
    fd_prepare_steps(&needed, state->step - state->follows_difference, state->step);
    const fd_pairs differing = compare_ranks(state, &compared);
    walk_back(state, &differing);
    bool has_answered = false;
    for (size_t i = start; i < end; i++) {
        if (fd_is_asked(&state->postponed, answered[i], all[i])) {
            fd_answer_crossings(walk, answered[i], all[i]);
            has_answered = true;
        }
        answered[i] = state->postponed.crossings.count;
    }
    fd_group_batch_candidates(state->origins, walk);
    fd_walk_end_turn(walk);
    fd_run_view_release(&analysis->run_views[0], &analysis->run_views[1]);
    return needed.count || has_answered;
}

typedef struct plan {
    search *state;
    const fd_rank_traces *traces;
    size_t ranks_in_a_turn;
} plan;

static fd_status take_turns(void *context, fd_error *error) {
    (void)error;
    const plan *the = context;
    search *state = the->state;
    const fd_rank_traces *all = &state->analysis->run_views[0].traces;
    bool *is_pending = FD_NEW(&state->postponed.arena, bool, all->count);
    size_t *answered = FD_NEW(&state->postponed.arena, size_t, all->count);
    for (size_t i = 0, k = 0; i < all->count && k < the->traces->count; i++) {
        is_pending[i] = all->items[i] == the->traces->items[k];
        k += is_pending[i];
    }
    for (bool is_busy = true; is_busy;) {
        is_busy = false;
        for (size_t start = 0; start < all->count; start += the->ranks_in_a_turn) {
            const size_t end = start + the->ranks_in_a_turn;
            is_busy |=
                take_turn(state, start, end < all->count ? end : all->count, is_pending, answered);
        }
    }
    fd_settle_crossings(&state->analysis->walk);
    conclude(state);
    return FD_OK;
}

static void search_by_turns(search *state, const fd_rank_traces *traces, size_t ranks_that_fit) {
    fd_walk *walk = &state->analysis->walk;
    state->postponed.most_members = ranks_that_fit / SHARE_OF_A_COLLECTIVE;
    /* A power of two keeps together the ranks of a node, which meet in narrow collectives. */
    plan the = {state, traces, 1};
    while (2 * the.ranks_in_a_turn <= ranks_that_fit / SHARE_OF_A_TURN) {
        the.ranks_in_a_turn *= 2;
    }
    walk->postponed = &state->postponed;
    const fd_status status = fd_catch_oom(take_turns, &the, NULL);
    walk->postponed = NULL;
    fd_arena_free(&state->postponed.arena);
    if (status != FD_OK) {
        fd_throw_oom();
    }
}

void fd_search_step(fd_analysis *analysis, const fd_rank_traces *traces, int64_t step,
                    fd_tally *tally, fd_origins *origins) {
    fd_run_view *run_view = &analysis->run_views[0];
    search state = {analysis, step, tally, origins, .follows_difference = origins->all.count > 0};
    size_t largest = 1;
    for (size_t i = 0; i < traces->count; i++) {
        const size_t bytes = fd_graph_bytes(fd_step_entry_of(traces->items[i], step)) +
                             fd_graph_bytes(fd_step_entry_of(traces->items[i]->partner, step));
        largest = bytes > largest ? bytes : largest;
    }
    /* A rank takes this step and the one before. */
    const size_t ranks_that_fit = run_view->budget / (2 * largest);
    const bool is_light = fd_is_light(analysis->report);
    if (traces->count && run_view->traces.count > 1 && run_view->traces.count > ranks_that_fit &&
        !is_light) {
        search_by_turns(&state, traces, ranks_that_fit);
    } else {
        fd_prepare_steps(traces, step, step);
        const fd_pairs differing = compare_ranks(&state, traces);
        if (is_light) {
            fd_outline_step(analysis, &differing);
        } else {
            walk_back(&state, &differing);
            conclude(&state);
        }
    }
    fd_unpin_all(run_view);
}
