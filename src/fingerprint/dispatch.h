/* Picks the kernels that suit this CPU. */
#ifndef FD_FINGERPRINT_DISPATCH_H
#define FD_FINGERPRINT_DISPATCH_H

#include "fingerprint/kernel.h"

const fd_kernels *fd_active_kernels(void);

/* For tests: makes every later call in the process use the named path. Returns false, and changes
 * nothing, if this build or this CPU lacks it. */
bool fd_fingerprint_force_path(const char *name);

#endif
