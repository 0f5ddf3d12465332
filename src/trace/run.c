/* Turns the files of a folder into a run: which processes trained, and what is wrong with it. */
#include "base/hash.h"
#include "base/map.h"
#include "base/text.h"
#include "trace/format.h"
#include "trace/reader.h"
#include "trace/run_files.h"
#include <stdlib.h>

enum { MOST_PROBLEMS = 12 };

typedef struct assembly {
    fd_run *run;
    fd_run_files files;
    fd_map launches; /* by identity; indices into `files`, from 1 */
    fd_map told;
} assembly;

static void add_problem(assembly *state, const char *sentence) {
    fd_run *run = state->run;
    if (!fd_map_put(&run->arena, &state->told, fd_hash_string(sentence), 1)) {
        FD_PUSH(&run->arena, run->problems, sentence);
    }
}

static void find_launch(assembly *state, fd_process *process) {
    const char *name = fd_fact_at(&process->facts, "process.launch", 0);
    const uint64_t found = name ? fd_map_get(&state->launches, strtoull(name, NULL, 16)) : 0;
    if (found) {
        process->launch = &state->files.items[found - 1].trace->facts;
    } else if (name) {
        add_problem(state, fd_format(&state->run->arena,
                                     "%s lacks " FD_LAUNCH_PREFIX "%.16s" FD_TRACE_SUFFIX
                                     ", which says how the job ended; copy it from where "
                                     "`firstdiff record` ran",
                                     state->run->folder, name));
    }
}

static void add_files(assembly *state) {
    fd_run *run = state->run;
    for (size_t i = 0; i < state->files.count; i++) {
        const fd_run_file *file = &state->files.items[i];
        if (file->is_left_out) {
            continue;
        }
        FD_PUSH(&run->arena, run->folders, file->folder);
        if (file->problem) {
            add_problem(state, file->problem);
        }
        if (file->kind == FD_LAUNCH_FILE) {
            fd_map_put(&run->arena, &state->launches, file->trace->identity, i + 1);
            run->facts = file->trace->facts;
        } else if (file->trace->steps.count) {
            FD_PUSH(&run->arena, run->processes, file->trace);
        }
    }
    for (size_t i = 0; i < run->processes.count; i++) {
        find_launch(state, run->processes.items[i]);
    }
}

/* 2 if it trained, 1 if it ran a model, 0 if it only ran ops, as a launcher may. */
static int activity_level(const fd_process *process) {
    const uint64_t training = 1U << FD_LOSS | 1U << FD_PARAMETER | 1U << FD_GRADIENT;
    const bool stepped = process->steps.items[0].summary.ending == FD_STEPPED;
    /* A process that died in its first step has no summary to tell by. */
    const bool unknown = process->steps.items[0].summary.ending == FD_CUT;
    /* A rank's helper processes inherit its RANK, and join no collective. */
    const bool is_rank = process->steps.items[0].summary.kinds & 1U << FD_LAUNCH;
    if (is_rank || stepped || unknown) {
        return 2;
    }
    if (process->roles & (1U << FD_LOSS | 1U << FD_MODEL_OUTPUT | 1U << FD_WATCHED)) {
        return process->roles & 1U << FD_LOSS ? 2 : 1;
    }
    return process->roles & training ? 1 : 0;
}

/* By its sites, since a server is usually killed, and then has no summary. */
static bool only_infers(const fd_process *process) {
    bool runs_model = false;
    for (size_t i = 0; i < process->sites.count; i++) {
        const fd_site *site = process->sites.items[i];
        const bool is_output = site && site->role == FD_MODEL_OUTPUT;
        if (site && (site->role == FD_LOSS || site->phase == FD_OPTIMIZER ||
                     (is_output && site->traits & FD_GRAD_ENABLED))) {
            return false;
        }
        runs_model |= is_output;
    }
    return runs_model && process->steps.items[0].summary.ending != FD_STEPPED;
}

/* A server has a process group of its own, so it looks like a rank. But the trainers' group has no
 * place for it. */
static bool is_server(const fd_run *run, const fd_process *process) {
    if (!only_infers(process)) {
        return false;
    }
    bool has_trainer = false;
    bool has_its_size = false;
    for (size_t i = 0; i < run->processes.count; i++) {
        const fd_process *other = run->processes.items[i];
        if (other->roles & 1U << FD_LOSS) {
            if (other->rank == process->rank) {
                return true;
            }
            has_trainer = true;
            has_its_size |= other->world_size == process->world_size;
        }
    }
    return has_trainer && !has_its_size;
}

static void drop_helper_processes(fd_run *run) {
    int most = 0;
    for (size_t i = 0; i < run->processes.count; i++) {
        const int level = activity_level(run->processes.items[i]);
        most = level > most ? level : most;
    }
    bool *serves = FD_NEW(&run->arena, bool, run->processes.count);
    for (size_t i = 0; i < run->processes.count; i++) {
        serves[i] = is_server(run, run->processes.items[i]);
    }
    size_t kept = 0;
    for (size_t i = 0; i < run->processes.count; i++) {
        if (!serves[i] && activity_level(run->processes.items[i]) == most) {
            run->processes.items[kept++] = run->processes.items[i];
        } else if (serves[i] || run->processes.items[i]->roles & 1U << FD_MODEL_OUTPUT) {
            run->processes.items[i]->attempt = FD_HELPER_ATTEMPT;
            FD_PUSH(&run->arena, run->model_helpers, run->processes.items[i]);
        }
    }
    run->helper_processes = run->processes.count - kept;
    run->processes.count = kept;
}

/* Only the last attempt's launches count: a node that failed may have been replaced. */
static void set_ending(assembly *state) {
    fd_run *run = state->run;
    const size_t count = run->processes.count;
    bool has_failed = false;
    for (size_t i = count; i-- > 0;) {
        const fd_process *process = run->processes.items[i];
        const fd_facts *launch = process->launch;
        if (!launch || process->attempt != run->processes.items[count - 1]->attempt) {
            continue;
        }
        const int64_t status = fd_number_fact(launch, "launch.status", -1);
        run->facts = status > 0 || !has_failed ? *launch : run->facts;
        has_failed |= status > 0;
        if (status < 0 && fd_fact_at(launch, "launch.pid", 0) && process->fate == FD_FINISHED &&
            !fd_fact_at(&process->facts, "record.reached_end", 0)) {
            add_problem(state,
                        fd_format(&run->arena,
                                  FD_LAUNCH_PREFIX
                                  "%.16s" FD_TRACE_SUFFIX
                                  " in %s has no exit status: the job still runs, was "
                                  "killed, or was copied before it ended",
                                  fd_fact_at(&process->facts, "process.launch", 0), run->folder));
        }
    }
}

static void shorten_problems(fd_run *run) {
    if (run->problems.count > MOST_PROBLEMS) {
        run->problems.items[MOST_PROBLEMS - 1] =
            fd_format(&run->arena, "there are %zu more such problems",
                      run->problems.count - MOST_PROBLEMS + 1);
        run->problems.count = MOST_PROBLEMS;
    }
}

fd_status fd_run_open(const char *folder, fd_run *run, fd_error *error) {
    run->folder = fd_format(&run->arena, "%s", folder);
    assembly state = {.run = run};
    FD_TRY(fd_find_run_files(run, &state.files, error));
    fd_leave_out_other_runs(run, &state.files);
    add_files(&state);
    drop_helper_processes(run);
    fd_number_attempts(run);
    set_ending(&state);
    shorten_problems(run);
    return FD_OK;
}

void fd_run_close(fd_run *run) {
    for (size_t i = 0; i < run->tables.count; i++) {
        fd_arena_free(&run->tables.items[i]);
    }
    fd_arena_free(&run->arena);
    *run = (fd_run){0};
}

const char *fd_fact_at(const fd_facts *facts, const char *key, int64_t step) {
    const char *value = NULL;
    for (size_t i = 0; i < facts->count; i++) {
        const fd_fact *fact = &facts->items[i];
        /* The first value also stands for the steps before it was looked up. */
        if (*fact->key == *key && (!value || fact->step <= step) && fd_equal(fact->key, key)) {
            value = fact->value;
        }
    }
    return value;
}

int64_t fd_number_fact(const fd_facts *facts, const char *key, int64_t otherwise) {
    const char *text = fd_fact_at(facts, key, INT64_MAX);
    const long long number = text ? strtoll(text, NULL, 10) : -1;
    return number >= 0 ? number : otherwise;
}
