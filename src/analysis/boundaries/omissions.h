/* Keeps count of how well each boundary could be compared, so that the report claims no more. */
#ifndef FD_ANALYSIS_BOUNDARIES_OMISSIONS_H
#define FD_ANALYSIS_BOUNDARIES_OMISSIONS_H

#include "analysis/boundaries/boundary.h"

/* Names of state that could not be compared in full. */
typedef struct fd_omissions {
    fd_strings lone;
    fd_strings misfit;
    fd_strings by_magnitude;
    bool has_parameters; /* some were compared */
} fd_omissions;

void fd_count_boundary(fd_match *match, const fd_boundary *boundary, fd_omissions *left);
void fd_tell_omissions(const fd_match *match, const fd_omissions *left);

#endif
