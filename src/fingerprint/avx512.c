#include "fingerprint/avx512_operations.h"

#define NARROWER_KERNELS fd_avx2_kernels
#include "fingerprint/vector_columns.h"
#include "fingerprint/vector_lanes.h"
#include "fingerprint/vector_sums.h"
#include "fingerprint/vector_transpose.h"

const fd_kernels fd_avx512_kernels = {"avx512", add_runs, transpose, digest_columns, add_columns};
