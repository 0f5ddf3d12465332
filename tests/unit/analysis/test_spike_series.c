/* Random series of several shapes, with and without a planted spike. */
#include "analysis/spikes/series.h"
#include "support/check.h"

enum { STEPS = 1000, SEEDS = 20 };
enum shape { FALLING, SKEWED, SIGNED, PERIODIC, SHAPE_COUNT };

static double normal(uint64_t *seed) {
    double sum = -6;
    for (int i = 0; i < 12; i++) {
        sum += (double)(next_random(seed) >> 11) * 0x1p-53;
    }
    return sum;
}

static double healthy(enum shape shape, int step, uint64_t *seed) {
    const double trend = 1 + (4 * exp(-step / 50.0));
    switch (shape) {
    case FALLING:
        return trend * (1 + (0.02 * normal(seed)));
    case SKEWED:
        return trend * exp(0.5 * normal(seed));
    case SIGNED:
        return trend - 2 + (0.3 * normal(seed));
    default:
        return trend * (step % 7 ? 1 : 5) * (1 + (0.05 * normal(seed)));
    }
}

static void flags_a_planted_spike_and_nothing_else_at_any_scale(void) {
    for (uint64_t trial = 0; trial < (uint64_t)SEEDS * SHAPE_COUNT; trial++) {
        uint64_t seed = trial;
        const int planted = 150 + (int)(next_random(&seed) % 400);
        const double scale = pow(10, (double)(next_random(&seed) % 13) - 6);
        fd_series series = {0};
        for (int step = 0; step < STEPS; step++) {
            /* The first must not hide the second. */
            const bool is_planted = step == planted || step == planted + 30;
            const double value = is_planted ? 300 : healthy(trial % SHAPE_COUNT, step, &seed);
            CHECK(fd_series_add(&series, scale * value, FD_LEAST_LOSS_SPIKE).is_spike ==
                  is_planted);
        }
    }
}

static void a_rise_over_several_steps_is_a_spike(void) {
    uint64_t seed = 1;
    fd_series series = {0};
    bool was_flagged = false;
    for (int step = 0; step < 310; step++) {
        const double value = healthy(FALLING, step, &seed) * pow(1.1, fmax(0, step - 300));
        was_flagged |= fd_series_add(&series, value, FD_LEAST_LOSS_SPIKE).is_spike;
        CHECK(!was_flagged || step > 300);
    }
    CHECK(was_flagged);
}

static void a_loss_that_has_converged_may_jump(void) {
    fd_series series = {0};
    for (int step = 0; step < STEPS; step++) {
        const double value = step == 900 ? 1e-4 : fmax(pow(0.9, step), 1e-9);
        CHECK(!fd_series_add(&series, value, FD_LEAST_LOSS_SPIKE).is_spike);
    }
    CHECK(fd_series_add(&series, 0.5, FD_LEAST_LOSS_SPIKE).is_spike);
}

int main(void) {
    RUN(flags_a_planted_spike_and_nothing_else_at_any_scale);
    RUN(a_rise_over_several_steps_is_a_spike);
    RUN(a_loss_that_has_converged_may_jump);
    return finish();
}
