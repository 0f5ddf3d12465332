/* Conjugated and negated views, whose values have other signs than the numbers that they store. */
#ifndef FD_FINGERPRINT_SIGNS_H
#define FD_FINGERPRINT_SIGNS_H

#include "firstdiff/fingerprint.h"

/* Turns `count` stored numbers of a real dtype into the view's. The first has `index`, which is odd
 * for an imaginary part. */
void fd_apply_signs(uint8_t *numbers, uint64_t index, size_t count, fd_dtype dtype, uint32_t signs);

/* fd_fingerprint_tensor of the view's values. */
fd_status fd_fingerprint_with_signs(const fd_tensor *tensor, uint32_t signs, fd_detail detail,
                                    const fd_parallel *parallel, fd_fingerprint *out,
                                    fd_error *error);

#endif
