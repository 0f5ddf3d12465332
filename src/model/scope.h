/* The parts of a report that say how its runs were recorded and compared. */
#ifndef FD_MODEL_SCOPE_H
#define FD_MODEL_SCOPE_H

#include "base/text.h"
#include "model/report.h"
#include "trace/describe.h"

/* The part of a report that says how two runs were compared at boundaries. */

typedef struct fd_boundary_scope {
    const char *reason; /* why the ops were not paired; it follows "because" */
    uint64_t ranks[2];
    const char *default_for; /* the dtype that chose the tolerance, or "" if it was given */
    uint64_t by_sketch;      /* these three count boundaries, in all steps */
    uint64_t by_magnitude;
    uint64_t uncompared;
    bool omits_results; /* both runs have results besides training state */
    fd_strings noisy;   /* parameters that differ by what an optimizer made of rounding noise */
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
    bool is_light;
    bool has_dropped_steps;
    int64_t first_kept;   /* from this step on, every rank has its ops */
    const char *again[2]; /* for each run, the range for --steps that would show more; or NULL */
} fd_level_scope;

static inline bool fd_is_light(const fd_report *report) {
    return report->levels && report->levels->is_light;
}

#endif
