#include "base/occurrence.h"

#include <string.h>

typedef struct fd_occurrence_key {
    uint64_t key;
    uint32_t first;  /* the earliest item of the second list that is left */
    int32_t surplus; /* of the second list's items over the first's */
} fd_occurrence_key;

static size_t table_size(size_t length) {
    size_t size = 4;
    while (size < 2 * length) {
        size *= 2;
    }
    return size;
}

fd_occurrences fd_occurrences_for(fd_arena *arena, size_t length_a, size_t length_b) {
    if (length_a > INT32_MAX || length_b > INT32_MAX) {
        fd_throw_oom();
    }
    return (fd_occurrences){
        .keys = {fd_take_room(arena, length_a, sizeof(uint64_t)),
                 fd_take_room(arena, length_b, sizeof(uint64_t))},
        .matches = fd_take_room(arena, length_a, sizeof(uint32_t)),
        .next = fd_take_room(arena, length_b, sizeof(uint32_t)),
        .table = fd_take_room(arena, table_size(length_b), sizeof(fd_occurrence_key))};
}

static size_t first_slot(size_t size, uint64_t key) { return (key >> 1) & (size - 1); }

static uint32_t slot_of(const fd_occurrence_key *table, size_t size, uint64_t key) {
    size_t at = first_slot(size, key);
    while (table[at].key && table[at].key != key) {
        at = (at + 1) & (size - 1);
    }
    return (uint32_t)at;
}

/* The table of a long step is far larger than the cache, so slots are fetched so many items ahead.
 */
enum { AHEAD = 16 };

/* Leaves the slot of each item of the first list in its match, so that each key is looked up once.
 */
static void count_keys(const fd_occurrences *lists, size_t length_a, size_t length_b) {
    const size_t size = table_size(length_b);
    fd_occurrence_key *table = memset(lists->table, 0, size * sizeof *table);
    for (size_t i = length_b; i-- > 0;) {
        __builtin_prefetch(&table[first_slot(size, lists->keys[1][i < AHEAD ? 0 : i - AHEAD])]);
        const uint64_t key = lists->keys[1][i];
        fd_occurrence_key *entry = &table[slot_of(table, size, key)];
        lists->next[i] = entry->key ? entry->first : FD_NO_MATCH;
        *entry = (fd_occurrence_key){key, (uint32_t)i, key ? entry->surplus + 1 : 0};
    }
    for (size_t i = 0; i < length_a; i++) {
        __builtin_prefetch(
            &table[first_slot(size, lists->keys[0][i + AHEAD < length_a ? i + AHEAD : i])]);
        lists->matches[i] = slot_of(table, size, lists->keys[0][i]);
        table[lists->matches[i]].surplus--;
    }
}

void fd_pair_unique_keys(const fd_occurrences *lists, size_t length_a, size_t length_b) {
    count_keys(lists, length_a, length_b);
    for (size_t i = 0; i < length_a; i++) {
        const fd_occurrence_key *entry = &lists->table[lists->matches[i]];
        const bool is_paired =
            entry->key && !entry->surplus && lists->next[entry->first] == FD_NO_MATCH;
        lists->matches[i] = is_paired ? entry->first : FD_NO_MATCH;
    }
}

void fd_pair_by_occurrence(const fd_occurrences *lists, size_t length_a, size_t length_b,
                           bool needs_equal_counts) {
    count_keys(lists, length_a, length_b);
    fd_occurrence_key *table = lists->table;
    for (size_t i = 0; i < length_a; i++) {
        __builtin_prefetch(&table[lists->matches[i + AHEAD < length_a ? i + AHEAD : i]]);
        fd_occurrence_key *entry = &table[lists->matches[i]];
        const bool is_paired =
            entry->key && entry->first != FD_NO_MATCH && !(needs_equal_counts && entry->surplus);
        lists->matches[i] = is_paired ? entry->first : FD_NO_MATCH;
        entry->first = is_paired ? lists->next[entry->first] : entry->first;
    }
}
