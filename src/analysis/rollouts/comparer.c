/* `firstdiff rollouts`: the sampler of one run against its trainer.
 *
 * They may be in other processes and in other steps, so there are two sweeps. The first finds the
 * sequences of all processes, and keeps nothing but their tokens. The second goes through the
 * trainer's steps, matches each sequence with one that a sampler had made by then, and loads the
 * rows of both. */
#include <inttypes.h>
#include <stdlib.h>

#include "analysis/rollouts/rollouts.h"

/* A sampled sequence that nothing has matched is sought within others for so many steps. */
enum { STEPS_OF_WAITING = 8 };

typedef struct rollout_search {
    fd_token_search search;
    fd_run_view *view;
    fd_sequences sampled; /* by time */
    fd_sequences trained; /* by step */
    fd_sequence_index index;
    fd_served_index served;
    size_t indexed;
    size_t recent[STEPS_OF_WAITING]; /* `indexed` before each of the last steps */
    size_t steps;
    FD_VECTOR(int64_t) step_times; /* by step, from the first: when a trainer began its last pass */
    fd_map checks;                 /* for one step: indices into `check_list`, from 1 */
    FD_VECTOR(fd_weight_check) check_list;
    bool has_lookup_without_tokens;
    bool predates_recording;
    bool lacks_logits;
    bool lacks_temperature;
    size_t partial;
    size_t doubtful;  /* tokens */
    size_t unsampled; /* sequences of the trainer's that a server was not seen to read */
    /* Whether the sampler ever takes new weights. */
    int64_t first_held;
    bool has_advanced;
    fd_match most_behind;
    const fd_weight *oldest;
    int64_t steps_behind;
} rollout_search;

static void *start(fd_analysis *analysis) {
    rollout_search *state = FD_NEW(&analysis->arena, rollout_search, 1);
    state->search = (fd_token_search){
        .analysis = analysis, .arena = &analysis->arena, .scratch = &analysis->scratch};
    state->first_held = INT64_MIN;
    analysis->report->has_auto_tolerance = true;
    analysis->report->tokens = FD_NEW(&analysis->report->arena, fd_token_scope, 1);
    return state;
}

static fd_step_outcome count_step(void *context, int64_t step) {
    (void)context;
    (void)step;
    return FD_STEP_DONE;
}

/* The first sweep. */

static void end_step(rollout_search *state) {
    fd_arena_free(state->search.scratch);
    state->checks = (fd_map){0};
    memset(&state->check_list, 0, sizeof state->check_list);
    fd_run_view_release(state->view, NULL);
}

static void open_processes(rollout_search *state) {
    fd_analysis *analysis = state->search.analysis;
    const fd_run *run = &analysis->runs[0];
    state->view = &analysis->run_views[1];
    *state->view = (fd_run_view){.arena = &analysis->arena, .budget = analysis->budget};
    for (size_t i = 0; i < run->processes.count; i++) {
        FD_PUSH(&analysis->arena, state->view->traces,
                fd_new_trace(state->view, run->processes.items[i]));
    }
    for (size_t i = 0; i < run->model_helpers.count; i++) {
        FD_PUSH(&analysis->arena, state->view->traces,
                fd_new_trace(state->view, run->model_helpers.items[i]));
    }
}

static int by_time(const void *left, const void *right) {
    const fd_sequence *a = *(const fd_sequence *const *)left;
    const fd_sequence *b = *(const fd_sequence *const *)right;
    const int64_t keys[2][3] = {
        {fd_first_pass(a)->time, (int64_t)fd_first_pass(a)->number, a->tokens->index},
        {fd_first_pass(b)->time, (int64_t)fd_first_pass(b)->number, b->tokens->index}};
    for (int i = 0; i < 3; i++) {
        if (keys[0][i] != keys[1][i]) {
            return keys[0][i] < keys[1][i] ? -1 : 1;
        }
    }
    return 0;
}

static int by_step(const void *left, const void *right) {
    const fd_pass *a = fd_first_pass(*(const fd_sequence *const *)left);
    const fd_pass *b = fd_first_pass(*(const fd_sequence *const *)right);
    const int64_t attempts =
        a->finder->trace->process->attempt - b->finder->trace->process->attempt;
    const int64_t order = attempts ? attempts : a->step - b->step;
    return order ? (order > 0) - (order < 0) : by_time(left, right);
}

/* A critic has gradients and no logits. With no training at all, any other pass is the trainer's.
 */
static int likeness_to_trainer(const fd_sequence *sequence) {
    const fd_pass *pass = fd_first_pass(sequence);
    return sequence->is_sampled
               ? 0
               : 1 + 2 * fd_has_gradients(pass) + (pass->has_logits || pass->scored.count);
}

static void find_sequences(rollout_search *state) {
    fd_arena *arena = state->search.arena;
    fd_sequences all = {0};
    for (size_t i = 0; i < state->view->traces.count; i++) {
        fd_rank_trace *trace = state->view->traces.items[i];
        fd_pass_finder *finder = FD_NEW(arena, fd_pass_finder, 1);
        *finder = (fd_pass_finder){.arena = arena, .trace = trace};
        /* A process that only samples has one long step, which each of the trainer's needs. */
        trace->is_pinned = trace->process->steps.count == 1;
        for (size_t k = 0; k < trace->process->steps.count; k++) {
            fd_step_graph *graph = fd_load_step(trace, trace->process->steps.items[k].number);
            if (graph) {
                fd_find_passes(finder, state->search.scratch, graph);
            }
            end_step(state);
        }
        state->has_lookup_without_tokens |= finder->has_lookup_without_tokens;
        fd_add_sequences(arena, &finder->passes, &all);
        fd_index_served(arena, &state->served, &finder->passes);
    }
    int most = 1;
    for (size_t i = 0; i < all.count; i++) {
        most = likeness_to_trainer(all.items[i]) > most ? likeness_to_trainer(all.items[i]) : most;
    }
    for (size_t i = 0; i < all.count; i++) {
        if (all.items[i]->is_sampled) {
            FD_PUSH(arena, state->sampled, all.items[i]);
        } else if (likeness_to_trainer(all.items[i]) == most) {
            FD_PUSH(arena, state->trained, all.items[i]);
        }
    }
    if (state->sampled.count && state->trained.count) {
        qsort((void *)state->sampled.items, state->sampled.count, sizeof(fd_sequence *), by_time);
        qsort((void *)state->trained.items, state->trained.count, sizeof(fd_sequence *), by_step);
    }
}

/* The second sweep. */

/* A prompt alone is no rollout: an evaluation may begin as a training text does. */
static bool is_rollout(const fd_match *match) {
    const fd_sequence *sampled = match->sides[0];
    const size_t end = match->starts[0] + match->count;
    if (match->is_partial) {
        return !sampled->is_guessed && end >= sampled->prompt + FD_FEWEST_MATCHED_TOKENS;
    }
    return end > sampled->prompt || end == sampled->count;
}

static void count_omitted(rollout_search *state, const fd_sequences *trained,
                          const fd_matches *matches) {
    for (size_t i = 0; state->served.tokens.count && i < trained->count; i++) {
        state->unsampled += !trained->items[i]->uses;
    }
    for (size_t i = 0; i < matches->count; i++) {
        for (size_t k = 0; k < matches->items[i].count; k++) {
            state->doubtful += fd_matched_token(&matches->items[i], 0, k)->is_doubtful;
        }
    }
}

static fd_matches match_step(rollout_search *state, const fd_sequences *trained) {
    fd_token_search *search = &state->search;
    const int64_t now = fd_first_pass(trained->items[trained->count - 1])->time;
    state->recent[state->steps++ % STEPS_OF_WAITING] = state->indexed;
    for (; state->indexed < state->sampled.count &&
           fd_first_pass(state->sampled.items[state->indexed])->time <= now;
         state->indexed++) {
        fd_index_sequence(search->arena, &state->index, state->sampled.items[state->indexed]);
    }
    fd_matches matches = {0};
    fd_sequences unmatched[2] = {{0}, {0}};
    for (size_t i = 0; i < trained->count; i++) {
        fd_match match = fd_match_beginning(&state->index, trained->items[i], 1);
        if (!match.count || fd_is_flat_batch(fd_first_pass(match.sides[0]))) {
            match = fd_match_served(search->arena, &state->served, trained->items[i]);
        }
        if (match.count && is_rollout(&match)) {
            state->partial += match.is_partial;
            fd_accept_match(search->scratch, match, &matches);
        }
        if (fd_count_unmatched(trained->items[i]) > 1) {
            FD_PUSH(search->scratch, unmatched[1], trained->items[i]);
        }
    }
    for (size_t i = state->recent[state->steps % STEPS_OF_WAITING];
         unmatched[1].count && i < state->indexed; i++) {
        if (!state->sampled.items[i]->uses &&
            !fd_is_flat_batch(fd_first_pass(state->sampled.items[i]))) {
            FD_PUSH(search->scratch, unmatched[0], state->sampled.items[i]);
        }
    }
    const size_t by_beginning = matches.count;
    fd_match_within(search->scratch, &unmatched[0], 0, &unmatched[1], &matches);
    fd_match_within(search->scratch, &unmatched[1], 1, &unmatched[0], &matches);
    size_t kept = by_beginning;
    for (size_t i = by_beginning; i < matches.count; i++) {
        matches.items[kept] = matches.items[i];
        kept += is_rollout(&matches.items[i]);
    }
    matches.count = kept;
    count_omitted(state, trained, &matches);
    return matches;
}

static fd_weight_check check_weights(rollout_search *state, const fd_match *match,
                                     const fd_pass *sampler) {
    fd_token_search *search = &state->search;
    const fd_pass *trainer = fd_first_pass(match->sides[1]);
    const uint64_t key = fd_mix((uintptr_t)sampler->weights, (uintptr_t)trainer->weights);
    if (!fd_map_get(&state->checks, key)) {
        const fd_weight_check check = fd_check_weights(search, match->layers, sampler, trainer);
        FD_PUSH(search->scratch, state->check_list, check);
        fd_map_put(search->scratch, &state->checks, key, state->check_list.count);
    }
    return state->check_list.items[fd_map_get(&state->checks, key) - 1];
}

/* Tokens may wait for several steps of the trainer's, and that is no fault of the sampler's. */
static void note_sampler_lag(rollout_search *state, const fd_match *match, const fd_pass *sampler,
                             const fd_weight_check *check) {
    int64_t later_steps = 0;
    for (size_t i = state->step_times.count;
         i > 0 && state->step_times.items[i - 1] >= sampler->time; i--) {
        later_steps++;
    }
    const int64_t behind = state->search.step + 1 - later_steps - check->held_until;
    state->first_held = state->first_held == INT64_MIN ? check->held_until : state->first_held;
    state->has_advanced |= check->held_until > state->first_held || check->is_faulty;
    if (behind > state->steps_behind && check->oldest) {
        state->steps_behind = behind;
        state->most_behind = *match;
        state->oldest = check->oldest;
    }
}

/* Weights may rightly change in the middle of one sequence. But a cache that several later passes
 * start from is kept on purpose, and must be dropped when they do. */
static void check_kept_cache(rollout_search *state, fd_match *match, const fd_pass *const passes[2],
                             const int64_t held[2]) {
    const fd_sequence *sampled = match->sides[0];
    const bool is_kept =
        passes[0]->continuations > 1 ||
        (sampled->is_served && passes[1] == sampled->tokens[sampled->prompt - 1].pass);
    if (held[0] < held[1] && is_kept && !match->is_explained) {
        const fd_node *const nodes[] = {fd_node_in(passes[1], passes[1]->first), NULL};
        fd_report *report = state->search.analysis->report;
        fd_finding *finding =
            fd_add_token_finding(&state->search, FD_TOKEN_OLD_CACHE, 0, nodes,
                                 &(fd_token_details){.steps = {held[0], held[1]}});
        const fd_node *filler = fd_node_in(passes[0], passes[0]->first);
        if (finding && filler) {
            fd_add_related(report, finding, (fd_remark){.type = FD_LABEL_CACHE_WRITE}, filler);
        }
        match->is_explained = true;
    }
}

static void date_weights(rollout_search *state, fd_match *match) {
    fd_token_scope *scope = state->search.analysis->report->tokens;
    const fd_sequence *sampled = match->sides[0];
    const fd_pass *passes[2] = {NULL, NULL};
    int64_t held[2] = {0, 0};
    for (size_t i = 0; i < match->starts[0] + match->count; i++) {
        if (sampled->tokens[i].is_doubtful) {
            continue;
        }
        passes[0] = passes[1];
        passes[1] = sampled->tokens[i].pass;
        if (passes[0] && passes[0]->weights == passes[1]->weights) {
            continue;
        }
        const fd_weight_check check = check_weights(state, match, passes[1]);
        held[0] = held[1];
        held[1] = check.held_until;
        match->weight_error = fmax(match->weight_error, check.error);
        match->lag =
            state->search.step - held[1] > match->lag ? state->search.step - held[1] : match->lag;
        match->is_explained |= check.is_faulty;
        state->predates_recording |= check.predates_recording;
        note_sampler_lag(state, match, passes[1], &check);
        if (passes[0]) {
            check_kept_cache(state, match, passes, held);
        }
    }
    if (match->is_explained) {
        match->weight_error = 0;
    } else if (match->lag) {
        scope->lagging++;
        scope->largest_lag = match->lag > scope->largest_lag ? match->lag : scope->largest_lag;
    }
}

static void explain(fd_token_comparison *comparison, void *context) {
    (void)context;
    fd_summarize_comparison(comparison);
    if (!comparison->kind || comparison->is_explained) {
        fd_explain_without_values(comparison);
    } else if (comparison->origin != FD_NO_LAYER) {
        fd_explain_origin(comparison, false);
    } else {
        fd_find_small_arguments(comparison);
        fd_list_rounding_sources(comparison);
    }
}

static void compare_step(rollout_search *state, const fd_sequences *trained) {
    fd_token_search *search = &state->search;
    search->step = fd_first_pass(trained->items[0])->step;
    FD_PUSH(search->arena, state->step_times,
            fd_first_pass(trained->items[trained->count - 1])->time);
    for (size_t i = 0; i < trained->count; i++) {
        if (!i || fd_first_pass(trained->items[i])->weights !=
                      fd_first_pass(trained->items[i - 1])->weights) {
            fd_note_trainer_weights(search, fd_first_pass(trained->items[i]));
        }
    }
    const fd_matches matches = match_step(state, trained);
    bool has_other_temperature = false;
    for (fd_match *match = matches.items; match && match < matches.items + matches.count; match++) {
        match->layers = fd_pair_layers(search, match);
        if (match->layers) {
            const fd_pass *const passes[] = {fd_fullest_pass(match, 0), fd_fullest_pass(match, 1)};
            state->lacks_logits |= !passes[0]->has_logits || !passes[1]->has_logits;
            state->lacks_temperature |= passes[0]->drawn.count && !passes[1]->scored.count;
            date_weights(state, match);
            has_other_temperature = has_other_temperature || fd_check_temperature(search, match);
        }
    }
    fd_compare_matches(search, &matches, explain, NULL);
    end_step(state);
}

static void note_unchanged_weights(rollout_search *state) {
    if (state->has_advanced || state->steps_behind < FD_SUSPICIOUS_LAG) {
        return;
    }
    const fd_pass *sampler = fd_first_pass(state->most_behind.sides[0]);
    state->search.step = fd_first_pass(state->most_behind.sides[1])->step;
    fd_finding *finding = fd_add_token_finding(
        &state->search, FD_TOKEN_UNCHANGED_WEIGHTS, 0,
        (const fd_node *const[]){fd_node_in(sampler, state->oldest->read), NULL},
        &(fd_token_details){.steps = {state->first_held, state->first_held + state->steps_behind}});
    if (finding) {
        finding->kind = FD_KIND_UNDECIDED;
        finding->confidence = FD_MEDIUM;
    }
}

static const char *reason_for_no_rollouts(const rollout_search *state) {
    if (!state->sampled.count && !state->trained.count) {
        return state->has_lookup_without_tokens
                   ? "The trace has no tokens. On a GPU, record with --gpu-tokens. There are none "
                     "either if FIRSTDIFF_TOKENS is 0, or from an earlier firstdiff."
                   : "No module was seen to look up tokens in an "
                     "embedding. Record the job in full, "
                     "and without torch.compile.";
    }
    if (!state->sampled.count) {
        return "No sampler was seen: no pass without gradients reads a cache or has a token drawn "
               "from its logits. If it runs in a server, start that under `firstdiff record` too.";
    }
    return state->trained.count
               ? "No tokens that the sampler made went through the trainer. Record a step that "
                 "trains on them, and check that they are not tokenized anew."
               : "No trainer was seen: the sampled tokens go through no other pass of a model.";
}

static void note_limits(const rollout_search *state) {
    fd_report *report = state->search.analysis->report;
    const fd_token_scope *scope = report->tokens;
    bool has_other_keys = false;
    for (size_t i = 1; i < state->view->traces.count; i++) {
        has_other_keys |=
            fd_have_other_token_keys(state->view->traces.items[0], state->view->traces.items[i]);
    }
    if (has_other_keys) {
        fd_add_message(
            report, &report->lacking,
            "The run's processes hashed their tokens under different keys. " FD_SHARE_TOKEN_KEY);
    } else if (!scope->tokens) {
        fd_add_message(report, &report->lacking, "%s", reason_for_no_rollouts(state));
    } else if (scope->unjudged == scope->tokens) {
        fd_add_message(
            report, &report->lacking,
            "No token's values could be judged: the sampler's weights lag too far, or "
            "its model has too few modules in common with the trainer's. Record the job from "
            "its first step.");
    }
    if (state->lacks_logits) {
        fd_add_message(report, &report->warnings,
                       "On one side no module returns the logits, as with a fused loss. So the "
                       "head's weight and its output were not compared.");
    }
    if (state->lacks_temperature) {
        fd_add_message(report, &report->warnings,
                       "No softmax was seen between the trainer's logits and a loss, so the "
                       "temperatures were not compared.");
    }
    if (state->predates_recording) {
        fd_add_message(
            report, &report->warnings,
            "Some of the sampler's weights are of no recorded step, and were taken to be "
            "from before the recording.");
    }
    if (state->unsampled && scope->tokens) {
        fd_add_message(report, &report->warnings,
                       "%zu of the trainer's sequences were not found among the server's tokens at "
                       "the same positions, and were not compared.",
                       state->unsampled);
    }
    if (state->doubtful) {
        fd_add_message(report, &report->warnings,
                       "%zu tokens were not compared, since several of the server's requests have "
                       "each at the same position.",
                       state->doubtful);
    }
    if (state->partial) {
        fd_add_message(report, &report->warnings,
                       "In %zu sequences the trainer goes on with other tokens than the sampler "
                       "did, as when text is tokenized anew. Only their beginnings were compared.",
                       state->partial);
    }
    for (size_t i = 0; i < state->view->damage.count; i++) {
        fd_add_message(report, &report->lacking, "The run: %s.", state->view->damage.items[i]);
    }
}

static void conclude(void *context) {
    rollout_search *state = context;
    open_processes(state);
    find_sequences(state);
    fd_sequence **trained = state->trained.items;
    for (size_t start = 0, end = 0; state->sampled.count && start < state->trained.count;
         start = end) {
        while (end < state->trained.count &&
               fd_first_pass(trained[end])->step == fd_first_pass(trained[start])->step) {
            end++;
        }
        compare_step(state, &(fd_sequences){trained + start, end - start, end - start});
    }
    note_unchanged_weights(state);
    note_limits(state);
    fd_sort_findings(state->search.analysis->report);
}

const fd_comparer fd_rollout_comparer = {
    .pairing = FD_ONE_RUN, .start = start, .step = count_step, .conclude = conclude};
