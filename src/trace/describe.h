/* Reading the model's values, and putting them in the user's words. */
#ifndef FD_TRACE_DESCRIBE_H
#define FD_TRACE_DESCRIBE_H

#include "trace/model.h"

/* False if the access has no fingerprint. Check `flags` for what it holds beyond the digest. */
bool fd_access_fingerprint(const fd_access *access, fd_fingerprint *out);

const char *fd_phase_name(fd_phase phase);
const char *fd_kind_name(fd_kind kind);
const char *fd_role_name(fd_role role);
/* "stream 2 (side, cuda:0)", or "the host" for stream 0. */
const char *fd_stream_title(fd_arena *arena, const fd_process *process, uint32_t stream);
/* "float32[8, 16]" */
const char *fd_layout_text(fd_arena *arena, const fd_layout *layout);
/* "alpha", "result" */
const char *fd_slot_name(fd_arena *arena, const fd_site *site, uint32_t slot);
/* "0.125", "[2, 3]", or "None" if the op has nothing in the slot. */
const char *fd_argument_text(fd_arena *arena, const fd_op *op, uint32_t slot);
/* The fewest digits that give the value back, as a float32 if `single`. */
const char *fd_number_text(fd_arena *arena, double value, bool single);

/* The innermost frame outside PyTorch and Python's own library, else the innermost. */
const fd_frame *fd_caller_frame(const fd_frame *stack);
/* The innermost frame outside all installed packages, else fd_caller_frame. */
const fd_frame *fd_user_frame(const fd_frame *stack);
/* The stack that says where in the program an op belongs: a backward op's is its forward op's. */
const fd_frame *fd_defining_stack(const fd_site *site);

#endif
