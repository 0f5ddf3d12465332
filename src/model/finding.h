/* A finding is data: a type from finding_types.def, where it is, and the details that its type
 * needs. It holds no sentence until src/report/wording words it, and it outlives the traces. */
#ifndef FD_MODEL_FINDING_H
#define FD_MODEL_FINDING_H

#include "base/arena.h"
#include "firstdiff/record.h"

/* Where several fit, the first is named. */
typedef enum fd_cause {
    FD_CAUSE_RACE,
    FD_CAUSE_UNINITIALIZED,
    FD_CAUSE_UNSEEN_WRITE,
    FD_CAUSE_RANDOM,
    FD_CAUSE_INPUT,
    FD_CAUSE_ARGUMENT,
    FD_CAUSE_CODE_PATH,
    FD_CAUSE_COLLECTIVE,
    FD_CAUSE_OPERATOR,
    FD_CAUSE_UPSTREAM,
    FD_CAUSE_NOT_FINITE,  /* only from fd_first_nan and fd_spikes */
    FD_CAUSE_SPIKE,       /* only from fd_spikes */
    FD_CAUSE_PRECISION,   /* only from an audit */
    FD_CAUSE_MISSING_SYNC /* from fd_replicas, and from fd_diff across layouts */
} fd_cause;

typedef enum fd_confidence { FD_HIGH, FD_MEDIUM, FD_LOW } fd_confidence;

typedef enum fd_size { FD_SIZE_UNKNOWN, FD_ROUNDING, FD_BEYOND_ROUNDING } fd_size;

/* The gravest comes last. */
typedef enum fd_finding_kind {
    FD_KIND_UNSET,
    FD_KIND_ROUNDING,
    FD_KIND_UNDECIDED,
    FD_KIND_FAULT
} fd_finding_kind;

typedef enum fd_finding_type {
    FD_QUOTED, /* it came in words, as one read from a packet does */
#define FD_FINDING(type, cause, wording) type,
#define FD_REMARK(type, wording)
#include "model/finding_types.def"
    FD_FINDING_TYPE_COUNT
} fd_finding_type;

typedef enum fd_remark_type {
    FD_NO_REMARK,
    FD_QUOTED_REMARK,
#define FD_FINDING(type, cause, wording)
#define FD_REMARK(type, wording) type,
#include "model/finding_types.def"
    FD_REMARK_TYPE_COUNT
} fd_remark_type;

/* Something short that is said about a finding: a note, advice, a label or a warning. Its row in
 * finding_types.def says which of the fields it uses. */
typedef struct fd_remark {
    fd_remark_type type;
    int side;
    int64_t numbers[2];
    const char *names[2];
    const struct fd_finding *finding; /* the one that a warning is about */
    const char *text;                 /* of FD_QUOTED_REMARK */
} fd_remark;

typedef FD_VECTOR(fd_remark) fd_remarks;

typedef struct fd_line {
    const char *file;
    const char *function;
    const char *text; /* the recorded source, or "" */
    uint32_t line;
} fd_line;

typedef FD_VECTOR(fd_line) fd_lines; /* innermost first */

/* An op of one run. */
typedef struct fd_location {
    int side; /* 0 for run A, 1 for run B */
    int64_t rank;
    int64_t step;
    int64_t attempt;
    uint64_t serial;
    fd_phase phase;
    const char *host;
    const char *op;
    const char *node; /* the backward function, or "" */
    const char *module;
    const char *module_class;
    fd_lines stack;
    fd_lines forward_stack;
    const fd_line *user;   /* the user's own line (a backward op's forward line), or NULL */
    const fd_line *caller; /* a deeper line in a library other than PyTorch, or NULL */
    bool library_trains;   /* the user's line only starts a library's training loop */
    fd_strings inputs;     /* "float32[8, 16]" */
    fd_strings outputs;
} fd_location;

/* Another op that takes part in a finding, such as a launch or an extra draw. */
typedef struct fd_related {
    fd_remark label;
    const fd_location *location;
} fd_related;

/* A value on the way from an origin to training state. */
typedef struct fd_chain_link {
    const char *name; /* an op, or at the end "loss" or "parameter up.weight" */
    const char *module;
    int64_t rank;
    int64_t step;
    double relative_error; /* or NaN */
} fd_chain_link;

/* What is known of one tensor. */
typedef struct fd_tensor_summary {
    const char *state;    /* "parameter up.weight", or NULL if it is no named state */
    const char *layout;   /* "float32[8, 16]" */
    const char *elements; /* "0.5" or "[1, 2]" if the trace holds them all, else NULL */
    double norm;          /* or NaN */
    uint64_t digest;
    unsigned not_finite; /* FD_HAS_NAN and FD_HAS_INF */
} fd_tensor_summary;

typedef struct fd_finding {
    fd_finding_type type;
    fd_cause cause;       /* that of its type */
    fd_finding_kind kind; /* fd_settle_verdict sets it, if no comparer has */
    fd_confidence confidence;
    int64_t step;
    int64_t rank;
    fd_phase phase;
    const char *module;
    double relative_error; /* NaN where it has no meaning */
    bool error_is_exact;
    bool shows_not_finite;  /* one of the values that it gives is NaN or Inf */
    bool both_run_the_line; /* even if only one side has a location */
    fd_size size;
    int64_t ranks[2];                /* of the two sides, which differ only for `replicas` */
    const fd_location *locations[2]; /* NULL on a side that has no such op */
    FD_VECTOR(fd_related) related;
    FD_VECTOR(fd_chain_link) chain; /* from the origin on; the middle of a long one is left out */
    size_t chain_length;            /* before that cut */
    uint64_t repeats;               /* further places, steps and ranks that this finding covers */

    /* The type says which one is set. See details.h. */
    union {
        const struct fd_op_details *op;
        const struct fd_race_details *race;
        const struct fd_nan_details *nan;
        const struct fd_audit_details *audit;
        const struct fd_spike_details *spike;
        const struct fd_boundary_details *boundary;
        const struct fd_replica_details *replica;
        const struct fd_imported_details *imported;
        const struct fd_token_details *token;
    } details;
    fd_remarks notes; /* these follow the notes that the type's wording makes */
    fd_remark advice; /* if it is set, it replaces the type's own */

    /* Only for FD_QUOTED. */
    struct {
        const char *summary; /* one sentence, with both values */
        const char *next;
    } text;
} fd_finding;

const char *fd_cause_name(fd_cause cause);
/* What can be told from its cause and its own size. */
fd_finding_kind fd_kind_by_size(const fd_finding *finding);
fd_cause fd_cause_of(fd_finding_type type);
/* Whether its row is an FD_FINDING_AT_OP. */
bool fd_names_faulty_op(fd_finding_type type);

static inline fd_remark fd_quoted_remark(const char *text) {
    return (fd_remark){.type = FD_QUOTED_REMARK, .text = text};
}

#endif
