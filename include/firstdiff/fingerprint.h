/* One pass over a tensor gives its fingerprint, as docs/internals/fingerprint.md specifies. */
#ifndef FIRSTDIFF_FINGERPRINT_H
#define FIRSTDIFF_FINGERPRINT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "firstdiff/error.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { FD_MAX_DIMS = 64, FD_SKETCH_LANES = 16, FD_EXACT_BYTES = 16 };

/* Traces store these numbers: add to the end, never renumber. */
typedef enum fd_dtype {
    FD_DTYPE_UNKNOWN = 0,
    FD_FLOAT32 = 1,
    FD_FLOAT64 = 2,
    FD_FLOAT16 = 3,
    FD_BFLOAT16 = 4,
    FD_FLOAT8_E4M3FN = 5,
    FD_FLOAT8_E4M3FNUZ = 6,
    FD_FLOAT8_E5M2 = 7,
    FD_FLOAT8_E5M2FNUZ = 8,
    FD_FLOAT8_E8M0FNU = 9,
    FD_BOOL = 10,
    FD_INT8 = 11,
    FD_INT16 = 12,
    FD_INT32 = 13,
    FD_INT64 = 14,
    FD_UINT8 = 15,
    FD_UINT16 = 16,
    FD_UINT32 = 17,
    FD_UINT64 = 18,
    FD_COMPLEX32 = 19,
    FD_COMPLEX64 = 20,
    FD_COMPLEX128 = 21,
    FD_DTYPE_COUNT
} fd_dtype;

/* Bytes in one element; 0 for an unknown dtype. */
FD_API size_t fd_dtype_size(fd_dtype dtype);
/* PyTorch's name without its prefix, such as "bfloat16"; "unknown" if there is none. */
FD_API const char *fd_dtype_name(fd_dtype dtype);
/* True for the real and complex floating-point dtypes. */
FD_API bool fd_dtype_is_float(fd_dtype dtype);
/* The gap between 1 and the next value; 0 for integers and bool. */
FD_API double fd_dtype_epsilon(fd_dtype dtype);
/* The element stored at `bytes`, which need no alignment; the real part of a complex one. */
FD_API double fd_dtype_value(fd_dtype dtype, const void *bytes);

/* A view of memory: the host's, unless a function says otherwise. Everything is borrowed for the
 * length of the call. */
typedef struct fd_tensor {
    const void *data; /* the element whose indices are all 0 */
    fd_dtype dtype;
    int ndim;
    const int64_t *shape;
    const int64_t *strides;       /* in elements; NULL means row-major */
    const int64_t *global_shape;  /* for a shard: the whole tensor's shape, else NULL */
    const int64_t *global_offset; /* for a shard: where it starts in the whole tensor */
} fd_tensor;

/* How a view's values differ from the numbers that it stores. Traces store these bits. */
enum { FD_CONJUGATED = 1 << 0, FD_NEGATED = 1 << 1 };

typedef enum fd_detail {
    FD_DIGEST_ONLY = 0, /* the digest, and the bytes of a tiny tensor */
    FD_FULL = 1
} fd_detail;

enum {
    FD_HAS_NAN = 1 << 0,
    FD_HAS_INF = 1 << 1,
    FD_HAS_STATISTICS = 1 << 2, /* sketch, norm, max_abs and the two flags above were computed */
    FD_HAS_BYTES = 1 << 3 /* `bytes` holds the whole tensor, in row-major order; never a part */
};

typedef struct fd_fingerprint {
    uint64_t digest;
    float sketch[FD_SKETCH_LANES]; /* all NaN if a value is NaN, infinite or above 2^112 */
    float norm;                    /* of the finite values; infinite if too large for a float */
    float max_abs;                 /* likewise */
    uint8_t flags;
    uint8_t byte_count;
    uint8_t bytes[FD_EXACT_BYTES];
} fd_fingerprint;

/* Lends the host's threads: `run` calls `task(context, i)` once for each i below `count`, in any
 * order and on any threads, and returns when all are done. */
typedef struct fd_parallel {
    void (*run)(size_t count, void (*task)(void *context, size_t index), void *context);
} fd_parallel;

/* Allocates nothing on the heap, and may be called from any thread. `parallel` may be NULL. */
FD_API fd_status fd_fingerprint_tensor(const fd_tensor *tensor, fd_detail detail,
                                       const fd_parallel *parallel, fd_fingerprint *out,
                                       fd_error *error);

/* The same result from up to `threads` threads, the caller's included. The others are started for a
 * large tensor, and have ended when the call returns. */
FD_API fd_status fd_fingerprint_on_threads(const fd_tensor *tensor, fd_detail detail,
                                           size_t threads, fd_fingerprint *out, fd_error *error);

/* The elements that a sparse tensor stores: `count` runs of `length` each. All others are 0. */
typedef struct fd_sparse {
    const int64_t *starts; /* row-major positions, rising; the runs must not overlap */
    int64_t count;
    int64_t length;
} fd_sparse;

/* What fd_fingerprint_tensor gives for the same values stored densely, at the cost of the runs
 * alone. `tensor` has the dense shape, and its `data` holds the runs one after another. It has no
 * strides, and is no shard. */
FD_API fd_status fd_fingerprint_sparse(const fd_tensor *tensor, const fd_sparse *sparse,
                                       fd_detail detail, fd_fingerprint *out, fd_error *error);

/* A queue of work on an NVIDIA GPU. */
typedef struct fd_stream {
    uint32_t device_index;
    void *handle; /* a cudaStream_t of the device's primary context; NULL for the default stream */
} fd_stream;

/* Fingerprints `count` tensors in that GPU's memory, as the work queued on the stream leaves them,
 * and waits for that stream alone. The first call for a GPU loads the driver and NVRTC, compiles
 * the kernel and tests it against the CPU's; FD_MISSING says that one of the two is not there. */
FD_API fd_status fd_fingerprint_on_gpu(const fd_tensor *tensors, size_t count, fd_detail detail,
                                       const fd_stream *stream, fd_fingerprint *out,
                                       fd_error *error);

/* Adds a shard to `sum`, which starts as a copy of the first shard's fingerprint.
 * The sum has no `bytes`, and has statistics only if both have. */
FD_API void fd_fingerprint_add(fd_fingerprint *sum, const fd_fingerprint *shard);

/* Estimates |a - b| in the L2 norm for two tensors of one shape, whose dtypes may differ.
 * It is exact for tiny tensors. NaN means that there is no estimate. */
FD_API double fd_fingerprint_distance(const fd_fingerprint *a, fd_dtype a_dtype,
                                      const fd_fingerprint *b, fd_dtype b_dtype);

/* The code path in use: "portable", "avx2", "avx512" or "neon". The environment variable
 * FIRSTDIFF_SIMD, set to one of these before the first fingerprint, is a ceiling. */
FD_API const char *fd_fingerprint_path(void);

#ifdef __cplusplus
}
#endif
#endif
