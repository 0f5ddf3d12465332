/* Keeps credentials out of traces, which people attach to tickets. */
#ifndef FD_BASE_SECRETS_H
#define FD_BASE_SECRETS_H

#include <stdbool.h>

#include "base/arena.h"

#define FD_MASK "***"

/* Whether a variable or an option of this name is likely to hold a secret. */
bool fd_is_secret_name(const char *name, size_t length);

/* Whether an environment variable can change what a job computes, and holds no secret. */
bool fd_is_relevant_variable(const char *name, size_t length);

/* Masks tokens of known shapes, and so is safe on code. It may return `text` itself. */
const char *fd_mask_tokens(fd_arena *arena, const char *text);
/* Also masks the credentials in URLs, the paths of webhooks, and the value in `secret=value`,
 * `--secret value` and `"secret": value`. It too may return `text`. */
const char *fd_mask_patterns(fd_arena *arena, const char *text);
/* Also masks the values of this process's secret variables. It returns a copy. */
const char *fd_mask_secrets(fd_arena *arena, const char *text);

#endif
