/* A host's part in `firstdiff confirm`: running one op again, inside the job that ran it. Outside
 * such a rerun these do nothing. */
#ifndef FIRSTDIFF_REPLAY_H
#define FIRSTDIFF_REPLAY_H

#include "firstdiff/record.h"

#ifdef __cplusplus
extern "C" {
#endif

/* After fd_call_begin: whether the replayer may be called when this op ends. */
FD_API bool fd_call_will_replay(const fd_call *call);

/* For the whole process. It is called from fd_call_end, once the op's tensors are in `folder` and
 * the recording is over. docs/guides/confirm.md says what it leaves there. */
FD_API void fd_set_replayer(void (*replay)(const char *folder, uint32_t times));

#ifdef __cplusplus
}
#endif
#endif
