/* A race needs no second run and no bad luck: an access that overlaps a collective's buffer between
 * its launch and its wait, one of the two writing, is a race even if the values came out right. So
 * are two such accesses on different streams, with no wait between them. */
#ifndef FD_ANALYSIS_RACES_RACES_H
#define FD_ANALYSIS_RACES_RACES_H

#include "graph/graph.h"
#include "model/report.h"

typedef enum fd_race_kind { FD_WITH_COLLECTIVE, FD_BETWEEN_STREAMS, FD_AFTER_FREE } fd_race_kind;

typedef struct fd_race {
    fd_node *launch; /* or the earlier access, on another stream; NULL if there is no race */
    fd_node *access;
    fd_race_kind kind;
} fd_race;

typedef void fd_race_found(void *context, const fd_race *race, uint64_t accesses);

/* The race that an op is in, on either side. Between streams, the first of its missing wait. */
fd_race fd_race_of(fd_arena *scratch, fd_node *node);

/* Calls `found` with the first race of each launch and each missing wait of a step, and with how
 * many ops race for that reason. */
void fd_find_races(fd_arena *scratch, fd_rank_trace *trace, int64_t step, fd_race_found *found,
                   void *context);

/* Equal for the races of one launch site or one missing wait, in every step, rank and run. */
uint64_t fd_race_key(const fd_race *race);
/* "train.py:48 uses a buffer of the collective launched at train.py:40" */
const char *fd_race_text(fd_report *report, const fd_race *race);
/* Fills the summary, the next thing to try, the confidence and the three places. */
void fd_describe_race(fd_report *report, const fd_race *race, fd_finding *finding);

#endif
