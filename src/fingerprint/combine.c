/* What two fingerprints tell without their tensors: their sum, and how far apart they are. */
#include <math.h>
#include <string.h>

#include "fingerprint/dtype.h"

void fd_fingerprint_add(fd_fingerprint *sum, const fd_fingerprint *shard) {
    fd_fingerprint total;
    memset(&total, 0, sizeof total);
    total.digest = sum->digest + shard->digest;
    if (sum->flags & shard->flags & FD_HAS_STATISTICS) {
        for (int lane = 0; lane < FD_SKETCH_LANES; lane++) {
            total.sketch[lane] = sum->sketch[lane] + shard->sketch[lane];
        }
        total.norm = hypotf(sum->norm, shard->norm);
        total.max_abs = fmaxf(sum->max_abs, shard->max_abs);
        total.flags = (sum->flags | shard->flags) & (FD_HAS_STATISTICS | FD_HAS_NAN | FD_HAS_INF);
    }
    memcpy(sum, &total, sizeof total);
}

/* A double would round away the gap between two large 64-bit integers. */
static long double exact_value(fd_dtype dtype, const uint8_t *bytes) {
    if (dtype != FD_INT64 && dtype != FD_UINT64) {
        return fd_dtype_value(dtype, bytes);
    }
    uint64_t bits;
    memcpy(&bits, bytes, sizeof bits);
    return dtype == FD_INT64 ? (long double)(int64_t)bits : (long double)bits;
}

static double exact_distance(const fd_fingerprint *a, fd_dtype a_part, const fd_fingerprint *b,
                             fd_dtype b_part) {
    const size_t a_size = fd_dtypes[a_part].size;
    const size_t b_size = fd_dtypes[b_part].size;
    const size_t count = a->byte_count / a_size;
    if (a->byte_count > FD_EXACT_BYTES || b->byte_count > FD_EXACT_BYTES ||
        count != b->byte_count / b_size) {
        return NAN;
    }
    double distance = 0;
    for (size_t i = 0; i < count; i++) {
        const long double x = exact_value(a_part, a->bytes + i * a_size);
        const long double y = exact_value(b_part, b->bytes + i * b_size);
        if (x != y && !(isnan(x) && isnan(y))) {
            distance = hypot(distance, (double)(x - y));
        }
    }
    return distance;
}

static double sketch_distance(const fd_fingerprint *a, const fd_fingerprint *b) {
    double squares = 0;
    for (int lane = 0; lane < FD_SKETCH_LANES; lane++) {
        const double gap = (double)a->sketch[lane] - b->sketch[lane];
        squares += gap * gap;
    }
    return sqrt(squares);
}

double fd_fingerprint_distance(const fd_fingerprint *a, fd_dtype a_dtype, const fd_fingerprint *b,
                               fd_dtype b_dtype) {
    if (!fd_dtype_is_known(a_dtype) || !fd_dtype_is_known(b_dtype)) {
        return NAN;
    }
    const fd_dtype a_part = fd_dtypes[a_dtype].part;
    const fd_dtype b_part = fd_dtypes[b_dtype].part;
    if ((a_part == a_dtype) != (b_part == b_dtype)) {
        return NAN; /* real and complex tensors index their numbers differently */
    }
    double distance = NAN;
    if (a->flags & b->flags & FD_HAS_BYTES) {
        distance = exact_distance(a, a_part, b, b_part);
    } else if (a_dtype == b_dtype && a->digest == b->digest) {
        distance = 0; /* whatever rounding did to the sketches */
    } else if (a->flags & b->flags & FD_HAS_STATISTICS) {
        distance = sketch_distance(a, b);
    }
    return isfinite(distance) ? distance : NAN;
}
