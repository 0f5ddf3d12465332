/* How large a difference is. NaN means that there is no estimate. */
#ifndef FD_GRAPH_RELATIVE_ERROR_H
#define FD_GRAPH_RELATIVE_ERROR_H

#include "trace/model.h"

/* |a - b|, for tensors that have as many elements, in the same order. */
double fd_distance(const fd_access *a, const fd_access *b);
double fd_norm(const fd_access *access);
/* |a - b| / |a| */
double fd_relative_error(const fd_access *a, const fd_access *b);
/* The number that a tensor of one element holds. */
double fd_only_element(const fd_access *access);
/* FD_HAS_NAN and FD_HAS_INF. */
unsigned fd_not_finite(const fd_access *access);

/* The larger, or NaN if either is. */
double fd_worse(double a, double b);

#endif
