/* A race needs no second run and no bad luck: an access that overlaps a collective's buffer between
 * its launch and its wait, one of the two writing, is a race even if the values came out right. */
#ifndef FD_CAUSE_RACES_H
#define FD_CAUSE_RACES_H

#include "align/track.h"
#include "cause/diagnosis.h"

typedef struct fd_race {
    fd_node *launch; /* NULL if there is no race */
    fd_node *access;
} fd_race;

/* The race that an op is in, as the launch or as the access. */
fd_race fd_race_of(fd_arena *scratch, fd_node *node);

/* Calls `found` with the first race of each launch of a step, and how many ops race with it. */
void fd_find_races(fd_arena *scratch, fd_track *track, int64_t step,
                   void (*found)(void *context, const fd_race *race, uint64_t accesses),
                   void *context);

/* Equal for the races of one launch site, in every step, rank and run. */
uint64_t fd_race_key(const fd_race *race);
/* Fills the summary, the next thing to try, the confidence and the three places. */
void fd_describe_race(fd_report *report, const fd_race *race, fd_finding *finding);

#endif
