/* Says whether the next number of a series, such as the loss, is a spike. */
#ifndef FD_ANALYSIS_SPIKES_SERIES_H
#define FD_ANALYSIS_SPIKES_SERIES_H

#include "model/thresholds.h"

/* How far a value was from the level before it. */
typedef struct fd_deviation {
    float difference;
    float log_ratio; /* NaN unless both are positive */
} fd_deviation;

/* All zeros is an empty series. */
typedef struct fd_series {
    double latest[FD_SPIKE_LEVEL_STEPS]; /* both arrays are rings */
    fd_deviation deviations[FD_SPIKE_NOISE_STEPS];
    size_t count;
    size_t deviation_count;
    size_t quiet_from; /* deviations are kept from this count on; those before follow a spike */
    double highest_level;
} fd_series;

typedef struct fd_reading {
    double level; /* what is usual */
    /* How far the value is above the level, in units of the series' own noise; NaN if the series is
     * too short. */
    double excess;
    bool is_spike;
} fd_reading;

/* Adds a finite value. A spike is at least `least_ratio` times the level. */
fd_reading fd_series_add(fd_series *series, double value, double least_ratio);

#endif
