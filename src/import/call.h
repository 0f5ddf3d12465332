/* One call as OpGuard saw it in both runs, and what its signatures say about the cause. Packets and
 * timelines share these rules. */
#ifndef FD_IMPORT_CALL_H
#define FD_IMPORT_CALL_H

#include "import/signature.h"

/* OpGuard rewrites `f(x)` on line 12 as `opguard_wrapped__f(12)(f, x)`. */
#define FD_WRAPPER_PREFIX "opguard_wrapped_"

/* Its strings and stack must last as long as the report. */
typedef struct fd_imported_call {
    const char *op; /* "linalg_vector_norm" */
    int64_t rank;
    uint64_t serial;
    fd_lines stack;
    fd_signatures inputs; /* hashed after the call */
    fd_signatures outputs;
    bool hides_receiver; /* it is a method, whose receiver OpGuard leaves out */
    bool has_scalars;    /* the evidence holds its scalar arguments, and the caller compares them */
} fd_imported_call;

/* "pow" from "None.pow#2239", "norm" from "<torch.functional.norm>". */
const char *fd_call_name(fd_arena *arena, const char *operation);
/* Whether such a name is a method's: "None.pow", "torch.Tensor.pow". */
bool fd_is_method_name(const char *operation);

/* Whether text that the evidence brought has NaN or Inf as a word, in any case. */
bool fd_mentions_not_finite(const char *text);

/* Fills `observation` with the first tensor that differs; its role and cites are left to the
 * caller. Returns whether the calls differ at all. */
bool fd_observe_calls(fd_report *report, const fd_imported_call calls[2],
                      fd_observation *observation);
const fd_location *fd_location_of_call(fd_report *report, const fd_imported_call *call, int side);
/* A whole finding for calls that differ. Its step is FD_UNKNOWN_STEP. */
fd_finding fd_diagnose_calls(fd_report *report, const fd_imported_call calls[2],
                             const fd_observation *observation);

#endif
