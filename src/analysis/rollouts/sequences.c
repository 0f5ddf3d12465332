/* Joins passes into sequences, and lines those up by their tokens.
 *
 * A row of a pass is one segment, or several if its positions start again, as those of packed
 * documents do. A pass that reads a cache continues the segments of the pass that filled it. A
 * sequence is then a path from a segment that continues none to one that none continues.
 *
 * Two sequences match if one begins with the other. What is left may lie within a longer sequence:
 * a context shard does, and so does a text behind padding that no mask hides. */
#include "analysis/rollouts/rollouts.h"

enum { MOST_CANDIDATES = 64 };

typedef struct fd_segment {
    fd_pass *pass;
    struct fd_segment *parent;
    struct fd_segment *next_waiting;
    uint32_t start; /* indices of the pass's tokens */
    uint32_t end;
    size_t past;     /* columns in the cache before it */
    size_t length;   /* unmasked tokens, with those of its parents */
    size_t preceded; /* unmasked tokens before it in its row */
    bool is_continued;
    bool is_guessed;
} fd_segment;

typedef struct fd_index_entry {
    fd_sequence *sequence;
    uint64_t previous; /* with the same beginning, from 1 */
} fd_index_entry;

typedef struct joiner {
    fd_arena *arena;
    FD_VECTOR(fd_segment *) all;
    FD_VECTOR(fd_segment *) by_position; /* those that a server may go on with */
    fd_map waiting;                      /* by their next position: indices into that, from 1 */
} joiner;

static bool is_masked(const fd_token *token) { return token->flags & FD_TOKEN_PADDING; }
static size_t batch_of(const fd_pass *pass) { return pass->tokens.count / pass->tokens.columns; }
static bool has_positions(const fd_pass *pass) { return pass->tokens.flags & FD_HAS_POSITIONS; }

/* A server puts the tokens of all its requests in one row. */
static bool is_served(const fd_pass *pass) {
    return (pass->tokens.flags & FD_IS_FLAT) && pass->cached && has_positions(pass);
}

static bool is_flat_decoding(const fd_pass *pass) {
    return (pass->tokens.flags & FD_IS_FLAT) && pass->cached && !has_positions(pass) &&
           pass->tokens.count == pass->cached->segments.count;
}

static bool begins_segment(const fd_pass *pass, const fd_token *token, const fd_token *before) {
    if (is_served(pass)) {
        return token->position != before->position + 1;
    }
    return is_flat_decoding(pass) || (has_positions(pass) && !token->position);
}

static void cut_row(fd_arena *arena, fd_pass *pass, size_t row) {
    const fd_token *tokens = pass->tokens.tokens;
    const fd_token *before = NULL;
    fd_segment *segment = NULL;
    size_t unmasked = 0;
    for (size_t i = row * pass->tokens.columns; i < (row + 1) * pass->tokens.columns; i++) {
        if (!segment ||
            (before && !is_masked(&tokens[i]) && begins_segment(pass, &tokens[i], before))) {
            segment = FD_NEW(arena, fd_segment, 1);
            *segment = (fd_segment){.pass = pass, .start = (uint32_t)i, .preceded = unmasked};
            FD_PUSH(arena, pass->segments, segment);
        }
        segment->end = (uint32_t)i + 1;
        if (!is_masked(&tokens[i])) {
            before = &tokens[i];
            segment->length++;
            unmasked++;
        }
    }
}

/* Of its first or last token that is not masked; 0 if it has none. */
static uint32_t edge_position(const fd_segment *segment, bool of_last) {
    for (uint32_t i = 0; i < segment->end - segment->start; i++) {
        const fd_token *token =
            &segment->pass->tokens.tokens[of_last ? segment->end - 1 - i : segment->start + i];
        if (!is_masked(token)) {
            return token->position;
        }
    }
    return 0;
}

/* A cache that is written in place may only be a buffer that a new prompt uses again. */
static bool reads_its_past(const fd_pass *pass) {
    if (!pass->cached || !pass->cached->segments.count) {
        return false;
    }
    if (pass->joins_cache || is_flat_decoding(pass)) {
        return true;
    }
    return has_positions(pass) ? edge_position(pass->segments.items[0], false) > 0
                               : pass->tokens.columns == 1;
}

static fd_segment *take_waiting(joiner *state, const fd_pass *pass, uint32_t position) {
    const uint64_t index = fd_map_get(&state->waiting, fd_mix(pass->model, position));
    fd_segment **first = index ? &state->by_position.items[index - 1] : NULL;
    while (first && *first && (*first)->is_continued) {
        *first = (*first)->next_waiting;
    }
    return first ? *first : NULL;
}

/* Those of the latest pass come first, and keep their order. */
static void let_wait(joiner *state, const fd_pass *pass) {
    for (size_t i = pass->segments.count; has_positions(pass) && i-- > 0;) {
        fd_segment *segment = pass->segments.items[i];
        const uint64_t key = fd_mix(pass->model, edge_position(segment, true) + 1);
        if (!fd_map_get(&state->waiting, key)) {
            FD_PUSH(state->arena, state->by_position, NULL);
            fd_map_put(state->arena, &state->waiting, key, state->by_position.count);
        }
        fd_segment **first = &state->by_position.items[fd_map_get(&state->waiting, key) - 1];
        segment->next_waiting = *first;
        *first = segment;
    }
}

static void continue_segments(joiner *state, fd_pass *pass) {
    const bool continues = reads_its_past(pass);
    const size_t before = pass->cached ? pass->cached->segments.count : 0;
    const bool keeps_rows = !is_served(pass) && before && pass->segments.count % before == 0;
    for (size_t i = 0; (continues || is_served(pass)) && i < pass->segments.count; i++) {
        fd_segment *segment = pass->segments.items[i];
        fd_segment *parent = keeps_rows
                                 ? pass->cached->segments.items[i / (pass->segments.count / before)]
                                 : take_waiting(state, pass, edge_position(segment, false));
        segment->is_guessed = !keeps_rows || pass->cache_was_moved;
        if (parent) {
            parent->is_continued = true;
            segment->parent = parent;
            segment->past = parent->past + parent->end - parent->start;
            segment->length += parent->length;
            segment->is_guessed |= parent->is_guessed;
        } else if (!is_served(pass) || edge_position(segment, false)) {
            /* Its past is not known, so it is the like of no other. */
            segment->length = 0;
        }
    }
    if (continues) {
        pass->cached->continuations++;
    }
    if (!fd_has_gradients(pass)) {
        let_wait(state, pass);
    }
}

/* With no mask, a token that fills the start or the end of some row is taken for padding there. */
static void guess_padding(fd_sequence *sequence, const fd_segment *first) {
    const fd_pass *pass = first->pass;
    const fd_token *tokens = pass->tokens.tokens;
    const size_t columns = pass->tokens.columns;
    for (int at_end = 0; at_end < 2 && !(pass->tokens.flags & FD_HAS_MASK) && columns > 1;
         at_end++) {
        const uint32_t edge = fd_token_hash(&sequence->tokens[at_end ? sequence->prompt - 1 : 0]);
        bool is_padding = false;
        for (size_t row = 0; row < batch_of(pass) && row < MOST_CANDIDATES; row++) {
            const fd_token *two = &tokens[row * columns + (at_end ? columns - 2 : 0)];
            is_padding |= two[0].hash == edge && two[1].hash == edge;
        }
        for (size_t i = 0; is_padding && batch_of(pass) > 1 && i < sequence->prompt; i++) {
            fd_token_place *place = &sequence->tokens[at_end ? sequence->prompt - 1 - i : i];
            is_padding = place->is_padding = fd_token_hash(place) == edge;
        }
    }
}

/* What positions cut off may be padding that no mask hides. */
static bool is_filler(const fd_sequence *sequence, const fd_segment *first) {
    const fd_pass *pass = first->pass;
    bool is_one_token = first->end - first->start < pass->tokens.columns && !is_served(pass);
    for (size_t i = 1; is_one_token && i < sequence->count; i++) {
        is_one_token = fd_token_hash(&sequence->tokens[i]) == fd_token_hash(sequence->tokens);
    }
    return is_one_token && sequence->count == sequence->prompt;
}

/* NULL if it is none. */
static fd_sequence *sequence_ending_in(fd_arena *arena, const fd_segment *last) {
    fd_sequence *sequence = FD_NEW(arena, fd_sequence, 1);
    sequence->tokens = FD_NEW(arena, fd_token_place, last->length);
    sequence->count = last->length;
    sequence->is_guessed = last->is_guessed;
    size_t left = last->length;
    const fd_segment *first = last;
    for (const fd_segment *segment = last; segment; segment = segment->parent) {
        fd_pass *pass = segment->pass;
        first = segment;
        sequence->prompt = left;
        sequence->is_sampled |= !fd_has_gradients(pass) && (pass->samples || segment->parent);
        for (uint32_t i = segment->end; i-- > segment->start;) {
            const fd_token *token = &pass->tokens.tokens[i];
            if (is_masked(token)) {
                continue;
            }
            if (!left) {
                return NULL;
            }
            const uint32_t column = (uint32_t)segment->past + i - segment->start;
            sequence->tokens[--left] =
                (fd_token_place){.pass = pass,
                                 .index = i,
                                 .position = has_positions(pass) ? token->position : column};
        }
    }
    if (!sequence->prompt || is_filler(sequence, first)) {
        return NULL;
    }
    sequence->row = first->start / first->pass->tokens.columns;
    sequence->hidden = sequence->tokens[0].index - first->start;
    sequence->preceded = is_served(first->pass) ? 0 : first->preceded;
    guess_padding(sequence, first);
    return sequence;
}

void fd_add_sequences(fd_arena *arena, const fd_passes *passes, fd_sequences *out) {
    joiner state = {.arena = arena};
    for (size_t i = 0; i < passes->count; i++) {
        fd_pass *pass = passes->items[i];
        /* A lookup that nothing follows was of positions, or of no model's tokens. */
        for (size_t row = 0; pass->output_count > 1 && row < batch_of(pass); row++) {
            cut_row(arena, pass, row);
        }
        if (pass->segments.count) {
            continue_segments(&state, pass);
        }
        for (size_t k = 0; k < pass->segments.count; k++) {
            FD_PUSH(arena, state.all, pass->segments.items[k]);
        }
    }
    for (size_t i = 0; i < state.all.count; i++) {
        const fd_segment *last = state.all.items[i];
        fd_sequence *sequence = last->is_continued ? NULL : sequence_ending_in(arena, last);
        if (sequence) {
            FD_PUSH(arena, *out, sequence);
        }
    }
}

/* Matching. */

static void add_entry(fd_arena *arena, fd_sequence_index *index, uint64_t key,
                      fd_sequence *sequence) {
    const uint64_t previous = fd_map_put(arena, &index->latest, key, index->entries.count + 1);
    FD_PUSH(arena, index->entries, (fd_index_entry){sequence, previous});
}

void fd_index_sequence(fd_arena *arena, fd_sequence_index *index, fd_sequence *sequence) {
    uint64_t key = 0;
    for (size_t i = 0; i < sequence->count; i++) {
        key = fd_mix(key, fd_token_hash(&sequence->tokens[i]));
        add_entry(arena, index, key, sequence);
    }
}

static bool ends_at(const fd_sequence *sequence, size_t count) {
    return count == sequence->count || sequence->tokens[count].is_padding;
}

/* The same text may go through a policy, a reference and a sampler, and through each many times. */
static unsigned unlikeness(const fd_sequence *a, const fd_sequence *b, size_t common) {
    const fd_pass *x = fd_first_pass(a);
    const fd_pass *y = fd_first_pass(b);
    const bool is_partial = !ends_at(a, common) && !ends_at(b, common);
    const unsigned differences[] = {is_partial,
                                    x->finder == y->finder && y->number > x->number,
                                    x->finder != y->finder && x->model != y->model,
                                    !x->dropout != !y->dropout,
                                    a->is_sampled != b->is_sampled,
                                    fd_has_gradients(x) != fd_has_gradients(y),
                                    x->weights->count != y->weights->count,
                                    x->finder != y->finder,
                                    b->uses > 0};
    unsigned total = 0;
    for (size_t i = 0; i < FD_COUNT(differences); i++) {
        total = 2 * total + differences[i];
    }
    return total;
}

fd_match fd_match_beginning(const fd_sequence_index *index, fd_sequence *sequence, int side) {
    fd_match match = {.count = 0};
    uint64_t entry = 0;
    for (uint64_t key = 0; match.count < sequence->count; match.count++) {
        key = fd_mix(key, fd_token_hash(&sequence->tokens[match.count]));
        if (!fd_map_get(&index->latest, key)) {
            break;
        }
        entry = fd_map_get(&index->latest, key);
    }
    unsigned least = UINT32_MAX;
    for (int tried = 0; entry && tried < MOST_CANDIDATES; tried++) {
        const fd_index_entry *candidate = &index->entries.items[entry - 1];
        const unsigned cost = candidate->sequence->count < match.count
                                  ? UINT32_MAX
                                  : unlikeness(sequence, candidate->sequence, match.count);
        if (cost < least) {
            least = cost;
            match.sides[!side] = candidate->sequence;
        }
        entry = candidate->previous;
    }
    if (!match.sides[!side]) {
        return (fd_match){.count = 0};
    }
    match.sides[side] = sequence;
    match.is_partial =
        !ends_at(match.sides[0], match.count) && !ends_at(match.sides[1], match.count);
    return match;
}

static uint64_t head_key(const fd_token_place *tokens) {
    uint64_t key = 0;
    for (size_t i = 0; i < FD_FEWEST_MATCHED_TOKENS; i++) {
        key = fd_mix(key, fd_token_hash(&tokens[i]));
    }
    return key;
}

/* A sampler never reads the last token that it draws, so the part may be one longer. */
static size_t length_within(const fd_sequence *part, const fd_sequence *whole, size_t start) {
    size_t count = 0;
    while (count < part->count && start + count < whole->count &&
           fd_token_hash(&part->tokens[count]) == fd_token_hash(&whole->tokens[start + count])) {
        count++;
    }
    return ends_at(part, count) || (count + 1 == part->count && start + count == whole->count)
               ? count
               : 0;
}

void fd_match_within(fd_arena *arena, const fd_sequences *parts, int side,
                     const fd_sequences *wholes, fd_matches *out) {
    fd_sequence_index heads = {0};
    for (size_t i = 0; i < parts->count; i++) {
        if (!parts->items[i]->uses && parts->items[i]->count >= FD_FEWEST_MATCHED_TOKENS) {
            add_entry(arena, &heads, head_key(parts->items[i]->tokens), parts->items[i]);
        }
    }
    for (size_t i = 0; heads.entries.count && i < wholes->count; i++) {
        fd_sequence *whole = wholes->items[i];
        for (size_t start = 1; start + FD_FEWEST_MATCHED_TOKENS <= whole->count; start++) {
            uint64_t entry = fd_map_get(&heads.latest, head_key(&whole->tokens[start]));
            for (int tried = 0; entry && tried < MOST_CANDIDATES; tried++) {
                fd_sequence *part = heads.entries.items[entry - 1].sequence;
                fd_match match = {.count = part->uses ? 0 : length_within(part, whole, start)};
                match.sides[side] = part;
                match.sides[!side] = whole;
                match.starts[!side] = start;
                if (match.count >= FD_FEWEST_MATCHED_TOKENS) {
                    fd_accept_match(arena, match, out);
                }
                entry = heads.entries.items[entry - 1].previous;
            }
        }
    }
}

void fd_accept_match(fd_arena *arena, fd_match match, fd_matches *out) {
    for (int side = 0; side < 2; side++) {
        match.sides[side]->uses++;
        for (size_t i = 0; i < match.count; i++) {
            fd_matched_token(&match, side, i)->is_matched = true;
        }
    }
    FD_PUSH(arena, *out, match);
}

size_t fd_count_unmatched(const fd_sequence *sequence) {
    size_t count = 0;
    for (size_t i = 0; i < sequence->count; i++) {
        count += !sequence->tokens[i].is_matched && !sequence->tokens[i].is_padding;
    }
    return count;
}
