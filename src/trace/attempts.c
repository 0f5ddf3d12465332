/* Processes that share a token met at one store, which may outlive restarts. Within such a
 * rendezvous torchrun's restart count tells attempts apart, unless a rank has one count twice: a
 * node does not count a restart that another caused. Then the order of arrival at the store does.
 * Clocks only order whole rendezvous, after Slurm's requeue count, and processes that never met. */
#include "trace/run_files.h"

#include <stdlib.h>

#include "base/hash.h"
#include "base/map.h"
#include "trace/reader.h"

enum { SORT_KEYS = 4 };

typedef struct start {
    fd_process *process;
    int64_t requeue;
    int64_t restart;
    int64_t arrival; /* 0 if it never reached a store */
    int64_t time;
    uint64_t rendezvous;
    int64_t keys[SORT_KEYS];
} start;

static int by_keys(const void *left, const void *right) {
    const start *a = left;
    const start *b = right;
    for (int i = 0; i < SORT_KEYS; i++) {
        if (a->keys[i] != b->keys[i]) {
            return a->keys[i] < b->keys[i] ? -1 : 1;
        }
    }
    return strcmp(a->process->path, b->process->path);
}

static void set_keys(start *entry, int64_t first, int64_t second, int64_t third, int64_t fourth) {
    memcpy(entry->keys, (int64_t[]){first, second, third, fourth}, sizeof entry->keys);
}

static start start_of(fd_process *process) {
    const fd_facts *facts = &process->facts;
    const char *token = fd_fact_at(facts, "process.meeting", 0);
    const int64_t requeue =
        process->launch ? fd_number_fact(process->launch, "launch.requeue", 0) : 0;
    return (start){.process = process,
                   .requeue = requeue,
                   .restart = fd_number_fact(facts, "process.restart", 0),
                   .arrival = token ? fd_number_fact(facts, "process.arrival", 1) : 0,
                   .time = fd_number_fact(facts, "process.started", 0),
                   .rendezvous = fd_mix((uint64_t)requeue, fd_hash_string(token ? token : "")) | 1};
}

static uint64_t slot_of(const start *entry, uint64_t rendezvous) {
    return fd_mix(fd_mix(rendezvous, (uint64_t)entry->restart), (uint64_t)entry->process->rank);
}

static uint64_t rendezvous_key(const start *entry) {
    return fd_mix(fd_mix((uint64_t)entry->requeue, (uint64_t)entry->restart),
                  (uint64_t)entry->process->world_size);
}

/* A rank that died before it reached the store belongs to the rendezvous that lacks it. Returns the
 * rendezvous in which restart counts repeat. */
static fd_map take_slots(fd_arena *arena, start *starts, size_t count) {
    fd_map slots = {0};
    fd_map rendezvous_list = {0};
    fd_map confused = {0};
    for (int has_met = 1; has_met >= 0; has_met--) {
        for (start *entry = starts; entry < starts + count; entry++) {
            if ((entry->arrival > 0) != has_met) {
                continue;
            }
            const uint64_t nearest = fd_map_get(&rendezvous_list, rendezvous_key(entry));
            if (has_met) {
                fd_map_put(arena, &rendezvous_list, rendezvous_key(entry), entry->rendezvous);
            } else if (nearest && !fd_map_get(&slots, slot_of(entry, nearest))) {
                entry->rendezvous = nearest;
            }
            if (fd_map_put(arena, &slots, slot_of(entry, entry->rendezvous), 1)) {
                fd_map_put(arena, &confused, entry->rendezvous, 1);
            }
        }
    }
    return confused;
}

/* Numbers attempts one rendezvous after another. Returns how many there are. */
static size_t split_rendezvous(fd_arena *arena, start *starts, size_t count) {
    const fd_map confused = take_slots(arena, starts, count);
    for (start *entry = starts; entry < starts + count; entry++) {
        entry->restart = fd_map_get(&confused, entry->rendezvous) ? 0 : entry->restart;
        set_keys(entry, (int64_t)entry->rendezvous, entry->restart, entry->arrival, entry->time);
    }
    qsort(starts, count, sizeof *starts, by_keys);
    fd_map next = {0}; /* by rank */
    uint64_t total = 0;
    uint64_t floor = 0;
    for (const start *entry = starts; entry < starts + count; entry++) {
        fd_process *process = entry->process;
        if (entry > starts &&
            (entry->rendezvous != entry[-1].rendezvous || entry->restart != entry[-1].restart ||
             (entry->arrival && process->world_size != entry[-1].process->world_size))) {
            floor = total;
        }
        const uint64_t own = fd_map_get(&next, (uint64_t)process->rank);
        const uint64_t attempt = own > floor ? own : floor;
        /* All ranks of one attempt arrive before any of the next, whatever their clocks say. */
        floor = entry->arrival ? attempt : floor;
        total = attempt + 1 > total ? attempt + 1 : total;
        fd_map_put(arena, &next, (uint64_t)process->rank, attempt + 1);
        process->attempt = (int64_t)attempt;
    }
    return total;
}

/* By the clock of each attempt's lowest rank, which is the likeliest to stay on one machine. */
static void order_attempts(fd_arena *arena, start *starts, size_t count, size_t attempts) {
    const start **lowest = FD_NEW(arena, const start *, attempts);
    for (const start *entry = starts; entry < starts + count; entry++) {
        const start **known = &lowest[entry->process->attempt];
        *known = *known && (*known)->process->rank < entry->process->rank ? *known : entry;
    }
    int64_t *times = FD_NEW(arena, int64_t, attempts);
    for (size_t i = 0; i < attempts; i++) {
        const bool follows = i && lowest[i]->rendezvous == lowest[i - 1]->rendezvous;
        times[i] = follows && times[i - 1] > lowest[i]->time ? times[i - 1] : lowest[i]->time;
    }
    for (start *entry = starts; entry < starts + count; entry++) {
        const int64_t attempt = entry->process->attempt;
        set_keys(entry, entry->requeue, times[attempt], attempt, entry->process->rank);
    }
    qsort(starts, count, sizeof *starts, by_keys);
}

void fd_number_attempts(fd_run *run) {
    const size_t count = run->processes.count;
    start *starts = FD_NEW(&run->arena, start, count);
    for (size_t i = 0; i < count; i++) {
        starts[i] = start_of(run->processes.items[i]);
    }
    order_attempts(&run->arena, starts, count, split_rendezvous(&run->arena, starts, count));
    int64_t attempt = -1;
    int64_t last_draft = -1;
    for (size_t i = 0; i < count; i++) {
        fd_process *process = run->processes.items[i] = starts[i].process;
        attempt += process->attempt != last_draft;
        last_draft = process->attempt;
        process->attempt = attempt;
    }
}
