/* What a comparer is, and what the driver gives it.
 *
 * The driver owns the runs, the loop over attempts and steps, memory, progress and the verdict. A
 * comparer takes one step at a time, and adds findings and sentences to the report. */
#ifndef FD_ANALYSIS_ANALYSIS_H
#define FD_ANALYSIS_ANALYSIS_H

#include "graph/step_cache.h"
#include "model/options.h"
#include "model/report.h"

/* All of it is released in one place, also when memory runs out. */
typedef struct fd_analysis {
    const fd_options *options;
    fd_report *report;
    fd_arena arena;
    fd_arena scratch; /* emptied after each step */
    fd_run runs[2];
    fd_run_view run_views[2];
    fd_step_graph *spares[2]; /* of those */
    size_t budget;            /* of bytes, for loaded steps */
    struct fd_walk *walk;     /* for the comparers that search for origins */
    fd_map warned;            /* keys of warnings that are given once */
    /* Why equal step numbers may not mean the same work, or NULL. Then no cause is named. */
    const char *unaligned;
    bool has_passes_in_one_step; /* the runs end no step, and make several backward passes */
    bool summaries_differ;       /* in some step that the op comparer has seen */
    fd_strings race_warnings;    /* that it has given */
    /* What the op comparer has found, while the value comparer follows it; else NULL. */
    const fd_report *by_ops;
} fd_analysis;

/* Which attempts the driver opens, and how it pairs their ranks. */
typedef enum fd_pairing {
    FD_ONE_RUN,      /* each attempt of run A */
    FD_RANK_BY_RANK, /* each attempt of either run against the other's last; equal ranks are
                        partners */
    FD_WHOLE_RUNS    /* the last attempts; no rank has a partner */
} fd_pairing;

typedef enum fd_step_outcome {
    FD_STEP_DONE,
    FD_STEP_SKIPPED, /* it is not counted as compared */
    FD_STEP_LAST     /* later steps could add nothing */
} fd_step_outcome;

/* The driver calls these in this order, with the state that `start` returns. All but `start` and
 * `step` may be NULL. */
typedef struct fd_comparer {
    fd_pairing pairing;
    void *(*start)(fd_analysis *analysis);
    /* It may shift run B's steps. Returns false if the attempt's steps cannot be compared. */
    bool (*begin_attempt)(void *state, bool is_last);
    /* It may run the driver's loop for some steps from `step` on, so as to prepare them meanwhile,
     * and returns whether it did. `take_step` does the next one, and returns whether there are
     * more. */
    bool (*run_ahead)(void *state, int64_t step, bool (*take_step)(void *loop), void *loop);
    fd_step_outcome (*step)(void *state, int64_t step);
    void (*end_steps)(void *state);
    /* After the driver has said what the attempt lacks, so it may reopen the run views. */
    void (*end_attempt)(void *state, int64_t attempt);
    void (*conclude)(void *state);
} fd_comparer;

extern const fd_comparer fd_op_comparer;
extern const fd_comparer fd_boundary_comparer; /* within a tolerance that is a number */
extern const fd_comparer fd_value_comparer;
extern const fd_comparer fd_replica_comparer;
extern const fd_comparer fd_race_comparer;
extern const fd_comparer fd_nan_comparer;
extern const fd_comparer fd_rollout_comparer;
extern const fd_comparer fd_spike_comparer;

/* Adds a finding if a NaN or Inf reaches this step's training state. Returns whether it did. */
bool fd_find_nan(fd_analysis *analysis, fd_rank_trace *trace, int64_t step);

/* How many times ranks were started in a run; 0 if nothing was recorded. */
int64_t fd_attempt_count(const fd_run *run);
/* Replaces one side's run view. */
fd_run_view *fd_open_attempt(fd_analysis *analysis, int side, int64_t attempt);
/* The lowest rank that has a partner, or NULL. */
fd_rank_trace *fd_first_paired(const fd_run_view *run_view);
/* The first step that any rank has from `step` on; INT64_MAX if there is none. */
int64_t fd_next_step(const fd_run_view *run_view, int64_t step);
/* Whether two steps ended alike, and have equal marks of each role that has a bit in `roles`. */
bool fd_summaries_agree(const fd_summary *a, const fd_summary *b, uint64_t roles);
/* Tests the checksums of a step on every rank, for a comparer that may not load it. */
void fd_verify_all_ranks(const fd_run_view *run_view, int64_t step);

typedef struct fd_magnitude {
    double squares;
    double elements;
} fd_magnitude;

/* The sizes of each kind of state: parameters, gradients, `exp_avg` and so on. */
typedef struct fd_scales {
    fd_map by_kind;
    FD_VECTOR(fd_magnitude) sums;
} fd_scales;

void fd_add_to_scale(fd_arena *arena, fd_scales *scales, const fd_site *mark, double norm,
                     double elements);
/* The norm of a typical tensor of the mark's kind with so many elements; NaN if none was added. */
double fd_typical_size(fd_arena *arena, fd_scales *scales, const fd_site *mark, double elements);

#endif
