/* Whether, in quoted source, a value has just been through a collective. */
#ifndef FD_IMPORT_PROVENANCE_H
#define FD_IMPORT_PROVENANCE_H

#include "model/excerpts.h"

/* A dotted name, such as `self.optimizer.step`. */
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

enum { FD_MOST_COLLECTIVES = 4 };

typedef struct fd_value_history {
    fd_provenance role;
    fd_word collectives[FD_MOST_COLLECTIVES]; /* the latest first */
    size_t collective_count;
} fd_value_history;

/* The history of what `op`, in the last statement of `code`, was given or made. */
fd_value_history fd_trace_value(const fd_code *code, const char *op, bool is_input);
/* Whether the last statement calls `op` as a function, of a module or by its bare name. */
bool fd_calls_function(const fd_code *code, const char *op);

#endif
