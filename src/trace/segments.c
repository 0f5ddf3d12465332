/* Writes segments and drops the old ones; then finds a step's ops in those that are left. */
#include "trace/segments.h"
#include "base/text.h"
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

/* Beyond this many steps a segment holds several, so that a process has few files. */
enum { MOST_SEGMENTS = 16 };

static void segment_path(char path[PATH_MAX], const char *trace, uint64_t identity,
                         uint64_t segment) {
    snprintf(path, PATH_MAX, "%.*s" FD_SEGMENT_PREFIX "%016" PRIx64 "-%" PRIu64 FD_TRACE_SUFFIX,
             (int)(fd_base_name(trace) - trace), trace, identity, segment);
}

void fd_rotation_start(fd_rotation *rotation, fd_output *trace, uint64_t kept_steps) {
    *rotation = (fd_rotation){.kept_steps = kept_steps,
                              .first_kept = 1,
                              .first_on_disk = 1,
                              .path = FD_NEW(trace->arena, char, PATH_MAX)};
    rotation->output =
        (fd_output){.arena = trace->arena, .path = rotation->path, .identity = trace->identity};
}

static uint64_t segment_after(const fd_rotation *rotation, uint64_t steps) {
    return 1 + steps / ((rotation->kept_steps - 1) / MOST_SEGMENTS + 1);
}

fd_status fd_rotation_add(fd_rotation *rotation, fd_output *trace, fd_chunk chunk,
                          const fd_bytes parts[2], bool ends_step, fd_error *error) {
    fd_output *output = &rotation->output;
    if (rotation->segment != segment_after(rotation, rotation->finished_steps)) {
        rotation->segment++;
        segment_path(rotation->path, trace->path, trace->identity, rotation->segment);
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
        segment_path(path, trace->path, trace->identity, rotation->first_on_disk);
        unlink(path);
    }
}

void fd_rotation_drop_all(fd_rotation *rotation, const fd_output *trace) {
    if (rotation->segment) {
        rotation->first_kept = rotation->segment + 1;
        fd_rotation_drop(rotation, trace);
    }
}

bool fd_read_pointer(fd_cursor *payload, fd_pointer *pointer) {
    uint64_t *const fields[] = {&pointer->first_serial, &pointer->op_count, &pointer->segment,
                                &pointer->start,        &pointer->end,      &pointer->first_kept};
    for (size_t i = 0; i < FD_COUNT(fields); i++) {
        *fields[i] = fd_take_below(payload, FD_NUMBER_LIMIT);
    }
    return !payload->failed && pointer->first_kept && pointer->first_kept <= pointer->segment &&
           pointer->op_count <= FD_CHUNK_LIMIT &&
           pointer->start + pointer->op_count <= pointer->end;
}

/* What a process did after the last chunk that we read is unknown. */
static bool may_have_gone_on(const fd_process *process) {
    return process->fate != FD_FINISHED && process->fate != FD_RAISED;
}

static fd_status lacks_ops(const char *path, const fd_step_entry *entry, fd_error *error) {
    return FD_FAIL(error, FD_DAMAGED,
                   "%s is missing or cut short, and had the ops of step %" PRId64
                   "; copy the whole run again",
                   path, entry->number);
}

fd_status fd_settle_segments(fd_process *process, uint64_t first_kept, fd_error *error) {
    fd_status status = FD_OK;
    char path[PATH_MAX];
    struct stat file = {0};
    uint64_t examined = 0;
    bool exists = false;
    for (size_t i = 0; i < process->steps.count; i++) {
        fd_step_entry *entry = &process->steps.items[i];
        entry->is_dropped = entry->segment && entry->segment < first_kept;
        if (!entry->segment || entry->is_dropped) {
            continue;
        }
        if (examined != entry->segment) {
            examined = entry->segment;
            segment_path(path, process->path, process->identity, examined);
            exists = stat(path, &file) == 0;
        }
        entry->is_dropped = !exists && may_have_gone_on(process);
        if (status == FD_OK && !entry->is_dropped &&
            (!exists || (uint64_t)file.st_size < entry->end)) {
            status = lacks_ops(path, entry, error);
        }
    }
    return status;
}

bool fd_is_dropped_now(const fd_process *process, const fd_step_entry *entry) {
    if (entry->is_dropped || !entry->segment || process->fate != FD_KILLED) {
        return entry->is_dropped;
    }
    char path[PATH_MAX];
    struct stat file;
    segment_path(path, process->path, process->identity, entry->segment);
    return stat(path, &file) != 0 && (errno == ENOENT || errno == ESTALE);
}

static fd_status open_segment(const fd_process *process, const fd_step_entry *entry, char *path,
                              fd_input *input, fd_error *error) {
    segment_path(path, process->path, process->identity, entry->segment);
    const fd_status status = fd_input_open(input, path, error);
    if (status == FD_MISSING ||
        (status == FD_OK && (input->size < entry->end || input->size < entry->op_count))) {
        return lacks_ops(path, entry, error);
    }
    return status;
}

fd_status fd_open_ops(const fd_process *process, const fd_step_entry *entry, char *path,
                      fd_input *input, fd_error *error) {
    if (!entry->segment) {
        return fd_input_open(input, process->path, error);
    }
    const fd_status status =
        entry->is_dropped ? FD_MISSING : open_segment(process, entry, path, input, error);
    if (status != FD_OK && fd_is_dropped_now(process, entry)) {
        return FD_FAIL(error, FD_MISSING,
                       "%s keeps only a summary of step %" PRId64 "; record that step with --steps",
                       process->path, entry->number);
    }
    return status;
}
