/* Every number that decides what the analysis concludes, each with its reason. Limits on time,
 * memory and the length of lists are no thresholds, and stand beside the code that they bound. */
#ifndef FD_MODEL_THRESHOLDS_H
#define FD_MODEL_THRESHOLDS_H

#include <math.h>

#include "trace/describe.h"

/* Sizes of errors. */

/* A sketch is stored as float32, so it cannot measure a smaller relative error. Reports say "under
 * 1e-6" below it, unless the error is exact. */
#define FD_ERROR_FLOOR 1e-6

/* The least that counts as rounding, since a long sum in float32 gathers many roundings. */
#define FD_LEAST_ROUNDING_LIMIT 1e-5

/* Ops on a short dtype accumulate in float32, so each run rounds a result only once. */
#define FD_ROUNDING_EPSILONS 2.0

/* A short stretch of ordinary ops seldom magnifies an error even tenfold. A chosen margin over
 * that, with which `make accuracy` has no false alarm. */
#define FD_JUMP_FACTOR 100.0

/* The largest relative error that rounding in this dtype explains. */
static inline double fd_rounding_limit(fd_dtype dtype) {
    return fd_dtype_is_float(dtype)
               ? fmax(FD_LEAST_ROUNDING_LIMIT, FD_ROUNDING_EPSILONS * fd_dtype_epsilon(dtype))
               : 0;
}

/* Whether an op's error is far more than its inputs' error accounts for. */
static inline bool fd_is_jump(double input_error, double output_error, fd_dtype dtype) {
    return !isnan(input_error) && fd_dtype_is_float(dtype) &&
           output_error > fd_rounding_limit(dtype) &&
           output_error > FD_JUMP_FACTOR * fmax(input_error, FD_ERROR_FLOOR);
}

#include "model/parts/thresholds_boundaries.h"
#include "model/parts/thresholds_imported.h"
#include "model/parts/thresholds_ops.h"
#include "model/parts/thresholds_races.h"
#include "model/parts/thresholds_replicas.h"

#endif
