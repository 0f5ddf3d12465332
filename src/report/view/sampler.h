/* What the parts of the view's collection share. It reads the runs through traces of its own, and
 * holds one step of one pair of ranks at a time. */
#ifndef FD_REPORT_VIEW_SAMPLER_H
#define FD_REPORT_VIEW_SAMPLER_H

#include <stdint.h>

#include "analysis/analysis.h"
#include "base/arena.h"
#include "base/hash.h"
#include "base/text.h"
#include "graph/relative_error.h"
#include "model/location.h"
#include "report/view/view.h"

typedef struct fd_sampler {
    fd_analysis *analysis;
    fd_report *report;
    fd_view *view;
    fd_arena arena;
    fd_arena scratch; /* emptied with the graphs */
    fd_run_view run_views[2];
    fd_map words; /* by hash; indices into `interned`, from 1 */
    fd_strings interned;
} fd_sampler;

/* A step of a rank, and of the rank that faces it on side 1, if one does. */
typedef struct fd_sample_point {
    int64_t step;
    int64_t ranks[2];
} fd_sample_point;

/* Drops the last stop's graphs, and gives this one's traces, paired. Either may be NULL. */
void fd_sampler_move(fd_sampler *sampler, fd_sample_point point, fd_rank_trace *traces[2]);
/* The report's one copy of a name, cut if it is very long. */
const char *fd_intern(fd_sampler *sampler, const char *text);

fd_step_metrics fd_measure_step(fd_sampler *sampler, fd_sample_point point, bool wants_losses);

/* What to keep of a step that has too many ops. Ops that a finding names are always kept. */
typedef enum fd_thinning {
    FD_KEEP_WINDOW, /* those around the origin */
    FD_KEEP_OUTLINE /* fewer of those, and the worst of each stretch of the others */
} fd_thinning;

/* Adds nothing if the step has no op. */
void fd_add_op_table(fd_sampler *sampler, fd_op_tables *op_tables, fd_sample_point point,
                     size_t most_rows, fd_thinning thinning);

void fd_add_listings(fd_sampler *sampler);

/* Choosing a few steps or ranks out of many. */

typedef FD_VECTOR(int64_t) fd_numbers;

/* Sorts, and drops repeats. */
void fd_sort_numbers(fd_numbers *numbers);

/* At most `most` of the sorted `all`, in order. The `keys` come first, as far as there is room;
 * then up to `nearby` around the first key; the rest are spread evenly from end to end. */
fd_numbers fd_sample_numbers(fd_arena *arena, const fd_numbers *all, const fd_numbers *keys,
                             size_t most, size_t nearby);

#endif
