/* Keeps credentials out of quoted source, where `key=len` is code and must stay readable. */
#ifndef FD_BASE_SOURCE_SECRETS_H
#define FD_BASE_SOURCE_SECRETS_H

#include "base/arena.h"

/* Masks a string that is given to a secret's name or that looks like a token, and what
 * fd_mask_secrets finds in other strings and in a line of a shell command. */
const char *fd_mask_source(fd_arena *arena, const char *line);

/* The same for a whole file, whose lines keep their numbers. It does not look at the environment,
 * so one file always gives one result: runs are aligned by these copies, and `confirm` hashes them.
 */
const char *fd_mask_source_file(fd_arena *arena, const char *text);

#endif
