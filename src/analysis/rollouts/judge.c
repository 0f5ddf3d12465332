/* Measures each token at each layer, and tests the layers in order as rounding/judge.c tests whole
 * tensors: an error may not jump above those before it, nor move the norms in one direction.
 *
 * A fault may touch only a few tokens, so the worst token is tested beside their root mean square.
 * A token that goes to another expert is rightly far apart from there on, and so are those that
 * attend to it. They are left out of the later layers. */
#include "analysis/rollouts/rollouts.h"

static bool is_finite(const fd_row *row) { return isfinite(row->norm); }

static double relative_error(const fd_row *a, const fd_row *b, double least_norm) {
    if (!is_finite(a) || !is_finite(b)) {
        return is_finite(a) == is_finite(b) ? NAN : INFINITY;
    }
    const double distance = fd_row_distance(a, b);
    return distance == 0 ? 0 : distance / fmax(least_norm, fmaxf(a->norm, b->norm));
}

double fd_token_error(const fd_token_comparison *comparison, const fd_token_pair *pair,
                      size_t layer) {
    const fd_row *a = fd_row_at(pair->sides[0], layer);
    const fd_row *b = fd_row_at(pair->sides[1], layer);
    return a && b ? relative_error(a, b, comparison->errors[layer].least_norm) : NAN;
}

/* A small row may be a sum that cancels. The geometric mean ignores the few huge rows that language
 * models have. */
static double least_norm_of(const fd_token_comparison *comparison, size_t layer) {
    const size_t stride = comparison->pairs.count / FD_TOKENS_OF_TYPICAL_NORM + 1;
    double logs = 0;
    double count = 0;
    for (size_t i = 0; i < comparison->pairs.count; i += stride) {
        const fd_row *row = fd_row_at(comparison->pairs.items[i].sides[1], layer);
        if (row && is_finite(row) && row->norm > 0) {
            logs += logf(row->norm);
            count++;
        }
    }
    return count > 0 ? exp(logs / count) : 0;
}

static void measure_rows(fd_token_comparison *comparison, size_t layer) {
    fd_layer_error *found = &comparison->errors[layer];
    const bool is_positional = comparison->layers->list.items[layer].is_positional;
    found->least_norm = least_norm_of(comparison, layer);
    double squares = 0;
    for (size_t i = 0; i < comparison->pairs.count; i++) {
        fd_token_pair *pair = &comparison->pairs.items[i];
        const fd_row *a = fd_row_at(pair->sides[0], layer);
        const fd_row *b = fd_row_at(pair->sides[1], layer);
        if (!a || !b || pair->flipped_at <= layer) {
            continue;
        }
        const double error = relative_error(a, b, found->least_norm);
        if (isnan(error)) {
            continue;
        }
        if (error > 0 && pair->differs_at == FD_NO_LAYER && !is_positional) {
            pair->differs_at = layer;
        }
        found->tokens++;
        squares += error * error;
        found->worst = fmax(found->worst, error);
        if (error > 0 && isfinite(error)) {
            found->gain +=
                ((double)b->norm - a->norm) / fmax(found->least_norm, fmaxf(a->norm, b->norm));
        }
    }
    found->rms = found->tokens ? sqrt(squares / (double)found->tokens) : 0;
    found->gain = found->tokens ? found->gain / (double)found->tokens : 0;
}

static void measure_choices(fd_token_comparison *comparison, size_t layer) {
    fd_layer_error *found = &comparison->errors[layer];
    const fd_match *flipped = NULL;
    for (size_t i = 0; i < comparison->pairs.count; i++) {
        fd_token_pair *pair = &comparison->pairs.items[i];
        const fd_choice *a = fd_choice_at(pair->sides[0], layer);
        const fd_choice *b = fd_choice_at(pair->sides[1], layer);
        if (pair->flipped_at < layer) {
            continue;
        }
        found->tokens += a && b;
        if (a && b && a->hash != b->hash) {
            found->flips++;
            flipped = pair->match;
        }
        pair->flipped_at = pair->match == flipped ? layer : pair->flipped_at;
    }
}

typedef struct noise_level {
    double rms;
    double worst;
    double gain;
} noise_level;

static void score_rows(const fd_token_comparison *comparison, size_t layer,
                       const noise_level *level) {
    fd_layer_error *found = &comparison->errors[layer];
    found->token_limit = FD_JUMP_LIMIT * fmax(level->worst, FD_TOKEN_SPREAD * level->rms);
    found->score = found->worst / found->token_limit;
    if (found->tokens < FD_FEWEST_TOKENS_OF_MEAN) {
        return;
    }
    found->score = fmax(found->score, found->rms / (FD_JUMP_LIMIT * level->rms));
    const double rest = sqrt(fmax(found->rms * found->rms - found->gain * found->gain,
                                  pow(fmin(found->rms, level->rms) / 2, 2)));
    const double undirected =
        rest * rest + rest / sqrt(fmin((double)found->tokens, FD_MOST_INDEPENDENT_TOKENS));
    const double limit = fmax(fmax(FD_GAIN_LIMIT * undirected, FD_GAIN_GROWTH * level->gain),
                              fmax(FD_LEAST_ROUNDING_LIMIT, FD_GAIN_FLOOR * comparison->floor));
    found->fails_by_gain = fabs(found->gain) / limit > fmax(1, found->score);
    found->score = fmax(found->score, fabs(found->gain) / limit);
}

/* Two models may return other things under one name, such as a residual or a partial sum. */
static bool is_harmless(const fd_token_comparison *comparison, size_t layer,
                        const noise_level *level) {
    const fd_layer_error *last = &comparison->errors[comparison->last];
    return layer < comparison->last && comparison->errors[layer].rms > FD_LARGEST_JUDGED_ERROR &&
           last->rms <= FD_JUMP_LIMIT * level->rms;
}

static void judge_layers(fd_token_comparison *comparison) {
    noise_level level = {.rms = fmax(comparison->floor, comparison->weight_error),
                         .gain = comparison->weight_error};
    for (size_t layer = 0; layer <= comparison->last; layer++) {
        fd_layer_error *found = &comparison->errors[layer];
        const fd_layer *named = &comparison->layers->list.items[layer];
        if (named->is_choice) {
            const double share = fmin(FD_MOST_FLIPPED, FD_FLIPS_FOR_AN_ERROR * level.rms);
            found->score = (double)found->flips / (1 + share * (double)found->tokens);
        } else if (found->tokens) {
            score_rows(comparison, layer, &level);
        }
        found->is_harmless =
            named->is_positional || (found->score > 1 && is_harmless(comparison, layer, &level));
        if (found->is_harmless) {
            continue;
        }
        if (found->score > 1 && comparison->origin == FD_NO_LAYER) {
            comparison->origin = layer;
            comparison->kind = FD_KIND_UNDECIDED;
        }
        if (found->score > FD_FAULT_SCORE) {
            comparison->kind = FD_KIND_FAULT;
            return;
        }
        level = (noise_level){fmax(level.rms, found->rms), fmax(level.worst, found->worst),
                              fmax(level.gain, fabs(found->gain))};
    }
}

static void add_pairs(fd_token_comparison *comparison, const fd_match *match) {
    fd_token_search *search = comparison->search;
    comparison->weight_error = fmax(comparison->weight_error, match->weight_error);
    comparison->sequences++;
    for (size_t i = 0; i < match->count; i++) {
        fd_token_pair pair = {
            .match = match, .offset = i, .flipped_at = FD_NO_LAYER, .differs_at = FD_NO_LAYER};
        bool counts = true;
        for (int side = 0; side < 2 && counts; side++) {
            const fd_token_place *place = pair.sides[side] = fd_matched_token(match, side, i);
            counts = !place->is_padding && !place->is_doubtful &&
                     fd_load_rows(search, comparison->layers, place->pass, side);
            comparison->floor =
                fmax(comparison->floor, counts ? fd_rounding_floor(place->pass) : 0);
        }
        if (counts) {
            FD_PUSH(search->scratch, comparison->pairs, pair);
        }
    }
}

static void compare(fd_token_comparison *comparison) {
    const fd_layers *layers = comparison->layers;
    comparison->errors = FD_NEW(comparison->search->scratch, fd_layer_error, layers->list.count);
    for (size_t layer = 0; layer < layers->list.count; layer++) {
        if (layers->list.items[layer].is_choice) {
            measure_choices(comparison, layer);
            continue;
        }
        measure_rows(comparison, layer);
        if (comparison->errors[layer].tokens && !layers->list.items[layer].is_positional) {
            comparison->last = layer;
        }
    }
    if (comparison->last != FD_NO_LAYER && comparison->last >= layers->first_late &&
        FD_JUMP_LIMIT * comparison->weight_error <= FD_LARGEST_JUDGED_ERROR) {
        comparison->kind = FD_KIND_ROUNDING;
        judge_layers(comparison);
    }
}

static bool go_together(const fd_match *a, const fd_match *b) {
    return a->layers == b->layers && a->lag == b->lag && a->is_explained == b->is_explained;
}

void fd_compare_matches(fd_token_search *search, const fd_matches *matches,
                        fd_comparison_visitor *visit, void *context) {
    bool *is_done = FD_NEW(search->scratch, bool, matches->count);
    for (size_t i = 0; i < matches->count; i++) {
        if (is_done[i] || !matches->items[i].layers) {
            continue;
        }
        search->stamp++;
        fd_token_comparison comparison = {.search = search,
                                          .layers = matches->items[i].layers,
                                          .is_explained = matches->items[i].is_explained,
                                          .last = FD_NO_LAYER,
                                          .origin = FD_NO_LAYER};
        for (size_t k = i; k < matches->count; k++) {
            if (go_together(&matches->items[i], &matches->items[k])) {
                is_done[k] = true;
                add_pairs(&comparison, &matches->items[k]);
            }
        }
        if (comparison.pairs.count) {
            compare(&comparison);
            visit(&comparison, context);
        }
    }
}
