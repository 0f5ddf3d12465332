/* 64-bit hashes for tables and keys. Traces store some of them: docs/internals/trace-format.md
 * fixes these. */
#ifndef FD_BASE_HASH_H
#define FD_BASE_HASH_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

static inline uint64_t fd_mix(uint64_t hash, uint64_t value) {
    hash = hash * 0x9e3779b97f4a7c15U + value + 1;
    hash = (hash ^ (hash >> 32)) * 0xd6e8feb86659fd93U;
    return hash ^ (hash >> 32);
}

static inline uint64_t fd_hash_bytes(const void *data, size_t size) {
    const unsigned char *bytes = data;
    uint64_t hash = fd_mix(0, size);
    for (size_t at = 0; at < size; at += 8) {
        uint64_t word = 0;
        memcpy(&word, bytes + at, size - at < 8 ? size - at : 8);
        hash = fd_mix(hash, word);
    }
    return hash;
}

static inline uint64_t fd_hash_string(const char *text) {
    return fd_hash_bytes(text, strlen(text));
}

#endif
