/* The state of one step, and the tests of one boundary, for judge.c and the files that it calls. */
#ifndef FD_ANALYSIS_ROUNDING_DEVIATION_H
#define FD_ANALYSIS_ROUNDING_DEVIATION_H

#include "analysis/rounding/rounding.h"
#include "base/number_set.h"

/* What a boundary is judged against. */
typedef struct fd_noise {
    fd_noise_level level;   /* of all that comes before the boundary at hand */
    fd_noise_level forward; /* in the steps so far */
    fd_noise_level backward;
    double bias_error; /* the largest error so far that a bias explains */
} fd_noise;

/* What the faults that are known can reach. */
typedef struct fd_spread {
    fd_map sources;         /* the ops that may be at fault: by address, by line or by class */
    fd_number_set storages; /* by graph and storage */
    fd_number_set values;   /* by address */
    int passes;
    bool is_everywhere;
} fd_spread;

typedef struct fd_step_judge {
    fd_rounding_judge *judge;
    fd_layout_comparison *comparison;
    const fd_boundaries *all;
    fd_flow flow;
    fd_spread spread;
    bool is_behind_fault; /* the boundary at hand */
    fd_noise rounding;    /* of the boundaries that no fault reaches */
    fd_noise with_faults; /* of all */
    fd_noise *noise;      /* the one of those for the boundary at hand */
    double result_error;  /* the largest among the step's gradients, or failing those its outputs */
    double typical_error; /* the geometric mean of those of all outputs and gradients */
    bool has_gradients;
    size_t cleared_before[2];    /* the ops of each side up to this position lie before any fault */
    bool has_failed;             /* a boundary has, for a fault */
    fd_map other_rows;           /* modules that a flip may have given other tokens */
    const fd_boundary *odd_loss; /* it failed, and is held back until the gradients are judged */
    const fd_boundary *doubted;  /* the first that is undecided */
    double doubted_limit;
} fd_step_judge;

typedef struct fd_deviation {
    double error; /* against the larger of its own size and that of its terms */
    double own_error;
    double gain;
    double gain_score;
    double passed_gain;
    double limit; /* of the error */
    double score;
} fd_deviation;

static inline const fd_assembled *fd_first_tensor(const fd_boundary *boundary) {
    return boundary->assembled[0].items;
}

static inline bool fd_is_scalar_boundary(const fd_boundary *boundary) {
    return fd_first_tensor(boundary)->elements == 1;
}

static inline fd_dtype fd_boundary_dtype(const fd_boundary *boundary, int side) {
    return boundary->pieces[side].items->access->layout->dtype;
}

static inline bool fd_is_gradient_or_moment(const fd_boundary *boundary) {
    return boundary->role == FD_GRADIENT || boundary->role == FD_OPTIMIZER_STATE;
}

static inline void fd_raise_level(fd_noise_level *level, const fd_deviation *found) {
    level->error = fmax(level->error, isfinite(found->error) ? found->error : 1);
    level->gain = fmax(level->gain, isfinite(found->passed_gain) ? found->passed_gain : 1);
}

/* Another setting may change an update by any amount. */
static inline bool fd_follows_settings(const fd_step_judge *step, const fd_boundary *boundary) {
    return step->judge->settings_differ &&
           (boundary->role == FD_PARAMETER || boundary->role == FD_OPTIMIZER_STATE);
}

/* deviation.c */
bool fd_is_judged(const fd_step_judge *step, const fd_boundary *boundary);
double fd_rounding_scale(fd_step_judge *step, const fd_boundary *boundary);
double fd_long_sum_factor(const fd_step_judge *step, const fd_boundary *boundary);
fd_deviation fd_exact_deviation(const fd_boundary *boundary);
bool fd_is_constant_buffer(fd_step_judge *step, const fd_boundary *buffer);
bool fd_has_had_no_arithmetic(fd_step_judge *step, const fd_boundary *boundary);
fd_update_input *fd_update_input_of(fd_step_judge *step, const fd_boundary *boundary);
fd_deviation fd_deviation_by_role(fd_step_judge *step, const fd_boundary *boundary);

/* origins.c */

/* For a score above 1. Returns whether a fault made it so. */
bool fd_handle_failure(fd_step_judge *step, fd_boundary *boundary, const fd_deviation *found);
void fd_report_doubt(fd_step_judge *step);

/* spread.c */
void fd_spread_from_arguments(fd_step_judge *step);
void fd_spread_from_fault(fd_step_judge *step, const fd_boundary *boundary,
                          const fd_boundary_fault *fault);
bool fd_is_behind_fault(const fd_step_judge *step, const fd_boundary *boundary);

#endif
