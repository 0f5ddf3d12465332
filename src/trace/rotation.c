#include "trace/rotation.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "base/text.h"

/* Beyond this many steps a segment holds several, so that a process has few files. */
enum { MOST_SEGMENTS = 16 };

void fd_segment_path(char path[PATH_MAX], const char *trace, uint64_t identity, uint64_t segment) {
    snprintf(path, PATH_MAX, "%.*s" FD_SEGMENT_PREFIX "%016" PRIx64 "-%" PRIu64 FD_TRACE_SUFFIX,
             (int)(fd_base_name(trace) - trace), trace, identity, segment);
}

void fd_rotation_start(fd_rotation *rotation, fd_output *trace, uint64_t kept_steps) {
    *rotation = (fd_rotation){.kept_steps = kept_steps,
                              .first_kept = 1,
                              .first_on_disk = 1,
                              .path = FD_NEW(trace->arena, char, PATH_MAX)};
    rotation->output = (fd_output){.arena = trace->arena,
                                   .path = rotation->path,
                                   .identity = trace->identity,
                                   .has_segments = true};
    trace->has_segments = true;
}

static uint64_t segment_after(const fd_rotation *rotation, uint64_t steps) {
    return 1 + steps / ((rotation->kept_steps - 1) / MOST_SEGMENTS + 1);
}

fd_status fd_rotation_add(fd_rotation *rotation, fd_output *trace, fd_chunk chunk,
                          const fd_bytes parts[2], bool ends_step, fd_error *error) {
    fd_output *output = &rotation->output;
    if (rotation->segment != segment_after(rotation, rotation->finished_steps)) {
        rotation->segment++;
        fd_segment_path(rotation->path, trace->path, trace->identity, rotation->segment);
        output->exists = false;
        output->sequence = 0;
        output->size = 0;
    }
    const uint64_t start = output->exists ? output->size : FD_FILE_HEADER_BYTES;
    FD_TRY(fd_output_add(output, chunk, &parts[0], &parts[1], error));
    FD_TRY(fd_output_commit(output, error));

    const uint64_t finished = rotation->finished_steps + ends_step;
    if (finished > rotation->kept_steps) {
        rotation->first_kept = segment_after(rotation, finished - rotation->kept_steps);
    }
    const uint64_t fields[] = {chunk.first_serial, chunk.op_count,      rotation->segment, start,
                               output->size,       rotation->first_kept};
    uint8_t buffer[FD_COUNT(fields) * FD_VARINT_BYTES];
    fd_bytes pointer = {buffer, 0, sizeof buffer};
    for (size_t i = 0; i < FD_COUNT(fields); i++) {
        fd_put_varint(&pointer, fields[i]);
    }
    return fd_output_add(trace, (fd_chunk){.kind = FD_CHUNK_POINTER, .step = chunk.step}, &pointer,
                         NULL, error);
}

void fd_rotation_drop(fd_rotation *rotation, const fd_output *trace) {
    for (; rotation->first_on_disk < rotation->first_kept; rotation->first_on_disk++) {
        char path[PATH_MAX];
        fd_segment_path(path, trace->path, trace->identity, rotation->first_on_disk);
        unlink(path);
    }
}

void fd_rotation_drop_all(fd_rotation *rotation, const fd_output *trace) {
    if (rotation->segment) {
        rotation->first_kept = rotation->segment + 1;
        fd_rotation_drop(rotation, trace);
    }
}
