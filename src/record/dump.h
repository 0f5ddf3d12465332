/* Saves the real tensors of chosen ops: those that match the patterns of `record --dump`, or those
 * that `confirm` requests. Nothing that goes wrong here stops the recording. */
#ifndef FD_RECORD_DUMP_H
#define FD_RECORD_DUMP_H

#include "base/map.h"
#include "record/recorder.h"
#include "trace/dump_request.h"
#include "trace/model.h"
#include "trace/safetensors.h"

/* NULL unless the environment asks for tensors. It lives in the writer's arena. */
struct fd_dumper *fd_dumper_new(fd_recorder *recorder);

/* These take the lock themselves. The first sets `call->dump` if the op may be wanted. */
void fd_dump_begin(fd_call *call);
void fd_dump_tensor(fd_call *call, const fd_operand *operand, fd_use use);
/* In a rerun, it does not return from the last op that was requested. */
void fd_dump_end(fd_call *call, uint64_t serial);
void fd_dump_drop(fd_call *call);

/* The rest is what dump.c shares with dump_matches.c and dump_rerun.c. */

/* It is under the recorder's lock. */
typedef struct fd_dumper {
    uint64_t limit;
    bool has_stopped;
    fd_strings patterns; /* if there are none, there is a request from `confirm` */
    fd_dump_request request;
    uint64_t occurrences[FD_PART_COUNT];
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
    fd_safetensors contents;
    uint64_t bytes;
    fd_status status;
    fd_error error;
} fd_dump;

/* These two need the lock. */
fd_site fd_site_of_call(const fd_call *call);
const char *fd_stated_rank(const fd_recorder *recorder);

bool fd_matches_patterns(const fd_strings *patterns, const fd_site *site);
/* Under fd_catch_oom. */
fd_status fd_save_match(fd_recorder *recorder, fd_dump *dump, uint64_t serial, fd_error *error);
void fd_stop_matching(fd_recorder *recorder, const char *reason);

/* The part that the op would be if it ended now, or FD_PART_COUNT. It needs the lock. */
fd_part fd_requested_part(const fd_recorder *recorder, const fd_site *site);
/* After each op, whether or not it has a dump. */
void fd_serve_dump_request(fd_call *call);

#endif
