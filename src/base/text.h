/* Building and testing strings. */
#ifndef FD_BASE_TEXT_H
#define FD_BASE_TEXT_H

#include <stdbool.h>
#include <string.h>

#include "base/arena.h"

/* Start one as `fd_text text = {.arena = arena}`. */
typedef struct fd_text {
    fd_arena *arena;
    FD_VECTOR(char) chars;
} fd_text;

void fd_append(fd_text *text, const char *format, ...) FD_PRINTF(2);
void fd_append_bytes(fd_text *text, const char *bytes, size_t size);
/* Valid until the next append. */
const char *fd_text_string(const fd_text *text);

static inline bool fd_equal(const char *a, const char *b) { return strcmp(a, b) == 0; }

static inline bool fd_starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool fd_ends_with(const char *text, const char *suffix);
/* Whether `word` is one of the space-separated `words`. */
bool fd_is_one_of(const char *word, const char *words);
const char *fd_base_name(const char *path);
/* Replaces each `old`, which is not empty, by one character, in place. */
void fd_replace_all(char *text, const char *old, char replacement);
/* Adds a string to a list, unless it is there. It is not copied. */
void fd_add_once(fd_arena *arena, fd_strings *list, const char *text);
/* "a, b and c". A list of more than `most` names ends in "and 12 more". */
const char *fd_list_text(fd_arena *arena, const fd_strings *names, size_t most);
/* The same, with at most four names. */
const char *fd_names_text(fd_arena *arena, const fd_strings *names);

#endif
