/* What is kept of a timeline as it streams past: a few dozen bytes for each op, since names,
 * places, stacks and tensors' types are stored once. OpGuard's own conclusions are not kept. */
#ifndef FD_IMPORT_TIMELINE_MODEL_H
#define FD_IMPORT_TIMELINE_MODEL_H

#include "base/map.h"
#include "import/signature.h"
#include "trace/model.h"

/* A function, and the line that calls it. */
typedef struct fd_call_site {
    const char *name; /* "linalg_vector_norm" */
    const char *file;
    uint32_t line;
    bool hides_receiver;
    bool is_pytorch; /* a function of PyTorch's own, which keeps no state between calls */
    uint64_t near;   /* a key that survives another folder and other line numbers */
} fd_call_site;

typedef struct fd_call_stack {
    fd_frame frame; /* first, so that its caller is an fd_call_stack too */
    uint64_t key;   /* it survives another folder */
} fd_call_stack;

#define FD_NO_PARTNER UINT32_MAX

typedef struct fd_timed_op {
    int64_t counter;
    double time;
    const fd_call_stack *stack; /* or NULL */
    uint32_t site;
    uint32_t scalars; /* its other arguments, among the timeline's texts */
    uint32_t tensors; /* where they start in the timeline's words */
    uint32_t partner; /* its place in the other run's lane */
} fd_timed_op;

/* One rank of one run. */
typedef struct fd_lane {
    int side;
    int64_t rank;
    FD_VECTOR(fd_timed_op) ops; /* in the order in which they ran */
} fd_lane;

typedef struct fd_timeline {
    fd_arena arena;
    fd_arena scratch;           /* for one event, or one pass of the alignment */
    const char *runs[2];        /* NULL for a run that is not there */
    FD_VECTOR(fd_lane *) lanes; /* by rank, then side */
    FD_VECTOR(fd_call_site) sites;
    fd_strings texts;
    fd_signatures types; /* they have no words */
    /* For each op, its numbers of inputs and of outputs; then each tensor's type and signature. */
    FD_VECTOR(uint32_t) words;
    fd_map known; /* from a hash of anything that is stored once, to its place plus 1 */
    uint64_t tensors;
    uint64_t zero_tensors;
    uint64_t blind_tensors;
} fd_timeline;

fd_status fd_read_timeline(fd_timeline *timeline, fd_input_stream *input, fd_error *error);
/* Sets the partners of the ops of one rank's two lanes. */
void fd_pair_lanes(fd_timeline *timeline, fd_lane *const lanes[2]);

/* These return the place of what they have stored, or had stored before. */
uint32_t fd_keep_text(fd_timeline *timeline, const char *text);
uint32_t fd_keep_site(fd_timeline *timeline, const char *function, const char *file, uint32_t line);
uint32_t fd_keep_tensors(fd_timeline *timeline, const fd_signatures io[2]);

/* Goes through an op's tensors, the inputs first. */
typedef struct fd_tensor_cursor {
    const fd_timeline *timeline;
    const uint32_t *at;
    uint32_t left[2];
    bool is_output; /* of the last one given */
} fd_tensor_cursor;

fd_tensor_cursor fd_tensors_of(const fd_timeline *timeline, const fd_timed_op *op);
bool fd_next_tensor(fd_tensor_cursor *cursor, fd_signature *tensor);

/* How alike two ops' inputs are, and their outputs. */
void fd_compare_ops(const fd_timeline *timeline, const fd_timed_op *a, const fd_timed_op *b,
                    fd_likeness likeness[2]);

static inline const fd_call_site *fd_site_of_op(const fd_timeline *timeline,
                                                const fd_timed_op *op) {
    return &timeline->sites.items[op->site];
}

#endif
