/* What judge.c and deviation.c share: the state of one step, and the tests of one boundary. */
#ifndef FD_ANALYSIS_ROUNDING_DEVIATION_H
#define FD_ANALYSIS_ROUNDING_DEVIATION_H

#include "analysis/rounding/rounding.h"

typedef struct fd_step_judge {
    fd_rounding_judge *judge;
    fd_layout_comparison *comparison;
    const fd_boundaries *all;
    fd_flow flow;
    fd_noise_level level; /* of all that comes before the boundary at hand */
    double result_error;  /* the largest among the step's gradients, or failing those its outputs */
    bool has_gradients;
    bool starts_apart;           /* in its weights or its data, so that any jump may follow */
    size_t cleared_before[2];    /* the ops of each side up to this position lie before any fault */
    bool has_fault;              /* so what follows is its consequence, unless it jumps again */
    double bias_error;           /* the largest error so far that a bias explains */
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

double fd_rounding_scale(fd_step_judge *step, const fd_boundary *boundary);
double fd_long_sum_factor(const fd_step_judge *step, const fd_boundary *boundary);
fd_deviation fd_exact_deviation(const fd_boundary *boundary);
bool fd_is_constant_buffer(fd_step_judge *step, const fd_boundary *buffer);
bool fd_has_had_no_arithmetic(fd_step_judge *step, const fd_boundary *boundary);
fd_update_input *fd_update_input_of(fd_step_judge *step, const fd_boundary *boundary);
fd_deviation fd_deviation_by_role(fd_step_judge *step, const fd_boundary *boundary);

#endif
