/* Compiles the kernel, whose source is in the library. */
#ifndef FD_GPU_COMPILE_H
#define FD_GPU_COMPILE_H

#include "base/arena.h"

#define FD_GPU_KERNEL_NAME "firstdiff_fingerprint"

/* Gives what cuModuleLoadData takes, for a compute capability such as 90. Call it under
 * fd_catch_oom.
 */
fd_status fd_gpu_compile(fd_arena *arena, int capability, const char **image, fd_error *error);

#endif
