#include "trace/pool.h"

#include <string.h>

/* Several times as fast as fd_hash_bytes, and weaker: a collision only costs a copy. */
static uint64_t quick_hash(const uint8_t *bytes, size_t size) {
    uint64_t hash = size;
    for (; size >= sizeof hash; bytes += sizeof hash, size -= sizeof hash) {
        uint64_t word = 0;
        memcpy(&word, bytes, sizeof word);
        hash = (hash << 23 | hash >> 41) + word * 0x9e3779b97f4a7c15U;
    }
    while (size--) {
        hash = hash * 257 + *bytes++;
    }
    return hash;
}

const void *fd_pool_share(fd_pool *pool, const void *bytes, size_t size) {
    const uint64_t hash = quick_hash(bytes, size);
    const uint64_t number = fd_map_get(&pool->by_hash, hash);
    const fd_pool_item *known = number ? &pool->items.items[number - 1] : NULL;
    if (known && known->size == size && (!size || memcmp(known->bytes, bytes, size) == 0)) {
        return known->bytes;
    }
    const fd_pool_item item = {fd_copy_string(pool->arena, bytes, size), size};
    FD_PUSH(&pool->index, pool->items, item);
    fd_map_put(&pool->index, &pool->by_hash, hash, pool->items.count);
    return item.bytes;
}
