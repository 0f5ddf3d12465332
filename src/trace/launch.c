#include "trace/launch.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/files.h"
#include "base/secrets.h"
#include "base/text.h"
#include "trace/reader.h"
#include "trace/scan.h"
#include "trace/writer.h"

typedef struct task {
    fd_launch_file *launch;
    const char *const *command;
    bool is_supervised;
    int exit_status;
    fd_writer writer;
} task;

static fd_status perform(fd_status (*body)(void *, fd_error *), task *state, fd_error *error) {
    const fd_status status = fd_catch_oom(body, state, error);
    fd_writer_free(&state->writer);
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

static void put_fact(fd_tables *tables, const char *key, const char *value) {
    if (value) {
        fd_tables_fact(tables, key, value, 0);
    }
}

static void describe(task *state, const fd_membership *member) {
    fd_arena *arena = state->launch->arena;
    fd_tables *tables = &state->writer.tables;
    char buffer[PATH_MAX] = "";
    const char *python_path = getenv("PYTHONPATH");
    put_fact(tables, "launch.command",
             fd_mask_secrets(arena, quote_command(arena, state->command)));
    put_fact(tables, "launch.directory", getcwd(buffer, sizeof buffer) ? buffer : "");
    put_fact(tables, "launch.host", gethostname(buffer, sizeof buffer - 1) ? "" : buffer);
    put_fact(tables, "launch.user", fd_format(arena, "%u", (unsigned)getuid()));
    put_fact(tables, "launch.python_path", fd_mask_secrets(arena, python_path ? python_path : ""));
    put_fact(tables, "launch.run", state->launch->claim.run);
    put_fact(tables, "launch.pid", state->is_supervised ? fd_format(arena, "%d", getpid()) : NULL);
    put_fact(tables, "launch.job", member->job);
    put_fact(tables, "launch.step", member->step);
    put_fact(tables, "launch.requeue", member->requeue);
}

static fd_status begin(void *context, fd_error *error) {
    task *state = context;
    fd_launch_file *launch = state->launch;
    fd_arena *arena = launch->arena;
    const fd_membership member =
        state->is_supervised ? fd_find_membership(arena, state->command) : (fd_membership){0};
    FD_TRY(fd_claim_folder(arena, launch->folder, &member, &launch->claim, error));
    fd_writer_start(&state->writer, launch->folder, FD_LAUNCH_PREFIX);
    launch->identity = fd_format(arena, "%016" PRIx64, state->writer.output.identity);
    launch->path = fd_format(arena, "%s", state->writer.output.path);
    describe(state, &member);
    fd_status status = fd_writer_flush_tables(&state->writer, error);
    if (status == FD_OK && !member.key) {
        status = fd_check_alone(arena, launch->folder, fd_base_name(launch->path), error);
    }
    if (status != FD_OK) {
        fd_launch_abandon(launch);
    }
    return status;
}

fd_status fd_run_create(const char *folder, const char *const *command, fd_error *error) {
    fd_arena arena = {0};
    fd_launch_file launch = {.arena = &arena, .folder = folder};
    const fd_status status = perform(begin, &(task){.launch = &launch, .command = command}, error);
    fd_arena_free(&arena);
    return status;
}

fd_status fd_launch_begin(fd_launch_file *launch, const char *const *command, fd_error *error) {
    return perform(begin, &(task){.launch = launch, .command = command, .is_supervised = true},
                   error);
}

/* The launch file has one chunk so far. The second goes on from its identity and its strings. */
static fd_status finish(void *context, fd_error *error) {
    task *state = context;
    const fd_launch_file *launch = state->launch;
    if (access(launch->path, F_OK) != 0) {
        return FD_FAIL(error, FD_MISSING, "%s was removed while the job ran; record it again",
                       launch->folder);
    }
    fd_process file = {.path = launch->path};
    FD_TRY(fd_scan_alone(launch->arena, &file, error));
    fd_writer *writer = &state->writer;
    writer->output = (fd_output){.arena = &writer->arena,
                                 .path = file.path,
                                 .identity = file.identity,
                                 .sequence = 1,
                                 .exists = true};
    writer->tables.arena = &writer->arena;
    writer->tables.counts[FD_TABLE_STRING] = file.strings.count - 1;
    put_fact(&writer->tables, "launch.status", fd_format(launch->arena, "%d", state->exit_status));
    return fd_writer_flush_tables(writer, error);
}

fd_status fd_launch_finish(fd_launch_file *launch, int exit_status, fd_error *error) {
    return perform(finish, &(task){.launch = launch, .exit_status = exit_status}, error);
}

void fd_launch_abandon(const fd_launch_file *launch) {
    unlink(launch->path);
    fd_release_claim(launch->arena, launch->folder, &launch->claim);
}

/* NULL unless the folder has exactly one. */
static const char *only_launch(fd_arena *arena, const char *folder) {
    fd_strings names = {0};
    fd_list_folder(arena, folder, &names);
    const char *found = NULL;
    for (size_t i = 0; i < names.count; i++) {
        if (fd_is_trace_name(names.items[i], FD_LAUNCH_PREFIX)) {
            if (found) {
                return NULL;
            }
            found = fd_format(arena, "%.16s", names.items[i] + strlen(FD_LAUNCH_PREFIX));
        }
    }
    return found;
}

void fd_note_launch(fd_tables *tables, fd_arena *scratch, const char *folder) {
    const char *run = getenv("FIRSTDIFF_RUN");
    char path[PATH_MAX];
    const char *told =
        run && realpath(run, path) && fd_equal(path, folder) ? getenv(FD_LAUNCH_VARIABLE) : NULL;
    put_fact(tables, "process.launch", told ? told : only_launch(scratch, folder));
    put_fact(tables, "process.restart", getenv("TORCHELASTIC_RESTART_COUNT"));
}
