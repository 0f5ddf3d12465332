/* What is known of a finding, in the terms that a catalogue's conditions test. */
#ifndef FD_CATALOGUE_CLUES_H
#define FD_CATALOGUE_CLUES_H

#include "model/report.h"

typedef enum fd_clue_kind {
    FD_CLUE_FILE,
    FD_CLUE_FUNCTION,
    FD_CLUE_SOURCE, /* a line's text */
    FD_CLUE_OP,
    FD_CLUE_MODULE,    /* a path or a class */
    FD_CLUE_SETTING,   /* "name=value" */
    FD_CLUE_DIFFERS,   /* the key of a contrast */
    FD_CLUE_PARAMETER, /* the name of one that has drifted */
    FD_CLUE_SHARDING,  /* how it is sharded, in the trace's words */
    FD_CLUE_CAUSE,
    FD_CLUE_PHASE,
    FD_CLUE_SYMPTOM, /* one of FD_SYMPTOMS */
    FD_CLUE_KINDS
} fd_clue_kind;

#define FD_SYMPTOMS "rounding large nan drift"

typedef struct fd_package {
    const char *name;
    const char *version;
} fd_package;

/* All zeros is no clues. Strings are borrowed. */
typedef struct fd_clues {
    fd_strings of[FD_CLUE_KINDS];
    FD_VECTOR(fd_package) packages; /* twice, if the runs have two versions of one */
} fd_clues;

/* Takes one field of an environment, as a setting and as what may be a package's version. */
void fd_add_environment_clue(fd_arena *arena, fd_clues *clues, const char *name, const char *value);

fd_clues fd_clues_of_finding(fd_arena *arena, const fd_report *report, const fd_finding *finding);

#endif
