/* A hash table from 64-bit keys to non-zero 64-bit values. All zeros is an empty one. */
#ifndef FD_BASE_MAP_H
#define FD_BASE_MAP_H

#include <stdint.h>

#include "base/arena.h"
#include "base/hash.h"

typedef struct fd_map_entry {
    uint64_t key;
    uint64_t value;
} fd_map_entry;

typedef struct fd_map {
    fd_map_entry *entries;
    size_t count;
    size_t capacity;
} fd_map;

/* Makes room for this many keys in all. */
void fd_map_reserve(fd_arena *arena, fd_map *map, size_t count);

static inline fd_map_entry *fd_map_slot(const fd_map *map, uint64_t key) {
    const size_t mask = map->capacity - 1;
    size_t at = fd_mix(0, key) & mask;
    while (map->entries[at].value && map->entries[at].key != key) {
        at = (at + 1) & mask;
    }
    return &map->entries[at];
}

/* For a key that will soon be used, in a table that is larger than the cache. */
static inline void fd_map_prefetch(const fd_map *map, uint64_t key) {
    if (map->capacity) {
        __builtin_prefetch(&map->entries[fd_mix(0, key) & (map->capacity - 1)]);
    }
}

/* 0 if the key is absent. */
static inline uint64_t fd_map_get(const fd_map *map, uint64_t key) {
    return map->count ? fd_map_slot(map, key)->value : 0;
}

/* Returns the value that the key had, or 0. */
static inline uint64_t fd_map_put(fd_arena *arena, fd_map *map, uint64_t key, uint64_t value) {
    if (map->count * 3 >= map->capacity * 2) {
        fd_map_reserve(arena, map, 2 * map->capacity);
    }
    fd_map_entry *entry = fd_map_slot(map, key);
    const uint64_t old = entry->value;
    map->count += !old;
    *entry = (fd_map_entry){key, value};
    return old;
}

/* Empties the table and keeps its memory. */
void fd_map_clear(fd_map *map);

#endif
