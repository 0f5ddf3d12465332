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

static uint32_t slot_of(const fd_occurrence_key *table, size_t size, uint64_t key) {
    size_t at = (key >> 1) & (size - 1);
    while (table[at].key && table[at].key != key) {
        at = (at + 1) & (size - 1);
    }
    return (uint32_t)at;
}

void fd_pair_by_occurrence(const fd_occurrences *lists, size_t length_a, size_t length_b,
                           bool needs_equal_counts) {
    const size_t size = table_size(length_b);
    fd_occurrence_key *table = memset(lists->table, 0, size * sizeof *table);
    for (size_t i = length_b; i-- > 0;) {
        const uint64_t key = lists->keys[1][i];
        fd_occurrence_key *entry = &table[slot_of(table, size, key)];
        lists->next[i] = entry->key ? entry->first : FD_NO_MATCH;
        *entry = (fd_occurrence_key){key, (uint32_t)i, key ? entry->surplus + 1 : 0};
    }
    /* The matches hold slots at first, so that each key is looked up once. */
    for (size_t i = 0; i < length_a; i++) {
        lists->matches[i] = slot_of(table, size, lists->keys[0][i]);
        table[lists->matches[i]].surplus--;
    }
    for (size_t i = 0; i < length_a; i++) {
        fd_occurrence_key *entry = &table[lists->matches[i]];
        const bool is_paired =
            entry->key && entry->first != FD_NO_MATCH && !(needs_equal_counts && entry->surplus);
        lists->matches[i] = is_paired ? entry->first : FD_NO_MATCH;
        entry->first = is_paired ? lists->next[entry->first] : entry->first;
    }
}
