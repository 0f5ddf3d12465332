/* Races between streams. races.c offers them together with those of collectives. */
#ifndef FD_ANALYSIS_RACES_STREAM_RACES_H
#define FD_ANALYSIS_RACES_STREAM_RACES_H

#include "analysis/races/races.h"
#include "model/details.h"

/* As fd_find_races, with the first race of each missing wait. Mark the races of collectives first.
 */
void fd_find_stream_races(fd_rank_trace *trace, int64_t step, fd_race_found *found, void *context);

/* The race of an op that fd_find_stream_races has marked. An op whose step is gone is NULL. */
fd_race fd_stream_race_of(fd_arena *scratch, const fd_node *node);
fd_race_details fd_stream_race_details(fd_arena *arena, const fd_race *race);

#endif
