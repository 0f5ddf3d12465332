/* Picks the kernels that suit this CPU. */
#ifndef FD_FINGERPRINT_DISPATCH_H
#define FD_FINGERPRINT_DISPATCH_H

#include "fingerprint/kernel.h"

const fd_kernels *fd_active_kernels(void);

/* For tests: makes later calls use one of the paths that this CPU can run, numbered from 0, the
 * portable one, up to the fastest. Returns false, and changes nothing, past the last. */
bool fd_fingerprint_force_path(size_t number);

#endif
