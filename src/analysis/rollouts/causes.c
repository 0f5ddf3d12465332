/* Says why a layer is the first to differ. The evidence is which tokens differ, and the ops that
 * each side runs between the last layer that agrees and this one. The first rule that fits holds:
 *
 *   experts    The layer is a choice.
 *   dropout    A side has drawn random numbers by then.
 *   positions  They differ by more than a shift, which a rotary embedding would not notice.
 *   cache      Only tokens behind a cache differ, from an attention on.
 *   context    Only sequences with padding or other text in front differ, from an attention on.
 *   argument   An op takes another scalar. */
#include "analysis/rollouts/rollouts.h"

/* The ops of both sides that lead to a layer, for one token. */
typedef struct region {
    const fd_node *starts[2];
    const fd_node *ends[2]; /* the layer's own nodes */
    const fd_node *attention[2];
    const fd_node *last[2]; /* that computes */
    size_t previous;        /* the layer at the start */
} region;

typedef struct evidence {
    const fd_token_comparison *comparison;
    const fd_token_pair *first; /* that differs */
    region ops;
    fd_token_details details;
    size_t undecoded;       /* of the tokens that differ: those behind no cache, */
    size_t without_context; /* and those with nothing in front of their sequence */
    bool has_clean_prompt;  /* of those that agree: the same two kinds */
    bool has_clean_sequence;
} evidence;

fd_finding *fd_add_token_finding(fd_token_search *search, fd_finding_type type, uint64_t key,
                                 const fd_node *const nodes[2], const fd_token_details *details) {
    fd_report *report = search->analysis->report;
    const uint64_t known = fd_map_get(&search->findings, fd_mix(type, key));
    if (known) {
        report->findings.items[known - 1].repeats++;
        return NULL;
    }
    if (!nodes[0] && !nodes[1]) {
        fd_add_message(report, &report->lacking,
                       "Some tokens differ in a step that cannot be read.");
        return NULL;
    }
    fd_finding finding = fd_new_finding(report, type, nodes[nodes[1] != NULL]);
    finding.kind = FD_KIND_FAULT;
    finding.step = search->step;
    finding.details.token = fd_copy(&report->arena, details, sizeof *details);
    for (int side = 0; side < 2; side++) {
        if (nodes[side]) {
            fd_location location = *fd_location_of(report, nodes[side]);
            location.side = side;
            finding.locations[side] = fd_copy(&report->arena, &location, sizeof location);
        }
        finding.ranks[side] = nodes[side] ? fd_rank_of(nodes[side]) : finding.rank;
    }
    FD_PUSH(&report->arena, report->findings, finding);
    fd_map_put(search->arena, &search->findings, fd_mix(type, key), report->findings.count);
    return &report->findings.items[report->findings.count - 1];
}

static bool computes(const fd_node *node, const fd_node *end) {
    return fd_kind_of(node) == FD_COMPUTE && node->op->site->thread == end->op->site->thread;
}

/* The token must have the layer on both sides. */
static region region_of(const fd_token_comparison *comparison, const fd_token_pair *pair,
                        size_t layer) {
    region found = {.previous = FD_NO_LAYER};
    for (int side = 0; side < 2; side++) {
        const fd_pass *pass = pair->sides[side]->pass;
        const fd_node *end = found.ends[side] = fd_layer_node(pass, layer);
        found.starts[side] = fd_node_in(pass, pass->first);
        for (size_t earlier = layer; earlier-- > 0;) {
            const fd_node *node = fd_layer_node(pass, earlier);
            if (node && node < end && comparison->errors[earlier].tokens &&
                !comparison->errors[earlier].is_harmless) {
                found.starts[side] = node;
                found.previous = earlier;
                break;
            }
        }
        found.last[side] = end;
        for (const fd_node *node = found.starts[side]; node <= end; node++) {
            if (computes(node, end)) {
                found.last[side] = node;
                found.attention[side] =
                    fd_node_is(node, FD_OP_ATTENDS) ? node : found.attention[side];
            }
        }
    }
    return found;
}

static bool attends(const region *ops) { return ops->attention[0] || ops->attention[1]; }

static const fd_node *main_op(const region *ops, int side) {
    return ops->attention[side] ? ops->attention[side] : ops->last[side];
}

static bool is_decoded(const fd_token_pair *pair, int side) {
    return pair->match->starts[side] + pair->offset >= pair->match->sides[side]->prompt;
}

/* The tokens in front of the match that no mask is known to hide. */
static size_t context_of(const fd_match *match, int side) {
    return match->starts[side] + match->sides[side]->preceded;
}

static bool has_context(const fd_match *match) {
    bool has = false;
    for (int side = 0; side < 2; side++) {
        has |= context_of(match, side) || match->sides[side]->hidden ||
               match->sides[side]->tokens[0].is_padding;
    }
    return has;
}

static fd_token_details details_of(const fd_token_pair *pair) {
    return (fd_token_details){.token = pair->offset,
                              .row = pair->match->sides[1]->row,
                              .is_decoded = is_decoded(pair, 0) || is_decoded(pair, 1)};
}

static bool differs(const fd_token_comparison *comparison, const fd_token_pair *pair, size_t layer,
                    bool *is_known) {
    const fd_layer_error *found = &comparison->errors[layer];
    const fd_choice *choices[] = {fd_choice_at(pair->sides[0], layer),
                                  fd_choice_at(pair->sides[1], layer)};
    const double error = fd_token_error(comparison, pair, layer);
    *is_known = pair->flipped_at >= layer && ((choices[0] && choices[1]) || !isnan(error));
    if (choices[0] && choices[1]) {
        return *is_known && choices[0]->hash != choices[1]->hash;
    }
    return *is_known && (found->fails_by_gain || error > fd_differing_error(found));
}

static evidence gather_evidence(const fd_token_comparison *comparison, size_t layer) {
    evidence found = {.comparison = comparison};
    size_t differing = 0;
    for (size_t i = 0; i < comparison->pairs.count; i++) {
        const fd_token_pair *pair = &comparison->pairs.items[i];
        const bool is_prompt = !is_decoded(pair, 0) && !is_decoded(pair, 1);
        bool is_known = false;
        if (differs(comparison, pair, layer, &is_known)) {
            differing++;
            found.first = found.first && found.first->offset <= pair->offset ? found.first : pair;
            found.undecoded += is_prompt;
            found.without_context += !has_context(pair->match);
        } else if (is_known) {
            found.has_clean_prompt |= is_prompt;
            found.has_clean_sequence |= !has_context(pair->match);
        }
    }
    if (found.first) {
        found.ops = region_of(comparison, found.first, layer);
        found.details = details_of(found.first);
        found.details.differing = differing;
        found.details.compared = comparison->errors[layer].tokens;
        found.details.is_of_sample =
            found.details.compared < comparison->errors[comparison->last].tokens;
    }
    return found;
}

/* Each rule gives a type, or FD_QUOTED if it does not fit, and may replace the nodes. */

static fd_finding_type find_dropout(evidence *found, const fd_node *nodes[2]) {
    for (int side = 2; side-- > 0;) {
        const fd_pass *pass = found->first->sides[side]->pass;
        if (pass->dropout &&
            (!found->ops.ends[side] || pass->dropout < found->ops.ends[side]->op->serial)) {
            found->details.side = side;
            found->details.numbers[0] = found->first->sides[!side]->pass->dropout != 0;
            nodes[side] = fd_node_in(pass, pass->dropout);
            nodes[!side] = NULL;
            return FD_TOKEN_DROPOUT;
        }
    }
    return FD_QUOTED;
}

static int64_t shift_of(const fd_token_pair *pair) {
    return (int64_t)pair->sides[1]->position - pair->sides[0]->position;
}

/* The first token whose position is shifted otherwise than that of the token before it. */
static const fd_token_pair *first_out_of_step(const fd_token_comparison *comparison) {
    const fd_token_pair *first = NULL;
    for (size_t i = 1; i < comparison->pairs.count; i++) {
        const fd_token_pair *pair = &comparison->pairs.items[i];
        if (pair->match == pair[-1].match && shift_of(pair) != shift_of(pair - 1) &&
            (!first || pair->offset < first->offset)) {
            first = pair;
        }
    }
    return first;
}

static void name_positions(evidence *found, const fd_token_pair *pair) {
    found->details.token = pair->offset;
    found->details.row = pair->match->sides[1]->row;
    found->details.is_decoded = details_of(pair).is_decoded;
    found->details.is_of_sample = false;
    for (int side = 0; side < 2; side++) {
        found->details.numbers[side] = pair->sides[side]->position;
    }
}

static fd_finding_type find_positions(evidence *found, const fd_node *nodes[2]) {
    const fd_token_comparison *comparison = found->comparison;
    size_t failing = FD_NO_LAYER;
    bool has_positional = false;
    for (size_t layer = comparison->origin; layer-- > 0;) {
        const bool is_positional = comparison->layers->list.items[layer].is_positional;
        has_positional |= is_positional;
        if (is_positional &&
            fd_token_error(comparison, found->first, layer) > FD_JUMP_LIMIT * comparison->floor) {
            failing = layer;
        }
    }
    if (has_positional && failing == FD_NO_LAYER) {
        return FD_QUOTED;
    }
    const fd_token_pair *odd = first_out_of_step(comparison);
    /* Learned positions are added to the tokens at once, and any shift shows there. */
    const bool is_added = !attends(&found->ops) && found->ops.previous == 0;
    if (!odd && (shift_of(found->first) ? !is_added : failing == FD_NO_LAYER)) {
        return FD_QUOTED;
    }
    for (int side = 0; side < 2; side++) {
        const fd_pass *pass = found->first->sides[side]->pass;
        nodes[side] = failing == FD_NO_LAYER
                          ? fd_node_in(pass, pass->first)
                          : region_of(comparison, found->first, failing).last[side];
    }
    name_positions(found, odd ? odd : found->first);
    found->details.agrees = NULL;
    return odd || shift_of(found->first) ? FD_TOKEN_POSITIONS : FD_TOKEN_POSITION_ENCODING;
}

/* The op that changed the cache between two passes, up to the token's own. */
static const fd_node *cache_edit_before(const fd_token_pair *pair, int side) {
    const fd_token_place *start = pair->match->sides[side]->tokens;
    for (const fd_token_place *place = pair->sides[side]; place > start; place--) {
        if (place->pass->cache_edit) {
            return fd_node_in(place->pass, place->pass->cache_edit);
        }
    }
    return NULL;
}

static fd_finding_type find_cache_or_context(evidence *found, const fd_node **edit) {
    const fd_match *match = found->first->match;
    if (!attends(&found->ops)) {
        return FD_QUOTED;
    }
    const int decoder = !is_decoded(found->first, 0);
    const bool is_of_cache = !found->undecoded && found->has_clean_prompt;
    *edit = is_of_cache ? cache_edit_before(found->first, decoder) : NULL;
    const bool has_more = context_of(match, 0) != context_of(match, 1);
    if (!*edit && !found->without_context && (found->has_clean_sequence || has_more)) {
        const int side = found->details.side = context_of(match, 1) > context_of(match, 0);
        found->details.numbers[0] = (double)(context_of(match, side) - context_of(match, !side));
        found->details.numbers[1] =
            match->sides[side]->preceded > 0 && !match->sides[!side]->hidden;
        return FD_TOKEN_CONTEXT;
    }
    found->details.side = decoder;
    return is_of_cache ? FD_TOKEN_CACHE : FD_QUOTED;
}

static bool has_scalar(const region *ops, int side, double value) {
    for (const fd_node *node = ops->starts[side]; node <= ops->ends[side]; node++) {
        for (uint32_t i = 0; i < node->op->argument_count; i++) {
            const fd_argument *argument = &node->op->arguments[i];
            const double own =
                argument->type == FD_REAL ? argument->real : (double)argument->integer;
            if (argument->type <= FD_REAL && fabs(own - value) <= FD_ERROR_FLOOR * fabs(value)) {
                return true;
            }
        }
    }
    return false;
}

/* Whether the two ops have a real scalar in one slot that the other side's region lacks. */
static bool have_other_scalar(const region *ops, const fd_node *const nodes[2], fd_report *report,
                              fd_token_details *details) {
    for (uint32_t i = 0; i < nodes[0]->op->argument_count && i < nodes[1]->op->argument_count;
         i++) {
        const fd_argument *a = &nodes[0]->op->arguments[i];
        const fd_argument *b = &nodes[1]->op->arguments[i];
        if (a->type == FD_REAL && b->type == FD_REAL && a->slot == b->slot &&
            fmax(fabs(a->real), fabs(b->real)) < FD_LEAST_MASK_VALUE &&
            !has_scalar(ops, 1, a->real) && !has_scalar(ops, 0, b->real)) {
            details->name = fd_slot_name(&report->arena, nodes[0]->op->site, a->slot);
            details->numbers[0] = a->real;
            details->numbers[1] = b->real;
            return true;
        }
    }
    return false;
}

static fd_finding_type find_argument(evidence *found, const fd_node *nodes[2]) {
    const region *ops = &found->ops;
    for (const fd_node *a = ops->starts[0]; a <= ops->ends[0]; a++) {
        for (const fd_node *b = ops->starts[1]; computes(a, ops->ends[0]) && b <= ops->ends[1];
             b++) {
            if (a->op->site->name_hash == b->op->site->name_hash &&
                have_other_scalar(ops, (const fd_node *const[]){a, b},
                                  found->comparison->search->analysis->report, &found->details)) {
                nodes[0] = a;
                nodes[1] = b;
                return FD_TOKEN_ARGUMENT;
            }
        }
    }
    return FD_QUOTED;
}

void fd_explain_origin(const fd_token_comparison *comparison, bool only_if_known) {
    fd_token_search *search = comparison->search;
    fd_report *report = search->analysis->report;
    evidence found = gather_evidence(comparison, comparison->origin);
    if (!found.first) {
        return;
    }
    if (found.ops.previous != FD_NO_LAYER) {
        found.details.agrees = fd_report_format(
            report, "%s", comparison->layers->list.items[found.ops.previous].sites[1]->module);
    }
    const fd_node *nodes[] = {main_op(&found.ops, 0), main_op(&found.ops, 1)};
    const fd_node *edit = NULL;
    fd_finding_type type =
        comparison->layers->list.items[comparison->origin].is_choice ? FD_TOKEN_EXPERTS : FD_QUOTED;
    type = type ? type : find_dropout(&found, nodes);
    type = type ? type : find_positions(&found, nodes);
    type = type ? type : find_cache_or_context(&found, &edit);
    if (!type && only_if_known) {
        return;
    }
    type = type ? type : find_argument(&found, nodes);
    /* Which tokens differ changes from step to step, so a later origin is taken for the same. */
    fd_finding *earlier = search->origin ? &report->findings.items[search->origin - 1] : NULL;
    if (earlier && (earlier->kind >= comparison->kind ||
                    earlier->type == (type ? type : FD_TOKEN_OTHER_VALUES))) {
        earlier->repeats++;
        earlier->kind = earlier->kind > comparison->kind ? earlier->kind : comparison->kind;
        return;
    }
    fd_finding *finding =
        fd_add_token_finding(search, type ? type : FD_TOKEN_OTHER_VALUES, 0, nodes, &found.details);
    if (!finding) {
        return;
    }
    search->origin = report->findings.count;
    const bool is_certain =
        type == FD_TOKEN_DROPOUT || type == FD_TOKEN_POSITIONS || type == FD_TOKEN_ARGUMENT || edit;
    finding->kind = is_certain ? FD_KIND_FAULT : comparison->kind;
    finding->size = comparison->kind == FD_KIND_FAULT ? FD_BEYOND_ROUNDING : FD_SIZE_UNKNOWN;
    finding->confidence = finding->kind != FD_KIND_FAULT               ? FD_LOW
                          : !type || (type == FD_TOKEN_CACHE && !edit) ? FD_MEDIUM
                                                                       : FD_HIGH;
    finding->relative_error =
        type == FD_TOKEN_EXPERTS ? NAN : comparison->errors[comparison->origin].rms;
    if (edit) {
        fd_add_related(report, finding, (fd_remark){.type = FD_LABEL_CACHE_WRITE}, edit);
    }
}

/* Without values, only a mask that is given and shows what the other side's hides is sure. */
static void find_unmasked_padding(const fd_token_comparison *comparison) {
    for (size_t i = 0; i < 2 * comparison->pairs.count; i++) {
        const fd_token_pair *pair = &comparison->pairs.items[i / 2];
        const int side = (int)(i % 2);
        const fd_pass *const passes[] = {pair->sides[0]->pass, pair->sides[1]->pass};
        const size_t hidden = pair->match->sides[!side]->hidden;
        if (hidden && context_of(pair->match, side) == hidden &&
            (passes[side]->tokens.flags & FD_HAS_MASK)) {
            const fd_node *const nodes[] = {fd_node_in(passes[0], passes[0]->first),
                                            fd_node_in(passes[1], passes[1]->first)};
            fd_add_token_finding(comparison->search, FD_TOKEN_CONTEXT, 0, nodes,
                                 &(fd_token_details){.side = side, .numbers = {(double)hidden}});
            return;
        }
    }
}

void fd_explain_without_values(const fd_token_comparison *comparison) {
    find_unmasked_padding(comparison);
    const fd_token_pair *odd = first_out_of_step(comparison);
    evidence found = {.comparison = comparison, .first = comparison->pairs.items};
    const fd_node *nodes[2] = {NULL, NULL};
    if (find_dropout(&found, nodes)) {
        fd_add_token_finding(comparison->search, FD_TOKEN_DROPOUT, 0, nodes, &found.details);
    }
    if (odd && (odd->sides[0]->pass->tokens.flags & odd->sides[1]->pass->tokens.flags &
                FD_HAS_POSITIONS)) {
        name_positions(&found, odd);
        for (int side = 0; side < 2; side++) {
            nodes[side] = fd_node_in(odd->sides[side]->pass, odd->sides[side]->pass->first);
        }
        fd_add_token_finding(comparison->search, FD_TOKEN_POSITIONS, 0, nodes, &found.details);
    }
}

void fd_find_small_arguments(const fd_token_comparison *comparison) {
    const fd_token_pair *pair = comparison->pairs.items;
    for (size_t layer = 0; layer <= comparison->last; layer++) {
        const fd_layer *named = &comparison->layers->list.items[layer];
        if (named->sites[0]->class_hash != named->sites[1]->class_hash || named->is_positional ||
            !fd_layer_node(pair->sides[0]->pass, layer) ||
            !fd_layer_node(pair->sides[1]->pass, layer)) {
            continue;
        }
        evidence found = {.comparison = comparison, .ops = region_of(comparison, pair, layer)};
        const fd_node *nodes[2] = {NULL, NULL};
        /* An attention's scalars may rightly depend on the length of the batch. */
        if (!attends(&found.ops) && find_argument(&found, nodes) &&
            nodes[1]->op->module_call == found.ops.ends[1]->op->module_call) {
            fd_add_token_finding(comparison->search, FD_TOKEN_ARGUMENT, 0, nodes, &found.details);
            return;
        }
    }
}

/* Temperatures. */

/* Whether none of the second's temperatures is this one. */
static bool is_lacking(const fd_temperature *temperature, const fd_temperatures *others) {
    bool lacks = others->count;
    for (size_t i = 0; i < others->count; i++) {
        lacks &= fd_is_other_temperature(&others->items[i], temperature);
    }
    return lacks;
}

static bool compare_temperatures(fd_token_search *search, const fd_pass *const passes[2],
                                 const fd_temperatures *first, fd_finding_type type) {
    const fd_temperatures *const lists[] = {first, &passes[1]->scored};
    bool all_lack = lists[0]->count;
    for (size_t i = 0; i < lists[0]->count; i++) {
        all_lack &= is_lacking(&lists[0]->items[i], lists[1]);
    }
    if (all_lack) {
        const fd_node *const nodes[] = {fd_node_in(passes[0], lists[0]->items->op),
                                        fd_node_in(passes[1], lists[1]->items->op)};
        fd_add_token_finding(search, type, 0, nodes,
                             &(fd_token_details){.numbers = {1 / lists[0]->items->factor,
                                                             1 / lists[1]->items->factor}});
    }
    return all_lack;
}

bool fd_check_scored_temperature(fd_token_search *search, const fd_pass *const passes[2]) {
    return compare_temperatures(search, passes, &passes[0]->scored, FD_TOKEN_SCORED_TEMPERATURE);
}

bool fd_check_temperature(fd_token_search *search, const fd_match *match) {
    const fd_pass *const passes[] = {fd_fullest_pass(match, 0), fd_fullest_pass(match, 1)};
    return compare_temperatures(search, passes, &passes[0]->drawn, FD_TOKEN_TEMPERATURE) ||
           fd_check_scored_temperature(search, passes);
}

/* Rounding. */

/* The same module of every block is one source. */
static uint64_t source_key(const fd_node *node) {
    uint64_t key = node->op->site->name_hash;
    for (const char *at = node->op->site->module; *at; at++) {
        key = *at >= '0' && *at <= '9' ? key : fd_mix(key, (uint64_t)*at);
    }
    return key;
}

static fd_dtype result_dtype(const fd_node *node) {
    return node->op->accesses[node->op->access_count - 1].layout->dtype;
}

static void add_rounding(const fd_token_comparison *comparison, fd_finding_type type,
                         const region *ops, const fd_token_details *details, double error) {
    const fd_node *const nodes[] = {main_op(ops, 0), main_op(ops, 1)};
    fd_finding *finding =
        fd_add_token_finding(comparison->search, type, source_key(nodes[1]), nodes, details);
    if (finding) {
        finding->kind = FD_KIND_ROUNDING;
        finding->size = type == FD_TOKEN_ROUNDING ? FD_ROUNDING : FD_SIZE_UNKNOWN;
        finding->relative_error = error;
    }
}

/* A layer is a source where a token that had been equal on both sides is no longer. Attention also
 * hands on what earlier tokens had, so there those must have been equal too. */
static void list_source(const fd_token_comparison *comparison, size_t layer) {
    const fd_match *tainted = NULL;
    region ops = {0};
    fd_token_details details = {0};
    double squares = 0;
    size_t decoded = 0;
    for (size_t i = 0; i < comparison->pairs.count; i++) {
        const fd_token_pair *pair = &comparison->pairs.items[i];
        tainted = pair->differs_at < layer ? pair->match : tainted;
        /* A token outside the sample is first seen at the end, long after it began to differ. */
        const double error = pair->differs_at >= layer && pair->flipped_at > layer &&
                                     !isnan(fd_token_error(comparison, pair, 0))
                                 ? fd_token_error(comparison, pair, layer)
                                 : NAN;
        if (error > 0 && !ops.ends[0]) {
            ops = region_of(comparison, pair, layer);
        }
        if (isnan(error) || (tainted && pair->match == tainted && attends(&ops))) {
            continue;
        }
        details.compared++;
        details.differing += error > 0;
        decoded += error > 0 && details_of(pair).is_decoded;
        squares += error * error;
    }
    const double share = comparison->floor > FD_ERROR_FLOOR ? 0 : FD_LEAST_SHARE_OF_A_SOURCE;
    if (ops.ends[0] && ops.ends[1] &&
        (double)details.differing > share * (double)details.compared) {
        details.source = result_dtype(ops.ends[0]) != result_dtype(ops.ends[1]) ? FD_FROM_DTYPE
                         : decoded && attends(&ops)                             ? FD_FROM_CACHE
                                                                                : FD_FROM_BATCH;
        add_rounding(comparison, FD_TOKEN_ROUNDING, &ops, &details,
                     sqrt(squares / (double)details.differing));
    }
}

void fd_list_rounding_sources(const fd_token_comparison *comparison) {
    for (size_t layer = 0; layer <= comparison->last; layer++) {
        const fd_layer_error *found = &comparison->errors[layer];
        if (found->flips) {
            const evidence flips = gather_evidence(comparison, layer);
            if (flips.first) {
                add_rounding(comparison, FD_TOKEN_FLIP, &flips.ops, &flips.details, NAN);
            }
        } else if (found->worst > 0 && !found->is_harmless && comparison->weight_error == 0) {
            list_source(comparison, layer);
        }
    }
}
