/* The secret under which a trace hashes its tokens, so that whoever is given the trace cannot look
 * them up. No trace holds it. */
#ifndef FD_RECORD_TOKEN_KEY_H
#define FD_RECORD_TOKEN_KEY_H

#include <stdint.h>

#include "base/arena.h"

#define FD_TOKEN_KEY_VARIABLE "FIRSTDIFF_TOKEN_KEY"

typedef struct fd_token_key {
    uint64_t words[2];
} fd_token_key;

/* The variable's value, or else the user's own secret, which the first call makes. A user with no
 * home gets a new one each time. */
const char *fd_token_secret(fd_arena *arena);
fd_token_key fd_token_key_of(const char *secret);
/* SipHash-1-3 of the id's eight bytes. Some tokens can be guessed, such as padding, and with our
 * other hashes two of those would give the key away. */
uint64_t fd_hash_token(const fd_token_key *key, uint64_t id);

#endif
