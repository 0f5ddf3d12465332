/* Properties of how steps and ranks are sampled. */
#include <stdbool.h>

#include "report/view/sampler.h"
#include "support/check.h"

enum { TRIALS = 2000 };

static bool holds(const fd_numbers *numbers, int64_t number) {
    for (size_t i = 0; i < numbers->count; i++) {
        if (numbers->items[i] == number) {
            return true;
        }
    }
    return false;
}

static fd_numbers random_numbers(fd_arena *arena, uint64_t *seed, uint64_t most) {
    fd_numbers numbers = {0};
    for (uint64_t count = next_random(seed) % most; count > 0; count--) {
        FD_PUSH(arena, numbers, (int64_t)(next_random(seed) % 300) - 20);
    }
    return numbers;
}

static void a_sample_is_bounded_ordered_and_has_the_keys(void) {
    uint64_t seed = 1;
    for (int trial = 0; trial < TRIALS; trial++) {
        fd_arena arena = {0};
        fd_numbers all = random_numbers(&arena, &seed, 200);
        fd_sort_numbers(&all);
        const fd_numbers keys = random_numbers(&arena, &seed, 8);
        const size_t most = 1 + next_random(&seed) % 60;
        const fd_numbers sample =
            fd_sample_numbers(&arena, &all, &keys, most, next_random(&seed) % 60);
        CHECK(sample.count <= most && (all.count > most || sample.count == all.count));
        CHECK(sample.count > 0 || all.count == 0);
        for (size_t i = 0; i < sample.count; i++) {
            CHECK(holds(&all, sample.items[i]) && (!i || sample.items[i - 1] < sample.items[i]));
        }
        for (size_t i = 0; i < keys.count && i < most; i++) {
            CHECK(holds(&sample, keys.items[i]) == holds(&all, keys.items[i]));
        }
        fd_arena_free(&arena);
    }
}

static void a_long_run_keeps_its_ends_and_what_surrounds_the_origin(void) {
    fd_arena arena = {0};
    fd_numbers all = {0};
    for (int64_t step = 0; step < 100000; step++) {
        FD_PUSH(&arena, all, step);
    }
    const fd_numbers keys = {(int64_t[]){70000}, 1, 1};
    const fd_numbers sample = fd_sample_numbers(&arena, &all, &keys, 40, 12);
    CHECK(sample.count == 40 && holds(&sample, 0) && holds(&sample, 99999));
    for (int64_t step = 69998; step <= 70008; step++) {
        CHECK(holds(&sample, step));
    }
    fd_arena_free(&arena);
}

int main(void) {
    RUN(a_sample_is_bounded_ordered_and_has_the_keys);
    RUN(a_long_run_keeps_its_ends_and_what_surrounds_the_origin);
    return finish();
}
