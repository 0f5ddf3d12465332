#include "base/map.h"

void fd_map_reserve(fd_arena *arena, fd_map *map, size_t count) {
    fd_map larger = {.count = map->count, .capacity = 16};
    while (larger.capacity * 2 <= count * 3) {
        larger.capacity *= 2;
    }
    if (larger.capacity <= map->capacity) {
        return;
    }
    larger.entries = FD_NEW(arena, fd_map_entry, larger.capacity);
    for (size_t i = 0; i < map->capacity; i++) {
        if (map->entries[i].value) {
            *fd_map_slot(&larger, map->entries[i].key) = map->entries[i];
        }
    }
    *map = larger;
}

void fd_map_clear(fd_map *map) {
    if (map->count) {
        memset(map->entries, 0, map->capacity * sizeof *map->entries);
        map->count = 0;
    }
}
