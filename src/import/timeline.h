/* OpGuard's timeline, a Chrome trace that holds both runs. It can be hundreds of megabytes, so it
 * is streamed, and a few dozen bytes are kept of each op. OpGuard's own conclusions are not kept.
 * timeline_read.c reads it, timeline_pair.c pairs each rank's ops, timeline_origins.c finds where
 * they part, timeline_source.c restores embedded source, and timeline.c merges the ranks. Call
 * these under fd_catch_oom. */
#ifndef FD_IMPORT_TIMELINE_H
#define FD_IMPORT_TIMELINE_H

#include "base/map.h"
#include "import/call.h"
#include "import/import.h"
#include "model/details.h"
#include "model/excerpts.h"
#include "trace/model.h"

/* A function, and the line that calls it. */
typedef struct fd_call_site {
    const char *name; /* "linalg_vector_norm" */
    const char *file;
    uint32_t line;
    bool hides_receiver;
    bool is_pytorch;    /* a function of PyTorch's own, which keeps no state between calls */
    uint64_t loose_key; /* a key that survives another folder and other line numbers */
} fd_call_site;

/* A source file that the timeline holds. */
typedef struct fd_embedded_source {
    fd_window original;                   /* all its lines, without those that OpGuard inserted */
    FD_VECTOR(uint32_t) original_numbers; /* for each line of the instrumented copy */
} fd_embedded_source;

typedef struct fd_call_stack {
    fd_frame frame;                   /* first, so that its caller is an fd_call_stack too */
    uint64_t key;                     /* it survives another folder */
    const fd_embedded_source *source; /* if it is NULL, the line is that of the instrumented copy */
} fd_call_stack;

#define FD_NO_PARTNER UINT32_MAX

typedef struct fd_timeline_op {
    int64_t counter;
    double time;
    const fd_call_stack *stack; /* or NULL */
    uint32_t site;
    uint32_t scalars; /* its other arguments, among the timeline's texts */
    uint32_t tensors; /* where they start in the timeline's words */
    uint32_t partner; /* its place in the other run's process */
} fd_timeline_op;

/* One rank of one run. */
typedef struct fd_timeline_process {
    int side;
    int64_t rank;
    FD_VECTOR(fd_timeline_op) ops; /* in the order in which they ran */
} fd_timeline_process;

typedef struct fd_timeline {
    fd_arena arena;
    fd_arena scratch;                           /* for one event, or one pass of the alignment */
    const char *runs[2];                        /* NULL for a run that is not there */
    FD_VECTOR(fd_timeline_process *) processes; /* by rank, then side */
    FD_VECTOR(fd_call_site) sites;
    fd_strings texts;
    fd_signatures types; /* they have no words */
    /* For each op, its numbers of inputs and of outputs; then each tensor's type and signature. */
    FD_VECTOR(uint32_t) words;
    fd_map known; /* from a hash of anything that is stored once, to its place plus 1 */
    FD_VECTOR(const fd_embedded_source *) sources;
    fd_map source_places; /* from a hash of a path, or of that of its copy, to the place plus 1 */
    size_t source_bytes;
    uint64_t tensors;
    uint64_t zero_tensors;
    uint64_t blind_tensors;
} fd_timeline;

fd_status fd_read_timeline(fd_timeline *timeline, fd_input_stream *input, fd_error *error);
/* Sets the partners of the ops of one rank's two processes. */
void fd_pair_timeline_ops(fd_timeline *timeline, fd_timeline_process *const processes[2]);

/* These return the place of what they have stored, or had stored before. */
uint32_t fd_keep_text(fd_timeline *timeline, const char *text);
uint32_t fd_keep_site(fd_timeline *timeline, const char *function, const char *file, uint32_t line);
uint32_t fd_keep_tensors(fd_timeline *timeline, const fd_signatures io[2]);

/* Takes one member of "sourceFiles". */
void fd_keep_source(fd_timeline *timeline, const char *path, const fd_json_node *entry);
/* By a file's path or that of its saved copy, or NULL. The functions below take NULL too. */
const fd_embedded_source *fd_find_source(const fd_timeline *timeline, const char *name);
/* The user's number for a line of the instrumented copy. */
uint32_t fd_original_line(const fd_embedded_source *source, uint32_t line);
/* The line's text with its secrets masked, or "". */
const char *fd_quote_source_line(fd_report *report, const fd_embedded_source *source,
                                 uint32_t line);
/* Adds the lines around this one to the report's excerpts. */
void fd_quote_source_window(fd_report *report, const fd_embedded_source *source, int side,
                            const fd_line *line);
/* The source of the op's own line, or NULL. */
const fd_embedded_source *fd_source_of_op(const fd_timeline *timeline, const fd_timeline_op *op);

static inline bool fd_source_has_line(const fd_embedded_source *source, uint32_t line) {
    return source && line > 0 && line <= source->original.lines.count;
}

/* Goes through an op's tensors, the inputs first. */
typedef struct fd_tensor_cursor {
    const fd_timeline *timeline;
    const uint32_t *at;
    uint32_t left[2];
    bool is_output; /* of the last one given */
} fd_tensor_cursor;

fd_tensor_cursor fd_tensors_of(const fd_timeline *timeline, const fd_timeline_op *op);
bool fd_next_tensor(fd_tensor_cursor *cursor, fd_signature *tensor);

/* How alike two ops' inputs are, and their outputs. */
void fd_compare_ops(const fd_timeline *timeline, const fd_timeline_op *a, const fd_timeline_op *b,
                    fd_agreement agreement[2]);

static inline const fd_call_site *fd_site_of_op(const fd_timeline *timeline,
                                                const fd_timeline_op *op) {
    return &timeline->sites.items[op->site];
}

/* These copy an op into the report, which outlives the timeline; but not a call's tensors. */
fd_imported_call fd_call_of_op(fd_report *report, const fd_timeline *timeline,
                               const fd_timeline_process *process, const fd_timeline_op *op);
const fd_location *fd_location_of_op(fd_report *report, const fd_timeline *timeline,
                                     const fd_timeline_process *process, const fd_timeline_op *op);
fd_numbered_op fd_numbered_op_of(fd_report *report, const fd_timeline *timeline,
                                 const fd_timeline_op *op);
/* "run1/package/file.py:40" */
const char *fd_cite_line(fd_report *report, const char *run, const char *file, uint32_t line);

typedef struct fd_timeline_origin {
    fd_finding finding;
    fd_imported_details *details; /* the finding's */
    fd_observation observation;
    const fd_timeline_op *op; /* in run A */
    bool is_first;            /* on its rank */
} fd_timeline_origin;

typedef FD_VECTOR(fd_timeline_origin) fd_timeline_origins;

/* One rank's two processes, once paired. Each op here is the first of its kind, or NULL. */
typedef struct fd_rank_comparison {
    const fd_timeline *timeline;
    fd_timeline_process *processes[2];
    uint64_t paired;
    uint64_t differing;
    const fd_timeline_op *first_difference; /* in run A, as the next two are */
    const fd_timeline_op *first_moved;
    const fd_timeline_op *first_other_scalars;
    uint64_t unpaired[2];
    const fd_timeline_op *first_unpaired[2];
    uint64_t unchecked[2]; /* unpaired, with no pair after them that could show their effect */
} fd_rank_comparison;

fd_rank_comparison fd_compare_timeline_rank(const fd_timeline *timeline,
                                            fd_timeline_process *const processes[2]);
/* Appends the first difference, and the later ones that it cannot explain. */
void fd_find_timeline_origins(fd_report *report, const fd_rank_comparison *comparison,
                              fd_timeline_origins *origins);

static inline const fd_timeline_op *fd_partner_in_b(const fd_rank_comparison *comparison,
                                                    const fd_timeline_op *op) {
    return op->partner == FD_NO_PARTNER ? NULL : &comparison->processes[1]->ops.items[op->partner];
}

/* `input` is at the opening bracket, and `report->imported` is set. */
fd_status fd_import_timeline(fd_input_stream *input, fd_report *report, fd_import_result *result,
                             fd_error *error);

#endif
