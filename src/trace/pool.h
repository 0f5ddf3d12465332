/* Keeps one copy of what the ranks of a run repeat: their strings, frames, layouts and sites. */
#ifndef FD_TRACE_POOL_H
#define FD_TRACE_POOL_H

#include "base/map.h"

typedef struct fd_pool_item {
    const void *bytes;
    size_t size;
} fd_pool_item;

/* One thread's. With `arena` set and the rest zeros, it is empty. */
typedef struct fd_pool {
    fd_arena *arena; /* for the copies */
    fd_arena index;  /* for the rest; free it when nothing more is to be added */
    fd_map by_hash;
    FD_VECTOR(fd_pool_item) items;
} fd_pool;

/* A copy of the bytes with a NUL after them, which others may have been given too. */
const void *fd_pool_share(fd_pool *pool, const void *bytes, size_t size);

#endif
