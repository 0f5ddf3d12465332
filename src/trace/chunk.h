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

/* CRC-32. */
uint32_t fd_checksum(const void *bytes, size_t size);

static inline uint64_t fd_chunk_bytes(const fd_chunk *chunk) {
    return (uint64_t)FD_CHUNK_HEADER_BYTES + chunk->packed_size + chunk->plain_size;
}

/* Appends chunks to a trace file. */

/* A file being appended to. It is open only during a commit, so a job that closes or reuses file
 * descriptors cannot make us write into its own files. */
typedef struct fd_output {
    fd_arena *arena;
    const char *path;
    uint64_t identity;
    uint32_t sequence;
    uint64_t size; /* of what has been committed */
    bool exists;

    fd_bytes pending;
    struct z_stream_s *deflater;
} fd_output;

/* Queues a chunk. `packed` is compressed; `plain`, which may be NULL, would gain nothing by it. */
fd_status fd_output_add(fd_output *output, fd_chunk chunk, const fd_bytes *packed,
                        const fd_bytes *plain, fd_error *error);
/* Writes what is queued. It never creates a file over an existing one. */
fd_status fd_output_commit(fd_output *output, fd_error *error);
void fd_output_close(fd_output *output);

/* Reads and checks the chunks of a trace file. */

/* Enough for a step's summary and the header after it, so that a scan reads once for each step. */
enum { FD_WINDOW_BYTES = 1024 };

/* Two runs of one program mostly have the same compressed parts in a step. This keeps those of one,
 * with what they unpack to, while the other is read. All zeros is empty. */
typedef struct fd_unpacked_parts {
    fd_arena arena;
    FD_VECTOR(struct fd_unpacked_part) parts;
    bool is_filled;
} fd_unpacked_parts;

typedef struct fd_input {
    const char *path;
    int descriptor;
    uint64_t size;
    uint64_t window_start;
    size_t window_size;
    uint8_t window[FD_WINDOW_BYTES];
    fd_arena arena; /* for the rest, which each chunk uses again */
    fd_bytes stored;
    fd_bytes unpacked;
    struct z_stream_s *inflater;
    fd_unpacked_parts *known; /* or NULL; set it after opening */
} fd_input;

/* Checks the file's header. Close the input even after a failure. */
fd_status fd_input_open(fd_input *input, const char *path, fd_error *error);
void fd_input_close(fd_input *input);
/* FD_MISSING if the file ends before the chunk does. */
fd_status fd_input_chunk(fd_input *input, uint64_t position, fd_chunk *chunk, fd_error *error);
/* Checks a chunk's stored bytes, and keeps none. */
fd_status fd_input_check(fd_input *input, uint64_t position, const fd_chunk *chunk,
                         fd_error *error);
/* The parts last until the next call, but `plain` as long as `arena` if that is not NULL. */
fd_status fd_input_payload(fd_input *input, uint64_t position, const fd_chunk *chunk,
                           fd_arena *arena, fd_cursor *unpacked, fd_cursor *plain, fd_error *error);

#define FD_DAMAGE(error, path, position)                                                           \
    FD_FAIL(error, FD_DAMAGED, "%s is damaged near byte %llu; copy or record the run again", path, \
            (unsigned long long)(position))

#endif
