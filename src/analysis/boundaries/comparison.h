/* A comparison of two layouts. layouts.c takes each step through these stages:
 *
 *   names.c        finds which parameter and module of one run is which of the other
 *   gather.c       finds the boundaries, and the pieces of each that the ranks hold
 *   compare.c      assembles the pieces, and measures each boundary's error
 *   error_trend.c  decides whether the step holds a fault, and at which boundary
 *   diagnose.c     says why that boundary differs, from the ops that producers.c finds
 *
 * The reference is the simpler run: the one with fewer ranks, or else the one that is not compiled,
 * or else A. It gives the boundaries their names and their order. */
#ifndef FD_ANALYSIS_BOUNDARIES_COMPARISON_H
#define FD_ANALYSIS_BOUNDARIES_COMPARISON_H

#include <math.h>

#include "analysis/analysis.h"
#include "base/assert.h"
#include "base/hash.h"
#include "base/text.h"
#include "graph/relative_error.h"
#include "model/location.h"
#include "model/scope.h"

/* What one rank holds of a boundary, in one call. */
typedef struct fd_piece {
    fd_node *mark;           /* or the launch of a collective that a module returns unfinished */
    fd_value *value;         /* the mark's, or the result of that collective */
    const fd_access *access; /* the value's, or a copy of it */
    uint32_t call;           /* how often its rank had marked this value before, in the step */

} fd_piece;

typedef FD_VECTOR(fd_piece) fd_pieces;

/* Shards that know their offsets, added up; or a plain tensor, which may be a part of something. */
typedef struct fd_assembled {
    const fd_piece *first;
    const int64_t *shape;
    int ndim;
    double elements;
    fd_fingerprint fingerprint;
    double error; /* against the nearest assembled tensor of the other run, or NaN */
} fd_assembled;

typedef FD_VECTOR(fd_assembled) fd_assembled_list;

typedef enum fd_compare_method {
    FD_UNCOMPARED,
    FD_BY_MAGNITUDE, /* root mean square and largest magnitude, which no sharding changes */
    FD_BY_SKETCH
} fd_compare_method;

/* How the runs hold a parameter. */
typedef enum fd_arrangement {
    FD_HELD_ALIKE,
    FD_TRANSPOSED, /* its elements are in another order, so sketches cannot be compared */
    FD_FUSED,      /* one run has several parameters for it */
    FD_COPIED      /* one run ties what the other holds twice */
} fd_arrangement;

/* Set by a judge whose limits differ from boundary to boundary. */
typedef enum fd_judgement { FD_BY_THRESHOLD, FD_NOT_JUDGED, FD_PASSES, FD_FAILS } fd_judgement;

/* A named value of one step. At least one run has a piece of it. */
typedef struct fd_boundary {
    uint64_t key;       /* the same in every step */
    fd_role role;       /* a model's output counts as a module's */
    const char *module; /* that returns it, or holds it */
    const char *name;
    size_t order;         /* within its stage of the step, as a difference would reach it */
    bool is_model_output; /* an outermost module returns it */
    uint32_t call; /* which of its module's calls in each microbatch, from 1; 0 unless there are
                      several */
    fd_arrangement arrangement;
    fd_pieces pieces[2];

    /* Filled by fd_measure_boundaries. */
    fd_assembled_list assembled[2];
    fd_compare_method method;
    double error;
    bool is_sum_of_terms; /* the error is that of the pieces added up */
    double rms[2];        /* the root mean square of its elements */
    double typical_rms;   /* that of all state of its kind, or 0 */

    fd_judgement judgement;
    bool is_noise; /* it differs only by what an optimizer made of rounding */
} fd_boundary;

typedef FD_VECTOR(fd_boundary *) fd_boundaries;

typedef struct fd_layout_comparison {
    fd_analysis *analysis;
    fd_arena *scratch;           /* lasts for one step, as the boundaries do */
    int reference;               /* a side */
    bool is_distributed;         /* at least one run has several ranks */
    bool reference_splits_batch; /* its ranks have been given different inputs */
    bool has_loss;               /* both runs have */
    bool has_gradients;          /* an optimizer of either run has taken some */
    double tolerance;
    double rounding; /* the relative error that one step of rounding explains */
    fd_map aliases;  /* by rank and module; indices into `alias_names`, from 1 */
    fd_strings alias_names;
    fd_map arrangements;  /* by the common name of a parameter */
    bool has_other_forms; /* one is transposed or fused */
    fd_map map_lines;     /* of --map, from 1, by the name in the run that is not the reference */
    fd_map used_map_lines;
    bool has_names;
    fd_map unused; /* the addresses of this step's nodes that are to be left out */
} fd_layout_comparison;

/* What one step's verdict needs to know of the steps before it. */
typedef struct fd_error_trend {
    fd_layout_comparison *comparison;
    double state_error;       /* the largest in training state at the step before */
    double output_error;      /* and in the outputs of outermost modules */
    double learning_rate_sum; /* about how far Adam can have moved an element so far */
    fd_map unreliable;        /* keys of boundaries that differed in a step with no fault */
    bool has_compared;
    bool has_drifted; /* beyond the tolerance, with no jump */
    bool is_concluded;
    bool settings_differ;
    fd_finding settings_finding; /* held back until training state differs too */
} fd_error_trend;

/* setup.c */

/* Opens the last attempt of each run. The report must have its scope. */
fd_layout_comparison fd_open_comparison(fd_analysis *analysis);
bool fd_uses_tf32(const fd_process *process);
fd_dtype fd_precision_of(fd_layout_comparison *comparison, int side);
/* Step s of B is step s + offset of A, going by their parameters; 0 if no such offset is found. */
int64_t fd_offset_across_layouts(fd_layout_comparison *comparison);

/* names.c */

/* Learns common names for parameters and modules, from the step's initial parameters. */
void fd_learn_names(fd_layout_comparison *comparison, int64_t step);
/* NULL if it cannot be told. */
const char *fd_common_module(const fd_layout_comparison *comparison, const fd_rank_trace *trace,
                             const char *module);
/* Its own name, if no other is known. */
const char *fd_common_parameter(const fd_layout_comparison *comparison, const fd_rank_trace *trace,
                                const char *name);
fd_arrangement fd_arrangement_of(const fd_layout_comparison *comparison, const char *common);

/* gather.c */

/* In the order in which a difference spreads. Empty unless every rank's step can be loaded. */
fd_boundaries fd_gather_boundaries(fd_layout_comparison *comparison, int64_t step);

/* compare.c */

void fd_measure_boundaries(fd_layout_comparison *comparison, const fd_boundaries *all);
/* The error if each run's assembled tensors are the terms of a sum or a mean, or NaN. */
double fd_error_as_terms(const fd_boundary *boundary);
/* The error of B's value against A's times the factor. */
double fd_error_beside_factor(const fd_boundary *boundary, double factor);
/* B's value over A's, if one is a multiple of the other within `threshold`; else NaN. */
double fd_common_factor(const fd_boundary *boundary, double threshold);
/* Whether one run's assembled tensors differ from each other by more than `threshold`. */
bool fd_copies_differ(const fd_boundary *boundary, int side, double threshold);

/* error_trend.c */

/* If the step holds a fault, adds the finding to the report and concludes the trend. */
void fd_judge_step(fd_error_trend *trend, const fd_boundaries *all, int64_t step);
/* Whether the boundary is training state, which decides the verdict. */
bool fd_decides_verdict(const fd_layout_comparison *comparison, const fd_boundary *boundary);

/* These three serve the judge of rounding too. */
bool fd_find_other_setting(fd_layout_comparison *comparison, int64_t step, fd_finding *finding);
bool fd_is_second_moment(const fd_boundary *boundary);
bool fd_awaits_reduction(const fd_layout_comparison *comparison, const fd_boundary *boundary);

/* layouts.c: what every comparer at boundaries does around its steps. */

typedef struct fd_layout_search {
    fd_analysis *analysis;
    fd_layout_comparison comparison;
    bool has_all_ranks;
    /* Names of training state that could not be compared in full, so that the report claims no more
     * than was checked. */
    fd_strings unpaired_results;
    fd_strings one_sided;
    fd_strings incomparable;
    fd_strings by_magnitude;
    bool has_parameters; /* some were compared */
} fd_layout_search;

void fd_start_layout_search(fd_analysis *analysis, fd_layout_search *search);
/* Returns false if a rank is missing. */
bool fd_begin_layout_search(fd_layout_search *search);
bool fd_is_comparable_step(const fd_layout_comparison *comparison, int64_t step);
void fd_count_boundaries(fd_layout_search *search, const fd_boundaries *all);
void fd_report_unused_map_lines(const fd_layout_search *search);
void fd_report_omissions(const fd_layout_search *search);
void fd_note_nothing_compared(const fd_layout_search *search, bool has_compared);

/* "up.weight" is held by "up". */
static inline const char *fd_parent_name(fd_arena *arena, const char *name) {
    const char *dot = strrchr(name, '.');
    return fd_copy_string(arena, name, dot ? (size_t)(dot - name) : 0);
}

/* Its strings last only for the step. */
static inline fd_boundary_name fd_name_of_boundary(const fd_boundary *boundary) {
    return (fd_boundary_name){boundary->role, boundary->module, boundary->name};
}

/* Where no optimizer marks them, a model that Python has freed has only its final state. */
static inline const fd_values *fd_last_parameters(const fd_step_graph *graph) {
    return &graph->marked[graph->marked[FD_PARAMETER].count ? FD_PARAMETER : FD_FINAL_STATE];
}

static inline bool fd_is_forward(const fd_boundary *boundary) {
    return boundary->role == FD_MODEL_INPUT || boundary->role == FD_MODULE_OUTPUT;
}

/* A boundary that could not be compared neither agrees nor disagrees. */
static inline bool fd_agrees(const fd_boundary *boundary, double threshold) {
    return boundary->judgement ? boundary->judgement == FD_PASSES
                               : boundary->method != FD_UNCOMPARED && boundary->error <= threshold;
}

static inline bool fd_disagrees(const fd_boundary *boundary, double threshold) {
    return boundary->judgement ? boundary->judgement == FD_FAILS
                               : boundary->method != FD_UNCOMPARED && boundary->error > threshold;
}

/* The root mean square of the difference. By magnitude, it is only a lower bound. */
static inline double fd_gap_of(const fd_boundary *boundary) {
    return boundary->error *
           fmax(boundary->rms[boundary->rms[0] == 0], FD_NOISE_FLOOR * boundary->typical_rms);
}

static inline fd_node *fd_first_mark(const fd_boundary *boundary, int side) {
    FD_ASSERT(boundary->pieces[side != 0].count > 0);
    return boundary->pieces[side != 0].items[0].mark;
}

#endif
