#include "graph/relative_error.h"

#include <math.h>

#include "trace/describe.h"

static bool statistics_of(const fd_access *access, fd_fingerprint *print) {
    return fd_access_fingerprint(access, print) && (print->flags & FD_HAS_STATISTICS);
}

/* fd_fingerprint_distance without unpacking the sketches, since the walk asks this of every op. */
static double sketch_distance(const fd_access *a, const fd_access *b) {
    const fd_statistics *x = fd_statistics_of(a);
    const fd_statistics *y = fd_statistics_of(b);
    if ((x->flags | y->flags) & (FD_HAS_NAN | FD_HAS_INF)) {
        return NAN;
    }
    double squares[4] = {0};
    for (int lane = 0; lane < FD_SKETCH_LANES && a->digest != b->digest; lane += 4) {
        for (int i = 0; i < 4; i++) {
            const double gap = (double)x->sketch[lane + i] - y->sketch[lane + i];
            squares[i] += gap * gap;
        }
    }
    const double distance = sqrt((squares[0] + squares[1]) + (squares[2] + squares[3]));
    return isfinite(distance) ? distance : NAN;
}

double fd_distance(const fd_access *a, const fd_access *b) {
    if (a->layout->elements != b->layout->elements || a->evidence < FD_STATISTICS ||
        b->evidence < FD_STATISTICS) {
        return NAN;
    }
    if (a->evidence == FD_STATISTICS && b->evidence == FD_STATISTICS &&
        a->layout->dtype == b->layout->dtype && a->layout->dtype != FD_DTYPE_UNKNOWN) {
        return sketch_distance(a, b);
    }
    fd_fingerprint x;
    fd_fingerprint y;
    if (!statistics_of(a, &x) || !statistics_of(b, &y) ||
        ((x.flags | y.flags) & (FD_HAS_NAN | FD_HAS_INF))) {
        return NAN;
    }
    return fd_fingerprint_distance(&x, a->layout->dtype, &y, b->layout->dtype);
}

double fd_norm(const fd_access *access) {
    fd_fingerprint print;
    if (access->evidence == FD_STATISTICS) {
        return fd_statistics_of(access)->norm;
    }
    return statistics_of(access, &print) ? print.norm : NAN;
}

double fd_relative_error(const fd_access *a, const fd_access *b) {
    const double distance = fd_distance(a, b);
    const double error = isnan(distance) ? NAN : distance / fd_norm(a);
    return isfinite(error) ? error : NAN;
}

double fd_only_element(const fd_access *access) {
    return access->evidence == FD_BYTES && access->layout->elements == 1
               ? fd_dtype_value(access->layout->dtype, access->values)
               : NAN;
}

unsigned fd_not_finite(const fd_access *access) {
    fd_fingerprint print;
    return statistics_of(access, &print) ? print.flags & (FD_HAS_NAN | FD_HAS_INF) : 0;
}

double fd_worse(double a, double b) { return isnan(a) || a > b ? a : b; }
