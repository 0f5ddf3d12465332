/* Adds a comparison to the report's figures, and keeps one sequence of it for the page.
 *
 * The log-probabilities themselves are not recorded. A softmax ignores what is added to all logits,
 * so what is left of their difference, for one logit, estimates the gap. */
#include "analysis/rollouts/rollouts.h"

enum { MOST_CELLS = 160, MOST_LAYERS = 96 };

typedef struct logits {
    size_t layer;
    double width;
    double signs[FD_ROW_LANES]; /* the lanes of a row of ones */
} logits;

static logits find_logits(const fd_token_comparison *comparison) {
    const uint32_t width = comparison->pairs.items->sides[1]->pass->tokens.width;
    logits found = {.layer = FD_NO_LAYER, .width = width};
    for (size_t layer = 1; layer <= comparison->last; layer++) {
        const fd_layer *named = &comparison->layers->list.items[layer];
        found.layer = named->width == width && !named->is_choice ? layer : found.layer;
    }
    for (uint32_t i = 0; found.layer != FD_NO_LAYER && i < width && i < FD_LARGEST_VOCABULARY;
         i++) {
        found.signs[i % FD_ROW_LANES] +=
            fd_sign_in_block(i % FD_ROW_BLOCK) * fd_sign_of_block(i / FD_ROW_BLOCK);
    }
    return found;
}

static double gap_of(const logits *of, const fd_token_pair *pair) {
    const fd_row *a = of->layer == FD_NO_LAYER ? NULL : fd_row_at(pair->sides[0], of->layer);
    const fd_row *b = a ? fd_row_at(pair->sides[1], of->layer) : NULL;
    if (!b) {
        return NAN;
    }
    const double shift = ((double)a->sum - b->sum) / of->width;
    double squares = 0;
    for (int lane = 0; lane < FD_ROW_LANES; lane++) {
        squares += pow((double)a->lanes[lane] - b->lanes[lane] - shift * of->signs[lane], 2);
    }
    const fd_temperatures *scored = &pair->sides[1]->pass->scored;
    const double factor = scored->count ? fabs(scored->items->factor) : 1;
    return sqrt(squares / of->width) * (isfinite(factor) ? factor : 1);
}

/* The pairs of the match that has the worst token at this layer. */
static const fd_token_pair *worst_match(const fd_token_comparison *comparison, size_t layer,
                                        size_t *count) {
    const fd_token_pair *pairs = comparison->pairs.items;
    size_t worst = 0;
    double largest = 0;
    for (size_t i = 0; i < comparison->pairs.count; i++) {
        const double error = fd_token_error(comparison, &pairs[i], layer);
        worst = error > largest ? i : worst;
        largest = fmax(largest, error);
    }
    while (worst && pairs[worst - 1].match == pairs[worst].match) {
        worst--;
    }
    for (*count = 1; worst + *count < comparison->pairs.count &&
                     pairs[worst + *count].match == pairs[worst].match;) {
        ++*count;
    }
    return &pairs[worst];
}

static void draw_map(const fd_token_comparison *comparison, const logits *of, fd_token_map *map) {
    fd_report *report = comparison->search->analysis->report;
    const bool has_origin = comparison->origin != FD_NO_LAYER;
    const size_t focus = has_origin ? comparison->origin : comparison->last;
    size_t count = 0;
    const fd_token_pair *pairs = worst_match(comparison, focus, &count);
    const fd_match *match = pairs->match;
    *map = (fd_token_map){.step = comparison->search->step,
                          .row = match->sides[1]->row,
                          .tokens = match->count,
                          .prompt = match->count,
                          .tokens_in_cell = (match->count - 1) / MOST_CELLS + 1,
                          .shows_fault = has_origin};
    for (int side = 0; side < 2; side++) {
        const size_t prompt = match->sides[side]->prompt;
        const size_t own = prompt > match->starts[side] ? prompt - match->starts[side] : 0;
        map->prompt = own < map->prompt ? own : map->prompt;
    }
    map->cells = (match->count - 1) / map->tokens_in_cell + 1;
    const size_t stride = comparison->last / MOST_LAYERS + 1;
    map->errors = FD_NEW(&report->arena, double, (MOST_LAYERS + 4) * map->cells);
    map->gaps = map->errors + (MOST_LAYERS + 3) * map->cells;
    for (size_t i = 0; i < (MOST_LAYERS + 4) * map->cells; i++) {
        map->errors[i] = NAN;
    }
    for (size_t layer = 0; layer <= comparison->last; layer++) {
        const fd_layer *named = &comparison->layers->list.items[layer];
        const bool is_wanted = layer % stride == 0 || layer == comparison->last || layer == focus ||
                               layer + 1 == focus;
        if (!is_wanted || named->is_choice || !comparison->errors[layer].tokens) {
            continue;
        }
        double *errors = map->errors + map->layers.count * map->cells;
        FD_PUSH(&report->arena, map->layers,
                fd_report_format(report, "%s", named->sites[1]->module));
        for (size_t i = 0; i < count; i++) {
            const size_t cell = pairs[i].offset / map->tokens_in_cell;
            errors[cell] = fmax(errors[cell], fd_token_error(comparison, &pairs[i], layer));
            map->gaps[cell] = fmax(map->gaps[cell], gap_of(of, &pairs[i]));
        }
    }
}

void fd_summarize_comparison(const fd_token_comparison *comparison) {
    fd_analysis *analysis = comparison->search->analysis;
    fd_report *report = analysis->report;
    fd_token_scope *scope = report->tokens =
        report->tokens ? report->tokens : FD_NEW(&report->arena, fd_token_scope, 1);
    scope->sequences += comparison->sequences;
    scope->tokens += comparison->pairs.count;
    if (comparison->last == FD_NO_LAYER) {
        scope->unjudged += comparison->pairs.count;
        return;
    }
    const logits of = find_logits(comparison);
    for (size_t i = 0; i < comparison->pairs.count; i++) {
        const fd_token_pair *pair = &comparison->pairs.items[i];
        const double gap = gap_of(&of, pair);
        scope->unjudged +=
            !comparison->is_explained && (!comparison->kind || pair->flipped_at != FD_NO_LAYER);
        if (isfinite(gap)) {
            scope->gap_count++;
            scope->gap_sum += gap;
            scope->largest_gap = fmax(scope->largest_gap, gap);
        }
    }
    scope->layers = comparison->layers->list.count > scope->layers ? comparison->layers->list.count
                                                                   : scope->layers;
    if (comparison->kind) {
        report->largest_error =
            fmax(report->largest_error, comparison->errors[comparison->last].rms);
    }
    if (analysis->options->wants_page && !scope->map.shows_fault &&
        (!scope->map.cells || comparison->origin != FD_NO_LAYER)) {
        draw_map(comparison, &of, &scope->map);
    }
}
