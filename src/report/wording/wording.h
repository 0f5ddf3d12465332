/* The one place where findings become sentences. model/finding_types.def names the function that
 * words each type. The sides' names are arguments, so that one wording serves two runs and two
 * ranks. Call all of this under fd_catch_oom. */
#ifndef FD_REPORT_WORDING_WORDING_H
#define FD_REPORT_WORDING_WORDING_H

#include "model/report.h"

/* What the two sides of a finding are called. */
typedef struct fd_side_names {
    bool are_ranks;
    const char *noun;       /* "run" or "rank" */
    const char *in;         /* "in" or "on": the preposition that goes with it */
    const char *name[2];    /* "run A", "rank 3" */
    const char *capital[2]; /* "Run A", "Rank 3" */
    const char *whole;      /* "both runs" or "the job", as the object of "record" or "seed" */
} fd_side_names;

typedef struct fd_wording {
    fd_arena *arena;
    const fd_report *report;
    const fd_finding *finding; /* the one being worded, or that a remark is about */
    fd_side_names sides;

    /* A finding's wording sets these. */
    const char *summary; /* one sentence, with both values */
    const char *next;    /* the one thing to change or try */
    fd_remarks notes;
} fd_wording;

#define FD_FINDING(type, cause, wording) void wording(fd_wording *to);
#define FD_REMARK(type, wording) const char *wording(const fd_wording *to, const fd_remark *remark);
/* NOLINTBEGIN(readability-redundant-declaration): several rows may share a function. */
#include "model/finding_types.def"
/* NOLINTEND(readability-redundant-declaration) */

/* For the writers. Both give copies in which every finding and remark is FD_QUOTED. */
fd_finding fd_worded_finding(fd_arena *arena, const fd_report *report, const fd_finding *finding);
fd_report fd_worded_report(fd_arena *arena, const fd_report *report);

/* Calls `write` with the worded report, under a guard of its own. */
typedef fd_status fd_worded_writer(const fd_report *worded, void *context, fd_error *error);
fd_status fd_write_worded(const fd_report *report, fd_worded_writer *write, void *context,
                          fd_error *error);

/* Why an audit left an op out: "it draws random numbers". */
const char *fd_unchecked_text(const char *reason);

/* For the wordings. */
const char *fd_phrase(const fd_wording *to, const char *format, ...) FD_PRINTF(2);
void fd_word_note(fd_wording *to, const char *format, ...) FD_PRINTF(2);
/* The summary of the finding that a remark is about. */
const char *fd_summary_text(const fd_wording *to);
/* "the parameter up.weight" if it is named state, else "a tensor of float32[8, 16]". */
const char *fd_tensor_text(const fd_wording *to, const fd_tensor_summary *tensor);
/* "0.5 against 0.25", or the norms of larger tensors. */
const char *fd_both_values_text(const fd_wording *to, const fd_tensor_summary tensors[2]);
/* "train.py:48", or "". */
const char *fd_line_text(const fd_wording *to, const fd_location *location);

#endif
