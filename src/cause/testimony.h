/* What evidence from elsewhere holds, and what may be concluded from it. It lives in the report. */
#ifndef FD_CAUSE_TESTIMONY_H
#define FD_CAUSE_TESTIMONY_H

#include "cause/diagnosis.h"

/* Evidence from elsewhere seldom counts steps. Reports show none for it. */
enum { FD_UNKNOWN_STEP = -1 };

typedef enum fd_provenance {
    FD_PROVENANCE_UNKNOWN, /* there is no source to tell by */
    FD_LOCAL,
    FD_RECEIVED /* the value has just been through a collective */
} fd_provenance;

typedef struct fd_byte_range {
    uint64_t start;
    uint64_t end;
} fd_byte_range;

/* The first difference that one rank saw. */
typedef struct fd_observation {
    int64_t rank;
    const char *op;
    const char *tensor;   /* "input 0", or "" if no tensor is seen to differ */
    const char *contrast; /* "32.28125 against 29.984375", or which bytes differ */
    struct fd_elements {
        fd_dtype dtype;
        const uint8_t *bytes; /* NULL unless the evidence determines them */
        size_t size;
    } values[2];
    double relative_error;            /* exact, or NaN */
    FD_VECTOR(fd_byte_range) regions; /* those whose signatures differ */
    fd_provenance role;
    fd_strings cites; /* "run1/path/file.py:12" */
} fd_observation;

/* The lists of strings hold sentences. */
typedef struct fd_testimony {
    const char *source; /* the file */
    const char *kind;   /* "packet", "observations", "timeline" or "firstdiff packet" */
    FD_VECTOR(fd_observation) observations;
    fd_strings observed;
    fd_strings inferred;
    fd_strings unknown;
    fd_strings limits; /* those that the evidence states itself */
} fd_testimony;

#endif
