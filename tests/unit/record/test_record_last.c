/* The flight recorder. test_record_faults.c kills it at every call. */
#include <unistd.h>

#include "support/training_support.h"
#include "trace/segments.h"

static scratch_run start_flight(uint64_t kept, int steps) {
    const scratch_run run = start_run(NULL);
    fd_recorder_keep_last(run.recorder, kept);
    for (int step = 0; step < steps; step++) {
        train_step(&run, step);
    }
    return run;
}

static void it_keeps_the_last_steps_and_every_summary(void) {
    enum { STEPS = 90 };
    const scratch_run full = start_flight(0, STEPS);
    fd_run whole = {0};
    const fd_process *model = reopen(&full, &whole);
    const size_t choices[] = {1, 2, 16, 17, 50, STEPS, SIZE_MAX};
    for (size_t i = 0; i < FD_COUNT(choices); i++) {
        const scratch_run run = start_flight(choices[i], STEPS);
        fd_run opened = {0};
        const fd_process *process = reopen(&run, &opened);
        CHECK(process->steps.count == STEPS && find_files(&run, FD_SEGMENT_PREFIX, NULL) <= 17);
        size_t kept = 0;
        for (int step = 0; step < STEPS; step++) {
            const fd_step_entry *entry = &process->steps.items[step];
            CHECK(!memcmp(&entry->summary, &model->steps.items[step].summary, sizeof(fd_summary)));
            CHECK(entry->first_serial == model->steps.items[step].first_serial);
            if (entry->is_dropped) {
                fd_step nothing = {0};
                CHECK(!kept && fd_step_load(process, entry, &nothing, NULL) == FD_MISSING);
                fd_arena_free(&nothing.arena);
            } else {
                check_step(process, step);
                kept++;
            }
        }
        const size_t asked = choices[i] < STEPS ? choices[i] : STEPS;
        CHECK(kept >= asked && kept <= asked + (asked - 1) / 16);
        fd_run_close(&opened);
        remove_run(&run);
    }
    fd_run_close(&whole);
    remove_run(&full);
}

static void a_step_may_have_many_chunks(void) {
    enum { OPS = 16000 };
    const scratch_run run = start_flight(1, 2);
    const float values[WEIGHTS] = {1};
    const fd_operand operand = floats(values, NULL, 0, &weight_count);
    for (int i = 0; i < OPS; i++) {
        begin_op(&run, FD_COMPUTE, "long");
        fd_call_write(run.call, &operand);
        fd_call_end(run.call, false);
    }
    fd_run opened = {0};
    CHECK(fd_run_open(run.folder, &opened, NULL) == FD_OK);
    const fd_step_entry *cut = fd_find_step(opened.processes.items[0], 2);
    CHECK(cut && cut->summary.ending == FD_CUT && cut->op_count < OPS);
    check_step(opened.processes.items[0], 1);
    fd_run_close(&opened);
    train_step(&run, 2);
    const fd_process *process = reopen(&run, &opened);
    CHECK(fd_find_step(process, 1)->is_dropped && fd_find_step(process, 2)->op_count == OPS + 2);
    check_step(process, 2);
    fd_run_close(&opened);
    remove_run(&run);
}

static void a_step_that_is_dropped_while_we_read_is_no_damage(void) {
    const scratch_run run = start_flight(2, 4);
    fd_run opened = {0};
    CHECK(fd_run_open(run.folder, &opened, NULL) == FD_OK && !opened.problems.count);
    const fd_process *process = opened.processes.items[0];
    const fd_step_entry *entry = fd_find_step(process, 2);
    CHECK(!fd_is_dropped_now(process, entry));
    train_step(&run, 4);
    fd_step step = {0};
    CHECK(fd_step_load(process, entry, &step, NULL) == FD_MISSING);
    CHECK(fd_is_dropped_now(process, entry));
    check_step(process, 3);
    fd_arena_free(&step.arena);
    fd_run_close(&opened);
    fd_recorder_discard(run.recorder);
    CHECK(find_files(&run, "", NULL) == find_files(&run, FD_LAUNCH_PREFIX, NULL));
    remove_run(&run);
}

static void a_segment_that_is_cut_or_lost_is_damage(void) {
    const scratch_run run = start_flight(2, 4);
    CHECK(fd_recorder_close(run.recorder, true, NULL) == FD_OK);
    char path[PATH_MAX];
    CHECK(find_files(&run, FD_SEGMENT_PREFIX, path) == 2);
    for (int is_lost = 0; is_lost < 2; is_lost++) {
        CHECK((is_lost ? unlink(path) : truncate(path, 100)) == 0);
        fd_run opened = {0};
        CHECK(fd_run_open(run.folder, &opened, NULL) == FD_OK && opened.problems.count == 1);
        const fd_process *process = opened.processes.items[0];
        CHECK(strstr(opened.problems.items[0], path));
        CHECK(!fd_is_dropped_now(process, fd_find_step(process, 3)));
        check_step(process, 2);
        fd_run_close(&opened);
    }
    remove_run(&run);
}

static void it_cannot_start_after_the_first_op(void) {
    const scratch_run run = start_flight(0, 1);
    fd_recorder_keep_last(run.recorder, 1);
    CHECK(fd_recorder_close(run.recorder, true, NULL) == FD_INVALID);
    remove_run(&run);
}

int main(void) {
    RUN(it_keeps_the_last_steps_and_every_summary);
    RUN(a_step_may_have_many_chunks);
    RUN(a_step_that_is_dropped_while_we_read_is_no_damage);
    RUN(a_segment_that_is_cut_or_lost_is_damage);
    RUN(it_cannot_start_after_the_first_op);
    return finish();
}
