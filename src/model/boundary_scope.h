/* The part of a report that says how two runs were compared at boundaries. */
#ifndef FD_MODEL_BOUNDARY_SCOPE_H
#define FD_MODEL_BOUNDARY_SCOPE_H

#include "model/report.h"

typedef struct fd_boundary_scope {
    const char *reason;
    uint64_t ranks[2];
    const char *default_for; /* the dtype that chose the tolerance, or "" if it was given */
    uint64_t by_sketch;      /* these three count boundaries, in all steps */
    uint64_t by_magnitude;
    uint64_t uncompared;
    fd_strings noisy; /* parameters that differ by what an optimizer made of rounding noise */
} fd_boundary_scope;

#endif
