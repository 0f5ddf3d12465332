/* The parts of a report that say how its runs were recorded and compared. */
#ifndef FD_MODEL_SCOPE_H
#define FD_MODEL_SCOPE_H

#include "base/text.h"
#include "model/report.h"
#include "trace/describe.h"

/* The part of a report that says how two runs were compared at boundaries. */

/* Parameters that the runs hold under other names, or in another form. */
typedef struct fd_parameter_match {
    fd_strings names[2];
    const char *how; /* "renamed", "transposed", "fused", "copied" or "given" */
} fd_parameter_match;

typedef enum fd_state_part {
    FD_PART_LOSS, /* or the model's output, where there is no loss */
    FD_PART_GRADIENTS,
    FD_PART_PARAMETERS,
    FD_PART_BUFFERS,
    FD_PART_OPTIMIZER,
    FD_STATE_PART_COUNT
} fd_state_part;

static inline fd_state_part fd_part_of(fd_role role) {
    switch (role) {
    case FD_GRADIENT:
    case FD_LEAF_GRADIENT:
        return FD_PART_GRADIENTS;
    case FD_PARAMETER:
        return FD_PART_PARAMETERS;
    case FD_BUFFER:
        return FD_PART_BUFFERS;
    case FD_OPTIMIZER_STATE:
        return FD_PART_OPTIMIZER;
    default:
        return FD_PART_LOSS;
    }
}

typedef struct fd_step_errors {
    int64_t step;
    double errors[FD_STATE_PART_COUNT]; /* NaN where nothing was compared */
} fd_step_errors;

/* The first place at which rounding is seen to have changed a choice. */
typedef struct fd_flipped_choice {
    const fd_location *location; /* NULL if there is none */
    double count;                /* estimated; NaN where the runs split their batches otherwise */
    double choices;
} fd_flipped_choice;

typedef struct fd_boundary_scope {
    const char *reason; /* why the ops were not paired; it follows "because" */
    uint64_t ranks[2];
    bool has_vouched_step; /* after it, rounding is so large that it could hide a fault */
    int64_t vouched_step;
    bool has_short_dtype; /* shorter than float32 */
    uint64_t by_sketch;   /* these three count boundaries, in all steps */
    uint64_t by_magnitude;
    uint64_t uncompared;
    bool omits_results; /* some that are not training state could not be compared */
    fd_strings noisy;   /* parameters that differ by what an optimizer made of rounding noise */
    FD_VECTOR(fd_parameter_match) map;
    fd_flipped_choice flip;
    bool has_other_ranks;                  /* so no rank of one run is a rank of the other */
    FD_VECTOR(fd_step_errors) step_errors; /* by step; only for the page */
} fd_boundary_scope;

typedef struct fd_boundary_name {
    fd_role role;
    const char *module; /* "" for the outermost */
    const char *name;   /* of state; or which input or output it is, such as "[1]" or "" */
} fd_boundary_name;

/* "the gradient of up.weight". Findings and plain warnings both name boundaries this way. */
static inline const char *fd_boundary_title(fd_arena *arena, fd_boundary_name boundary) {
    const char *module = *boundary.module ? boundary.module : "the model";
    const char *article = *boundary.name ? "" : "the ";
    switch (boundary.role) {
    case FD_MODEL_INPUT:
        return fd_format(arena, "%sinput%s of %s", article, boundary.name, module);
    case FD_MODULE_OUTPUT:
        return fd_format(arena, "%soutput%s of %s", article, boundary.name, module);
    case FD_LOSS:
        return "the loss";
    case FD_GRADIENT:
        return fd_format(arena, "the gradient of %s", boundary.name);
    default:
        return fd_format(arena, "the %s %s", fd_role_name(boundary.role), boundary.name);
    }
}

/* The part of a report that says what its runs did not record. */

typedef struct fd_level_scope {
    bool is_light;       /* on any rank */
    bool has_full_ranks; /* though it is light on others, as after --ranks */
    bool has_dropped_steps;
    int64_t first_kept;   /* from this step on, every rank has its ops */
    const char *again[2]; /* for each run, the range for --steps that would show more; or NULL */
} fd_level_scope;

static inline bool fd_is_light(const fd_report *report) {
    return report->levels && report->levels->is_light;
}

#endif
