/* Random lists of keys, against pairing by counting. */
#include "base/occurrence.h"
#include "support/check.h"

enum { LONGEST = 40, KEYS = 9 };

static size_t count_of(const uint64_t *keys, size_t length, uint64_t key) {
    size_t count = 0;
    for (size_t i = 0; i < length; i++) {
        count += keys[i] == key;
    }
    return count;
}

static uint32_t naive_match(const fd_occurrences *lists, const size_t lengths[2], size_t index,
                            bool needs_equal_counts) {
    const uint64_t *a = lists->keys[0];
    const uint64_t *b = lists->keys[1];
    const uint64_t key = a[index];
    if (!key ||
        (needs_equal_counts && count_of(a, lengths[0], key) != count_of(b, lengths[1], key))) {
        return FD_NO_MATCH;
    }
    for (uint32_t i = 0; i < lengths[1]; i++) {
        if (b[i] == key && count_of(b, i, key) == count_of(a, index, key)) {
            return i;
        }
    }
    return FD_NO_MATCH;
}

static void pairs_are_the_nth_with_the_nth(void) {
    fd_arena arena = {0};
    const fd_occurrences lists = fd_occurrences_for(&arena, LONGEST, LONGEST);
    size_t pairs = 0;
    for (uint64_t trial = 0; trial < 2000; trial++) {
        uint64_t seed = trial;
        /* Keys that differ only in their high bits all want one slot of the table. */
        const uint64_t spread = trial % 3 ? next_random(&seed) : (uint64_t)1 << 40;
        const bool needs_equal_counts = trial % 2;
        size_t lengths[2];
        for (int side = 0; side < 2; side++) {
            lengths[side] = next_random(&seed) % (LONGEST + 1);
            for (size_t i = 0; i < lengths[side]; i++) {
                lists.keys[side][i] = next_random(&seed) % KEYS * spread;
            }
        }
        fd_pair_by_occurrence(&lists, lengths[0], lengths[1], needs_equal_counts);
        for (size_t i = 0; i < lengths[0]; i++) {
            CHECK(lists.matches[i] == naive_match(&lists, lengths, i, needs_equal_counts));
            pairs += lists.matches[i] != FD_NO_MATCH;
        }
        fd_pair_unique_keys(&lists, lengths[0], lengths[1]);
        for (size_t i = 0; i < lengths[0]; i++) {
            const bool is_unique = count_of(lists.keys[0], lengths[0], lists.keys[0][i]) == 1;
            CHECK(lists.matches[i] ==
                  (is_unique ? naive_match(&lists, lengths, i, true) : FD_NO_MATCH));
        }
    }
    CHECK(pairs > 1000);
    fd_arena_free(&arena);
}

static void counts_are_of_earlier_items(void) {
    fd_arena arena = {0};
    fd_map counts = {0};
    uint64_t keys[500];
    uint64_t seed = 1;
    for (size_t i = 0; i < FD_COUNT(keys); i++) {
        keys[i] = next_random(&seed) % 50;
        CHECK(fd_count_occurrence(&arena, &counts, keys[i]) == count_of(keys, i, keys[i]));
    }
    fd_arena_free(&arena);
}

int main(void) {
    RUN(pairs_are_the_nth_with_the_nth);
    RUN(counts_are_of_earlier_items);
    return finish();
}
