/* Reads and checks the chunks of a trace file. */
#ifndef FD_TRACE_INPUT_H
#define FD_TRACE_INPUT_H

#include "trace/chunk.h"

typedef struct fd_input {
    const char *path;
    int descriptor;
    uint64_t size;
} fd_input;

/* Checks the file's header. Close the input even after a failure. */
fd_status fd_input_open(fd_input *input, const char *path, fd_error *error);
void fd_input_close(fd_input *input);
/* FD_MISSING if the file ends before the chunk does. */
fd_status fd_input_chunk(const fd_input *input, uint64_t position, fd_chunk *chunk,
                         fd_error *error);
fd_status fd_input_payload(const fd_input *input, uint64_t position, const fd_chunk *chunk,
                           fd_arena *arena, fd_cursor *unpacked, fd_cursor *plain, fd_error *error);

#define FD_DAMAGE(error, path, position)                                                           \
    FD_FAIL(error, FD_DAMAGED, "%s is damaged near byte %llu; copy or record the run again", path, \
            (unsigned long long)(position))

#endif
