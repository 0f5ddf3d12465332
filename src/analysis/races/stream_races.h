/* Races between streams. races.c offers them together with those of collectives. */
#ifndef FD_ANALYSIS_RACES_STREAM_RACES_H
#define FD_ANALYSIS_RACES_STREAM_RACES_H

#include "analysis/races/races.h"

/* As fd_find_races, with the first race of each missing wait. Mark the races of collectives first.
 */
void fd_find_stream_races(fd_rank_trace *trace, int64_t step, fd_race_found *found, void *context);

/* stream_race_words.c */
void fd_describe_stream_race(fd_report *report, const fd_race *race, fd_finding *finding);

#endif
