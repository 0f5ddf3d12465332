/* Finds which output of one side's model is which of the other's, and gives their rows.
 *
 * Names decide, without the prefix that a wrapper adds. A copy with other names is paired by the
 * order of its outputs if their widths are the same, and otherwise by their values. */
#include "analysis/rollouts/rollouts.h"

#include "base/occurrence.h"

enum { TOKENS_TRIED = 16 };

typedef struct output {
    fd_node *node;
    fd_rows rows;
    uint64_t key; /* the same in every pass of its model */
    uint32_t occurrence;
    bool is_positional;
} output;

typedef struct fd_pass_rows {
    FD_VECTOR(output) outputs;
    fd_map by_key;            /* indices into those, from 1 */
    uint32_t *sample_numbers; /* for each token, from 1; 0 if it is not sampled */
    const output **by_layer;
    double epsilon;
} fd_pass_rows;

static uint64_t key_of(const char *module, const fd_rows *rows) {
    return fd_mix(fd_mix(fd_hash_string(module), rows->width), rows->kind == FD_CHOICES);
}

static bool reads_any(const fd_op *op, const fd_map *storages) {
    for (uint32_t i = 0; i < op->access_count; i++) {
        if (op->accesses[i].use == FD_READS && fd_map_get(storages, op->accesses[i].storage)) {
            return true;
        }
    }
    return false;
}

/* Returns whether the op reads something that was computed from the tokens. */
static bool follow_tokens(fd_arena *arena, fd_pass_rows *found, const fd_op *op, bool is_lookup,
                          fd_map *from_tokens) {
    const bool reads_tokens = is_lookup || reads_any(op, from_tokens);
    for (uint32_t i = 0; reads_tokens && i < op->access_count; i++) {
        const fd_access *access = &op->accesses[i];
        if (access->use == FD_WRITES || access->use == FD_WILL_RECEIVE) {
            fd_map_put(arena, from_tokens, access->storage, 1);
            found->epsilon = fmax(found->epsilon, fd_dtype_epsilon(access->layout->dtype));
        }
    }
    return reads_tokens;
}

/* NULL if its step cannot be loaded. */
static fd_pass_rows *read_outputs(fd_arena *arena, fd_pass *pass) {
    fd_node *first = fd_node_in(pass, pass->first);
    if (!first) {
        return NULL;
    }
    fd_pass_rows *found = FD_NEW(arena, fd_pass_rows, 1);
    found->sample_numbers = FD_NEW(arena, uint32_t, pass->tokens.count);
    for (uint32_t i = 0, sampled = 0; i < pass->tokens.count; i++) {
        found->sample_numbers[i] = pass->tokens.tokens[i].flags & FD_TOKEN_SAMPLED ? ++sampled : 0;
    }
    fd_map from_tokens = {0};
    fd_map occurrences = {0};
    fd_rows last = {0};
    size_t positional = 0;
    for (fd_node *node = first; node <= first + (pass->last - pass->first); node++) {
        const fd_site *site = node->op->site;
        if (site->thread != pass->lookup->thread || site->kind == FD_VIEW) {
            continue;
        }
        const bool reads_tokens =
            follow_tokens(arena, found, node->op, node == first, &from_tokens);
        output next = {.node = node, .rows = fd_rows_of(node->op)};
        next.rows = next.rows.kind == FD_SAME_ROWS ? last : next.rows;
        if (next.rows.kind <= FD_TOKENS) {
            continue;
        }
        last = next.rows.kind == FD_CHOICES ? last : next.rows;
        /* Behind code that shows no ops, all would seem to come from no token. */
        next.is_positional = !reads_tokens && positional++ < FD_MOST_POSITIONAL_OUTPUTS;
        next.key = key_of(site->module, &next.rows);
        next.occurrence = (uint32_t)fd_count_occurrence(arena, &occurrences, next.key);
        next.key = fd_mix(next.key, next.occurrence);
        FD_PUSH(arena, found->outputs, next);
        fd_map_put(arena, &found->by_key, next.key, found->outputs.count);
    }
    return found;
}

static const fd_row *row_of(const output *from, const fd_pass *pass, const fd_pass_rows *found,
                            size_t token) {
    const fd_rows *rows = &from->rows;
    const size_t columns = pass->tokens.columns;
    size_t index = SIZE_MAX;
    if (rows->kind == FD_SAMPLED_ROWS) {
        index = (size_t)found->sample_numbers[token] - 1;
    } else if (rows->kind == FD_LAST_ROWS && columns - token % columns <= rows->columns) {
        index = (token / columns + 1) * rows->columns - (columns - token % columns);
    }
    return index < rows->count ? &rows->rows[index] : NULL;
}

double fd_row_distance(const fd_row *a, const fd_row *b) {
    double squares = 0;
    for (int lane = 0; lane < FD_ROW_LANES; lane++) {
        const double gap = (double)a->lanes[lane] - b->lanes[lane];
        squares += gap * gap;
    }
    const double least = fabs((double)a->norm - b->norm);
    return sqrt(squares) < least ? least : sqrt(squares);
}

/* Pairing. Each way fills `partners`: for each of side 1's outputs, side 0's from 1. */

typedef struct pairing {
    fd_arena *arena;
    const fd_match *match;
    fd_pass *passes[2];
    const fd_pass_rows *sides[2];
    size_t *partners;
} pairing;

/* "base_model.model.model.embed" and "model.embed" have the prefixes "base_model.model." and "". */
static void find_prefixes(const char *const names[2], size_t lengths[2]) {
    size_t ends[] = {strlen(names[0]), strlen(names[1])};
    memcpy(lengths, ends, sizeof ends);
    while (ends[0] && ends[1] && names[0][ends[0] - 1] == names[1][ends[1] - 1]) {
        ends[0]--;
        ends[1]--;
        if ((!ends[0] || names[0][ends[0] - 1] == '.') &&
            (!ends[1] || names[1][ends[1] - 1] == '.')) {
            memcpy(lengths, ends, sizeof ends);
        }
    }
}

static uint64_t common_key(const output *from, const char *lookup, size_t prefix) {
    const char *module = from->node->op->site->module;
    if (!strncmp(module, lookup, prefix)) {
        module += prefix;
    } else if (strlen(module) + 1 == prefix && !strncmp(module, lookup, prefix - 1)) {
        module = "";
    }
    return fd_mix(key_of(module, &from->rows), from->occurrence);
}

static size_t pair_by_name(const pairing *state) {
    const char *const lookups[] = {state->passes[0]->lookup->module,
                                   state->passes[1]->lookup->module};
    size_t prefixes[2];
    find_prefixes(lookups, prefixes);
    fd_map known = {0};
    for (size_t i = state->sides[0]->outputs.count; i-- > 0;) {
        fd_map_put(state->arena, &known,
                   common_key(&state->sides[0]->outputs.items[i], lookups[0], prefixes[0]), i + 1);
    }
    size_t count = 0;
    for (size_t i = 0; i < state->sides[1]->outputs.count; i++) {
        state->partners[i] = fd_map_get(
            &known, common_key(&state->sides[1]->outputs.items[i], lookups[1], prefixes[1]));
        count += state->partners[i] != 0;
    }
    return count;
}

static bool are_alike(const output *a, const output *b) {
    return key_of("", &a->rows) == key_of("", &b->rows) && a->is_positional == b->is_positional;
}

static bool pair_by_order(const pairing *state) {
    const size_t count = state->sides[1]->outputs.count;
    bool is_same = count == state->sides[0]->outputs.count;
    for (size_t i = 0; is_same && i < count; i++) {
        is_same = are_alike(&state->sides[0]->outputs.items[i], &state->sides[1]->outputs.items[i]);
        state->partners[i] = i + 1;
    }
    return is_same;
}

static double error_between(const pairing *state, const output *const outputs[2]) {
    double squares = 0;
    size_t count = 0;
    for (size_t i = 0; i < state->match->count && count < TOKENS_TRIED; i++) {
        const fd_row *rows[2];
        for (int side = 0; side < 2; side++) {
            const fd_token_place *place = fd_matched_token(state->match, side, i);
            rows[side] = place->pass == state->passes[side]
                             ? row_of(outputs[side], place->pass, state->sides[side], place->index)
                             : NULL;
        }
        if (rows[0] && rows[1] && rows[1]->norm > 0) {
            squares += pow(fd_row_distance(rows[0], rows[1]) / rows[1]->norm, 2);
            count++;
        }
    }
    return count ? sqrt(squares / (double)count) : INFINITY;
}

/* An output and its partner must each be the other's nearest, since a residual stream changes
 * little from layer to layer. The last two are the models' results, whatever their values. */
static void pair_by_value(const pairing *state) {
    const size_t counts[] = {state->sides[0]->outputs.count, state->sides[1]->outputs.count};
    double *nearest = FD_NEW(state->arena, double, counts[0]);
    size_t *owners = FD_NEW(state->arena, size_t, counts[0]);
    for (size_t i = 0; i < counts[1]; i++) {
        double least = FD_LARGEST_JUDGED_ERROR;
        size_t best = 0;
        for (size_t k = 0; k < counts[0]; k++) {
            const output *const two[] = {&state->sides[0]->outputs.items[k],
                                         &state->sides[1]->outputs.items[i]};
            const double error = are_alike(two[0], two[1]) ? error_between(state, two) : INFINITY;
            best = error < least ? k + 1 : best;
            least = fmin(least, error);
        }
        const bool is_nearest = best && (!owners[best - 1] || least < nearest[best - 1]);
        state->partners[i] = is_nearest ? best : 0;
        if (is_nearest) {
            if (owners[best - 1]) {
                state->partners[owners[best - 1] - 1] = 0;
            }
            owners[best - 1] = i + 1;
            nearest[best - 1] = least;
        }
    }
    if (counts[0] && counts[1] &&
        are_alike(&state->sides[0]->outputs.items[counts[0] - 1],
                  &state->sides[1]->outputs.items[counts[1] - 1])) {
        state->partners[counts[1] - 1] = counts[0];
    }
}

/* From 1; 0 if it has none. Of several modules that return the same logits, it is the first. */
static size_t find_logits(const pairing *state, int side) {
    const output *outputs = state->sides[side]->outputs.items;
    size_t found = 0;
    for (size_t i = 0; i < state->sides[side]->outputs.count; i++) {
        const bool is_new = !found || outputs[i].rows.rows != outputs[found - 1].rows.rows;
        const bool are_logits = outputs[i].rows.kind == FD_LAST_ROWS &&
                                outputs[i].rows.width == state->passes[side]->tokens.width;
        found = are_logits && is_new ? i + 1 : found;
    }
    return found;
}

/* A server computes them in a module of another name. */
static void pair_logits(const pairing *state) {
    const size_t logits[] = {find_logits(state, 0), find_logits(state, 1)};
    bool is_paired = false;
    for (size_t i = 0; i < state->sides[1]->outputs.count; i++) {
        is_paired |= state->partners[i] >= logits[0];
    }
    if (logits[1] && !is_paired &&
        state->passes[0]->tokens.width == state->passes[1]->tokens.width) {
        state->partners[logits[1] - 1] = logits[0];
    }
}

static fd_layers *list_layers(fd_arena *arena, const pairing *state) {
    fd_layers *layers = FD_NEW(arena, fd_layers, 1);
    for (size_t i = 0; i < state->sides[1]->outputs.count; i++) {
        if (!state->partners[i]) {
            continue;
        }
        const output *a = &state->sides[0]->outputs.items[state->partners[i] - 1];
        const output *b = &state->sides[1]->outputs.items[i];
        FD_PUSH(arena, layers->list,
                (fd_layer){.keys = {a->key, b->key},
                           .sites = {a->node->op->site, b->node->op->site},
                           .width = b->rows.width,
                           .is_choice = b->rows.kind == FD_CHOICES,
                           .is_positional = a->is_positional && b->is_positional});
        fd_map_put(arena, &layers->modules, fd_hash_string(a->node->op->site->module),
                   layers->list.count);
        layers->first_late +=
            (double)(i + 1) < FD_LEAST_COMPARED_DEPTH * (double)state->sides[1]->outputs.count;
    }
    return layers;
}

const fd_layers *fd_pair_layers(fd_token_search *search, const fd_match *match) {
    pairing state = {.arena = search->scratch, .match = match};
    uint64_t key = 0;
    for (int side = 0; side < 2; side++) {
        const fd_pass *pass = state.passes[side] = fd_fullest_pass(match, side);
        key = fd_mix(fd_mix(key, fd_hash_string(pass->lookup->module)),
                     fd_mix(pass->model, pass->output_count));
    }
    if (fd_map_get(&search->known_layers, key)) {
        return search->layers.items[fd_map_get(&search->known_layers, key) - 1];
    }
    for (int side = 0; side < 2; side++) {
        state.sides[side] = read_outputs(search->scratch, state.passes[side]);
    }
    if (!state.sides[0] || !state.sides[1]) {
        return NULL;
    }
    const size_t counts[] = {state.sides[0]->outputs.count, state.sides[1]->outputs.count};
    state.partners = FD_NEW(search->scratch, size_t, counts[1]);
    if (2 * pair_by_name(&state) <= counts[counts[1] < counts[0]] && !pair_by_order(&state)) {
        pair_by_value(&state);
    }
    pair_logits(&state);
    FD_PUSH(search->arena, search->layers, list_layers(search->arena, &state));
    fd_map_put(search->arena, &search->known_layers, key, search->layers.count);
    return search->layers.items[search->layers.count - 1];
}

/* Rows. */

bool fd_load_rows(fd_token_search *search, const fd_layers *layers, fd_pass *pass, int side) {
    if (pass->rows_stamp != search->stamp) {
        pass->rows_stamp = search->stamp;
        fd_pass_rows *found = pass->rows = read_outputs(search->scratch, pass);
        if (!found) {
            return false;
        }
        found->by_layer = FD_NEW(search->scratch, const output *, layers->list.count);
        for (size_t i = 0; i < layers->list.count; i++) {
            const uint64_t index = fd_map_get(&found->by_key, layers->list.items[i].keys[side]);
            found->by_layer[i] = index ? &found->outputs.items[index - 1] : NULL;
        }
    }
    return pass->rows;
}

const fd_row *fd_row_at(const fd_token_place *place, size_t layer) {
    const fd_pass_rows *found = place->pass->rows;
    return found->by_layer[layer] ? row_of(found->by_layer[layer], place->pass, found, place->index)
                                  : NULL;
}

const fd_choice *fd_choice_at(const fd_token_place *place, size_t layer) {
    const output *from = place->pass->rows->by_layer[layer];
    return from && from->rows.kind == FD_CHOICES && place->index < from->rows.count
               ? &from->rows.choices[place->index]
               : NULL;
}

fd_node *fd_layer_node(const fd_pass *pass, size_t layer) {
    return pass->rows->by_layer[layer] ? pass->rows->by_layer[layer]->node : NULL;
}

double fd_rounding_floor(const fd_pass *pass) {
    return fmax(FD_ERROR_FLOOR, FD_FLOOR_EPSILONS * pass->rows->epsilon);
}
