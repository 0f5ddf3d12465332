/* Two runs of one command agree in all but their random names, and clocks prove nothing. So files
 * are tied only by what is unique: a process names its launch, the launches in a shared folder have
 * one name for it, the ranks of a process group have one token, and Slurm numbers its steps. Files
 * that are tied, however indirectly, are a family. A run is one family. */
#include "trace/kinship.h"

#include <stdlib.h>

#include "base/hash.h"
#include "base/map.h"
#include "base/text.h"
#include "trace/reader.h"

enum { MOST_FILES_NAMED = 4, MOST_FAMILIES_NAMED = 4 };

typedef enum tie_kind { LAUNCH, FOLDER, MEETING, STEP, JOB, UNTIED } tie_kind;

/* One for each file. The figures count in that of a family's head. */
typedef struct member {
    size_t parent;
    size_t files;
    size_t ranks;
    int64_t world_size;
    bool has_launch;
    bool is_at_top;
} member;

typedef struct kinship {
    fd_run *run;
    fd_found_files *files;
    member *members;
    fd_map ties; /* to the first file that has each, from 1 */
} kinship;

static size_t head_of(const kinship *state, size_t index) {
    member *members = state->members;
    while (members[index].parent != index) {
        index = members[index].parent = members[members[index].parent].parent;
    }
    return index;
}

static void tie(kinship *state, size_t index, tie_kind kind, uint64_t name) {
    const uint64_t other =
        fd_map_put(&state->run->arena, &state->ties, fd_mix(kind, name), index + 1);
    if (other) {
        state->members[head_of(state, index)].parent = head_of(state, other - 1);
    }
}

/* 0 if the fact is absent. */
static uint64_t hash_of(const fd_found *file, const char *key) {
    const char *value = fd_fact_at(&file->trace->facts, key, INT64_MAX);
    return value ? fd_hash_string(value) : 0;
}

/* A file that is damaged from its start is no one's, and is reported as damaged. */
static bool is_member(const fd_found *file) {
    return !file->is_left_out &&
           (file->kind == FD_LAUNCH_FILE || file->trace->facts.count || file->trace->steps.count);
}

static uint64_t round_of(const fd_found *launch) {
    return fd_mix(hash_of(launch, "launch.job"), hash_of(launch, "launch.requeue"));
}

static void tie_file(kinship *state, size_t index) {
    const fd_found *file = &state->files->items[index];
    const char *launch = fd_fact_at(&file->trace->facts, "process.launch", 0);
    const uint64_t folder = hash_of(file, "launch.run");
    const uint64_t meeting = hash_of(file, "process.meeting");
    const uint64_t step = hash_of(file, "launch.step");
    if (file->kind == FD_LAUNCH_FILE || launch) {
        tie(state, index, LAUNCH, launch ? strtoull(launch, NULL, 16) : file->trace->identity);
    }
    if (folder) {
        tie(state, index, FOLDER, folder);
    }
    if (meeting) {
        tie(state, index, MEETING, meeting);
    }
    if (step) {
        tie(state, index, STEP, fd_mix(round_of(file), step));
    }
    /* Traces of earlier releases name neither a launch nor a run. */
    if (!launch && !folder && file->trace->facts.count) {
        tie(state, index, UNTIED, fd_hash_string(file->folder));
    }
}

/* Slurm may start a job again on other disks. But one job can also make several runs. */
static void tie_requeued_jobs(kinship *state) {
    fd_arena *arena = &state->run->arena;
    fd_map heads = {0};
    fd_map has_several = {0};
    for (int pass = 0; pass < 2; pass++) {
        for (size_t i = 0; i < state->files->count; i++) {
            const fd_found *file = &state->files->items[i];
            const uint64_t job =
                is_member(file) && file->kind == FD_LAUNCH_FILE ? hash_of(file, "launch.job") : 0;
            if (job && pass == 0) {
                const uint64_t head = head_of(state, i) + 1;
                const uint64_t earlier = fd_map_put(arena, &heads, round_of(file), head);
                if (earlier && earlier != head) {
                    fd_map_put(arena, &has_several, job, 1);
                }
            } else if (job && !fd_map_get(&has_several, job)) {
                tie(state, i, JOB, job);
            }
        }
    }
}

static void take_census(const kinship *state) {
    fd_map ranks = {0};
    for (size_t i = 0; i < state->files->count; i++) {
        const fd_found *file = &state->files->items[i];
        if (!is_member(file)) {
            continue;
        }
        const size_t head = head_of(state, i);
        const fd_process *trace = file->trace;
        member *family = &state->members[head];
        family->files++;
        family->has_launch |= file->kind == FD_LAUNCH_FILE && trace->facts.count;
        family->is_at_top |= file->folder == state->run->folder;
        if (trace->steps.count) {
            family->ranks += !fd_map_put(&state->run->arena, &ranks, fd_mix(head, trace->rank), 1);
            family->world_size =
                trace->world_size > family->world_size ? trace->world_size : family->world_size;
        }
    }
}

/* A folder of its own inside a run, as `confirm --keep` may make, is no mix-up. */
static void pass_over_inner_runs(const kinship *state) {
    fd_found_files *files = state->files;
    bool has_top = false;
    fd_map used = {0};
    fd_map_put(&state->run->arena, &used, fd_hash_string(state->run->folder), 1);
    for (size_t i = 0; i < files->count; i++) {
        if (state->members[head_of(state, i)].is_at_top) {
            has_top = true;
            fd_map_put(&state->run->arena, &used, fd_hash_string(files->items[i].folder), 1);
        }
    }
    for (size_t i = 0; i < files->count && has_top; i++) {
        if (!fd_map_get(&used, fd_hash_string(files->items[i].folder))) {
            state->members[head_of(state, i)].files -= is_member(&files->items[i]);
            files->items[i].is_left_out = true;
        }
    }
}

static int claim_of(const member *family) {
    const bool is_whole = family->ranks && (int64_t)family->ranks >= family->world_size;
    return family->files ? 1 + 4 * family->has_launch + 2 * (family->ranks > 0) + is_whole : 0;
}

/* To guess between equals would be to compare a run that the user did not mean. */
static const member *choose(const kinship *state) {
    const member *chosen = NULL;
    int best = 0;
    for (size_t i = 0; i < state->files->count; i++) {
        const int claim = claim_of(&state->members[i]);
        chosen = claim > best ? &state->members[i] : claim == best ? NULL : chosen;
        best = claim > best ? claim : best;
    }
    return chosen;
}

static void append_family(fd_text *text, const kinship *state, size_t head) {
    size_t named = 0;
    for (size_t i = 0; i < state->files->count && named < MOST_FILES_NAMED; i++) {
        const fd_found *file = &state->files->items[i];
        if (is_member(file) && head_of(state, i) == head) {
            fd_append(text, "%s%s", named++ ? ", " : "",
                      file->trace->path + strlen(state->run->folder) + 1);
        }
    }
    if (named < state->members[head].files) {
        fd_append(text, " and %zu more", state->members[head].files - named);
    }
}

static void tell_of_strangers(const kinship *state, const member *chosen) {
    fd_run *run = state->run;
    fd_text list = {.arena = &run->arena};
    size_t families = 0;
    for (size_t i = 0; i < state->files->count; i++) {
        const member *family = &state->members[i];
        if (family->files && family != chosen && families++ < MOST_FAMILIES_NAMED) {
            fd_append(&list, "%s", families == 1 ? "" : "; another is ");
            append_family(&list, state, i);
        }
    }
    if (families) {
        FD_PUSH(
            &run->arena, run->problems,
            fd_format(&run->arena,
                      "%s mixes the files of %zu runs, %s %s. Give each run a folder of its own",
                      run->folder, families + (chosen != NULL),
                      chosen ? "and only one was used. Left out:"
                             : "and none was used, since any could be meant. One is",
                      fd_text_string(&list)));
    }
}

void fd_leave_out_strangers(fd_run *run, fd_found_files *files) {
    kinship state = {run, files, .members = FD_NEW(&run->arena, member, files->count)};
    for (size_t i = 0; i < files->count; i++) {
        state.members[i].parent = i;
        if (is_member(&files->items[i])) {
            tie_file(&state, i);
        }
    }
    tie_requeued_jobs(&state);
    take_census(&state);
    pass_over_inner_runs(&state);
    const member *chosen = choose(&state);
    tell_of_strangers(&state, chosen);
    for (size_t i = 0; i < files->count; i++) {
        if (is_member(&files->items[i]) && &state.members[head_of(&state, i)] != chosen) {
            files->items[i].is_left_out = true;
        }
    }
}
