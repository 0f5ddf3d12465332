/* Lines up the tokens of one step of two runs.
 *
 * Where the runs train, the judge of rounding has the last word, since it knows what earlier steps
 * explain. It gets each module's error by token, and a finding is made here only if the tokens show
 * its cause. Where they do not train, the tokens are the results, and are judged here. */
#include "analysis/rollouts/by_token.h"

#include "analysis/rollouts/rollouts.h"
#include "base/occurrence.h"

typedef struct output_error {
    double tokens;
    double squares;
    double gain;
} output_error;

typedef struct token_diff {
    fd_token_search search;
    const fd_map *unused;
    bool trains;
    bool is_split;  /* the runs have the same rows, in other batches */
    bool lacks_key; /* they have other batches, whose tokens cannot be recognised */
    fd_sequences sequences[2];
    fd_matches matches;
    size_t unmatched[2];
    fd_map outputs; /* by output_key; indices into `errors`, from 1 */
    FD_VECTOR(output_error) errors;
    bool has_judged;
    double error; /* the largest of any last layer */
} token_diff;

typedef struct batching {
    uint64_t key; /* ranks that read the same tokens count once */
    uint64_t shapes;
    fd_map seen;
} batching;

/* A quick look, so that runs with the same batches cost nothing more. */
static batching batching_of(token_diff *diff, const fd_run_view *view, int64_t step) {
    batching found = {0};
    for (size_t i = 0; i < view->traces.count; i++) {
        const fd_step_graph *graph = fd_load_step(view->traces.items[i], step);
        uint64_t of_rank = 0;
        uint64_t of_pass = 0;
        for (size_t k = 0; graph && k < graph->step.op_count; k++) {
            const fd_rows rows = fd_rows_of(graph->nodes[k].op);
            if (rows.kind == FD_TOKENS) {
                of_pass = rows.columns;
                found.shapes += fd_mix(rows.columns, rows.count);
                for (size_t at = 0; at < rows.count; at++) {
                    of_pass = fd_mix(of_pass, rows.tokens[at].hash);
                }
            } else if (rows.kind && fd_kind_of(&graph->nodes[k]) == FD_MARK &&
                       !fd_map_get(diff->unused, (uintptr_t)&graph->nodes[k])) {
                of_rank += of_pass;
                of_pass = 0;
            }
        }
        found.key += fd_map_put(diff->search.scratch, &found.seen, of_rank, 1) ? 0 : of_rank;
    }
    return found;
}

static void find_sequences(token_diff *diff, int side) {
    fd_arena *arena = diff->search.scratch;
    const fd_run_view *view = &diff->search.analysis->run_views[side];
    fd_sequences all = {0};
    for (size_t i = 0; i < view->traces.count; i++) {
        fd_step_graph *graph = fd_load_step(view->traces.items[i], diff->search.step);
        fd_pass_finder *finder = FD_NEW(arena, fd_pass_finder, 1);
        *finder = (fd_pass_finder){.arena = arena, .trace = view->traces.items[i]};
        if (graph) {
            fd_find_passes(finder, arena, graph);
        }
        fd_add_sequences(arena, &finder->passes, &all);
    }
    for (size_t i = 0; i < all.count; i++) {
        const fd_pass *pass = fd_first_pass(all.items[i]);
        if (!fd_map_get(diff->unused, (uintptr_t)fd_node_in(pass, pass->first_output))) {
            FD_PUSH(arena, diff->sequences[side], all.items[i]);
        }
    }
}

static void match_beginnings(token_diff *diff, int side) {
    fd_arena *arena = diff->search.scratch;
    fd_sequence_index index = {0};
    /* The index gives the latest first, and equal sequences are to be paired in their order. */
    for (size_t i = diff->sequences[!side].count; i-- > 0;) {
        fd_index_sequence(arena, &index, diff->sequences[!side].items[i]);
    }
    for (size_t i = 0; i < diff->sequences[side].count; i++) {
        fd_sequence *sequence = diff->sequences[side].items[i];
        const fd_match match = fd_count_unmatched(sequence)
                                   ? fd_match_beginning(&index, sequence, side)
                                   : (fd_match){.count = 0};
        if (match.count && !match.is_partial &&
            !fd_matched_token(&match, side, match.count - 1)->is_matched) {
            fd_accept_match(arena, match, &diff->matches);
        }
    }
}

static bool has_same_rows(const fd_match *match) {
    const fd_sequence *a = match->sides[0];
    const fd_sequence *b = match->sides[1];
    return a->prompt == a->count && b->prompt == b->count && a->count == b->count &&
           a->hidden == b->hidden && a->preceded == b->preceded && a->uses == 1 && b->uses == 1 &&
           fd_first_pass(a)->tokens.columns == fd_first_pass(b)->tokens.columns;
}

/* Training needs the same tokens in both runs. Otherwise one may have more, as a batch has more
 * than one of its rows. */
static bool line_up(token_diff *diff) {
    const fd_run_view *views = diff->search.analysis->run_views;
    const batching found[] = {batching_of(diff, &views[0], diff->search.step),
                              batching_of(diff, &views[1], diff->search.step)};
    if (!found[0].key || !found[1].key || found[0].key == found[1].key) {
        return false;
    }
    if (fd_have_other_token_keys(views[0].traces.items[0], views[1].traces.items[0])) {
        diff->lacks_key = found[0].shapes != found[1].shapes;
        return false;
    }
    find_sequences(diff, 0);
    find_sequences(diff, 1);
    match_beginnings(diff, 1);
    match_beginnings(diff, 0);
    for (int side = 0; side < 2; side++) {
        fd_match_within(diff->search.scratch, &diff->sequences[side], side, &diff->sequences[!side],
                        &diff->matches);
    }
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < diff->sequences[side].count; i++) {
            diff->unmatched[side] += fd_count_unmatched(diff->sequences[side].items[i]);
        }
    }
    diff->is_split = diff->trains;
    for (size_t i = 0; i < diff->matches.count; i++) {
        diff->is_split &= has_same_rows(&diff->matches.items[i]) ||
                          views[0].traces.count + views[1].traces.count > 2;
    }
    return diff->matches.count && (diff->trains ? !diff->unmatched[0] && !diff->unmatched[1]
                                                : !diff->unmatched[0] || !diff->unmatched[1]);
}

static void compare_weights(token_diff *diff) {
    const fd_weights *known[2] = {NULL, NULL};
    fd_weight_check check = {0};
    for (size_t i = 0; i < diff->matches.count; i++) {
        fd_match *match = &diff->matches.items[i];
        const fd_pass *const passes[] = {fd_first_pass(match->sides[0]),
                                         fd_first_pass(match->sides[1])};
        match->layers = fd_pair_layers(&diff->search, match);
        if (match->layers && (known[0] != passes[0]->weights || known[1] != passes[1]->weights)) {
            check = fd_compare_weights(&diff->search, match->layers, passes,
                                       !diff->trains &&
                                           !(diff->search.analysis->options->tolerance > 0));
            known[0] = passes[0]->weights;
            known[1] = passes[1]->weights;
        }
        match->weight_error = diff->trains ? check.error : 0;
        match->is_explained = check.is_faulty;
    }
}

static bool scores_at(const fd_sequences *sequences, const fd_temperature *temperature) {
    for (size_t i = 0; i < sequences->count; i++) {
        const fd_temperatures *scored = &fd_first_pass(sequences->items[i])->scored;
        for (size_t k = 0; k < scored->count; k++) {
            if (!fd_is_other_temperature(&scored->items[k], temperature)) {
                return true;
            }
        }
    }
    return false;
}

/* A loss may take log-probabilities from several passes, and the runs need not take them from the
 * same. So a temperature is wrong only if the other run has it in none. */
static void compare_temperatures(token_diff *diff) {
    const fd_pass *passes[2] = {NULL, NULL};
    double cleared = NAN;
    for (int round = 0; round < 2; round++) {
        for (int side = 0; side < 2; side++) {
            for (size_t i = 0; i < diff->sequences[side].count; i++) {
                const fd_pass *pass = fd_first_pass(diff->sequences[side].items[i]);
                if (!pass->scored.count || (round && pass->scored.items->factor == cleared)) {
                    continue;
                }
                passes[side] = pass;
                cleared = round ? pass->scored.items->factor : NAN;
                if (round && passes[!side] &&
                    !scores_at(&diff->sequences[!side], pass->scored.items) &&
                    fd_check_scored_temperature(&diff->search, passes)) {
                    return;
                }
            }
        }
    }
}

/* Call 0 stands for all of the module's calls. */
static uint64_t output_key(const fd_site *site, uint64_t call) {
    return fd_mix(fd_mix(fd_hash_string(site->module), site->name_hash), call);
}

static void add_error(token_diff *diff, uint64_t key, const fd_layer_error *found) {
    if (!fd_map_get(&diff->outputs, key)) {
        FD_PUSH(diff->search.scratch, diff->errors, (output_error){0, 0, 0});
        fd_map_put(diff->search.scratch, &diff->outputs, key, diff->errors.count);
    }
    output_error *total = &diff->errors.items[fd_map_get(&diff->outputs, key) - 1];
    total->tokens += (double)found->tokens;
    total->squares += (double)found->tokens * found->rms * found->rms;
    total->gain += (double)found->tokens * found->gain;
}

static void keep_errors(token_diff *diff, const fd_token_comparison *comparison) {
    fd_map calls = {0};
    for (size_t i = 0; i < comparison->layers->list.count; i++) {
        const fd_layer *layer = &comparison->layers->list.items[i];
        const fd_layer_error *found = &comparison->errors[i];
        if (layer->is_choice) {
            continue;
        }
        const uint64_t key = output_key(layer->sites[0], 0);
        const uint64_t call = fd_count_occurrence(diff->search.scratch, &calls, key) + 1;
        if (!layer->is_positional && found->tokens && !found->is_harmless) {
            add_error(diff, key, found);
            add_error(diff, output_key(layer->sites[0], call), found);
        }
    }
}

/* A tolerance that is a number is for the outputs, and the origin is only where to look. */
static void apply_tolerance(fd_token_comparison *comparison, double tolerance) {
    const bool passes = comparison->errors[comparison->last].rms <= tolerance;
    comparison->kind = passes ? FD_KIND_ROUNDING : FD_KIND_FAULT;
    for (size_t i = 0; !passes && comparison->origin == FD_NO_LAYER; i++) {
        const bool exceeds =
            comparison->errors[i].rms > tolerance && !comparison->errors[i].is_harmless;
        comparison->origin = exceeds || i == comparison->last ? i : FD_NO_LAYER;
    }
    comparison->origin = passes ? FD_NO_LAYER : comparison->origin;
}

static void visit(fd_token_comparison *comparison, void *context) {
    token_diff *diff = context;
    const double tolerance = diff->search.analysis->options->tolerance;
    if (!diff->trains && comparison->kind && tolerance > 0) {
        apply_tolerance(comparison, tolerance);
    }
    fd_summarize_comparison(comparison);
    keep_errors(diff, comparison);
    if (comparison->kind && !diff->trains) {
        diff->error = fmax(
            diff->error, fmax(comparison->errors[comparison->last].rms, tolerance / FD_JUMP_LIMIT));
    }
    diff->has_judged |= comparison->kind != FD_KIND_UNSET;
    if (comparison->is_explained || diff->is_split) {
        return;
    }
    if (comparison->origin != FD_NO_LAYER && (!diff->trains || comparison->kind == FD_KIND_FAULT)) {
        fd_explain_origin(comparison, diff->trains);
    } else if (!diff->trains && comparison->kind && !(tolerance > 0)) {
        fd_find_small_arguments(comparison);
        fd_list_rounding_sources(comparison);
    }
}

static bool has_rows(const fd_boundary *boundary) {
    bool has = false;
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < boundary->pieces[side].count; i++) {
            has |= boundary->pieces[side].items[i].mark->op->extras->row_bytes > 0;
        }
    }
    return has;
}

static const output_error *error_of(const token_diff *diff, const fd_boundary *boundary) {
    const uint64_t index =
        boundary->assembled[0].count && boundary->assembled[1].count
            ? fd_map_get(&diff->outputs,
                         output_key(fd_first_mark(boundary, 0)->op->site, boundary->call))
            : 0;
    return index && boundary->role == FD_MODULE_OUTPUT ? &diff->errors.items[index - 1] : NULL;
}

/* Returns whether the boundary stays. */
static bool measure_by_token(const token_diff *diff, fd_boundary *boundary) {
    const output_error *found = diff->trains ? error_of(diff, boundary) : NULL;
    if (found && (!diff->is_split || boundary->method == FD_BY_MAGNITUDE)) {
        boundary->method = FD_BY_SKETCH;
        boundary->error = sqrt(found->squares / found->tokens);
        if (!diff->is_split) {
            boundary->rms[1] = boundary->rms[0] * (1 + found->gain / found->tokens);
        }
    }
    if (found || diff->is_split) {
        return true;
    }
    /* A loss or a pooled output is a result that has no rows. A cache has more dimensions. */
    const fd_layout *layout = boundary->pieces[!boundary->pieces[0].count].items->access->layout;
    const bool is_result = boundary->is_model_output && !has_rows(boundary) && layout->ndim <= 2;
    boundary->method = diff->trains ? boundary->method : FD_UNCOMPARED;
    return is_result;
}

static token_diff start_diff(fd_analysis *analysis, int64_t step, const fd_map *unused,
                             bool trains) {
    return (token_diff){.search = {.analysis = analysis,
                                   .arena = &analysis->scratch,
                                   .scratch = &analysis->scratch,
                                   .step = step},
                        .unused = unused,
                        .trains = trains};
}

fd_token_step fd_compare_by_token(fd_layout_comparison *comparison, int64_t step,
                                  fd_boundaries *all) {
    fd_analysis *analysis = comparison->analysis;
    fd_report *report = analysis->report;
    token_diff diff = start_diff(analysis, step, &comparison->unused, comparison->has_loss);
    if (!line_up(&diff)) {
        if (diff.lacks_key) {
            fd_add_message(report, diff.trains ? &report->warnings : &report->lacking,
                           "The runs batch their tokens otherwise, and hashed them under different "
                           "keys, so they were not compared by token. " FD_SHARE_TOKEN_KEY);
        }
        return (fd_token_step){0};
    }
    const size_t earlier = report->findings.count;
    compare_weights(&diff);
    fd_compare_matches(&diff.search, &diff.matches, visit, &diff);
    if (!diff.errors.count) {
        return (fd_token_step){0};
    }
    if (diff.trains && !diff.is_split && report->findings.count == earlier) {
        compare_temperatures(&diff);
    }
    size_t kept = 0;
    for (size_t i = 0; i < all->count; i++) {
        all->items[kept] = all->items[i];
        kept += !fd_is_forward(all->items[i]) || measure_by_token(&diff, all->items[i]);
    }
    all->count = kept;
    const int larger = diff.unmatched[1] > 0;
    if (diff.unmatched[larger]) {
        fd_add_message(
            report, &report->warnings,
            "Run %s also reads tokens that the other does not, and those are not compared.",
            fd_run_name(larger));
    }
    fd_token_step done = {.is_rebatched = !diff.is_split,
                          .has_compared = !diff.trains && diff.has_judged,
                          .error = diff.error};
    for (size_t i = earlier; i < report->findings.count; i++) {
        done.has_fault |= report->findings.items[i].kind == FD_KIND_FAULT;
    }
    /* The op walk's findings in such a step are about the batches. */
    const fd_report *by_ops = analysis->by_ops;
    const bool is_first =
        by_ops && (!by_ops->findings.count || (by_ops->findings.items->step >= step &&
                                               by_ops->findings.items->cause >= FD_CAUSE_RANDOM));
    if (is_first &&
        (done.has_fault || (done.has_compared && analysis->options->has_auto_tolerance))) {
        analysis->by_ops = NULL;
    }
    report->has_auto_tolerance &= !(analysis->options->tolerance > 0);
    return done;
}

bool fd_only_tokens_compare(fd_analysis *analysis) {
    for (int side = 0; side < 2; side++) {
        const fd_run *run = &analysis->runs[side];
        if (run->processes.count != 1 || (run->processes.items[0]->roles & 1U << FD_LOSS)) {
            return false;
        }
        fd_open_attempt(analysis, side, 0);
    }
    token_diff diff = start_diff(analysis, 0, &(fd_map){0}, false);
    return line_up(&diff);
}
