/* The bytes that frame a file and its chunks, for output.c and input.c. */
#ifndef FD_TRACE_FRAMING_H
#define FD_TRACE_FRAMING_H

#include <zlib.h>

#include "trace/chunk.h"

enum { CODEC_DEFLATE = 1 };

static const uint8_t file_magic[8] = {0x89, 'F', 'D', 'T', '\r', '\n', 0x1a, '\n'};
static const uint8_t chunk_magic[4] = {'F', 'D', 'C', 'K'};

typedef struct __attribute__((packed)) file_header {
    uint8_t magic[8];
    uint32_t version;
    uint32_t checksum;
} file_header;

typedef struct __attribute__((packed)) chunk_header {
    uint8_t magic[4];
    uint16_t kind;
    uint16_t codec;
    uint32_t sequence;
    uint32_t op_count;
    uint64_t identity;
    uint64_t step;
    uint64_t first_serial;
    uint32_t packed_size;
    uint32_t unpacked_size;
    uint32_t plain_size;
    uint32_t payload_checksum;
    uint32_t checksum;
} chunk_header;

_Static_assert(sizeof(file_header) == FD_FILE_HEADER_BYTES, "the format fixes this size");
_Static_assert(sizeof(chunk_header) == FD_CHUNK_HEADER_BYTES, "the format fixes this size");

static inline uint32_t checksum(const void *bytes, size_t size) { return crc32(0, bytes, size); }

#endif
