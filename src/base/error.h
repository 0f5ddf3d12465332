#ifndef FD_BASE_ERROR_H
#define FD_BASE_ERROR_H

#include "firstdiff/error.h"

#define FD_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

void fd_set_message(fd_error *error, const char *format, ...) FD_PRINTF(2);

/* A macro, so that the analyser sees which status comes back. */
#define FD_FAIL(error, status, ...) (fd_set_message(error, __VA_ARGS__), status)

#define FD_OUT_OF_MEMORY(error) \
    FD_FAIL(error, FD_NO_MEMORY, "out of memory; free some, or record fewer steps with --steps")

#define FD_TRY(call)                         \
    do {                                     \
        const fd_status tried_status = call; \
        if (tried_status != FD_OK) {         \
            return tried_status;             \
        }                                    \
    } while (0)

#endif
