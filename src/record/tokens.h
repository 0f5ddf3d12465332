/* Gives an op the tokens or the rows that trace/rows.h describes. */
#ifndef FD_RECORD_TOKENS_H
#define FD_RECORD_TOKENS_H

#include "base/map.h"
#include "record/token_key.h"
#include "trace/rows.h"
#include "trace/writer.h"

/* What each thread's model is working on. The recorder's lock is over it. */
typedef struct fd_token_passes {
    fd_arena arena;
    FD_VECTOR(struct fd_token_pass *) threads;
    fd_token_key key;
    bool is_off;
    bool waits_for_gpus;
    bool has_decoded; /* some pass has taken one token for each sequence, or a flat batch */
} fd_token_passes;

/* After the call's last access has been added. It takes the lock. */
void fd_note_tokens(fd_call *call, const fd_operand *operand);

#endif
