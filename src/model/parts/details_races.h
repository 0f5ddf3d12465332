/* What the findings of races and of NaNs say, beyond where they are. */
#ifndef FD_MODEL_PARTS_DETAILS_RACES_H
#define FD_MODEL_PARTS_DETAILS_RACES_H

#include "model/finding.h"

typedef struct fd_racing_op {
    bool only_reads;
    uint32_t stream;         /* 0 for the host */
    const char *stream_name; /* "stream 2 (high priority)" */
} fd_racing_op;

typedef struct fd_race_details {
    fd_racing_op earlier; /* not set for a collective */
    fd_racing_op later;
    bool has_wait;         /* the collective is waited for, too late */
    bool has_reverse_wait; /* the earlier stream has waited for the later one */
} fd_race_details;

typedef struct fd_nan_details {
    bool is_nan; /* else Inf */
} fd_nan_details;

#endif
