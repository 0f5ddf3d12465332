/* What evidence from elsewhere holds, and what may be concluded from it. It lives in the report. */
#ifndef FD_MODEL_IMPORTED_EVIDENCE_H
#define FD_MODEL_IMPORTED_EVIDENCE_H

#include "model/report.h"

/* Evidence from elsewhere seldom counts steps. Reports show none for it. */
enum { FD_UNKNOWN_STEP = -1 };

/* Whether a value that differs was computed on its rank, or may have come from another. */
typedef enum fd_provenance {
    FD_PROVENANCE_UNKNOWN, /* there is no source to tell by */
    FD_LOCAL,
    FD_RECEIVED /* the value has just been through a collective */
} fd_provenance;

typedef struct fd_byte_range {
    uint64_t start;
    uint64_t end;
} fd_byte_range;

/* A complex number is two of these. */
typedef struct fd_element {
    double real;
    int64_t integer;
    bool is_integer;
} fd_element;

typedef FD_VECTOR(fd_element) fd_elements;

/* The first difference that one rank saw. Its fields are those of the JSON's "observations". */
typedef struct fd_observation {
    int64_t rank;
    const char *op;
    const char *tensor;    /* "input 0", or "" if no tensor is seen to differ */
    const char *contrast;  /* "32.28125 against 29.984375", or which bytes differ */
    bool is_input;         /* `tensor` is one of the inputs */
    bool shows_not_finite; /* `contrast` gives a NaN or an Inf */
    fd_elements values[2]; /* empty unless the evidence determines them */
    double relative_error; /* or NaN */
    fd_size size;
    FD_VECTOR(fd_byte_range) regions; /* those whose signatures differ */
    fd_provenance role;
    fd_strings cites; /* "run1/path/file.py:12" */
} fd_observation;

typedef FD_VECTOR(fd_observation) fd_observations;

/* An op of a timeline, by the number under which OpGuard shows it. */
typedef struct fd_numbered_op {
    int64_t counter;
    const char *name;
    const char *file; /* or "" */
    uint32_t line;
} fd_numbered_op;

/* The lists of strings hold sentences. */
typedef struct fd_imported_evidence {
    const char *kind;     /* "packet", "timeline" or "firstdiff packet" */
    fd_question question; /* that a packet of ours answers; other evidence is of a diff */
    fd_strings drifted;   /* the parameters that a packet of ours names */
    fd_observations observations;
    fd_strings observed;
    fd_strings inferred;
    fd_strings unknown;
    fd_strings limits; /* those that the evidence states itself */
} fd_imported_evidence;

/* What the findings answer, even where `explain` has only read them. */
static inline fd_question fd_original_question(const fd_report *report) {
    return report->imported ? report->imported->question : report->question;
}

/* The elements that `size` bytes of this dtype hold; none if the dtype is unknown. */
fd_elements fd_elements_of(fd_arena *arena, fd_dtype dtype, const uint8_t *bytes, size_t size);
/* "0.5", "true" or "[1, 2]", with the digits that tell one value of the dtype from the next. */
const char *fd_elements_text(fd_arena *arena, fd_dtype dtype, const fd_elements *elements);
/* |a - b| / |a|, or NaN. */
double fd_elements_error(const fd_elements values[2]);
const char *fd_provenance_name(fd_provenance role);
/* "op 12 (matmul at model.py:40)" */
const char *fd_numbered_op_text(fd_arena *arena, const fd_numbered_op *op);

#endif
