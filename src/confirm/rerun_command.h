/* How a run was launched, as far as its trace tells, and what stands in the way of doing it again.
 */
#ifndef FD_CONFIRM_RERUN_COMMAND_H
#define FD_CONFIRM_RERUN_COMMAND_H

#include "trace/model.h"

typedef struct fd_rerun_command {
    const char *text;        /* the command, as a shell would take it */
    const char *masked_text; /* for reports, since a replacement is how a secret is given again */
    fd_strings words;        /* ends with NULL */
    const char *directory;
    fd_facts changes; /* to our own environment; a NULL value removes the variable */
    bool deterministic;
    const char *steps;        /* "A:", or NULL */
    fd_strings changed_files; /* sources that are no longer as they were recorded */
} fd_rerun_command;

typedef struct fd_command_source {
    const fd_process *process;
    char side;               /* 'a' or 'b' */
    const char *replacement; /* a shell command to run instead of the recorded one, or NULL */
    bool force;
} fd_command_source;

fd_status fd_make_rerun_command(fd_arena *arena, const fd_command_source *source,
                                fd_rerun_command *command, fd_error *error);

/* Undoes the quoting of `launch.command`, and of nothing else that a shell would take. */
bool fd_split_command(fd_arena *arena, const char *text, fd_strings *words);

#endif
