/* Keeps credentials out of traces, which people attach to tickets. */
#ifndef FD_BASE_SECRETS_H
#define FD_BASE_SECRETS_H

#include <stdbool.h>

#include "base/arena.h"

/* Whether a variable or an option of this name is likely to hold a secret. */
bool fd_is_secret_name(const char *name, size_t length);

/* Whether an environment variable can change what a job computes, and holds no secret. */
bool fd_is_relevant_variable(const char *name, size_t length);

/* Masks the values of this process's secret variables, the credentials in URLs, and the value in
 * `secret=value`, `--secret value` and `"secret": value`. */
const char *fd_mask_secrets(fd_arena *arena, const char *text);

#endif
