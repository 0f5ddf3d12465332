/* What the host and the kernel share. NVRTC reads this too, and has no standard headers. */
#ifndef FD_GPU_JOB_H
#define FD_GPU_JOB_H

#ifdef __CUDACC_RTC__
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;
#else
#include <stdbool.h>
#include <stdint.h>
#endif

enum {
    FD_GPU_THREADS = 256,
    FD_GPU_GROUP = 16,  /* the numbers of one group of the sketch, which a thread takes at once */
    FD_GPU_GROUPS = 64, /* in a block of the digest */
    FD_GPU_MOST_AXES = 65,
    FD_GPU_BYTE_DTYPES = 16,
    FD_GPU_SHORT_LIST = 96 /* words */
};

enum { FD_GPU_HAS_NAN = 1, FD_GPU_HAS_INF = 2 };

/* With the size, this says what a number's bits mean. Numbers of one byte are looked up. */
enum { FD_GPU_FLOAT, FD_GPU_BFLOAT, FD_GPU_SIGNED, FD_GPU_UNSIGNED };

/* Keys are stored by quarter and then by group, so that neighbouring threads read neighbours. */
typedef struct fd_gpu_constants {
    uint32_t keys[4][FD_GPU_GROUPS][4];
    uint32_t wide_keys[8][FD_GPU_GROUPS][4]; /* for numbers of 8 bytes */
    uint32_t groups[FD_GPU_GROUPS];          /* a sign for each place, then the lane shuffle */
    float byte_values[FD_GPU_BYTE_DTYPES][256];
} fd_gpu_constants;

/* What a result holds beside its digest. */
typedef struct fd_gpu_form {
    uint8_t has_statistics;
    uint8_t has_bytes;
    uint8_t byte_count;
} fd_gpu_form;

typedef struct fd_gpu_axis {
    uint64_t length;
    uint64_t reciprocal; /* 2^64 / length, rounded up */
    uint64_t stride;     /* in bytes, modulo 2^64 */
    uint64_t index_stride;
} fd_gpu_axis;

/* One tensor, as rows of numbers whose indices are consecutive. A row is cut into runs where its
 * groups end, and the axes count those runs, nearest in memory first. */
typedef struct fd_gpu_job {
    uint64_t data;
    uint64_t index;
    uint64_t runs;
    uint64_t dense_runs; /* the first so many are whole, adjacent and aligned */
    uint64_t row_length;
    uint64_t step; /* bytes from one number of a row to the next */
    uint8_t dtype;
    uint8_t size;
    uint8_t format;
    uint8_t axis_count;
    uint8_t row_axis; /* axis_count if each row is a single run */
    fd_gpu_form form;
    fd_gpu_axis axes[FD_GPU_MOST_AXES]; /* a list holds only those in use */
} fd_gpu_job;

typedef struct fd_gpu_sums {
    double reals[FD_GPU_GROUP + 1]; /* the sketch, then the squares */
    uint64_t digest;
    uint32_t largest; /* the bits of a float that is not negative, which sort as it does */
    uint32_t flags;
    uint64_t arrivals; /* thread blocks that have added theirs */
} fd_gpu_sums;

typedef struct fd_gpu_result {
    fd_gpu_sums sums;
    uint8_t bytes[16];
    fd_gpu_form form;
    uint64_t launch; /* the number of its launch, which is written after the rest */
} fd_gpu_result;

/* The kernel's parameter. A list of n jobs starts with n + 1 words, each a job's first thread block
 * times 2^32 plus its first word after these. The last marks the end. */
typedef struct fd_gpu_launch_args {
    uint64_t constants;
    uint64_t sums;      /* on the device, one for each job; zero before and after the launch */
    uint64_t results;   /* in the host's memory, one for each job */
    uint64_t long_list; /* on the device; 0 if the list is short */
    uint64_t count;
    uint64_t number; /* among the GPU's launches, from 1 */
    uint64_t short_list[FD_GPU_SHORT_LIST];
} fd_gpu_launch_args;

#endif
