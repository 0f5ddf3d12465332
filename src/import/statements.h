/* Quoted Python, as statements of dotted names. It is no parser: a window starts anywhere, even
 * inside a docstring, and may have lost its indentation. */
#ifndef FD_IMPORT_STATEMENTS_H
#define FD_IMPORT_STATEMENTS_H

#include "model/excerpts.h"

typedef struct fd_word {
    const char *text; /* not ended by a NUL */
    size_t length;
    uint32_t line;
    int depth;         /* in brackets */
    char follower;     /* the next character that is no space; '=' never stands for "==" */
    bool is_attribute; /* of what is not a name, as in `f(x).y` */
} fd_word;

typedef struct fd_statement {
    size_t first_word;
    size_t end_word;
    size_t first_value; /* the words before it are assigned to */
    bool keeps_target;  /* as `x += y` and `x[i] = y` do */
    uint32_t first_line;
    uint32_t last_line;
    size_t indent;
} fd_statement;

/* Start one as `fd_code code = {.arena = arena}`. It can be filled again and again. */
typedef struct fd_code {
    fd_arena *arena;
    FD_VECTOR(fd_word) words;
    FD_VECTOR(fd_statement) statements;
} fd_code;

/* Fills `code` with the statements that lead up to a line of the window, the last being the one
 * that holds it. False if none does. */
bool fd_read_code(fd_code *code, const fd_window *window, uint32_t line);
/* Whether the word is one of the space-separated `words`. */
bool fd_word_is(const fd_word *word, const char *words);

#endif
