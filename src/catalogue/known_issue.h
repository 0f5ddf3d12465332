/* The entries of a catalogue, whose format docs/reference/known-issues.md gives, and the attributes
 * of a finding that their conditions test. Call these under fd_catch_oom. */
#ifndef FD_CATALOGUE_KNOWN_ISSUE_H
#define FD_CATALOGUE_KNOWN_ISSUE_H

#include "model/report.h"

/* What is known of a finding, in the terms that a catalogue's conditions test. */
typedef enum fd_attribute_kind {
    FD_ATTRIBUTE_FILE,
    FD_ATTRIBUTE_FUNCTION,
    FD_ATTRIBUTE_SOURCE, /* a line's text */
    FD_ATTRIBUTE_OP,
    FD_ATTRIBUTE_MODULE,    /* a path or a class */
    FD_ATTRIBUTE_SETTING,   /* "name=value" */
    FD_ATTRIBUTE_DIFFERS,   /* the key of an env diff */
    FD_ATTRIBUTE_PARAMETER, /* the name of one that has drifted */
    FD_ATTRIBUTE_SHARDING,  /* how it is sharded, in the trace's words */
    FD_ATTRIBUTE_CAUSE,
    FD_ATTRIBUTE_PHASE,
    FD_ATTRIBUTE_SYMPTOM, /* one of FD_SYMPTOMS */
    FD_ATTRIBUTE_KINDS
} fd_attribute_kind;

#define FD_SYMPTOMS "rounding large nan drift"

typedef struct fd_package {
    const char *name;
    const char *version;
} fd_package;

/* All zeros is no attributes. Strings are borrowed. */
typedef struct fd_attributes {
    fd_strings of[FD_ATTRIBUTE_KINDS];
    FD_VECTOR(fd_package) packages; /* twice, if the runs have two versions of one */
} fd_attributes;

/* Takes one field of an environment, as a setting and as what may be a package's version. */
void fd_add_environment_attribute(fd_arena *arena, fd_attributes *attributes, const char *name,
                                  const char *value);

fd_attributes fd_attributes_of_finding(fd_arena *arena, const fd_report *report,
                                       const fd_finding *finding);

/* It holds if any pattern fits any attribute of its kind or, for an exception, if none does. */
typedef struct fd_condition {
    fd_attribute_kind kind;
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

typedef struct fd_fit {
    size_t score;        /* 0 if it does not fit */
    const char *version; /* the affected version that was in use; NULL if none is known */
} fd_fit;

fd_fit fd_fit_of(const fd_known_issue *issue, const fd_attributes *finding,
                 const fd_attributes *environment);

#endif
