/* A series' level is the median of its latest values, and its noise the furthest that it has risen
 * above its level before. A spike rises several times as far as that.
 *
 * Rises are measured as logarithms of ratios, which makes one rule fit light and heavy tails. A
 * loss that has stayed within 1.1 times its level spikes at 1.1^3 = 1.33 times; one that has been
 * twice its level, at 8 times. They are also measured as differences, against a stricter bound.
 * That serves a series that is not positive, and one so noisy that no ratio would ever be enough.
 */
#include "analysis/spikes/series.h"

#include <stdlib.h>
#include <string.h>

static int by_value(const void *a, const void *b) {
    const double x = *(const double *)a;
    const double y = *(const double *)b;
    return (x > y) - (x < y);
}

static double level_of(const fd_series *series) {
    double sorted[FD_SPIKE_LEVEL_STEPS];
    const size_t count = series->count < FD_COUNT(sorted) ? series->count : FD_COUNT(sorted);
    memcpy(sorted, series->latest, sizeof sorted);
    qsort(sorted, count, sizeof *sorted, by_value);
    return count ? sorted[count / 2] : NAN;
}

static bool is_short(const fd_series *series) {
    return series->deviation_count < FD_SPIKE_NOISE_STEPS / 2;
}

/* The latest deviations are left out, or a rise over several steps would be its own noise. In a
 * short series falls count too, since they show how wide it is before a large rise has come. They
 * are taken from the mean, as a young loss falls in every step. */
static fd_deviation noise_of(const fd_series *series) {
    const size_t count = series->deviation_count;
    float difference = 0;
    float low = INFINITY;
    float high = -INFINITY;
    float sum = 0;
    size_t age = FD_SPIKE_RISE_STEPS;
    for (; age < count && age < FD_SPIKE_NOISE_STEPS; age++) {
        const fd_deviation *past = &series->deviations[(count - 1 - age) % FD_SPIKE_NOISE_STEPS];
        difference = fmaxf(difference, fabsf(past->difference));
        low = fminf(low, past->log_ratio);
        high = fmaxf(high, past->log_ratio);
        sum += past->log_ratio;
    }
    const float mean = sum / (float)(age - FD_SPIKE_RISE_STEPS);
    const float log_ratio = is_short(series) ? fmaxf(high - fminf(mean, 0), mean - low) : high;
    return (fd_deviation){difference, isnan(mean) ? NAN : fmaxf(log_ratio, FD_SPIKE_LEAST_NOISE)};
}

static void judge(const fd_series *series, fd_deviation deviation, double least_ratio,
                  fd_reading *reading) {
    const fd_deviation noise = noise_of(series);
    const double by_ratio = deviation.log_ratio / noise.log_ratio;
    const double by_difference = noise.difference > 0 ? deviation.difference / noise.difference : 0;
    const double bound = is_short(series) ? FD_EARLY_SPIKE_EXCESS : FD_SPIKE_EXCESS;
    reading->excess = isnan(by_ratio) ? by_difference : by_ratio;
    reading->is_spike = (by_ratio > bound || by_difference > FD_SPIKE_EXCESS_BY_DIFFERENCE) &&
                        deviation.difference > (least_ratio - 1) * fabs(reading->level) &&
                        deviation.difference > FD_SPIKE_LEAST_SHARE * series->highest_level;
}

fd_reading fd_series_add(fd_series *series, double value, double least_ratio) {
    fd_reading reading = {.level = level_of(series), .excess = NAN};
    const fd_deviation deviation = {
        (float)(value - reading.level),
        value > 0 && reading.level > 0 ? (float)log(value / reading.level) : NAN};
    if (series->count >= FD_SPIKE_FEWEST_STEPS) {
        judge(series, deviation, least_ratio, &reading);
    }
    if (reading.is_spike) {
        series->quiet_from = series->count + FD_SPIKE_LEVEL_STEPS;
    }
    if (series->count && series->count >= series->quiet_from) {
        series->deviations[series->deviation_count++ % FD_SPIKE_NOISE_STEPS] = deviation;
        series->highest_level = fmax(series->highest_level, fabs(reading.level));
    }
    series->latest[series->count++ % FD_SPIKE_LEVEL_STEPS] = value;
    return reading;
}
