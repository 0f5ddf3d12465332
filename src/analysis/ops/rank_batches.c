/* The search of one step, over all ranks.
 *
 * One step of a thousand ranks does not fit in memory, so the ranks are searched in batches: a few
 * are loaded, walked and dropped. A collective with more members than fit is deferred (see
 * collectives.c). It may need ranks whose batch is over, so the passes over the batches repeat
 * until no rank has anything left to contribute. A step that fits is searched in one go. */
#include "analysis/ops/rank_batches.h"

#include "align/align.h"
#include "analysis/boundaries/boundaries.h"
#include "analysis/loss.h"
#include "analysis/ops/prepare.h"
#include "analysis/ops/results.h"
#include "analysis/ops/rules.h"
#include "graph/step_cache.h"

/* A batch takes a quarter of the memory budget, and the members of a collective that is not
 * deferred up to a half. The rest is for pinned ranks. */
enum { BATCH_DIVISOR = 4, COLLECTIVE_DIVISOR = 2 };
enum { CACHED_BYTES = 4 << 20, STATE_AHEAD = 4 };

typedef struct step_search {
    fd_analysis *analysis;
    int64_t step;
    fd_state_diff *state_diff;
    fd_origins *origins;
    bool follows_difference; /* the runs have parted, so the steps are likely to be walked */
    fd_pair first_differing;
    fd_deferred_collectives deferred;
} step_search;

/* `needed` has the traces, and those that the walk is known to come to. */
static fd_pairs compare_ranks(step_search *search, const fd_rank_traces *traces,
                              const fd_rank_traces *needed) {
    if (search->follows_difference) {
        fd_prepare_walk(needed, search->step);
    } else {
        fd_load_steps(needed, search->step);
    }
    fd_pairs differing = {0};
    for (size_t i = 0; i < traces->count; i++) {
        fd_compare_rank_loss(search->analysis, traces->items[i], search->step);
        const fd_pairs found =
            fd_compare_state(search->analysis, traces->items[i], search->step, search->state_diff);
        for (size_t k = 0; k < found.count; k++) {
            FD_PUSH(&search->analysis->scratch, differing, found.items[k]);
        }
    }
    if (differing.count) {
        fd_prepare_walk(needed, search->step);
    }
    return differing;
}

static bool has_independent_candidate(const fd_walk *walk) {
    for (size_t i = 0; i < walk->candidates.count; i++) {
        if (walk->candidates.items[i]->status == FD_INDEPENDENT) {
            return true;
        }
    }
    return false;
}

/* Every rank's loss goes first, so that a finding's chain leads to a loss where one can. */
static void walk_back(step_search *search, const fd_pairs *differing) {
    fd_walk *walk = search->analysis->walk;
    if (differing->count && !search->first_differing.sides[0]) {
        search->first_differing = differing->items[0];
        fd_value *const *first = search->first_differing.sides;
        fd_pin(fd_trace_of(first[0]->node));
        walk->accumulation_differs =
            !search->origins->all.count && first[0]->node->graph->marked[FD_LOSS].count !=
                                               first[1]->node->graph->marked[FD_LOSS].count;
    }
    walk->defers_doubtful_pairs = true;
    for (int round = 0; round < 2; round++) {
        for (size_t i = 0; i < differing->count; i++) {
            const fd_role role = differing->items[i].sides[0]->node->op->site->role;
            if ((role == FD_LOSS) == (round == 0)) {
                walk->stops_at = role == FD_READ_OUT ? fd_stops_at_packed_numbers : NULL;
                walk->stops_context = walk;
                fd_expect_state(walk, &differing->items[(i + STATE_AHEAD) % differing->count]);
                fd_walk_from(walk, &differing->items[i]);
                walk->stops_at = NULL;
            }
        }
    }
    walk->defers_doubtful_pairs = false;
    if (!search->origins->all.count && !has_independent_candidate(walk)) {
        fd_follow_doubtful_pairs(walk);
    }
}

/* Only once the walk is done with the step, since this replaces what was carried into it. */
static void carry_writes(fd_walk *walk, const fd_pairs *differing) {
    for (size_t i = 0; i < differing->count; i++) {
        fd_carry_writes(walk, &differing->items[i]);
    }
}

/* State that differs always gets a finding, if only a dead end. */
static void conclude(step_search *search) {
    fd_walk *walk = search->analysis->walk;
    fd_value *const *first = search->first_differing.sides;
    if (first[0] && !walk->candidates.count && !fd_has_any_candidate(search->origins)) {
        fd_add_dead_end(walk, first, &(fd_query){first[0], fd_link_of(first[0]).error, true});
    }
    fd_group_candidates(search->origins, walk);
}

/* The walk covers the ranks that have ops, and stops at what a light rank has sent. If it finds no
 * origin in the first step that differs, the light ranks' marks say which of them has it. */
static void search_loaded(step_search *search, const fd_pairs *differing) {
    fd_analysis *analysis = search->analysis;
    fd_walk *walk = analysis->walk;
    fd_pairs by_level[2] = {{0}};
    for (size_t i = 0; i < differing->count; i++) {
        const fd_rank_trace *trace = fd_trace_of(differing->items[i].sides[0]->node);
        fd_pairs *own = &by_level[fd_is_light_rank(analysis->report, trace)];
        FD_PUSH(&analysis->scratch, *own, differing->items[i]);
    }
    if (fd_is_light(analysis->report) && analysis->report->findings.count) {
        return;
    }
    walk->met_light_rank = false;
    walk_back(search, &by_level[false]);
    fd_link_feedback(walk);
    carry_writes(walk, &by_level[false]);
    if (by_level[true].count && (walk->met_light_rank || !by_level[false].count) &&
        !has_independent_candidate(walk) && !fd_has_any_candidate(search->origins)) {
        fd_take_candidates(walk);
        fd_outline_step(analysis, &by_level[true]);
    } else {
        conclude(search);
    }
}

/* Searches the traces of run A from `start` to `end`, and returns false if none had anything to do.
 * For each trace, `is_pending` says that its state is yet to be compared, and `queries_seen` how
 * many deferred queries it has contributed to. */
static bool search_batch(step_search *search, size_t start, size_t end, bool *is_pending,
                         size_t *queries_seen) {
    fd_analysis *analysis = search->analysis;
    fd_walk *walk = analysis->walk;
    fd_rank_trace *const *all = analysis->run_views[0].traces.items;
    fd_rank_traces compared = {0};
    fd_rank_traces needed = {0};
    for (size_t i = start; i < end; i++) {
        if (is_pending[i]) {
            FD_PUSH(walk->scratch, compared, all[i]);
        }
        if (is_pending[i] || (all[i]->partner && fd_has_deferred_queries(
                                                     &search->deferred, queries_seen[i], all[i]))) {
            FD_PUSH(walk->scratch, needed, all[i]);
        }
        is_pending[i] = false;
    }

    const fd_pairs differing = compare_ranks(search, &compared, &needed);
    walk_back(search, &differing);
    bool has_contributed = false;
    for (size_t i = start; i < end; i++) {
        if (fd_has_deferred_queries(&search->deferred, queries_seen[i], all[i])) {
            fd_explain_deferred(walk, queries_seen[i], all[i]);
            has_contributed = true;
        }
        queries_seen[i] = search->deferred.queries.count;
    }
    fd_link_feedback(walk);
    carry_writes(walk, &differing);
    fd_group_batch_candidates(search->origins, walk);
    fd_walk_end_batch(walk);
    fd_run_view_release(&analysis->run_views[0], &analysis->run_views[1]);
    return needed.count || has_contributed;
}

typedef struct batch_plan {
    step_search *search;
    const fd_rank_traces *traces;
    size_t batch_size;
    size_t rank_bytes; /* of the largest pair of steps */
    bool *is_pending;
    size_t *queries_seen;
    bool is_busy;
} batch_plan;

static bool take_batch(void *context, size_t index) {
    batch_plan *plan = context;
    const size_t count = plan->search->analysis->run_views[0].traces.count;
    const size_t end = (index + 1) * plan->batch_size;
    plan->is_busy |= search_batch(plan->search, index * plan->batch_size, end < count ? end : count,
                                  plan->is_pending, plan->queries_seen);
    return true;
}

static fd_status search_batches(void *context, fd_error *error) {
    (void)error;
    batch_plan *plan = context;
    step_search *search = plan->search;
    fd_arena *arena = &search->deferred.arena;
    const fd_run_view *run_view = &search->analysis->run_views[0];
    const fd_rank_traces *all = &run_view->traces;
    const size_t count = (all->count + plan->batch_size - 1) / plan->batch_size;
    plan->is_pending = FD_NEW(arena, bool, all->count);
    plan->queries_seen = FD_NEW(arena, size_t, all->count);
    fd_turn *turns = FD_NEW(arena, fd_turn, count);
    for (size_t i = 0, k = 0; i < all->count && k < plan->traces->count; i++) {
        if (all->items[i] == plan->traces->items[k]) {
            fd_turn *turn = &turns[i / plan->batch_size];
            *turn = (fd_turn){turn->traces, search->step, 1};
            FD_PUSH(arena, turn->traces, all->items[i]);
            plan->is_pending[i] = true;
            k++;
        }
    }
    fd_take_turns(run_view, turns, count, plan->batch_size * plan->rank_bytes, take_batch, plan);
    while (plan->is_busy) {
        plan->is_busy = false;
        for (size_t i = 0; i < count; i++) {
            take_batch(plan, i);
        }
    }
    fd_judge_deferred(search->analysis->walk);
    conclude(search);
    return FD_OK;
}

static void search_in_batches(step_search *search, const fd_rank_traces *traces,
                              size_t ranks_that_fit, size_t rank_bytes) {
    fd_walk *walk = search->analysis->walk;
    search->deferred.most_members = ranks_that_fit / COLLECTIVE_DIVISOR;
    /* A power of two keeps together the ranks of a node, which meet in narrow collectives. Beyond
     * those, a larger batch only falls out of the cache. */
    const size_t widest = fd_widest_group(traces->items[0]->process, search->deferred.most_members);
    batch_plan plan = {
        .search = search, .traces = traces, .batch_size = 1, .rank_bytes = rank_bytes};
    while (2 * plan.batch_size <= ranks_that_fit / BATCH_DIVISOR &&
           (plan.batch_size < widest || 2 * plan.batch_size * rank_bytes <= CACHED_BYTES)) {
        plan.batch_size *= 2;
    }
    walk->deferred = &search->deferred;
    const fd_status status = fd_catch_oom(search_batches, &plan, NULL);
    walk->deferred = NULL;
    fd_arena_free(&search->deferred.arena);
    if (status != FD_OK) {
        fd_throw_oom();
    }
}

void fd_search_step(fd_analysis *analysis, const fd_rank_traces *traces, int64_t step,
                    fd_state_diff *state_diff, fd_origins *origins) {
    fd_run_view *run_view = &analysis->run_views[0];
    step_search search = {analysis, step, state_diff, origins,
                          .follows_difference = origins->all.count > 0};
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
        search_in_batches(&search, traces, ranks_that_fit, largest);
    } else {
        const fd_pairs differing = compare_ranks(&search, traces, traces);
        search_loaded(&search, &differing);
    }
    fd_unpin_all(run_view);
}

void fd_search_final_state(fd_analysis *analysis, fd_state_diff *state_diff, fd_origins *origins) {
    fd_run_view *run_view = &analysis->run_views[0];
    for (size_t i = 0; i < run_view->traces.count; i++) {
        fd_rank_trace *trace = run_view->traces.items[i];
        /* Models that were trained apart end apart, which one rank shows as well as all. */
        if (!trace->partner || (i && state_diff->state_differs)) {
            continue;
        }
        step_search search = {.analysis = analysis, .state_diff = state_diff, .origins = origins};
        const fd_pairs differing = fd_compare_final_state(analysis, trace, state_diff);
        search_loaded(&search, &differing);
        fd_walk_end_step(analysis->walk);
        fd_unpin_all(run_view);
        fd_run_view_trim(run_view, &analysis->run_views[1], INT64_MAX - 1);
    }
}
