#include "trace/run_files.h"

#include <errno.h>
#include <stdlib.h>

#include "base/files.h"
#include "base/text.h"
#include "base/workers.h"
#include "trace/format.h"
#include "trace/launch.h"
#include "trace/reader.h"
#include "trace/scan.h"

enum { DEEPEST = 2, LONGEST_PROBLEM = 16 << 10, FILES_FOR_A_THREAD = 8, MOST_THREADS = 16 };

static void add_file(fd_run *run, fd_run_files *files, const char *folder, const char *path,
                     fd_file_kind kind) {
    fd_process *trace = FD_NEW(&run->arena, fd_process, 1);
    *trace = (fd_process){.run = run, .path = path};
    FD_PUSH(&run->arena, *files, (fd_run_file){.kind = kind, .trace = trace, .folder = folder});
}

static bool may_be_a_nodes_folder(const char *name) {
    return *name != '.' && !fd_starts_with(name, FD_POSITION_PREFIX) &&
           !fd_ends_with(name, FD_TRACE_SUFFIX) &&
           !fd_is_one_of(name, FD_SOURCE_FOLDER " " FD_CLAIM_FOLDER " tensors");
}

/* Returns 0, or an errno. */
static int find_files(fd_run *run, fd_run_files *files, const char *folder, int depth) {
    fd_strings names = {0};
    const int failure = fd_list_folder(&run->arena, folder, &names);
    for (size_t i = 0; i < names.count; i++) {
        const char *name = names.items[i];
        const char *path = fd_format(&run->arena, "%s/%s", folder, name);
        if (fd_is_trace_name(name, FD_LAUNCH_PREFIX)) {
            add_file(run, files, folder, path, FD_LAUNCH_FILE);
        } else if (fd_is_trace_name(name, FD_PROCESS_PREFIX)) {
            add_file(run, files, folder, path, FD_PROCESS_FILE);
        } else if (fd_starts_with(name, FD_PROBLEM_PREFIX)) {
            add_file(run, files, folder, path, FD_PROBLEM_FILE);
        } else if (depth < DEEPEST && may_be_a_nodes_folder(name)) {
            find_files(run, files, path, depth + 1);
        }
    }
    return failure;
}

static fd_status list_run(fd_run *run, fd_run_files *files, fd_error *error) {
    const int failure = find_files(run, files, run->folder, 0);
    if (failure == ENOENT) {
        return FD_FAIL(error, FD_MISSING,
                       "there is no run at %s; check the path, or make one with "
                       "`firstdiff record -o RUN -- COMMAND`",
                       run->folder);
    }
    if (failure == ENOTDIR) {
        return FD_FAIL(error, FD_FOREIGN,
                       "%s is a file, not a run; give the folder that `firstdiff record -o` made",
                       run->folder);
    }
    if (failure) {
        return FD_FAIL(error, FD_IO, "cannot open %s: %s; check that you may read it", run->folder,
                       strerror(failure));
    }
    for (size_t i = 0; i < files->count; i++) {
        if (files->items[i].kind != FD_PROBLEM_FILE) {
            return FD_OK;
        }
    }
    return FD_FAIL(error, FD_FOREIGN,
                   "%s is not a firstdiff run: it holds no trace files; give the folder that "
                   "`firstdiff record -o` made",
                   run->folder);
}

static const char *read_problem(fd_arena *arena, const char *path) {
    size_t size = 0;
    const char *problem = fd_read_file(arena, path, LONGEST_PROBLEM, &size);
    if (problem && !size) {
        return "a process could not be recorded, nor write why: its disk was probably full";
    }
    return problem ? problem : "a process could not be recorded";
}

static void read_file(fd_pool *pool, fd_run_file *file) {
    fd_process *trace = file->trace;
    if (file->kind == FD_PROBLEM_FILE) {
        file->problem = read_problem(pool->arena, trace->path);
        return;
    }
    fd_error trouble;
    file->status = fd_scan_process(pool, trace, &trouble);
    trace->rank = fd_number_fact(&trace->facts, "process.rank", 0);
    trace->world_size = fd_number_fact(&trace->facts, "process.world_size", 1);
    if (file->status != FD_OK) {
        file->problem = fd_format(pool->arena, "%s", trouble.message);
    } else if (file->kind == FD_PROCESS_FILE && !trace->steps.count) {
        file->problem = fd_format(pool->arena, "%s is cut short before its first op", trace->path);
    } else if (file->kind == FD_LAUNCH_FILE && !trace->facts.count) {
        file->problem = fd_format(pool->arena, "%s is cut short; copy it again", trace->path);
    }
    if (file->kind == FD_LAUNCH_FILE && !trace->identity) {
        trace->identity = strtoull(fd_base_name(trace->path) + strlen(FD_LAUNCH_PREFIX), NULL, 16);
    }
}

typedef struct share {
    fd_run_files *files;
    size_t first;
    size_t stride;
    fd_pool pool;
    fd_status status;
} share;

static fd_status read_each(void *context, fd_error *error) {
    (void)error;
    share *part = context;
    for (size_t i = part->first; i < part->files->count; i += part->stride) {
        read_file(&part->pool, &part->files->items[i]);
    }
    return FD_OK;
}

static void read_share(void *context, size_t index) {
    share *part = (share *)context + index;
    part->status = fd_catch_oom(read_each, part, NULL);
    fd_arena_free(&part->pool.index);
}

static fd_status read_files(fd_run *run, fd_run_files *files, fd_error *error) {
    size_t threads = files->count / FILES_FOR_A_THREAD + 1;
    threads = threads < MOST_THREADS ? threads : MOST_THREADS;
    threads = threads < fd_core_count() ? threads : fd_core_count();
    run->tables.items = FD_NEW(&run->arena, fd_arena, threads);
    run->tables.count = run->tables.capacity = threads;
    share *parts = FD_NEW(&run->arena, share, threads);
    for (size_t i = 0; i < threads; i++) {
        parts[i] = (share){files, i, threads, .pool.arena = &run->tables.items[i]};
    }
    fd_share_work(threads, threads, read_share, parts);
    for (size_t i = 0; i < threads; i++) {
        if (parts[i].status != FD_OK) {
            return FD_OUT_OF_MEMORY(error);
        }
    }
    for (size_t i = 0; i < files->count; i++) {
        const fd_run_file *file = &files->items[i];
        if (file->status == FD_NO_MEMORY) {
            return FD_OUT_OF_MEMORY(error);
        }
        if (file->status == FD_INCOMPATIBLE) {
            return FD_FAIL(error, file->status, "%s", file->problem);
        }
    }
    return FD_OK;
}

/* Of two copies, one may have been taken while the job still ran. */
static uint64_t progress_of(const fd_run_file *file) {
    const fd_process *trace = file->trace;
    const fd_step_entry *last =
        trace->steps.count ? &trace->steps.items[trace->steps.count - 1] : NULL;
    return (last ? last->first_serial + last->op_count + last->summary.ending : 0) +
           trace->facts.count + !file->problem + (trace->fate == FD_FINISHED);
}

/* A shared folder that is fetched from each node gives every file several times, under one name. */
static void drop_copies(fd_run *run, fd_run_files *files) {
    fd_map best = {0};
    for (size_t i = 0; i < files->count; i++) {
        fd_run_file *file = &files->items[i];
        const uint64_t identity = file->trace->identity;
        const uint64_t earlier = identity ? fd_map_get(&best, identity) : 0;
        fd_run_file *other_launch = earlier ? &files->items[earlier - 1] : NULL;
        if (other_launch) {
            const bool is_better = progress_of(file) > progress_of(other_launch);
            fd_run_file *kept = is_better ? file : other_launch;
            fd_run_file *copy = is_better ? other_launch : file;
            copy->is_left_out = true;
            if (!kept->problem &&
                !fd_equal(fd_base_name(kept->trace->path), fd_base_name(copy->trace->path))) {
                kept->problem = fd_format(&run->arena,
                                          "%s is a copy of %s, and was left out; remove it, and "
                                          "check that it has not replaced another file",
                                          copy->trace->path, kept->trace->path);
            }
        }
        if (!file->is_left_out) {
            fd_map_put(&run->arena, &best, identity, i + 1);
        }
    }
}

fd_status fd_find_run_files(fd_run *run, fd_run_files *files, fd_error *error) {
    FD_TRY(list_run(run, files, error));
    FD_TRY(read_files(run, files, error));
    drop_copies(run, files);
    return FD_OK;
}
