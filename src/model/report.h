/* What an analysis concludes: the one model that every output format is written from.
 * It owns all its memory. Strings are never NULL, and may hold any bytes from a trace. */
#ifndef FD_MODEL_REPORT_H
#define FD_MODEL_REPORT_H

#include "base/arena.h"
#include "firstdiff/diff.h"
#include "model/finding.h"
#include "model/thresholds.h"

typedef enum fd_question {
    FD_ASKED_DIFF,
    FD_ASKED_RACES,
    FD_ASKED_NAN,
    FD_ASKED_SPIKES,
    FD_ASKED_AUDIT,
    FD_ASKED_REPLICAS,
    FD_ASKED_ROLLOUTS,
    FD_ASKED_EXPLAIN
} fd_question;

/* Something other than tensors that differs between the runs. */
typedef struct fd_env_diff {
    const char *key;       /* "torch.version", "setting.threads", "env.X", "source.train.py" */
    const char *values[2]; /* "" where it is absent */
} fd_env_diff;

/* What may be behind the findings, and is not proven. */
typedef struct fd_hypothesis {
    const char *summary;
    const char *test;          /* the one experiment that would settle it */
    const fd_finding *test_of; /* if it is set, the test is this finding's advice */
    const char *source;        /* the URL of a known issue, or "" */
    const char *workaround;    /* or "" */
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

typedef struct fd_finding_warning {
    size_t position; /* how many plain warnings come before it */
    fd_remark remark;
} fd_finding_warning;

enum { FD_ALL_RANKS = -1 };

typedef enum fd_state_agreement {
    FD_STATE_NOT_COMPARED,
    FD_STATE_AGREES,
    FD_STATE_AGREES_TO_ROUNDING,
    FD_STATE_MAY_DIFFER
} fd_state_agreement;

/* Of the recorded runs together. */
typedef struct fd_coverage {
    uint64_t ops;            /* that compute; 0 if the report rests on no trace */
    uint64_t seen;           /* those of them whose tensors all have fingerprints */
    uint64_t unseen_regions; /* each counts as one op, whatever it did */
    bool has_kernels;        /* some ops are kernels, seen from the outside */
} fd_coverage;

/* What each run has, where one has more than the other. */
typedef struct fd_lengths {
    enum { FD_EQUAL_LENGTHS, FD_IN_STEPS, FD_IN_BACKWARD_PASSES, FD_IN_MODEL_OUTPUTS } unit;
    int64_t first[2]; /* steps are in run A's count */
    int64_t end[2];   /* one past the last */
} fd_lengths;

/* One boundary of one step, as it was judged. */
typedef struct fd_boundary_point {
    int64_t step;
    const char *title;
    double error;
    double limit; /* the largest error that rounding explains there; NaN behind a fault */
    double score; /* of the test that it did worst in; it passed if this is at most 1 */
} fd_boundary_point;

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
    fd_lengths lengths;
    bool search_is_partial;   /* the options' `most_searched_ops` left out ranks or steps */
    bool steps_are_unaligned; /* so no cause is named; `lacking` says why */

    int64_t offset;          /* step s of B is step s + offset of A; findings use A's numbers */
    bool has_auto_tolerance; /* rounding passes */
    double tolerance;        /* 0 if none was given */
    double largest_error;    /* in training state, or NaN */
    bool loss_was_compared;
    bool loss_was_skipped; /* in some step, where only one run has one or it is ignored */
    bool loss_differs;
    int64_t loss_step;              /* where it first does */
    int64_t loss_rank;              /* or FD_ALL_RANKS */
    double losses[2];               /* the step's, there; NaN unless it is made of single numbers */
    fd_state_agreement other_state; /* all training state but the loss, over all steps */
    /* Where training state agrees, the title of the first other result that does not; else NULL. */
    const char *differing_result;
    FD_VECTOR(fd_finding) findings;
    FD_VECTOR(fd_env_diff) env_diffs;
    fd_strings lacking; /* sentences: what keeps `identical` from being claimed */
    fd_strings warnings;
    FD_VECTOR(fd_finding_warning) finding_warnings;
    FD_VECTOR(fd_hypothesis) hypotheses; /* the likeliest first */
    FD_VECTOR(fd_replicated) replicated;
    FD_VECTOR(fd_boundary_point) points; /* only for the page */
    fd_strings unreplicated;             /* the names of the other parameters */
    /* Each of these is NULL unless the question or an option asks for it. */
    struct fd_imported_evidence *imported; /* what evidence from elsewhere holds */
    struct fd_excerpts *excerpts; /* the environment, source and tensors around the findings */
    struct fd_boundary_scope *boundaries; /* how runs whose ops cannot be paired were compared */
    struct fd_level_scope *levels;        /* what light runs and dropped steps leave out */
    struct fd_audit_scope *audit;         /* what an audit checked and could not */
    struct fd_token_scope *tokens;        /* what was compared by token */
    struct fd_view *view;                 /* what the graph and the timeline draw */
};

/* An empty report, or NULL if memory has run out. Free it with fd_report_free. */
fd_report *fd_new_report(fd_question question);
/* By step. Within one, their order stays. */
void fd_sort_findings(fd_report *report);
/* The same, and within a step by the order of their ops, where one rank has run both. */
void fd_sort_findings_by_op(fd_report *report);
/* The gravest kind of any finding; FD_KIND_UNSET if no difference was seen. */
fd_finding_kind fd_difference_of(const fd_report *report);
/* A finding means diverged; failing that, anything lacking means inconclusive. Where rounding
 * passes, only a fault means diverged, and what is undecided counts as lacking. */
void fd_settle_verdict(fd_report *report);

/* The limit of integers is 0, and a tiny error in them is neither rounding nor more than that. */
static inline fd_size fd_size_of_error(double error, double rounding_limit) {
    if (error <= rounding_limit) {
        return FD_ROUNDING;
    }
    return error > FD_LEAST_ROUNDING_LIMIT ? FD_BEYOND_ROUNDING : FD_SIZE_UNKNOWN;
}

/* Not the opposite of `loss_differs`: the runs may have no losses to compare. */
static inline bool fd_loss_agrees(const fd_report *report) {
    return !report->loss_differs && !report->loss_was_skipped && report->loss_was_compared;
}
/* "steps", "backward passes" or "model outputs". */
const char *fd_length_unit(const fd_lengths *lengths);

const char *fd_report_format(fd_report *report, const char *format, ...) FD_PRINTF(2);
/* Adds a sentence to a list, unless it is there already. */
void fd_add_message(fd_report *report, fd_strings *list, const char *format, ...) FD_PRINTF(3);
/* Adds a warning that speaks of a finding which is not listed. The finding is copied. */
void fd_warn_of_finding(fd_report *report, fd_remark remark, const fd_finding *finding);

#endif
