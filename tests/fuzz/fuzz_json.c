/* Any bytes, as a file: gzip, UTF-16 and JSON. Reading and skipping must agree on what is JSON. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/json_reader.h"

typedef struct attempt {
    char path[64];
    bool skips;
    fd_arena arena;
    fd_input_stream input;
} attempt;

static fd_status read_document(void *context, fd_error *error) {
    attempt *at = context;
    FD_TRY(fd_input_stream_open(&at->input, &at->arena, at->path, error));
    fd_json_reader reader = {.input = &at->input, .scratch.arena = &at->arena};
    const fd_json_node *document = NULL;
    FD_TRY(at->skips ? fd_json_skip(&reader, error)
                     : fd_json_read(&reader, &at->arena, &document, error));
    return fd_json_end(&reader, error);
}

static fd_status try_file(int descriptor, bool skips) {
    attempt at = {.skips = skips};
    snprintf(at.path, sizeof at.path, "/proc/self/fd/%d", descriptor);
    fd_error error;
    const fd_status status = fd_catch_oom(read_document, &at, &error);
    fd_input_stream_close(&at.input);
    fd_arena_free(&at.arena);
    return status;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    const int descriptor = memfd_create("input", 0);
    if (descriptor < 0 || write(descriptor, bytes, size) != (ssize_t)size) {
        abort();
    }
    /* Only reading has a limit on memory, which gzip lets a small input pass. */
    const fd_status status = try_file(descriptor, false);
    if (status != FD_INVALID && status != try_file(descriptor, true)) {
        abort();
    }
    close(descriptor);
    return 0;
}
