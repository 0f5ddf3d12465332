#include "base/map.h"

#include "base/hash.h"

typedef struct fd_map_entry {
    uint64_t key;
    uint64_t value;
} fd_map_entry;

static fd_map_entry *slot_of(const fd_map *map, uint64_t key) {
    const size_t mask = map->capacity - 1;
    size_t at = fd_mix(0, key) & mask;
    while (map->entries[at].value && map->entries[at].key != key) {
        at = (at + 1) & mask;
    }
    return &map->entries[at];
}

static void enlarge(fd_arena *arena, fd_map *map) {
    fd_map larger = {.count = map->count, .capacity = map->capacity ? map->capacity * 4 : 16};
    larger.entries = FD_NEW(arena, fd_map_entry, larger.capacity);
    for (size_t i = 0; i < map->capacity; i++) {
        if (map->entries[i].value) {
            *slot_of(&larger, map->entries[i].key) = map->entries[i];
        }
    }
    *map = larger;
}

uint64_t fd_map_get(const fd_map *map, uint64_t key) {
    return map->count ? slot_of(map, key)->value : 0;
}

uint64_t fd_map_put(fd_arena *arena, fd_map *map, uint64_t key, uint64_t value) {
    if (map->count * 3 >= map->capacity * 2) {
        enlarge(arena, map);
    }
    fd_map_entry *entry = slot_of(map, key);
    const uint64_t old = entry->value;
    map->count += !old;
    *entry = (fd_map_entry){key, value};
    return old;
}

void fd_map_clear(fd_map *map) {
    if (map->count) {
        memset(map->entries, 0, map->capacity * sizeof *map->entries);
        map->count = 0;
    }
}
