/* Two runs of one command agree in all but their random names, and clocks prove nothing. So files
 * are tied only by what is unique: a process names its launch, the launches in a shared folder have
 * one name for it, the ranks of a process group have one token, and Slurm numbers its steps. Files
 * that are tied, however indirectly, form a group, and each group is one run. If a
 * folder holds several, the most complete one is read. */
#include "trace/run_files.h"

#include <stdlib.h>

#include "base/hash.h"
#include "base/map.h"
#include "base/text.h"
#include "base/union_find.h"
#include "trace/reader.h"

enum { MOST_FILES_NAMED = 4, MOST_GROUPS_NAMED = 4 };

typedef enum tie_kind { LAUNCH, FOLDER, RENDEZVOUS, STEP, JOB, UNTIED } tie_kind;

/* One for each file. Only that of a group's root is filled, with the figures of the whole group. */
typedef struct group_totals {
    size_t files;
    size_t ranks;
    int64_t world_size;
    bool has_launch;
    bool is_at_top;
} group_totals;

typedef struct grouping {
    fd_run *run;
    fd_run_files *files;
    group_totals *totals;
    fd_union_find sets; /* of the files' indices */
    fd_map ties;        /* to the first file that has each, from 1 */
} grouping;

static size_t root_of(const grouping *state, size_t index) {
    return fd_find_root(&state->sets, index);
}

static void tie(grouping *state, size_t index, tie_kind kind, uint64_t name) {
    const uint64_t other =
        fd_map_put(&state->run->arena, &state->ties, fd_mix(kind, name), index + 1);
    if (other) {
        fd_union(&state->sets, other - 1, index);
    }
}

/* 0 if the fact is absent. */
static uint64_t hash_of(const fd_run_file *file, const char *key) {
    const char *value = fd_fact_at(&file->trace->facts, key, INT64_MAX);
    return value ? fd_hash_string(value) : 0;
}

/* A file that is damaged from its start belongs to no run, and is reported as damaged. */
static bool is_member(const fd_run_file *file) {
    return !file->is_left_out &&
           (file->kind == FD_LAUNCH_FILE || file->trace->facts.count || file->trace->steps.count);
}

static uint64_t round_of(const fd_run_file *launch) {
    return fd_mix(hash_of(launch, "launch.job"), hash_of(launch, "launch.requeue"));
}

static void tie_file(grouping *state, size_t index) {
    const fd_run_file *file = &state->files->items[index];
    const char *launch = fd_fact_at(&file->trace->facts, "process.launch", 0);
    const uint64_t folder = hash_of(file, "launch.run");
    const uint64_t rendezvous = hash_of(file, "process.meeting");
    const uint64_t step = hash_of(file, "launch.step");
    if (file->kind == FD_LAUNCH_FILE || launch) {
        tie(state, index, LAUNCH, launch ? strtoull(launch, NULL, 16) : file->trace->identity);
    }
    if (folder) {
        tie(state, index, FOLDER, folder);
    }
    if (rendezvous) {
        tie(state, index, RENDEZVOUS, rendezvous);
    }
    if (step) {
        tie(state, index, STEP, fd_mix(round_of(file), step));
    }
    /* Traces of earlier releases name neither a launch nor a run. */
    if (!launch && !folder && file->trace->facts.count) {
        tie(state, index, UNTIED, fd_hash_string(file->folder));
    }
}

/* Joins the rounds of a job that Slurm has requeued, perhaps onto other disks. A job that made
 * several runs in one round is left alone. */
static void tie_requeued_jobs(grouping *state) {
    fd_arena *arena = &state->run->arena;
    fd_map roots = {0};
    fd_map has_several = {0};
    for (int pass = 0; pass < 2; pass++) {
        for (size_t i = 0; i < state->files->count; i++) {
            const fd_run_file *file = &state->files->items[i];
            const uint64_t job =
                is_member(file) && file->kind == FD_LAUNCH_FILE ? hash_of(file, "launch.job") : 0;
            if (job && pass == 0) {
                const uint64_t root = root_of(state, i) + 1;
                const uint64_t earlier = fd_map_put(arena, &roots, round_of(file), root);
                if (earlier && earlier != root) {
                    fd_map_put(arena, &has_several, job, 1);
                }
            } else if (job && !fd_map_get(&has_several, job)) {
                tie(state, i, JOB, job);
            }
        }
    }
}

static void count_groups(const grouping *state) {
    fd_map ranks = {0};
    for (size_t i = 0; i < state->files->count; i++) {
        const fd_run_file *file = &state->files->items[i];
        if (!is_member(file)) {
            continue;
        }
        const size_t root = root_of(state, i);
        const fd_process *trace = file->trace;
        group_totals *group = &state->totals[root];
        group->files++;
        group->has_launch |= file->kind == FD_LAUNCH_FILE && trace->facts.count;
        group->is_at_top |= file->folder == state->run->folder;
        if (trace->steps.count) {
            group->ranks += !fd_map_put(&state->run->arena, &ranks, fd_mix(root, trace->rank), 1);
            group->world_size =
                trace->world_size > group->world_size ? trace->world_size : group->world_size;
        }
    }
}

/* A folder of its own inside a run, as `confirm --keep` may make, is no mix-up. */
static void skip_inner_runs(const grouping *state) {
    fd_run_files *files = state->files;
    bool has_top = false;
    fd_map used = {0};
    fd_map_put(&state->run->arena, &used, fd_hash_string(state->run->folder), 1);
    for (size_t i = 0; i < files->count; i++) {
        if (state->totals[root_of(state, i)].is_at_top) {
            has_top = true;
            fd_map_put(&state->run->arena, &used, fd_hash_string(files->items[i].folder), 1);
        }
    }
    for (size_t i = 0; i < files->count && has_top; i++) {
        if (!fd_map_get(&used, fd_hash_string(files->items[i].folder))) {
            state->totals[root_of(state, i)].files -= is_member(&files->items[i]);
            files->items[i].is_left_out = true;
        }
    }
}

static int completeness_of(const group_totals *group) {
    const bool is_whole = group->ranks && (int64_t)group->ranks >= group->world_size;
    return group->files ? 1 + 4 * group->has_launch + 2 * (group->ranks > 0) + is_whole : 0;
}

/* NULL if two groups tie, since a guess might compare a run that the user did not mean. */
static const group_totals *choose_group(const grouping *state) {
    const group_totals *chosen = NULL;
    int best = 0;
    for (size_t i = 0; i < state->files->count; i++) {
        const int completeness = completeness_of(&state->totals[i]);
        chosen = completeness > best ? &state->totals[i] : completeness == best ? NULL : chosen;
        best = completeness > best ? completeness : best;
    }
    return chosen;
}

static void append_group(fd_text *text, const grouping *state, size_t root) {
    size_t named = 0;
    for (size_t i = 0; i < state->files->count && named < MOST_FILES_NAMED; i++) {
        const fd_run_file *file = &state->files->items[i];
        if (is_member(file) && root_of(state, i) == root) {
            fd_append(text, "%s%s", named++ ? ", " : "",
                      file->trace->path + strlen(state->run->folder) + 1);
        }
    }
    if (named < state->totals[root].files) {
        fd_append(text, " and %zu more", state->totals[root].files - named);
    }
}

static void report_other_runs(const grouping *state, const group_totals *chosen) {
    fd_run *run = state->run;
    fd_text list = {.arena = &run->arena};
    size_t groups = 0;
    for (size_t i = 0; i < state->files->count; i++) {
        const group_totals *group = &state->totals[i];
        if (group->files && group != chosen && groups++ < MOST_GROUPS_NAMED) {
            fd_append(&list, "%s", groups == 1 ? "" : "; another is ");
            append_group(&list, state, i);
        }
    }
    if (groups) {
        FD_PUSH(
            &run->arena, run->problems,
            fd_format(&run->arena,
                      "%s mixes the files of %zu runs, %s %s. Give each run a folder of its own",
                      run->folder, groups + (chosen != NULL),
                      chosen ? "and only one was used. Left out:"
                             : "and none was used, since any could be meant. One is",
                      fd_text_string(&list)));
    }
}

void fd_leave_out_other_runs(fd_run *run, fd_run_files *files) {
    grouping state = {run, files, .totals = FD_NEW(&run->arena, group_totals, files->count),
                      .sets = fd_union_find_of(&run->arena, files->count)};
    for (size_t i = 0; i < files->count; i++) {
        if (is_member(&files->items[i])) {
            tie_file(&state, i);
        }
    }
    tie_requeued_jobs(&state);
    count_groups(&state);
    skip_inner_runs(&state);
    const group_totals *chosen = choose_group(&state);
    report_other_runs(&state, chosen);
    for (size_t i = 0; i < files->count; i++) {
        if (is_member(&files->items[i]) && &state.totals[root_of(&state, i)] != chosen) {
            files->items[i].is_left_out = true;
        }
    }
}
