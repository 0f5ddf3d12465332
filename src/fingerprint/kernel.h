/* What each instruction set provides. Kernels see only real dtypes: a complex tensor reaches them
 * as pairs of numbers. */
#ifndef FD_FINGERPRINT_KERNEL_H
#define FD_FINGERPRINT_KERNEL_H

#include "firstdiff/fingerprint.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the fingerprint needs a little-endian machine"
#endif

/* For functions whose constant arguments pick the code, so that each use is compiled apart. With a
 * sanitizer's checks in every copy, that would take minutes to compile. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define FD_SPECIALISED static __attribute__((noinline, unused))
#define UNROLLED
#else
#define FD_SPECIALISED static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 64")
#endif

enum { FD_CACHE_LINE = 64 };

typedef enum fd_pass {
    FD_PASS_DIGEST,
    /* Digest and sketch. The squares and the maximum may be spoilt by extreme values. */
    FD_PASS_FULL,
    /* The flags, and the squares and maximum of the finite values, whatever their range. */
    FD_PASS_EXTREMES
} fd_pass;

typedef struct fd_sums {
    double sketch[FD_SKETCH_LANES];
    uint64_t digest;
    double squares;
    float max_abs;
    uint8_t flags;
} fd_sums;

/* Sets the sketch, the norm, the largest magnitude and the flags. */
void fd_store_statistics(const fd_sums *sums, fd_fingerprint *out);

/* Evenly spaced runs, each of numbers that are adjacent both in memory and in logical index. */
typedef struct fd_runs {
    const uint8_t *data;
    uint64_t index;
    size_t length;
    size_t count;
    ptrdiff_t stride; /* in bytes, from one run to the next */
    uint64_t index_stride;
} fd_runs;

/* Takes numbers of `size` bytes off the start of each run. */
static inline void fd_skip_numbers(fd_runs *runs, size_t count, size_t size) {
    runs->data += count * size;
    runs->index += count;
    runs->length -= count;
}

/* A matrix whose rows are dense in memory. */
typedef struct fd_matrix {
    const uint8_t *data;
    size_t rows;
    size_t columns;
    ptrdiff_t stride; /* in bytes, from one row to the next */
    bool is_far;      /* probably not in the cache, so worth prefetching */
} fd_matrix;

typedef struct fd_kernels {
    const char *name;
    void (*add_runs)(fd_sums *sums, const fd_runs *runs, fd_dtype dtype, fd_pass pass);
    /* Writes the columns, one after another, to `to`. Elements have 1, 2, 4 or 8 bytes. */
    void (*transpose)(uint8_t *to, const fd_matrix *from, size_t size);
    /* The digest of a matrix whose columns are runs, the first at `index`; NULL if not provided.
     * Elements have 2 or 4 bytes and rows are whole cache lines. The number of rows, `index` and
     * `index_stride` are multiples of FD_GROUP. */
    uint64_t (*digest_columns)(const fd_matrix *matrix, uint64_t index, uint64_t index_stride,
                               size_t size);
    /* The same for FD_PASS_FULL, where those three are multiples of FD_BLOCK and the dtype is
     * float32, float16 or bfloat16. */
    void (*add_columns)(fd_sums *sums, const fd_matrix *matrix, uint64_t index,
                        uint64_t index_stride, fd_dtype dtype);
} fd_kernels;

extern const fd_kernels fd_portable_kernels;
extern const fd_kernels fd_avx2_kernels;
extern const fd_kernels fd_avx512_kernels;
extern const fd_kernels fd_neon_kernels;

/* These fill their tables, and so are called once. */
const fd_kernels *fd_start_avx2_kernels(void);
const fd_kernels *fd_start_avx512_dot_kernels(void);

#endif
