/* Appends chunks to a trace file. */
#ifndef FD_TRACE_OUTPUT_H
#define FD_TRACE_OUTPUT_H

#include "trace/chunk.h"

/* A file being appended to. It is open only during a commit, so a job that closes or reuses file
 * descriptors cannot make us write into its own files. */
typedef struct fd_output {
    fd_arena *arena;
    const char *path;
    uint64_t identity;
    uint32_t sequence;
    uint64_t size; /* of what has been committed */
    bool exists;
    bool has_segments;
    fd_bytes pending;
    struct z_stream_s *deflater;
} fd_output;

/* Queues a chunk. `packed` is compressed; `plain`, which may be NULL, would gain nothing by it. */
fd_status fd_output_add(fd_output *output, fd_chunk chunk, const fd_bytes *packed,
                        const fd_bytes *plain, fd_error *error);
/* Writes what is queued. It never creates a file over an existing one. */
fd_status fd_output_commit(fd_output *output, fd_error *error);
void fd_output_close(fd_output *output);

#endif
