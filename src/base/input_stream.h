/* Text from a file or standard input, a window at a time, whether it is gzipped or not. It comes
 * out as UTF-8 without a byte-order mark, even if it was saved as UTF-16 with one. */
#ifndef FD_BASE_INPUT_STREAM_H
#define FD_BASE_INPUT_STREAM_H

#include <iconv.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/arena.h"

/* After gzip is undone. */
#define FD_LONGEST_INPUT ((uint64_t)4 << 30)

typedef struct fd_input_stream {
    const char *name; /* for messages */
    const char *at;   /* the window: what has been read and not yet used. No NUL ends it. */
    const char *end;
    uint64_t end_offset;
    uint64_t line; /* of `at`, from 1 */
    uint64_t line_offset;
    bool has_ended; /* nothing follows the window */

    fd_arena *arena;
    struct gzFile_s *file;
    FD_VECTOR(char) buffer;
    bool is_utf16;
    iconv_t converter;
    char unconverted[4]; /* a character that the end of a chunk has cut */
    size_t unconverted_size;
} fd_input_stream;

/* "-" is standard input. Close it even after a failure, and before `arena` is freed. */
fd_status fd_input_stream_open(fd_input_stream *input, fd_arena *arena, const char *path,
                               fd_error *error);
void fd_input_stream_close(fd_input_stream *input);
/* Borrows UTF-8 text, and needs no closing. */
fd_input_stream fd_input_stream_of_text(const char *name, const char *text, size_t size);

/* Makes the window hold `wanted` bytes, or all that is left. The window may move. */
fd_status fd_input_stream_fill(fd_input_stream *input, size_t wanted, fd_error *error);
/* Passes over bytes of the window, and counts their lines. */
void fd_input_stream_advance(fd_input_stream *input, size_t bytes);

static inline size_t fd_input_stream_size(const fd_input_stream *input) {
    return (size_t)(input->end - input->at);
}

/* Of `at`, in bytes from 1. */
static inline uint64_t fd_input_stream_column(const fd_input_stream *input) {
    return input->end_offset - fd_input_stream_size(input) - input->line_offset + 1;
}

#endif
