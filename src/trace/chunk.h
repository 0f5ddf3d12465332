/* The framing of trace files: a header, then checksummed chunks that are compressed one by one. */
#ifndef FD_TRACE_CHUNK_H
#define FD_TRACE_CHUNK_H

#include "trace/bytes.h"
#include "trace/format.h"

enum { FD_FILE_HEADER_BYTES = 16, FD_CHUNK_HEADER_BYTES = 60, FD_CHUNK_LIMIT = 1 << 26 };

typedef struct fd_chunk {
    uint16_t kind; /* an fd_chunk_kind, or one that a later release has added */
    uint32_t sequence;
    uint32_t op_count;
    uint64_t identity;
    uint64_t step;
    uint64_t first_serial;
    uint32_t packed_size;
    uint32_t unpacked_size;
    uint32_t plain_size;
    uint32_t checksum;
} fd_chunk;

static inline uint64_t fd_chunk_bytes(const fd_chunk *chunk) {
    return (uint64_t)FD_CHUNK_HEADER_BYTES + chunk->packed_size + chunk->plain_size;
}

#endif
