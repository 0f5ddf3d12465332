/* Follows the error from step to step, and tells a fault, which is a jump, from rounding. */
#ifndef FD_ANALYSIS_BOUNDARIES_COURSE_H
#define FD_ANALYSIS_BOUNDARIES_COURSE_H

#include "analysis/boundaries/boundary.h"

typedef struct fd_course {
    fd_match *match;
    double level;         /* the largest error in training state at the step before */
    double forward_level; /* and in the outputs of outermost modules */
    double travel;        /* how far the optimizer can have moved an element so far */
    fd_map unreliable;    /* keys of boundaries that differed while training state agreed */
    bool has_compared;
    bool has_strayed; /* beyond the tolerance, with no jump */
    bool is_over;
    bool has_other_settings;
    fd_finding settings;
} fd_course;

/* Adds the finding to the report, and ends the course, if the step holds a fault. */
void fd_judge_step(fd_course *course, const fd_boundaries *all, int64_t step);

/* Whether the boundary decides the verdict. */
bool fd_is_state(const fd_match *match, const fd_boundary *boundary);

/* noise.c: leaves out of the comparison what an adaptive optimizer has made of rounding noise. */
void fd_excuse_noise(fd_course *course, const fd_boundaries *all, double bar);

#endif
