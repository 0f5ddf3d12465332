/* A race needs no second run and no bad luck: an access that overlaps a collective's buffer between
 * its launch and its wait, one of the two writing, is a race even if the values came out right. So
 * are two such accesses on different streams, with no wait between them. */
#ifndef FD_ANALYSIS_RACES_RACES_H
#define FD_ANALYSIS_RACES_RACES_H

#include "graph/graph.h"
#include "model/report.h"

typedef struct fd_race {
    fd_node *earlier; /* the launch, or the access on the other stream; NULL if there is no race */
    fd_node *later;
    fd_finding_type type; /* one of those whose cause is a race */
} fd_race;

typedef void fd_race_found(void *context, const fd_race *race, uint64_t accesses);

/* The race that an op is in, as its earlier or its later op. Between streams, that is the first
 * race which the same missing wait causes. */
fd_race fd_race_of(fd_arena *scratch, fd_node *node);

/* Calls `found` with the first race of each launch and each missing wait of a step, and with how
 * many ops race for that reason. */
void fd_find_races(fd_arena *scratch, fd_rank_trace *trace, int64_t step, fd_race_found *found,
                   void *context);

/* Equal for the races of one launch site or one missing wait, in every step, rank and run. */
uint64_t fd_race_key(const fd_race *race);
/* Fills the details, the related ops and the confidence of a finding of the race's type. */
void fd_add_race_details(fd_report *report, const fd_race *race, fd_finding *finding);

struct fd_analysis;

typedef struct fd_race_warning {
    uint64_t key; /* fd_race_key */
    const char *text;
} fd_race_warning;

/* The races that `diff` comes across. Those that turn out to be no origin become warnings. */
typedef struct fd_race_warnings {
    FD_VECTOR(fd_race_warning) all;
    fd_map searched_shapes;
    uint64_t searched_ops;
} fd_race_warnings;

/* Searches a step that the trace has, if that is worthwhile. Returns whether it went through ops.
 */
bool fd_collect_race_warnings(struct fd_analysis *analysis, fd_race_warnings *warnings,
                              fd_rank_trace *trace, int64_t step);

#endif
