/* Finds a trainer's sequence among the passes of a server.
 *
 * A server's batch changes from pass to pass, and with a prefix cache a request begins in the
 * middle of what another has computed. Its passes then cannot be joined by themselves. But each
 * token has its position, so the trainer's text says which belong together. This goes back from the
 * end of the text, and takes for each position the latest earlier token that fits.
 *
 * Two requests may decode one token at one position, after different texts. Where that leaves a
 * choice, the token is not compared. */
#include "analysis/rollouts/rollouts.h"

typedef struct fd_served_token {
    fd_token_place place;
    uint64_t previous; /* with the same hash and position, from 1 */
} fd_served_token;

static uint64_t key_of(uint32_t hash, size_t position) { return fd_mix(hash, position); }

void fd_index_served(fd_arena *arena, fd_served_index *index, const fd_passes *passes) {
    for (size_t i = 0; i < passes->count; i++) {
        fd_pass *pass = passes->items[i];
        if (!fd_is_flat_batch(pass)) {
            continue;
        }
        for (uint32_t at = 0; at < pass->tokens.count; at++) {
            const fd_token *token = &pass->tokens.tokens[at];
            const uint64_t previous =
                fd_map_put(arena, &index->latest, key_of(token->hash, token->position),
                           index->tokens.count + 1);
            FD_PUSH(arena, index->tokens,
                    (fd_served_token){{.pass = pass, .index = at, .position = token->position},
                                      previous});
        }
    }
}

/* Tokens of one pass at rising positions, up to a given one. */
typedef struct stretch {
    size_t length;
    size_t fitting; /* how many of the last are the text's */
} stretch;

static stretch stretch_up_to(const fd_token_place *place, const fd_sequence *text) {
    const fd_token *token = &place->pass->tokens.tokens[place->index];
    stretch found = {1, 1};
    for (; found.length <= place->index && token[-1].position + 1 == token->position; token--) {
        found.fitting += found.fitting == found.length &&
                         token[-1].hash == fd_token_hash(&text->tokens[token[-1].position]);
        found.length++;
    }
    return found;
}

/* A short stretch may be requests that decode at neighbouring positions. A long one is a prompt. */
static bool may_fit(stretch found) {
    return found.fitting == found.length || found.length < FD_FEWEST_MATCHED_TOKENS;
}

static bool precedes(const fd_token_place *a, const fd_token_place *b) {
    return a->pass->finder == b->pass->finder &&
           (a->pass->number < b->pass->number || (a->pass == b->pass && a->index + 1 == b->index));
}

typedef struct choice {
    const fd_token_place *latest; /* NULL if none fits */
    bool is_unique;
} choice;

/* Among the tokens at a position that come after one and before another. Either may be NULL. */
static choice choose(const fd_served_index *index, const fd_sequence *text, size_t position,
                     const fd_token_place *after, const fd_token_place *before) {
    choice found = {0};
    const uint64_t key = key_of(fd_token_hash(&text->tokens[position]), position);
    for (uint64_t entry = fd_map_get(&index->latest, key); entry;
         entry = index->tokens.items[entry - 1].previous) {
        const fd_token_place *place = &index->tokens.items[entry - 1].place;
        const bool is_early =
            before ? precedes(place, before) : place->pass->time <= fd_first_pass(text)->time;
        const bool is_late = !after || place->pass->finder != after->pass->finder ||
                             place->pass->number >= after->pass->number;
        if (is_early && is_late && place->position == position &&
            may_fit(stretch_up_to(place, text))) {
            if (found.latest) {
                return (choice){found.latest, false};
            }
            found = (choice){place, true};
        }
    }
    return found;
}

/* A long stretch is taken whole, so that a prompt costs one search. Returns false if some position
 * has no token. */
static bool follow_back(const fd_served_index *index, const fd_sequence *text,
                        fd_sequence *served) {
    for (size_t end = served->count; end;) {
        const fd_token_place *last =
            choose(index, text, end - 1, NULL, end < served->count ? &served->tokens[end] : NULL)
                .latest;
        if (!last) {
            return false;
        }
        const stretch found = stretch_up_to(last, text);
        const size_t taken = found.length < FD_FEWEST_MATCHED_TOKENS ? 1 : found.length;
        for (uint32_t back = 0; back < taken; back++) {
            served->tokens[--end] = (fd_token_place){
                .pass = last->pass, .index = last->index - back, .position = last->position - back};
        }
    }
    return true;
}

static bool is_read_with_previous(const fd_sequence *served, size_t position) {
    return position && served->tokens[position].pass == served->tokens[position - 1].pass;
}

/* What one pass reads from position 0 on has the same text before it, whichever request it is. */
static void leave_out_doubtful(const fd_served_index *index, const fd_sequence *text,
                               fd_sequence *served) {
    size_t start = 1;
    while (start < served->count && is_read_with_previous(served, start)) {
        start++;
    }
    served->prompt = start;
    const fd_token_place *sure = NULL;
    for (size_t end = start + 1; start < served->count; start = end++) {
        while (end < served->count && is_read_with_previous(served, end)) {
            end++;
        }
        const bool is_unique =
            choose(index, text, end - 1, sure, end < served->count ? &served->tokens[end] : NULL)
                .is_unique;
        const bool is_whole = end - start == 1 || end - start >= FD_FEWEST_MATCHED_TOKENS;
        for (size_t i = start; i < end; i++) {
            served->tokens[i].is_doubtful =
                !is_unique || (!is_whole && i + 1 < end &&
                               !choose(index, text, i, sure, &served->tokens[i + 1]).is_unique);
        }
        sure = is_unique ? &served->tokens[end - 1] : sure;
        served->prompt = end - start > 1 ? end : served->prompt;
    }
}

fd_match fd_match_served(fd_arena *arena, const fd_served_index *index, fd_sequence *text) {
    size_t length = text->count;
    while (length && text->tokens[length - 1].is_padding) {
        length--;
    }
    /* A sampler never reads the last token that it draws. */
    if (!index->tokens.count || length < 2) {
        return (fd_match){.count = 0};
    }
    fd_sequence *served = FD_NEW(arena, fd_sequence, 1);
    *served = (fd_sequence){.tokens = FD_NEW(arena, fd_token_place, length - 1),
                            .count = length - 1,
                            .is_sampled = true,
                            .is_served = true};
    if (!follow_back(index, text, served)) {
        return (fd_match){.count = 0};
    }

    leave_out_doubtful(index, text, served);
    return (fd_match){.sides = {served, text}, .count = served->count};
}
