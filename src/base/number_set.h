/* A set of numbers of which many lie close together, such as the storages that a step makes. It
 * takes about a bit for each, where a map would take 30 bytes. All zeros is an empty one. */
#ifndef FD_BASE_NUMBER_SET_H
#define FD_BASE_NUMBER_SET_H

#include <stdbool.h>

#include "base/map.h"

typedef struct fd_number_set {
    fd_map words;
} fd_number_set;

static inline bool fd_set_has(const fd_number_set *set, uint64_t number) {
    return fd_map_get(&set->words, number / 64) >> (number % 64) & 1;
}

static inline void fd_set_add(fd_arena *arena, fd_number_set *set, uint64_t number) {
    const uint64_t word = fd_map_get(&set->words, number / 64);
    fd_map_put(arena, &set->words, number / 64, word | (uint64_t)1 << (number % 64));
}

#endif
