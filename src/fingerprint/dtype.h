/* How each dtype stores its numbers. */
#ifndef FD_FINGERPRINT_DTYPE_H
#define FD_FINGERPRINT_DTYPE_H

#include "firstdiff/fingerprint.h"

/* A float of at most 16 bits. The first two fields are codes with the sign bit cleared. */
typedef struct fd_small_float {
    uint32_t largest_finite;
    uint32_t infinity; /* 0 if there is none; other codes above the largest finite are NaN */
    uint32_t mantissa_bits;
    uint32_t bias;
    bool minus_zero_is_nan;
} fd_small_float;

typedef struct fd_dtype_traits {
    const char *name;
    size_t size;
    fd_dtype part; /* the dtype of a complex number's two halves; for the others, themselves */
    double epsilon;
    fd_small_float small;
} fd_dtype_traits;

extern const fd_dtype_traits fd_dtypes[FD_DTYPE_COUNT];

static inline bool fd_dtype_is_known(fd_dtype dtype) {
    return dtype > FD_DTYPE_UNKNOWN && dtype < FD_DTYPE_COUNT;
}

#endif
