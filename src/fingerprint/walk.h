#ifndef FD_FINGERPRINT_WALK_H
#define FD_FINGERPRINT_WALK_H

#include "fingerprint/kernel.h"
#include "fingerprint/layout.h"

/* Adds every number of a layout, which must not be empty, to `sums`. */
void fd_walk(const fd_element_order *layout, const fd_kernels *kernels, fd_pass pass,
             fd_sums *sums);

#endif
