/* Saves the real tensors of chosen ops: those that match the patterns of `record --dump`, or those
 * in an order from `confirm`. Nothing that goes wrong here stops the recording. */
#ifndef FD_RECORD_DUMP_H
#define FD_RECORD_DUMP_H

#include "base/map.h"
#include "trace/model.h"

#define FD_DUMP_VARIABLE "FIRSTDIFF_DUMP"             /* patterns, one on each line */
#define FD_DUMP_LIMIT_VARIABLE "FIRSTDIFF_DUMP_LIMIT" /* bytes, for the whole run */
#define FD_DUMP_FOLDER "tensors"
#define FD_DUMP_STOPPED_FILE "stopped.txt" /* in that folder: why not all were saved */
#define FD_DEFAULT_DUMP_LIMIT ((uint64_t)1 << 30)

/* NULL unless the environment asks for tensors. It lives in the writer's arena. */
struct fd_dumper *fd_dumper_new(fd_recorder *recorder);

/* These take the lock themselves. The first sets `call->dump` if the op may be wanted. */
void fd_dump_begin(fd_call *call);
void fd_dump_tensor(fd_call *call, const fd_operand *operand, fd_use use);
/* In a rerun, it does not return from the last op that was ordered. */
void fd_dump_end(fd_call *call, uint64_t serial);
void fd_dump_drop(fd_call *call);

/* Whether an op's file has a name for this access. */
bool fd_is_saved_access(const fd_site *site, uint32_t slot, fd_use use);
/* "input.self", "output.result", and for the next of a list "output.result.1". `counts` starts
 * empty for each op. */
const char *fd_saved_name(fd_arena *arena, fd_map *counts, const fd_site *site, uint32_t slot,
                          fd_use use);

#endif
