/* Turns the files of a folder into a run: which processes trained, and as which rank. */
#include <errno.h>
#include <stdlib.h>

#include "base/files.h"
#include "base/text.h"
#include "trace/format.h"
#include "trace/reader.h"
#include "trace/scan.h"

enum { LONGEST_PROBLEM = 16 << 10 };

const char *fd_fact_at(const fd_facts *facts, const char *key, int64_t step) {
    const char *value = NULL;
    for (size_t i = 0; i < facts->count; i++) {
        /* The first value also stands for the steps before it was looked up. */
        if (fd_equal(facts->items[i].key, key) && (!value || facts->items[i].step <= step)) {
            value = facts->items[i].value;
        }
    }
    return value;
}

static int64_t number_fact(const fd_process *process, const char *key, int64_t otherwise) {
    const char *text = fd_fact_at(&process->facts, key, INT64_MAX);
    const long long number = text ? strtoll(text, NULL, 10) : -1;
    return number >= 0 ? number : otherwise;
}

static void add_problem(fd_run *run, const char *sentence) {
    for (size_t i = 0; i < run->problems.count; i++) {
        if (fd_equal(run->problems.items[i], sentence)) {
            return;
        }
    }
    FD_PUSH(&run->arena, run->problems, fd_format(&run->arena, "%s", sentence));
}

static bool is_trace(const char *name, const char *prefix) {
    return fd_starts_with(name, prefix) && fd_ends_with(name, FD_TRACE_SUFFIX);
}

static fd_status add_trace(fd_run *run, const char *path, bool is_launch, fd_error *error) {
    fd_process *process = FD_NEW(&run->arena, fd_process, 1);
    *process = (fd_process){.run = run, .path = path};
    fd_error trouble;
    const fd_status status = fd_scan_process(process, &trouble);
    if (status == FD_DAMAGED || status == FD_FOREIGN) {
        add_problem(run, trouble.message);
    } else if (status != FD_OK) {
        return FD_FAIL(error, status, "%s", trouble.message);
    }
    if (is_launch) {
        run->facts = process->facts;
    } else if (process->steps.count) {
        process->rank = number_fact(process, "process.rank", 0);
        process->world_size = number_fact(process, "process.world_size", 1);
        FD_PUSH(&run->arena, run->processes, process);
    } else if (status == FD_OK) {
        add_problem(run, fd_format(&run->arena, "%s is cut short before its first op", path));
    }
    return FD_OK;
}

/* 2 if it trained, 1 if it ran a model, 0 if it only ran ops, as a launcher may. */
static int involvement(const fd_process *process) {
    const uint64_t training = 1U << FD_LOSS | 1U << FD_PARAMETER | 1U << FD_GRADIENT;
    const bool stepped = process->steps.items[0].summary.ending == FD_STEPPED;
    /* A process that died in its first step has no summary to tell by. */
    const bool unknown = process->steps.items[0].summary.ending == FD_CUT;
    /* A rank's helper processes inherit its RANK, and join no collective. */
    const bool is_rank = process->steps.items[0].summary.kinds & 1U << FD_LAUNCH;
    if (is_rank || stepped || unknown) {
        return 2;
    }
    if (process->roles & (1U << FD_LOSS | 1U << FD_MODEL_OUTPUT)) {
        return process->roles & 1U << FD_LOSS ? 2 : 1;
    }
    return process->roles & training ? 1 : 0;
}

static void drop_bystanders(fd_run *run) {
    int most = 0;
    for (size_t i = 0; i < run->processes.count; i++) {
        const int level = involvement(run->processes.items[i]);
        most = level > most ? level : most;
    }
    size_t kept = 0;
    for (size_t i = 0; i < run->processes.count; i++) {
        if (involvement(run->processes.items[i]) == most) {
            run->processes.items[kept++] = run->processes.items[i];
        }
    }
    run->bystanders = run->processes.count - kept;
    run->processes.count = kept;
}

static int order(int64_t a, int64_t b) { return (a > b) - (a < b); }

static int by_rank_then_start(const void *left, const void *right) {
    const fd_process *a = *(fd_process *const *)left;
    const fd_process *b = *(fd_process *const *)right;
    return a->rank != b->rank
               ? order(a->rank, b->rank)
               : order(number_fact(a, "process.started", 0), number_fact(b, "process.started", 0));
}

static int by_attempt_then_rank(const void *left, const void *right) {
    const fd_process *a = *(fd_process *const *)left;
    const fd_process *b = *(fd_process *const *)right;
    return a->attempt != b->attempt ? order(a->attempt, b->attempt) : order(a->rank, b->rank);
}

static void number_attempts(fd_run *run) {
    fd_process **processes = run->processes.items;
    if (!processes) {
        return;
    }
    qsort((void *)processes, run->processes.count, sizeof(fd_process *), by_rank_then_start);
    for (size_t i = 1; i < run->processes.count; i++) {
        if (processes[i]->rank == processes[i - 1]->rank) {
            processes[i]->attempt = processes[i - 1]->attempt + 1;
        }
    }
    qsort((void *)processes, run->processes.count, sizeof(fd_process *), by_attempt_then_rank);
}

static fd_status list_run(fd_run *run, fd_strings *names, fd_error *error) {
    const int failure = fd_list_folder(&run->arena, run->folder, names);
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
    return FD_OK;
}

fd_status fd_run_open(const char *folder, fd_run *run, fd_error *error) {
    run->folder = fd_format(&run->arena, "%s", folder);
    fd_strings names = {0};
    FD_TRY(list_run(run, &names, error));
    bool is_run = false;
    for (size_t i = 0; i < names.count; i++) {
        const char *name = names.items[i];
        const char *path = fd_format(&run->arena, "%s/%s", folder, name);
        if (is_trace(name, FD_LAUNCH_PREFIX) || is_trace(name, FD_PROCESS_PREFIX)) {
            is_run = true;
            FD_TRY(add_trace(run, path, is_trace(name, FD_LAUNCH_PREFIX), error));
        } else if (fd_starts_with(name, FD_PROBLEM_PREFIX)) {
            size_t size = 0;
            const char *problem = fd_read_file(&run->arena, path, LONGEST_PROBLEM, &size);
            add_problem(run, problem && size ? problem : "a process could not be recorded");
        }
    }
    if (!is_run) {
        return FD_FAIL(error, FD_FOREIGN,
                       "%s is not a firstdiff run: it holds no trace files; give the folder that "
                       "`firstdiff record -o` made",
                       folder);
    }
    drop_bystanders(run);
    number_attempts(run);
    return FD_OK;
}

void fd_run_close(fd_run *run) {
    fd_arena_free(&run->arena);
    *run = (fd_run){0};
}
