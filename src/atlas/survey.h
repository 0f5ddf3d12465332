/* What the parts of the atlas's collection share. It reads the runs through tracks of its own, and
 * holds one step of one pair of ranks at a time. */
#ifndef FD_ATLAS_SURVEY_H
#define FD_ATLAS_SURVEY_H

#include "atlas/atlas.h"
#include "cause/study.h"

typedef struct fd_survey {
    fd_study *study;
    fd_report *report;
    fd_atlas *atlas;
    fd_arena arena;
    fd_arena scratch; /* emptied with the pages */
    fd_cohort cohorts[2];
    fd_map words; /* by hash; indices into `kept_words`, from 1 */
    fd_strings kept_words;
} fd_survey;

/* A step of a rank, and of the rank that faces it on side 1, if one does. */
typedef struct fd_stop {
    int64_t step;
    int64_t ranks[2];
} fd_stop;

/* Drops the last stop's pages, and gives this one's tracks, paired. Either may be NULL. */
void fd_survey_move(fd_survey *survey, fd_stop stop, fd_track *tracks[2]);
/* The report's one copy of a name, cut if it is very long. */
const char *fd_survey_word(fd_survey *survey, const char *text);

fd_reading fd_take_reading(fd_survey *survey, fd_stop stop, bool wants_losses);

/* What to keep of a step that has too many ops. Ops that a finding names are always kept. */
typedef enum fd_thinning {
    FD_KEEP_WINDOW, /* those around the origin */
    FD_KEEP_OUTLINE /* fewer of those, and the worst of each stretch of the others */
} fd_thinning;

/* Adds nothing if the step has no op. */
void fd_add_passage(fd_survey *survey, fd_passages *passages, fd_stop stop, size_t most_rows,
                    fd_thinning thinning);

void fd_add_listings(fd_survey *survey);

#endif
