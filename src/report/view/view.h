/* What the graph and the timeline draw: a sample of the runs, whose size does not grow with them.
 * It lives in the report's arena. Side 0 is run A and side 1 run B; for replicas they are two
 * ranks, and for other questions about one run there is only side 0. */
#ifndef FD_REPORT_VIEW_VIEW_H
#define FD_REPORT_VIEW_VIEW_H

#include "model/scope.h"

enum { FD_NO_RANK = -1 };

/* One step of one rank, in a few numbers. */
typedef struct fd_step_metrics {
    int64_t step;
    int64_t rank;
    double losses[2]; /* the sum of the step's scalar losses */
    bool has_loss[2];
    double gradient_norm; /* measured only when spikes or NaN were asked about; else NaN */
    /* Of all of a part's tensors together: 0 only if they are equal, infinite if they differ by an
     * amount that cannot be estimated, and NaN if none was compared. */
    double errors[FD_STATE_PART_COUNT];
    uint64_t races; /* counted only when races were asked about */
} fd_step_metrics;

typedef FD_VECTOR(fd_step_metrics) fd_step_metrics_list;

/* In the order in which they deserve attention. */
typedef enum fd_agreement {
    FD_UNCOMPARED,
    FD_EQUAL,
    FD_WITHIN_ROUNDING,
    FD_ONLY_A,
    FD_ONLY_B,
    FD_DIFFERENT,
    FD_RACING
} fd_agreement;

/* An op on one side. Equal strings are one pointer. */
typedef struct fd_op_summary {
    const char *op; /* NULL if this side has none */
    const char *module;
    const char *place;  /* "train.py:48" */
    const char *result; /* "float32[8, 16]" */
    fd_phase phase;
    uint64_t serial;
    uint64_t microseconds;
} fd_op_summary;

typedef struct fd_row {
    size_t position; /* among all the rows of its step */
    fd_op_summary sides[2];
    fd_agreement agreement;
    double relative_error; /* or NaN */
    size_t origin;         /* the number of the finding that is born here, from 1; or 0 */
    const char *remark;    /* its part in a finding, such as "launch"; or "" */
} fd_row;

/* The ops of one step, paired, in side 0's order. */
typedef struct fd_op_table {
    int64_t step;
    int64_t ranks[2];
    size_t length; /* more than the rows' count if some were left out */
    FD_VECTOR(fd_row) rows;
} fd_op_table;

typedef FD_VECTOR(fd_op_table) fd_op_tables;

/* The source around a line that a finding names. */
typedef struct fd_source_listing {
    int side;
    const char *file;
    uint32_t line;
    uint32_t first_line;
    fd_strings lines;
} fd_source_listing;

typedef struct fd_view {
    size_t step_count; /* these two count what the samples were taken from */
    size_t rank_count;
    bool has_earlier_attempts; /* the job was restarted, and only its last attempt is drawn */
    int64_t curve_ranks[2];
    fd_step_metrics_list curve;
    fd_step_metrics_list map;              /* by step, then rank */
    fd_op_tables op_tables;                /* the most telling first */
    FD_VECTOR(fd_source_listing) listings; /* likewise */
    fd_op_tables timeline;                 /* by step, then rank */
} fd_view;

struct fd_analysis;

/* Sets the report's view. Call it last, while the runs are open. */
void fd_collect_view(struct fd_analysis *analysis);

static inline const char *fd_agreement_name(fd_agreement agreement) {
    static const char *const names[] = {"uncompared", "equal",     "rounding", "only_a",
                                        "only_b",     "different", "racing"};
    return names[agreement];
}

#endif
