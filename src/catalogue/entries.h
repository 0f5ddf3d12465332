/* Reads files of known issues, whose format docs/known-issues.md gives. Call these under
 * fd_catch_oom.
 */
#ifndef FD_CATALOGUE_ENTRIES_H
#define FD_CATALOGUE_ENTRIES_H

#include "catalogue/clues.h"

/* It holds if any pattern fits any clue of its kind or, for an exception, if none does. */
typedef struct fd_condition {
    fd_clue_kind kind;
    bool is_exception;
    fd_strings patterns;
} fd_condition;

typedef enum fd_entry_field {
    FD_ENTRY_SUMMARY,
    FD_ENTRY_TEST,
    FD_ENTRY_WORKAROUND,
    FD_ENTRY_URL,
    FD_ENTRY_PACKAGE,
    FD_ENTRY_VERSIONS,
    FD_ENTRY_CHECKED,
    FD_ENTRY_FIELDS
} fd_entry_field;

typedef struct fd_known_issue {
    const char *name;
    const char *fields[FD_ENTRY_FIELDS]; /* NULL where one is not given */
    fd_strings ranges;                   /* of affected versions; none means all */
    FD_VECTOR(fd_condition) conditions;
} fd_known_issue;

typedef FD_VECTOR(fd_known_issue) fd_catalogue;

/* An entry is left out if the catalogue has its name from an earlier file. `origin` names the text
 * in messages. */
fd_status fd_parse_catalogue(fd_arena *arena, const char *origin, const char *text,
                             fd_catalogue *catalogue, fd_error *error);
fd_status fd_read_catalogue(fd_arena *arena, const char *path, fd_catalogue *catalogue,
                            fd_error *error);
fd_status fd_read_built_in_catalogue(fd_arena *arena, fd_catalogue *catalogue, fd_error *error);

#endif
