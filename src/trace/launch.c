#include "trace/launch.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"
#include "base/secrets.h"
#include "base/text.h"
#include "trace/scan.h"
#include "trace/writer.h"

typedef struct launch {
    const char *folder;
    const char *const *command;
    int exit_status;
    fd_writer writer;
    fd_run scratch;
} launch;

static fd_status with_launch(fd_status (*body)(void *, fd_error *), launch *state,
                             fd_error *error) {
    const fd_status status = fd_guard(body, state, error);
    fd_writer_free(&state->writer);
    fd_arena_free(&state->scratch.arena);
    return status;
}

/* As a POSIX shell would read it back. */
static const char *quote_command(fd_arena *arena, const char *const *command) {
    static const char plain[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,/:@%";
    fd_text text = {.arena = arena};
    for (const char *const *word = command; word && *word; word++) {
        const char *quote = **word && !(*word)[strspn(*word, plain)] ? "" : "'";
        fd_append(&text, "%s%s", word == command ? "" : " ", quote);
        for (const char *c = *word; *c; c++) {
            fd_append_bytes(&text, *c == '\'' ? "'\\''" : c, *c == '\'' ? 4 : 1);
        }
        fd_append(&text, "%s", quote);
    }
    return fd_text_string(&text);
}

static fd_status make_folders(fd_arena *arena, const char *folder, fd_error *error) {
    char *path = fd_format(arena, "%s/", folder);
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        struct stat status;
        if (stat(path, &status) != 0 && mkdir(path, 0777) != 0 && errno != EEXIST) {
            return FD_FAIL(error, FD_IO, "cannot create %s: %s; choose a folder that you may write",
                           path, strerror(errno));
        }
        *slash = '/';
    }
    return FD_OK;
}

static const char *find_launch_file(const fd_strings *names) {
    for (size_t i = 0; i < names->count; i++) {
        if (fd_starts_with(names->items[i], FD_LAUNCH_PREFIX) &&
            fd_ends_with(names->items[i], FD_TRACE_SUFFIX)) {
            return names->items[i];
        }
    }
    return NULL;
}

static fd_status create(void *context, fd_error *error) {
    launch *state = context;
    fd_arena *arena = &state->scratch.arena;
    if (!state->folder || !*state->folder) {
        return FD_FAIL(error, FD_INVALID, "the run's folder has no name; give one, such as run-a");
    }
    FD_TRY(make_folders(arena, state->folder, error));
    fd_strings names = {0};
    const int failure = fd_list_folder(arena, state->folder, &names);
    if (failure) {
        return FD_FAIL(error, failure == ENOTDIR ? FD_EXISTS : FD_IO,
                       "cannot record into %s: %s; choose a new or empty folder", state->folder,
                       failure == ENOTDIR ? "it is a file" : strerror(failure));
    }
    if (names.count) {
        return FD_FAIL(error, FD_EXISTS,
                       "%s already holds %s, and nothing is overwritten; choose a new or empty "
                       "folder, or remove this one yourself",
                       state->folder, find_launch_file(&names) ? "a run" : "other files");
    }
    fd_writer_start(&state->writer, state->folder, FD_LAUNCH_PREFIX);
    fd_tables *tables = &state->writer.tables;
    fd_tables_fact(tables, "launch.command",
                   fd_mask_secrets(arena, quote_command(arena, state->command)), 0);
    char buffer[PATH_MAX] = "";
    fd_tables_fact(tables, "launch.directory", getcwd(buffer, sizeof buffer) ? buffer : "", 0);
    fd_tables_fact(tables, "launch.host", gethostname(buffer, sizeof buffer - 1) ? "" : buffer, 0);
    fd_tables_fact(tables, "launch.user", fd_format(arena, "%u", (unsigned)getuid()), 0);
    const char *python_path = getenv("PYTHONPATH");
    fd_tables_fact(tables, "launch.python_path",
                   fd_mask_secrets(arena, python_path ? python_path : ""), 0);
    return fd_writer_flush_tables(&state->writer, error);
}

fd_status fd_run_create(const char *folder, const char *const *command, fd_error *error) {
    return with_launch(create, &(launch){.folder = folder, .command = command}, error);
}

/* The launch file has one chunk so far. The second goes on from its identity and its strings. */
static fd_status finish(void *context, fd_error *error) {
    launch *state = context;
    fd_arena *arena = &state->scratch.arena;
    fd_strings names = {0};
    fd_list_folder(arena, state->folder, &names);
    const char *name = find_launch_file(&names);
    if (!name) {
        return FD_FAIL(error, FD_MISSING, "%s was removed while the job ran; record it again",
                       state->folder);
    }
    fd_process process = {.run = &state->scratch,
                          .path = fd_format(arena, "%s/%s", state->folder, name)};
    FD_TRY(fd_scan_process(&process, error));
    fd_writer *writer = &state->writer;
    writer->output = (fd_output){.arena = &writer->arena,
                                 .path = process.path,
                                 .identity = process.identity,
                                 .sequence = 1,
                                 .exists = true};
    writer->tables.arena = &writer->arena;
    writer->tables.counts[FD_TABLE_STRING] = process.strings.count - 1;
    fd_tables_fact(&writer->tables, "launch.status", fd_format(arena, "%d", state->exit_status), 0);
    return fd_writer_flush_tables(writer, error);
}

fd_status fd_run_finish(const char *folder, int exit_status, fd_error *error) {
    return with_launch(finish, &(launch){.folder = folder, .exit_status = exit_status}, error);
}

static fd_status abandon(void *context, fd_error *error) {
    (void)error;
    launch *state = context;
    fd_strings names = {0};
    fd_list_folder(&state->scratch.arena, state->folder, &names);
    const char *name = find_launch_file(&names);
    if (name && names.count == 1) {
        unlink(fd_format(&state->scratch.arena, "%s/%s", state->folder, name));
    }
    return FD_OK;
}

void fd_run_abandon(const char *folder) { with_launch(abandon, &(launch){.folder = folder}, NULL); }
