/* Reads and checks the chunks of a trace file. */
#ifndef FD_TRACE_INPUT_H
#define FD_TRACE_INPUT_H

#include "trace/chunk.h"

/* Enough for a step's summary and the header after it, so that a scan reads once for each step. */
enum { FD_WINDOW_BYTES = 1024 };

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
