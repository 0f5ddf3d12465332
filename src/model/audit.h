/* What the report of `audit` holds beyond that of other questions. */
#ifndef FD_MODEL_AUDIT_H
#define FD_MODEL_AUDIT_H

#include "model/finding.h"

typedef struct fd_audit_details {
    const char *device;
    const char *script; /* the path of its reproduce.py, or NULL */
    const char *dtype;  /* of the result, the gradient or the weights */
    bool is_pytorchs;
    double allowed; /* the relative error that rounding explains */

    /* Repeats. */
    uint64_t runs; /* with the job's own */
    uint64_t distinct_results;
    bool job_got_odd_result;
    bool keeps_state;
    uint64_t differing; /* of `elements` */

    /* A backward: the argument of forward, from 0. */
    int64_t argument;
    const char *layout;

    /* Precision. Of `elements` distinct integers, or elements, `affected` are lost. */
    uint64_t elements;
    uint64_t affected;
    double share;
    const char *source_dtype;
    double example[3];    /* two integers, and what both become */
    fd_strings weights;   /* "up.weight (97%)", the worst first */
    uint64_t all_weights; /* how many were followed */
} fd_audit_details;

typedef struct fd_unchecked {
    const char *reason; /* a key, such as "random", which the wording spells out */
    fd_strings ops;
} fd_unchecked;

/* Of all processes together. */
typedef struct fd_audit_scope {
    uint64_t backwards; /* calls of hand-written ones */
    uint64_t sampled;   /* calls that --sample repeated */
    uint64_t collectives;
    uint64_t compiled_regions;
    uint64_t further_shapes; /* calls of a line that had many shapes already */
    FD_VECTOR(fd_unchecked) unchecked;
} fd_audit_scope;

#endif
