/* What dump.c shares with the two ways of choosing ops. */
#ifndef FD_RECORD_DUMPER_H
#define FD_RECORD_DUMPER_H

#include "record/dump.h"
#include "record/recorder.h"
#include "trace/dump_request.h"
#include "trace/safetensors.h"

/* It is under the recorder's lock. */
typedef struct fd_dumper {
    uint64_t limit;
    bool has_stopped;
    fd_strings patterns; /* if there are none, there is an order */
    fd_order order;
    uint64_t sightings[FD_PART_COUNT];
    unsigned missing; /* a bit for each part that is yet to be saved */
    uint64_t attempt; /* plus 1; 0 until it is known */
} fd_dumper;

/* The op under way. Its inputs are copied before it runs, since it may overwrite them. */
typedef struct fd_dump {
    fd_arena arena;
    fd_site site; /* with no stacks */
    uint64_t step;
    const char *rank; /* NULL if the process has stated none */
    bool will_replay;
    fd_map name_counts;
    fd_bundle bundle;
    uint64_t bytes;
    fd_status status;
    fd_error error;
} fd_dump;

/* These two need the lock. */
fd_site fd_site_of_call(const fd_call *call);
const char *fd_stated_rank(const fd_recorder *recorder);

/* For an operand that fd_late_wants. `data` is NULL if its stream is capturing a graph. */
fd_status fd_fetch_from_gpu(const fd_call *call, const fd_operand *operand, fd_arena *arena,
                            const void **data, fd_error *error);

bool fd_matches_patterns(const fd_strings *patterns, const fd_site *site);
/* Under a guard. */
fd_status fd_save_match(fd_recorder *recorder, fd_dump *dump, uint64_t serial, fd_error *error);
void fd_stop_matching(fd_recorder *recorder, const char *reason);

/* The part that the op would be if it ended now, or FD_PART_COUNT. It needs the lock. */
fd_part fd_ordered_part(const fd_recorder *recorder, const fd_site *site);
/* After each op, whether or not it has a dump. */
void fd_follow_order(fd_call *call);

#endif
