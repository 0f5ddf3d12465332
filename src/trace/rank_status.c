/* A process that has not ended a step may have a position and no trace. So may a launcher or a
 * rank's helper, and those are told from the rank itself by what they have done. */
#include "trace/rank_status.h"

#include <stdlib.h>

#include "base/files.h"
#include "base/map.h"
#include "base/text.h"
#include "trace/format.h"
#include "trace/reader.h"

typedef struct status_search {
    fd_run *run;
    fd_arena *scratch;
    fd_rank_statuses statuses;
    fd_map identities;
    fd_map places; /* of a rank in an attempt: its index in the list, from 1 */
    int64_t last_attempt;
} status_search;

static uint64_t place_of(const fd_process *process) {
    return fd_mix(fd_mix(0, (uint64_t)process->attempt), (uint64_t)process->rank);
}

static void add_status(status_search *search, fd_rank_status rank_status) {
    fd_arena *arena = &search->run->arena;
    FD_PUSH(arena, search->statuses, rank_status);
    fd_map_put(arena, &search->places, place_of(rank_status.process), search->statuses.count);
}

static fd_rank_status *holder_of(const status_search *search, const fd_process *process) {
    const uint64_t number = fd_map_get(&search->places, place_of(process));
    return number ? &search->statuses.items[number - 1] : NULL;
}

static const fd_last_position *read_position(const status_search *search, const char *folder,
                                             const fd_process *process) {
    const fd_last_position *position =
        fd_read_position(&search->run->arena, search->scratch, folder, process);
    fd_arena_free(search->scratch);
    return position;
}

static bool is_likelier_rank(fd_rank_status a, fd_rank_status b) {
    if (!a.position->latest.count != !b.position->latest.count) {
        return a.position->latest.count;
    }
    if (a.process->world_size != b.process->world_size) {
        return a.process->world_size > b.process->world_size;
    }
    return fd_number_fact(&a.process->facts, "process.started", 0) <
           fd_number_fact(&b.process->facts, "process.started", 0);
}

static void consider_traceless(status_search *search, const char *folder, uint64_t identity) {
    fd_process *process = FD_NEW(&search->run->arena, fd_process, 1);
    *process = (fd_process){
        .run = search->run, .path = "", .identity = identity, .attempt = search->last_attempt};
    const fd_rank_status candidate = {process, read_position(search, folder, process)};
    if (!candidate.position || candidate.position->has_trace) {
        return;
    }
    process->facts = candidate.position->facts;
    process->rank = fd_number_fact(&process->facts, "process.rank", 0);
    process->world_size = fd_number_fact(&process->facts, "process.world_size", 1);
    fd_rank_status *holder = holder_of(search, process);
    if (holder && holder->process->steps.count) {
        if (!candidate.position->latest.count) {
            return;
        }
        const bool is_later = fd_number_fact(&process->facts, "process.started", 0) >
                              fd_number_fact(&holder->process->facts, "process.started", 0);
        process->attempt += is_later;
        holder = holder_of(search, process);
    }
    if (!holder) {
        add_status(search, candidate);
    } else if (!holder->process->steps.count && is_likelier_rank(candidate, *holder)) {
        *holder = candidate;
    }
}

static void search_folder(status_search *search, const char *folder) {
    fd_arena *arena = &search->run->arena;
    fd_strings names = {0};
    if (fd_map_put(arena, &search->identities, fd_hash_string(folder), 1) ||
        fd_list_folder(arena, folder, &names)) {
        return;
    }
    for (size_t i = 0; i < names.count; i++) {
        if (fd_starts_with(names.items[i], FD_POSITION_PREFIX)) {
            const uint64_t identity =
                strtoull(names.items[i] + strlen(FD_POSITION_PREFIX), NULL, 16);
            if (!fd_map_put(arena, &search->identities, identity, 1)) {
                consider_traceless(search, folder, identity);
            }
        }
    }
}

static int by_attempt_then_rank(const void *left, const void *right) {
    const fd_process *a = ((const fd_rank_status *)left)->process;
    const fd_process *b = ((const fd_rank_status *)right)->process;
    return a->attempt != b->attempt ? (a->attempt > b->attempt) - (a->attempt < b->attempt)
                                    : (a->rank > b->rank) - (a->rank < b->rank);
}

fd_rank_statuses fd_read_rank_statuses(fd_run *run, fd_arena *scratch) {
    status_search search = {.run = run, .scratch = scratch};
    for (size_t i = 0; i < run->processes.count; i++) {
        const fd_process *process = run->processes.items[i];
        const size_t length = (size_t)(fd_base_name(process->path) - process->path) - 1;
        const char *folder = fd_copy_string(&run->arena, process->path, length);
        fd_map_put(&run->arena, &search.identities, process->identity, 1);
        add_status(&search,
                   (fd_rank_status){process, process->fate == FD_FINISHED
                                                 ? NULL
                                                 : read_position(&search, folder, process)});
        search.last_attempt = process->attempt;
    }
    for (size_t i = 0; i < run->folders.count; i++) {
        search_folder(&search, run->folders.items[i]);
    }
    if (search.statuses.count) {
        qsort(search.statuses.items, search.statuses.count, sizeof(fd_rank_status),
              by_attempt_then_rank);
    }
    return search.statuses;
}
