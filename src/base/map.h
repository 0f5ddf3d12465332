/* A hash table from 64-bit keys to non-zero 64-bit values. All zeros is an empty one. */
#ifndef FD_BASE_MAP_H
#define FD_BASE_MAP_H

#include <stdint.h>

#include "base/arena.h"

typedef struct fd_map {
    struct fd_map_entry *entries;
    size_t count;
    size_t capacity;
} fd_map;

/* 0 if the key is absent. */
uint64_t fd_map_get(const fd_map *map, uint64_t key);
/* Returns the value that the key had, or 0. */
uint64_t fd_map_put(fd_arena *arena, fd_map *map, uint64_t key, uint64_t value);
/* Empties the table and keeps its memory. */
void fd_map_clear(fd_map *map);

#endif
