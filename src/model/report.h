/* What an analysis concludes: the one model that every output format is written from.
 * It owns all its memory. Strings are never NULL, and may hold any bytes from a trace. */
#ifndef FD_MODEL_REPORT_H
#define FD_MODEL_REPORT_H

#include "base/arena.h"
#include "firstdiff/diff.h"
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
    FD_CAUSE_NOT_FINITE,  /* only from fd_first_nan */
    FD_CAUSE_MISSING_SYNC /* from fd_replicas, and from fd_diff across layouts */
} fd_cause;

typedef enum fd_confidence { FD_HIGH, FD_MEDIUM, FD_LOW } fd_confidence;

typedef enum fd_size { FD_SIZE_UNKNOWN, FD_ROUNDING, FD_BEYOND_ROUNDING } fd_size;

typedef enum fd_question {
    FD_ASKED_DIFF,
    FD_ASKED_RACES,
    FD_ASKED_NAN,
    FD_ASKED_REPLICAS,
    FD_ASKED_EXPLAIN
} fd_question;

/* Below this the sketch is blind: say "under 1e-6", unless the error is exact. */
#define FD_ERROR_FLOOR 1e-6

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
    fd_strings inputs;     /* "float32[8, 16]" */
    fd_strings outputs;
} fd_location;

typedef struct fd_related {
    const char *label; /* "launch", "wait", "last good write", "reseed", "extra draw" */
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

typedef struct fd_finding {
    fd_cause cause;
    fd_confidence confidence;
    int64_t step;
    int64_t rank;
    fd_phase phase;
    const char *module;
    double relative_error; /* NaN where it has no meaning */
    bool error_is_exact;
    fd_size size;
    const char *summary; /* one sentence, with both values */
    const char *next;
    int64_t ranks[2];                /* of the two sides, which differ only for `replicas` */
    const fd_location *locations[2]; /* NULL on a side that has no such op */
    fd_strings notes; /* sentences: further evidence, and why confidence is not high */
    FD_VECTOR(fd_related) related;
    FD_VECTOR(fd_chain_link) chain; /* from the origin on; the middle of a long one is left out */
    size_t chain_length;            /* before that cut */
    uint64_t repeats;               /* further places, steps and ranks that this finding covers */
} fd_finding;

/* Something other than tensors that differs between the runs. */
typedef struct fd_env_diff {
    const char *key;       /* "torch.version", "setting.threads", "env.X", "source.train.py" */
    const char *values[2]; /* "" where it is absent */
} fd_env_diff;

/* What may be behind the findings, and is not proven. */
typedef struct fd_hypothesis {
    const char *summary;
    const char *test;       /* the one experiment that would settle it */
    const char *source;     /* the URL of a known issue, or "" */
    const char *workaround; /* or "" */
} fd_hypothesis;

typedef FD_VECTOR(int64_t) fd_ranks; /* ascending */

typedef struct fd_gap {
    int64_t step;
    double relative_error; /* the largest between two replicas after it; NaN if unmeasurable */
} fd_gap;

/* A parameter that several ranks must agree on, and whether they do. */
typedef struct fd_replicated {
    const char *name;
    const char *reason;         /* why we think so */
    FD_VECTOR(fd_ranks) groups; /* the ranks of each must agree */
    bool has_drifted;           /* at the end */
    bool is_trained;
    bool is_synchronised;     /* a collective over each group reduces its gradient */
    int64_t since;            /* the first step after which it differs, or -1 */
    fd_ranks odd_ranks;       /* those that a majority contradicts */
    FD_VECTOR(fd_gap) gaps;   /* from `since` on, thinned in a long run */
    fd_strings drifted_state; /* its optimizer state, by key */
    fd_strings equal_state;
} fd_replicated;

/* Of the recorded runs together. */
typedef struct fd_coverage {
    uint64_t ops;            /* that compute; 0 if the report rests on no trace */
    uint64_t seen;           /* those of them whose tensors all have fingerprints */
    uint64_t unseen_regions; /* each counts as one op, whatever it did */
    bool has_kernels;        /* some ops are kernels, seen from the outside */
} fd_coverage;

struct fd_report {
    fd_arena arena;
    fd_question question;
    fd_verdict verdict;
    const char *runs[2]; /* folders; the second is "" when one run was asked about */
    uint64_t ranks;      /* these three count what was compared */
    uint64_t steps;
    uint64_t ops;
    uint64_t unfingerprinted; /* tensors */
    fd_coverage coverage;
    int64_t offset;       /* step s of B is step s + offset of A; findings use A's numbers */
    double tolerance;     /* 0 if none was given */
    double largest_error; /* in training state, or NaN */
    bool loss_differs;
    int64_t loss_step; /* where it first does */
    double losses[2];  /* there; NaN unless it is a single number */
    FD_VECTOR(fd_finding) findings;
    FD_VECTOR(fd_env_diff) env_diffs;
    fd_strings lacking; /* sentences: what keeps `identical` from being claimed */
    fd_strings warnings;
    FD_VECTOR(fd_hypothesis) hypotheses; /* the likeliest first */
    FD_VECTOR(fd_replicated) replicated;
    fd_strings unreplicated; /* the names of the other parameters */
    /* Each of these is NULL unless the question or an option asks for it. */
    struct fd_imported_evidence *imported; /* what evidence from elsewhere holds */
    struct fd_excerpts *excerpts; /* the environment, source and tensors around the findings */
    struct fd_boundary_scope *boundaries; /* how runs whose ops cannot be paired were compared */
    struct fd_level_scope *levels;        /* what light runs and dropped steps leave out */
    struct fd_view *view;                 /* what the graph and the timeline draw */
};

const char *fd_cause_name(fd_cause cause);

#endif
