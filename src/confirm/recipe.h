/* How a run was launched, as far as its trace tells, and what stands in the way of doing it again.
 */
#ifndef FD_CONFIRM_RECIPE_H
#define FD_CONFIRM_RECIPE_H

#include "trace/model.h"

typedef struct fd_recipe {
    const char *text;   /* the command, as a shell would take it */
    fd_strings command; /* ends with NULL */
    const char *directory;
    fd_facts changes; /* to our own environment; a NULL value removes the variable */
    bool deterministic;
    const char *steps;        /* "A:", or NULL */
    fd_strings changed_files; /* sources that are no longer as they were recorded */
} fd_recipe;

typedef struct fd_recipe_request {
    const fd_process *process;
    char side;               /* 'a' or 'b' */
    const char *replacement; /* a shell command to run instead of the recorded one, or NULL */
    bool force;
} fd_recipe_request;

fd_status fd_make_recipe(fd_arena *arena, const fd_recipe_request *request, fd_recipe *recipe,
                         fd_error *error);

/* Undoes the quoting of `launch.command`, and of nothing else that a shell would take. */
bool fd_split_command(fd_arena *arena, const char *text, fd_strings *words);

#endif
