/* Tasks that take turns. */
#include <stdatomic.h>

#include "base/workers.h"
#include "support/check.h"

enum { TASKS = 200, THREADS = 4 };

typedef struct record {
    size_t stops_at;
    size_t fails_to_prepare;
    size_t fails_to_take;
    pthread_t preparers[TASKS];
    size_t taken;
    atomic_size_t faults;
} record;

static void prepare(void *context, size_t index) {
    record *log = context;
    if (index == log->fails_to_prepare) {
        fd_throw_oom();
    }
    log->preparers[index] = pthread_self();
}

static bool take(void *context, size_t index) {
    record *log = context;
    if (index == log->fails_to_take) {
        fd_throw_oom();
    }
    log->faults += log->taken++ != index || !pthread_equal(log->preparers[index], pthread_self());
    return index != log->stops_at;
}

static fd_status run_turns(void *context, fd_error *error) {
    (void)error;
    fd_share_in_turns(TASKS, THREADS, prepare, take, context);
    return FD_OK;
}

static void turns_come_in_order_on_the_thread_that_prepared_them(void) {
    record log = {.stops_at = TASKS, .fails_to_prepare = TASKS, .fails_to_take = TASKS};
    CHECK(fd_catch_oom(run_turns, &log, NULL) == FD_OK && log.taken == TASKS && !log.faults);
}

static void none_comes_after_one_that_stops_or_fails(void) {
    for (size_t last = 0; last < TASKS; last += 33) {
        record log = {.stops_at = last, .fails_to_prepare = TASKS, .fails_to_take = TASKS};
        CHECK(fd_catch_oom(run_turns, &log, NULL) == FD_OK && log.taken == last + 1 && !log.faults);
        log = (record){.stops_at = TASKS, .fails_to_prepare = last, .fails_to_take = TASKS};
        CHECK(fd_catch_oom(run_turns, &log, NULL) == FD_NO_MEMORY && log.taken <= last &&
              !log.faults);
        log = (record){.stops_at = TASKS, .fails_to_prepare = TASKS, .fails_to_take = last};
        CHECK(fd_catch_oom(run_turns, &log, NULL) == FD_NO_MEMORY && log.taken == last &&
              !log.faults);
    }
}

int main(void) {
    RUN(turns_come_in_order_on_the_thread_that_prepared_them);
    RUN(none_comes_after_one_that_stops_or_fails);
    return finish();
}
