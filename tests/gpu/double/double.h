/* A test double of NVIDIA's driver and of NVRTC, for two GPUs whose memory is the host's.
 *
 * It runs the real kernel's source on the host. Work is done late: in order within a stream, and in
 * any order among streams. A call that the real driver would refuse ends the program. */
#ifndef FD_TESTS_DOUBLE_H
#define FD_TESTS_DOUBLE_H

#include <stdbool.h>
#include <stdint.h>

#include "gpu/driver.h"
#include "gpu/job.h"

#define DECLARE_FUNCTION(name, ...) fd_cu_result name(__VA_ARGS__);
FD_DRIVER_FUNCTIONS(DECLARE_FUNCTION)
FD_NVRTC_FUNCTIONS(DECLARE_FUNCTION)

typedef enum double_pace {
    DOUBLE_AT_ONCE, /* for hosts that change memory without queueing the change */
    DOUBLE_HELD,    /* until something waits */
    DOUBLE_SLOW,    /* each stream does a piece of work when events have been queried many times */
    DOUBLE_AT_RANDOM
} double_pace;

typedef struct double_counts {
    uint64_t launches;
    uint64_t blocks; /* of those */
    uint64_t waits;  /* by the host */
    uint64_t events; /* that were recorded */
    uint64_t bytes;  /* that the launches would have read, if they are only counted */
} double_counts;

/* Makes firstdiff load this library in place of the real ones. */
void double_install(void);
void double_set_pace(double_pace chosen);
fd_cu_stream double_stream(int device);
/* Queues work of the job's own, with a copy of `size` bytes at `argument`. NULL is GPU 0's default
 * stream. */
void double_queue(fd_cu_stream stream, void (*run)(void *argument), const void *argument,
                  size_t size);
void double_finish(fd_cu_stream stream);
void double_finish_all(void);
void double_set_capturing(fd_cu_stream stream, bool is_capturing);
/* Every thread then has GPU 0's context, as it does under CUDA's runtime, and a launch of another
 * kernel than ours does nothing. */
void double_serve_runtime(void);
/* For a model that is larger than the host's memory: no tensor is touched, and every digest is 0.
 */
void double_only_count(void);
bool double_is_only_counting(void);
/* The GPU gives wrong digests. */
void double_spoil(int device);
/* As after a kernel's illegal access: every later launch and query fails. */
void double_crash(void);
double_counts double_count(void);

/* kernel.c: runs blocks and threads in an order that `seed` picks. */
void double_run_kernel(const fd_gpu_launch_args *order, uint32_t blocks, uint64_t seed);
/* Gives results of zeros. Returns the bytes of the tensors, without their repeats. */
uint64_t double_skip_kernel(const fd_gpu_launch_args *order);

#endif
