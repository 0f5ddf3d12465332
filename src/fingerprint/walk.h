#ifndef FD_FINGERPRINT_WALK_H
#define FD_FINGERPRINT_WALK_H

#include "fingerprint/kernel.h"
#include "fingerprint/layout.h"

/* Adds every number of a layout, which must not be empty, to `sums`. */
void fd_walk(const fd_element_order *layout, const fd_kernels *kernels, fd_pass pass,
             fd_sums *sums);

/* Sums a dense run of the layout's dtype and signs. */
void fd_sum_run(const fd_element_order *layout, const uint8_t *data, uint64_t index, size_t count,
                fd_detail detail, fd_sums *sums);
void fd_add_sums(fd_sums *sums, const fd_sums *piece);

/* The axis of stride 0 along which fd_sum_repeats saves most; -1 if it would save nothing. */
int fd_repeating_axis(const fd_element_order *layout);
void fd_sum_repeats(const fd_element_order *layout, int axis, fd_detail detail, fd_sums *sums);

#endif
