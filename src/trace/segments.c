#include "trace/segments.h"

#include <errno.h>
#include <inttypes.h>
#include <sys/stat.h>

#include "trace/rotation.h"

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
            fd_segment_path(path, process->path, process->identity, examined);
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
    fd_segment_path(path, process->path, process->identity, entry->segment);
    return stat(path, &file) != 0 && (errno == ENOENT || errno == ESTALE);
}

static fd_status open_segment(const fd_process *process, const fd_step_entry *entry,
                              fd_arena *arena, fd_input *input, fd_error *error) {
    char buffer[PATH_MAX];
    fd_segment_path(buffer, process->path, process->identity, entry->segment);
    const char *path = fd_format(arena, "%s", buffer);
    const fd_status status = fd_input_open(input, path, error);
    if (status == FD_MISSING ||
        (status == FD_OK && (input->size < entry->end || input->size < entry->op_count))) {
        return lacks_ops(path, entry, error);
    }
    return status;
}

fd_status fd_open_ops(const fd_process *process, const fd_step_entry *entry, fd_arena *arena,
                      fd_input *input, fd_error *error) {
    if (!entry->segment) {
        return fd_input_open(input, process->path, error);
    }
    const fd_status status =
        entry->is_dropped ? FD_MISSING : open_segment(process, entry, arena, input, error);
    if (status != FD_OK && fd_is_dropped_now(process, entry)) {
        return FD_FAIL(error, FD_MISSING,
                       "%s keeps only a summary of step %" PRId64 "; record that step with --steps",
                       process->path, entry->number);
    }
    return status;
}
