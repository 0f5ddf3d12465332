/* A process that has not ended a step may have a position and no trace. So may a launcher or a
 * rank's helper, and those are told from the rank itself by what they have done. */
#include "trace/roll.h"

#include <stdlib.h>

#include "base/files.h"
#include "base/map.h"
#include "base/text.h"
#include "trace/format.h"
#include "trace/reader.h"

typedef struct census {
    fd_run *run;
    fd_arena *scratch;
    fd_roll roll;
    fd_map identities;
    fd_map places; /* of a rank in an attempt: its index in the roll, from 1 */
    int64_t last_attempt;
} census;

static uint64_t place_of(const fd_process *process) {
    return fd_mix(fd_mix(0, (uint64_t)process->attempt), (uint64_t)process->rank);
}

static void enrol(census *taken, fd_attendee attendee) {
    fd_arena *arena = &taken->run->arena;
    FD_PUSH(arena, taken->roll, attendee);
    fd_map_put(arena, &taken->places, place_of(attendee.process), taken->roll.count);
}

static fd_attendee *holder_of(const census *taken, const fd_process *process) {
    const uint64_t number = fd_map_get(&taken->places, place_of(process));
    return number ? &taken->roll.items[number - 1] : NULL;
}

static const fd_last_position *read_position(const census *taken, const char *folder,
                                             const fd_process *process) {
    const fd_last_position *position =
        fd_read_position(&taken->run->arena, taken->scratch, folder, process);
    fd_arena_free(taken->scratch);
    return position;
}

static bool is_likelier_rank(fd_attendee a, fd_attendee b) {
    if (!a.position->latest.count != !b.position->latest.count) {
        return a.position->latest.count;
    }
    if (a.process->world_size != b.process->world_size) {
        return a.process->world_size > b.process->world_size;
    }
    return fd_number_fact(&a.process->facts, "process.started", 0) <
           fd_number_fact(&b.process->facts, "process.started", 0);
}

static void consider_traceless(census *taken, const char *folder, uint64_t identity) {
    fd_process *process = FD_NEW(&taken->run->arena, fd_process, 1);
    *process = (fd_process){
        .run = taken->run, .path = "", .identity = identity, .attempt = taken->last_attempt};
    const fd_attendee newcomer = {process, read_position(taken, folder, process)};
    if (!newcomer.position || newcomer.position->has_trace) {
        return;
    }
    process->facts = newcomer.position->facts;
    process->rank = fd_number_fact(&process->facts, "process.rank", 0);
    process->world_size = fd_number_fact(&process->facts, "process.world_size", 1);
    fd_attendee *holder = holder_of(taken, process);
    if (holder && holder->process->steps.count) {
        if (!newcomer.position->latest.count) {
            return;
        }
        const bool is_later = fd_number_fact(&process->facts, "process.started", 0) >
                              fd_number_fact(&holder->process->facts, "process.started", 0);
        process->attempt += is_later;
        holder = holder_of(taken, process);
    }
    if (!holder) {
        enrol(taken, newcomer);
    } else if (!holder->process->steps.count && is_likelier_rank(newcomer, *holder)) {
        *holder = newcomer;
    }
}

static void search_folder(census *taken, const char *folder) {
    fd_arena *arena = &taken->run->arena;
    fd_strings names = {0};
    if (fd_map_put(arena, &taken->identities, fd_hash_string(folder), 1) ||
        fd_list_folder(arena, folder, &names)) {
        return;
    }
    for (size_t i = 0; i < names.count; i++) {
        if (fd_starts_with(names.items[i], FD_POSITION_PREFIX)) {
            const uint64_t identity =
                strtoull(names.items[i] + strlen(FD_POSITION_PREFIX), NULL, 16);
            if (!fd_map_put(arena, &taken->identities, identity, 1)) {
                consider_traceless(taken, folder, identity);
            }
        }
    }
}

static int by_attempt_then_rank(const void *left, const void *right) {
    const fd_process *a = ((const fd_attendee *)left)->process;
    const fd_process *b = ((const fd_attendee *)right)->process;
    return a->attempt != b->attempt ? (a->attempt > b->attempt) - (a->attempt < b->attempt)
                                    : (a->rank > b->rank) - (a->rank < b->rank);
}

fd_roll fd_call_roll(fd_run *run, fd_arena *scratch) {
    census taken = {.run = run, .scratch = scratch};
    for (size_t i = 0; i < run->processes.count; i++) {
        const fd_process *process = run->processes.items[i];
        const size_t length = (size_t)(fd_base_name(process->path) - process->path) - 1;
        const char *folder = fd_copy_string(&run->arena, process->path, length);
        fd_map_put(&run->arena, &taken.identities, process->identity, 1);
        enrol(&taken, (fd_attendee){process, process->fate == FD_FINISHED
                                                 ? NULL
                                                 : read_position(&taken, folder, process)});
        taken.last_attempt = process->attempt;
    }
    for (size_t i = 0; i < run->folders.count; i++) {
        search_folder(&taken, run->folders.items[i]);
    }
    if (taken.roll.count) {
        qsort(taken.roll.items, taken.roll.count, sizeof(fd_attendee), by_attempt_then_rank);
    }
    return taken.roll;
}
