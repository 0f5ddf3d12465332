/* Where one rank's two lanes part, once they are paired. */
#ifndef FD_IMPORT_TIMELINE_ORIGINS_H
#define FD_IMPORT_TIMELINE_ORIGINS_H

#include "import/timeline_model.h"

typedef struct fd_lane_origin {
    fd_finding finding;
    fd_observation seen;
    const fd_timed_op *op; /* in run A */
    bool is_first;         /* on its rank */
} fd_lane_origin;

typedef FD_VECTOR(fd_lane_origin) fd_lane_origins;

/* Each op here is the first of its kind, or NULL. */
typedef struct fd_lane_survey {
    const fd_timeline *timeline;
    fd_lane *lanes[2];
    uint64_t paired;
    uint64_t differing;
    const fd_timed_op *first_difference; /* in run A, as the next two are */
    const fd_timed_op *first_moved;
    const fd_timed_op *first_other_scalars;
    uint64_t unpaired[2];
    const fd_timed_op *first_unpaired[2];
    uint64_t unchecked[2]; /* unpaired, with no pair after them that could show their effect */
} fd_lane_survey;

fd_lane_survey fd_survey_lanes(const fd_timeline *timeline, fd_lane *const lanes[2]);
/* Appends the first difference, and the later ones that it cannot explain. */
void fd_find_lane_origins(fd_report *report, const fd_lane_survey *survey,
                          fd_lane_origins *origins);

static inline const fd_timed_op *fd_partner_in_b(const fd_lane_survey *survey,
                                                 const fd_timed_op *op) {
    return op->partner == FD_NO_PARTNER ? NULL : &survey->lanes[1]->ops.items[op->partner];
}

#endif
