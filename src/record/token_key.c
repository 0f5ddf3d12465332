#include "record/token_key.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/text.h"

enum { SECRET_DIGITS = 32 };

static const char *read_secret(fd_arena *arena, const char *path) {
    char *secret = FD_NEW(arena, char, SECRET_DIGITS + 1);
    FILE *file = fopen(path, "re");
    if (!file) {
        return NULL;
    }
    const size_t length = fread(secret, 1, SECRET_DIGITS, file);
    fclose(file);
    return length == SECRET_DIGITS ? secret : NULL;
}

/* Ranks start together. Only the first link succeeds, so all of them then read one whole file. */
static void offer_secret(fd_arena *arena, const char *path, const char *secret) {
    char *draft = fd_format(arena, "%s.XXXXXX", path);
    const int file = mkstemp(draft);
    if (file < 0) {
        return;
    }
    const bool is_written = write(file, secret, SECRET_DIGITS) == SECRET_DIGITS;
    if (close(file) == 0 && is_written) {
        (void)!link(draft, path);
    }
    unlink(draft);
}

const char *fd_token_secret(fd_arena *arena) {
    const char *chosen = getenv(FD_TOKEN_KEY_VARIABLE);
    if (chosen && *chosen) {
        return chosen;
    }
    uint64_t random[2] = {0, 0};
    (void)!getentropy(random, sizeof random);
    const char *fresh = fd_format(arena, "%016" PRIx64 "%016" PRIx64, random[0], random[1]);
    const char *cache = getenv("XDG_CACHE_HOME");
    const char *home = getenv("HOME");
    cache = cache && *cache ? cache : home && *home ? fd_format(arena, "%s/.cache", home) : NULL;
    if (!cache) {
        return fresh;
    }
    const char *path = fd_format(arena, "%s/firstdiff/token-key", cache);
    if (access(path, F_OK) != 0) {
        mkdir(cache, 0700);
        mkdir(fd_format(arena, "%s/firstdiff", cache), 0777);
        offer_secret(arena, path, fresh);
    }
    const char *kept = read_secret(arena, path);
    return kept ? kept : fresh;
}

fd_token_key fd_token_key_of(const char *secret) {
    const size_t half = strlen(secret) / 2;
    return (fd_token_key){{fd_hash_bytes(secret, half), fd_hash_string(secret + half)}};
}

static uint64_t rotate(uint64_t word, int bits) { return word << bits | word >> (64 - bits); }

static void sip_round(uint64_t v[4]) {
    v[0] += v[1];
    v[2] += v[3];
    v[1] = rotate(v[1], 13) ^ v[0];
    v[3] = rotate(v[3], 16) ^ v[2];
    v[0] = rotate(v[0], 32) + v[3];
    v[2] += v[1];
    v[1] = rotate(v[1], 17) ^ v[2];
    v[3] = rotate(v[3], 21) ^ v[0];
    v[2] = rotate(v[2], 32);
}

uint64_t fd_hash_token(const fd_token_key *key, uint64_t id) {
    uint64_t v[] = {key->words[0] ^ 0x736f6d6570736575U, key->words[1] ^ 0x646f72616e646f6dU,
                    key->words[0] ^ 0x6c7967656e657261U, key->words[1] ^ 0x7465646279746573U};
    const uint64_t blocks[] = {id, (uint64_t)sizeof id << 56};
    for (int i = 0; i < 2; i++) {
        v[3] ^= blocks[i];
        sip_round(v);
        v[0] ^= blocks[i];
    }
    v[2] ^= 0xff;
    for (int i = 0; i < 3; i++) {
        sip_round(v);
    }
    return v[0] ^ v[1] ^ v[2] ^ v[3];
}
