/* The numbers that the writer and the reader share. docs/internals/trace-format.md is the
 * specification. */
#ifndef FD_TRACE_FORMAT_H
#define FD_TRACE_FORMAT_H

#include "base/hash.h"
#include "firstdiff/record.h"

#define FD_LAUNCH_PREFIX "launch-"
#define FD_PROCESS_PREFIX "process-"
#define FD_SEGMENT_PREFIX "ops-"
#define FD_POSITION_PREFIX "position-"
#define FD_TRACE_SUFFIX ".fdt"
#define FD_PROBLEM_PREFIX "problem-"
#define FD_SOURCE_FOLDER "sources"
#define FD_SOURCE_KEY "source."
#define FD_LAUNCHES_KEY "record.launches."
#define FD_STREAM_KEY "stream."

enum { FD_FORMAT_VERSION = 3 };

typedef enum fd_chunk_kind {
    FD_CHUNK_TABLES = 1,
    FD_CHUNK_OPS = 2,
    FD_CHUNK_SUMMARY = 3,
    FD_CHUNK_END = 4,
    FD_CHUNK_POINTER = 5
} fd_chunk_kind;

typedef enum fd_table {
    FD_TABLE_STRING = 1,
    FD_TABLE_FRAME = 2,
    FD_TABLE_LAYOUT = 3,
    FD_TABLE_SITE = 4,
    FD_TABLE_FACT = 5
} fd_table;

enum {
    FD_OP_LINK = 1 << 0,
    FD_OP_MODULE_CALL = 1 << 1,
    FD_OP_LOADER = 1 << 2,
    FD_OP_DRAW = 1 << 3,
    FD_OP_COLLECTIVE = 1 << 4,
    FD_OP_THREW = 1 << 5,
    FD_OP_INFERRED = 1 << 6,
    FD_OP_ORDER = 1 << 7,
    FD_OP_READS_WEIGHTS = 1 << 8,
    FD_OP_ROWS = 1 << 9
};

/* The first field of an access's memory. Its pool lies above these. */
enum { FD_MEMORY_FOLLOWED = 1, FD_MEMORY_HELD = 2, FD_MEMORY_BITS = 2 };

enum {
    FD_SITE_FIELDS = 15,
    FD_SLOT_LIMIT = 128,
    FD_TYPE_BITS = 2,          /* an argument's slot lies above its type */
    FD_USE_BITS = 3,           /* an access's evidence lies above its use */
    FD_ACCESS_REUSED = 1 << 6, /* these two lie above the evidence */
    FD_ACCESS_TABLE_ROWS = 1 << 7,
    FD_STATISTICS_BYTES = 8 + 1 + 4 + 4 + 4 * FD_SKETCH_LANES
};

/* No size, stride, offset or step reaches this, so sums of a few cannot overflow. */
#define FD_NUMBER_LIMIT ((uint64_t)1 << 56)

/* Whether the elements, and the distance from the first to the last, are within that limit. */
static inline bool fd_is_countable(const fd_tensor *tensor) {
    double elements = 1;
    double span = 0;
    for (int dim = 0; dim < tensor->ndim; dim++) {
        if (tensor->shape[dim] <= 0) {
            return tensor->shape[dim] == 0;
        }
        const double stride = tensor->strides ? (double)tensor->strides[dim] : 0;
        elements *= (double)tensor->shape[dim];
        span += (double)(tensor->shape[dim] - 1) * (stride < 0 ? -stride : stride);
    }
    return elements < (double)FD_NUMBER_LIMIT && span < (double)FD_NUMBER_LIMIT;
}

static inline bool fd_is_message(fd_pattern pattern) {
    return pattern == FD_SEND || pattern == FD_RECEIVE;
}

/* Equal values have equal keys and equal digests. */
static inline uint64_t fd_type_key(const fd_tensor *tensor) {
    uint64_t key = fd_mix(0, tensor->dtype);
    for (int dim = 0; dim < tensor->ndim; dim++) {
        key = fd_mix(key, (uint64_t)tensor->shape[dim]);
        if (tensor->global_shape) {
            key = fd_mix(key, (uint64_t)tensor->global_shape[dim]);
            key = fd_mix(key, (uint64_t)tensor->global_offset[dim]);
        }
    }
    return key;
}

#endif
