/* Pairs the n-th item that has a key with the n-th that has it in another list. */
#ifndef FD_BASE_OCCURRENCE_H
#define FD_BASE_OCCURRENCE_H

#include <stdbool.h>
#include <stdint.h>

#include "base/map.h"

#define FD_NO_MATCH UINT32_MAX

/* Two lists of keys, which are well-mixed hashes. An item whose key is 0 is never paired. */
typedef struct fd_occurrences {
    uint64_t *keys[2];
    uint32_t
        *matches; /* for each item of the first list: its place in the second, or FD_NO_MATCH */
    uint32_t *next;
    struct fd_occurrence_key *table;
} fd_occurrences;

/* Has room for lists of up to these lengths, and can be used again and again. */
fd_occurrences fd_occurrences_for(fd_arena *arena, size_t length_a, size_t length_b);
/* With `needs_equal_counts`, only keys that both lists have equally often make pairs. */
void fd_pair_by_occurrence(const fd_occurrences *lists, size_t length_a, size_t length_b,
                           bool needs_equal_counts);

/* Only keys that each list has once make pairs. */
void fd_pair_unique_keys(const fd_occurrences *lists, size_t length_a, size_t length_b);

/* For items that arrive one at a time: how often `key` has come before. It is counted. */
static inline uint64_t fd_count_occurrence(fd_arena *arena, fd_map *counts, uint64_t key) {
    const uint64_t earlier = fd_map_get(counts, key);
    fd_map_put(arena, counts, key, earlier + 1);
    return earlier;
}

#endif
