/* Little-endian numbers and varints, into a buffer and out of one. */
#ifndef FD_TRACE_BYTES_H
#define FD_TRACE_BYTES_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "base/arena.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "firstdiff needs a little-endian machine"
#endif

enum { FD_VARINT_BYTES = 10 };

typedef FD_VECTOR(uint8_t) fd_bytes;

/* The put functions do not check for room: reserve it first. */
static inline void fd_bytes_reserve(fd_arena *arena, fd_bytes *bytes, size_t more) {
    FD_RESERVE(arena, *bytes, bytes->count + more);
}

static inline void fd_put(fd_bytes *bytes, const void *data, size_t size) {
    if (size) {
        memcpy(bytes->items + bytes->count, data, size);
        bytes->count += size;
    }
}

static inline void fd_put_varint(fd_bytes *bytes, uint64_t value) {
    uint8_t *at = bytes->items + bytes->count;
    for (; value >= 0x80; value >>= 7) {
        *at++ = (uint8_t)(value | 0x80);
    }
    *at++ = (uint8_t)value;
    bytes->count = (size_t)(at - bytes->items);
}

static inline uint64_t fd_zigzag(int64_t value) {
    return ((uint64_t)value << 1) ^ (value < 0 ? UINT64_MAX : 0);
}

static inline int64_t fd_unzigzag(uint64_t value) {
    return (int64_t)((value >> 1) ^ (value & 1 ? UINT64_MAX : 0));
}

/* Reading past the end gives zeros and sets `failed`, so that a parser checks once. */
typedef struct fd_cursor {
    const uint8_t *at;
    size_t left;
    bool failed;
} fd_cursor;

static inline const uint8_t *fd_take(fd_cursor *cursor, uint64_t size) {
    if (size > cursor->left) {
        cursor->failed = true;
        cursor->left = 0;
        return NULL;
    }
    const uint8_t *start = cursor->at;
    cursor->at += size;
    cursor->left -= size;
    return start;
}

static inline uint64_t fd_take_u64(fd_cursor *cursor) {
    uint64_t value = 0;
    const uint8_t *start = fd_take(cursor, sizeof value);
    if (start) {
        memcpy(&value, start, sizeof value);
    }
    return value;
}

static inline uint64_t fd_take_varint(fd_cursor *cursor) {
    if (__builtin_expect(cursor->left && *cursor->at < 0x80, 1)) {
        cursor->left--;
        return *cursor->at++;
    }
    if (cursor->left > 1 && cursor->at[1] < 0x80) {
        cursor->left -= 2;
        cursor->at += 2;
        return (cursor->at[-2] & 0x7fU) | (uint64_t)cursor->at[-1] << 7;
    }
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 64 && cursor->left; shift += 7) {
        const uint8_t byte = *cursor->at++;
        cursor->left--;
        value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80) {
            return value;
        }
    }
    cursor->failed = true;
    return 0;
}

/* A varint that must be below `limit`. */
static inline uint64_t fd_take_below(fd_cursor *cursor, uint64_t limit) {
    const uint64_t value = fd_take_varint(cursor);
    if (value >= limit) {
        cursor->failed = true;
        return 0;
    }
    return value;
}

/* A record that starts with its length. */
static inline fd_cursor fd_take_record(fd_cursor *cursor) {
    const uint64_t size = fd_take_varint(cursor);
    const uint8_t *start = fd_take(cursor, size);
    return (fd_cursor){start, start ? size : 0, cursor->failed};
}

#endif
