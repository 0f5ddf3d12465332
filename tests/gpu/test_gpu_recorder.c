/* The recorder against a driver that finishes work late and out of order. */
#include <pthread.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "gpu/list.h"
#include "gpu_support.h"
#include "trace/writer.h"

enum { WIDTH = 40, THREADS = 3, OPS = 400 };

static uint64_t digest_of_fill(float value, int64_t count) {
    float values[WIDTH];
    for (int64_t i = 0; i < count; i++) {
        values[i] = value;
    }
    const fd_operand operand = floats(values, NULL, 0, &count);
    return digest_of(&operand);
}

static const fd_op *op_at(const fd_step *step, uint64_t serial) {
    return &step->ops[serial - step->ops[0].serial];
}

static void end_run(const scratch_run *run, fd_run *opened, fd_step *step) {
    fd_arena_free(&step->arena);
    fd_run_close(opened);
    remove_run(run);
}

static size_t steps_on_disk(const scratch_run *run) {
    fd_run opened = {0};
    CHECK(fd_run_open(run->folder, &opened, NULL) == FD_OK);
    const size_t count = opened.processes.count ? opened.processes.items[0]->steps.count : 0;
    fd_run_close(&opened);
    return count;
}

static void a_gpu_that_fails_its_test_stops_the_recording(void) {
    scratch_run run = start_gpu_run();
    float data[WIDTH];
    view tensor = whole(data, &(fd_storage){0}, WIDTH);
    tensor.device_index = 1;
    double_spoil(1);
    double_set_pace(DOUBLE_AT_ONCE);
    CHECK(fill(&run, 1, tensor, 1) == 0 && data[0] == 1);
    fd_error error;
    CHECK(fd_recorder_close(run.recorder, true, &error) != FD_OK);
    CHECK(strstr(error.message, "GPU 1") && strstr(error.message, "disagrees with the CPU's"));
    remove_run(&run);
}

static void nothing_waits_and_a_step_is_written_when_its_work_is_done(void) {
    scratch_run run = start_gpu_run();
    float data[WIDTH];
    const view x = whole(data, &(fd_storage){0}, WIDTH);
    double_set_pace(DOUBLE_HELD);
    fill(&run, 1, x, 1);
    const double_counts before = double_count();
    const uint64_t in_place = add(&run, 2, x, x, 2);
    CHECK(double_count().launches == before.launches + 2);
    float host_data[2] = {5, 6};
    view on_host = whole(host_data, &(fd_storage){0}, 2);
    on_host.device = FD_CPU;
    mark(&run, FD_LOSS, on_host);
    mark(&run, FD_PARAMETER, part(x, 1, 2, 1));
    fd_recorder_step(run.recorder);
    fill(&run, 3, x, 9);
    CHECK(steps_on_disk(&run) == 0);

    double_finish_all();
    while (steps_on_disk(&run) == 0) {
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    }
    fd_run opened = {0};
    const fd_process *process = reopen(&run, &opened);
    CHECK(double_count().waits == before.waits && process->steps.count == 2);
    fd_step step = load_step(process, 0);
    const fd_access *accesses = op_at(&step, in_place)->accesses;
    CHECK(accesses[0].evidence == FD_DIGEST && accesses[0].digest == digest_of_fill(1, WIDTH));
    CHECK(accesses[1].evidence == FD_STATISTICS && accesses[1].digest == digest_of_fill(3, WIDTH));
    const fd_op *last = &step.ops[step.op_count - 1];
    CHECK(last->accesses[0].evidence == FD_BYTES &&
          last->accesses[0].digest == digest_of_fill(3, 2));
    CHECK(last[-1].site->role == FD_LOSS && last[-1].microseconds <= last->microseconds);
    CHECK(op_at(&step, in_place)->site->stream == 1 && !process->steps.items[0].summary.unreadable);
    end_run(&run, &opened, &step);
}

typedef struct worker {
    scratch_run run;
    fd_stream stream;
    float data[WIDTH];
    uint64_t serials[OPS];
} worker;

static void *count_up(void *context) {
    worker *self = context;
    view x = whole(self->data, &(fd_storage){0}, WIDTH);
    x.device_index = self->stream.device_index;
    switch_to(self->stream);
    fill(&self->run, 1, x, 0);
    for (int i = 0; i < OPS; i++) {
        self->serials[i] = add(&self->run, 2, x, x, 1);
    }
    return NULL;
}

static void threads_streams_and_gpus_finish_in_any_order(void) {
    scratch_run run = start_gpu_run();
    static worker workers[THREADS];
    pthread_t threads[THREADS];
    double_set_pace(DOUBLE_AT_RANDOM);
    for (uint32_t i = 0; i < THREADS; i++) {
        workers[i] = (worker){.run = run, .stream = new_stream(i % 2)};
        workers[i].run.call = fd_call_new();
        CHECK(pthread_create(&threads[i], NULL, count_up, &workers[i]) == 0);
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
        fd_call_free(workers[i].run.call);
        double_finish(workers[i].stream.handle);
    }
    fd_run opened = {0};
    fd_step step = load_step(reopen(&run, &opened), 0);
    CHECK(step.op_count == THREADS * (OPS + 1));
    for (int i = 0; i < THREADS * OPS; i++) {
        const int turn = i % OPS;
        const fd_op *op = op_at(&step, workers[i / OPS].serials[turn]);
        CHECK(op->accesses[0].digest == digest_of_fill((float)turn, WIDTH));
        CHECK(op->accesses[1].digest == digest_of_fill((float)turn + 1, WIDTH));
    }
    end_run(&run, &opened, &step);
}

static uint64_t read_many(const scratch_run *run, view x, size_t count) {
    begin_at(run, (fd_place){0}, "foreach", 1);
    for (size_t i = 0; i < count; i++) {
        read_view(run, x);
    }
    fd_call_start(run->call);
    return fd_call_end(run->call, false);
}

static void a_full_ring_is_counted_and_recovers(void) {
    enum { LIST = FD_GPU_SLOTS / 3 + 1 };
    scratch_run run = start_gpu_run();
    float data[WIDTH];
    const view x = whole(data, &(fd_storage){0}, 1);
    double_set_pace(DOUBLE_HELD);
    fill(&run, 1, x, 7);
    const double_counts before = double_count();
    uint64_t serials[4];
    for (int i = 0; i < 3; i++) {
        serials[i] = read_many(&run, x, LIST);
    }
    fd_error why;
    CHECK(fd_recorder_lost(run.recorder, &why) == LIST && strstr(why.message, "ring"));
    CHECK(double_count().launches == before.launches + 2 && double_count().waits == before.waits);
    double_finish_all();
    serials[3] = read_many(&run, x, LIST);
    double_finish_all();

    fd_run opened = {0};
    const fd_process *process = reopen(&run, &opened);
    fd_step step = load_step(process, 0);
    for (int i = 0; i < 4; i++) {
        const fd_access *last = &op_at(&step, serials[i])->accesses[LIST - 1];
        CHECK(i == 2 ? last->evidence == FD_UNREADABLE : last->digest == digest_of_fill(7, 1));
    }
    CHECK(process->steps.items[0].summary.unreadable == LIST);
    CHECK(strtol(fd_fact_at(&process->facts, "record.lost", 0), NULL, 10) == LIST);
    end_run(&run, &opened, &step);
}

static void a_gpu_that_is_only_behind_loses_nothing(void) {
    scratch_run run = start_gpu_run();
    float data[WIDTH];
    const view x = whole(data, &(fd_storage){0}, 1);
    fill(&run, 1, x, 7);
    double_set_pace(DOUBLE_SLOW);
    for (int i = 0; i < 3; i++) {
        read_many(&run, x, FD_GPU_SLOTS / 3 + 1);
    }
    CHECK(fd_recorder_lost(run.recorder, NULL) == 0);
    double_finish_all();
    fd_run opened = {0};
    const fd_process *process = reopen(&run, &opened);
    fd_step step = load_step(process, 0);
    CHECK(process->steps.items[0].summary.unreadable == 0);
    end_run(&run, &opened, &step);
}

static void pinned_memory_is_read_by_few_thread_blocks(void) {
    enum { COUNT = 1 << 15 };
    static float data[2][COUNT];
    scratch_run run = start_gpu_run();
    const view x = whole(data[0], &(fd_storage){0}, COUNT);
    view pinned = whole(data[1], &(fd_storage){.is_pinned = true}, COUNT);
    pinned.device = FD_CPU;
    double_set_pace(DOUBLE_AT_ONCE);
    fill(&run, 1, x, 3);
    const uint64_t before = double_count().blocks;
    fill(&run, 1, x, 4);
    const uint64_t whole_grid = double_count().blocks - before;
    begin_at(&run, (fd_place){0}, "copy", 2);
    fd_call_stream(run.call, &current_streams[0]);
    const uint64_t copy = finish_addition(&run, x, pinned, 0);
    CHECK(whole_grid > 1 && double_count().blocks == before + 2 * whole_grid + 1);
    fd_run opened = {0};
    fd_step step = load_step(reopen(&run, &opened), 0);
    CHECK(op_at(&step, copy)->accesses[1].digest == op_at(&step, copy)->accesses[0].digest);
    end_run(&run, &opened, &step);
}

static void a_stalled_gpu_costs_bounded_memory(void) {
    scratch_run run = start_gpu_run();
    float data[WIDTH];
    const view x = whole(data, &(fd_storage){0}, WIDTH);
    double_set_pace(DOUBLE_HELD);
    const uint64_t stalled = fill(&run, 1, x, 7);
    fd_error why;
    for (int megabytes = 0; !fd_recorder_lost(run.recorder, &why); megabytes++) {
        CHECK(megabytes <= 64);
        begin_at(&run, (fd_place){0}, "arguments", 2);
        for (size_t i = 0; i < (1 << 20) / sizeof(fd_new_argument); i++) {
            fd_call_flag(run.call, 0, true);
        }
        fd_call_end(run.call, false);
        fd_recorder_step(run.recorder);
    }
    CHECK(strstr(why.message, "64 MB"));
    /* The kernel that was given up on still runs, and its slot is not another's meanwhile. */
    const uint64_t later = fill(&run, 3, x, 8);
    double_finish_all();
    fd_run opened = {0};
    const fd_process *process = reopen(&run, &opened);
    fd_step step = load_step(process, 0);
    CHECK(op_at(&step, stalled)->accesses[0].evidence == FD_UNREADABLE);
    fd_arena_free(&step.arena);
    step = load_step(process, fd_find_step_of(process, later)->number);
    CHECK(op_at(&step, later)->accesses[0].digest == digest_of_fill(8, WIDTH));
    end_run(&run, &opened, &step);
}

/* The double ends the test if a capture is launched into, or an event is queried in a way that
 * would spoil one. */
static void a_capture_is_left_alone(void) {
    scratch_run run = start_gpu_run();
    float data[WIDTH];
    const view x = whole(data, &(fd_storage){0}, WIDTH);
    const fd_stream capturing = new_stream(0);
    double_set_pace(DOUBLE_HELD);
    const uint64_t earlier = fill(&run, 1, x, 1);
    double_set_capturing(capturing.handle, true);
    switch_to(capturing);
    const uint64_t captured = read_many(&run, x, 1);
    fd_error why;
    CHECK(fd_recorder_lost(run.recorder, &why) == 1 && strstr(why.message, "capturing"));
    double_finish(NULL);
    fd_run opened = {0};
    fd_step step = load_step(reopen(&run, &opened), 0);
    double_set_capturing(capturing.handle, false);
    CHECK(op_at(&step, earlier)->accesses[0].digest == digest_of_fill(1, WIDTH));
    CHECK(op_at(&step, captured)->accesses[0].evidence == FD_UNREADABLE);
    end_run(&run, &opened, &step);
}

static void a_queued_copy_to_the_host_is_read_when_it_is_there(void) {
    scratch_run run = start_gpu_run();
    float data[2][WIDTH] = {0};
    const view x = whole(data[0], &(fd_storage){0}, WIDTH);
    view pinned = whole(data[1], &(fd_storage){.is_pinned = true}, WIDTH);
    pinned.device = FD_CPU;
    double_set_pace(DOUBLE_HELD);
    fill(&run, 1, x, 4);
    begin_at(&run, (fd_place){0}, "copy", 2);
    fd_call_stream(run.call, &current_streams[0]);
    const uint64_t copy = finish_addition(&run, x, pinned, 0);
    CHECK(data[1][0] == 0);
    double_finish_all();
    fd_run opened = {0};
    fd_step step = load_step(reopen(&run, &opened), 0);
    CHECK(op_at(&step, copy)->accesses[1].digest == digest_of_fill(4, WIDTH));
    end_run(&run, &opened, &step);
}

static void a_collective_is_read_at_its_wait_and_a_mark_skips_what_is_being_written(void) {
    scratch_run run = start_gpu_run();
    float data[WIDTH];
    const view x = whole(data, &(fd_storage){0}, WIDTH);
    double_set_pace(DOUBLE_HELD);
    fill(&run, 1, x, 1);
    begin_at(&run, (fd_place){.kind = FD_LAUNCH}, "allreduce", 2);
    fd_call_launch(run.call,
                   &(fd_launch){FD_ELEMENTWISE, .group_size = 1, .peer = -1, .visible_wait = true});
    const uint64_t launch = finish_addition(&run, x, x, 1);
    fd_recorder_wait(run.recorder, launch, NULL);
    switch_to(new_stream(0));
    mark(&run, FD_GRADIENT, x);
    fd_recorder_wait(run.recorder, launch, NULL);
    mark(&run, FD_PARAMETER, x);
    double_finish_all();
    fd_run opened = {0};
    fd_step step = load_step(reopen(&run, &opened), 0);
    CHECK(step.op_count == 4 && step.ops[3].site->role == FD_PARAMETER);
    CHECK(op_at(&step, launch)->accesses[0].digest == digest_of_fill(1, WIDTH));
    CHECK(op_at(&step, launch + 1)->accesses[0].digest == digest_of_fill(2, WIDTH));
    end_run(&run, &opened, &step);
}

/* to = from + 1, with one launch for both. */
static uint64_t add_trusted(const scratch_run *run, view from, view to) {
    begin_at(run, (fd_place){0}, "add", 2);
    fd_call_trust(run->call);
    read_view(run, from);
    const addition op = {from, to, 1};
    double_queue(current_stream(0), run_addition, &op, sizeof op);
    write_view(run, to);
    return fd_call_end(run->call, false);
}

static void a_fingerprint_is_reused_before_it_has_come(void) {
    enum { CHAIN = 300 };
    static float data[CHAIN + 1][WIDTH];
    static fd_storage storages[CHAIN + 1];
    scratch_run run = start_gpu_run();
    double_set_pace(DOUBLE_HELD);
    fill(&run, 1, whole(data[0], storages, WIDTH), 0);
    const double_counts before = double_count();
    for (int i = 1; i <= CHAIN; i++) {
        const view result = whole(data[i], &storages[i], WIDTH);
        add_trusted(&run, whole(data[i - 1], &storages[i - 1], WIDTH), result);
        mark(&run, FD_MODULE_OUTPUT, result);
    }
    CHECK(double_count().launches == before.launches + CHAIN &&
          double_count().events == before.events);
    double_finish_all();
    fd_run opened = {0};
    fd_step step = load_step(reopen(&run, &opened), 0);
    for (size_t i = 1; i <= CHAIN; i++) {
        const fd_access *read = step.ops[2 * i - 1].accesses;
        const fd_access *marked = step.ops[2 * i].accesses;
        CHECK(read->is_reused == (i > 1) && read->digest == digest_of_fill((float)i - 1, WIDTH));
        CHECK(marked->is_reused && marked->digest == digest_of_fill((float)i, WIDTH));
        CHECK(read->evidence == FD_DIGEST && fd_statistics_of(marked)->max_abs == (float)i);
    }
    end_run(&run, &opened, &step);
}

static void marks_of_state_need_no_launch_however_far_the_gpu_is_behind(void) {
    enum { PARAMETERS = 200, STEPS = 3 };
    static float data[PARAMETERS][WIDTH];
    static fd_storage storages[PARAMETERS];
    scratch_run run = start_gpu_run();
    double_set_pace(DOUBLE_HELD);
    for (int i = 0; i < PARAMETERS; i++) {
        fill(&run, 1, whole(data[i], &storages[i], WIDTH), (float)i);
    }
    const uint64_t before = double_count().launches;
    for (int step = 0; step < STEPS; step++) {
        fd_recorder_step(run.recorder);
        fd_recorder_begin_update(run.recorder);
        for (int i = 0; i < PARAMETERS; i++) {
            const view parameter = whole(data[i], &storages[i], WIDTH);
            add_trusted(&run, parameter, parameter);
        }
        begin_at(&run, (fd_place){.kind = FD_MARK, .role = FD_PARAMETER}, "", 3);
        fd_call_trust(run.call);
        for (int i = 0; i < PARAMETERS; i++) {
            const view parameter = whole(data[i], &storages[i], WIDTH);
            const fd_operand operand = operand_of(&parameter, 0);
            fd_call_mark(run.call, 0, 0, 0, &operand);
        }
        fd_call_end(run.call, false);
    }
    CHECK(double_count().launches == before + (uint64_t)STEPS * PARAMETERS);
    double_finish_all();
    fd_run opened = {0};
    fd_step step = load_step(reopen(&run, &opened), 2);
    for (int i = 0; i < PARAMETERS; i++) {
        const fd_access *marked = step.ops[PARAMETERS + i].accesses;
        CHECK(marked->is_reused && marked->digest == digest_of_fill((float)i + 2, WIDTH));
    }
    end_run(&run, &opened, &step);
}

static void nothing_is_reused_across_streams_or_while_another_is_writing(void) {
    enum { ALONE, READ_ELSEWHERE, OTHER_IS_WRITING, OTHER_WAS_AWAITED, DROPPED, CASES };
    for (int kind = 0; kind < CASES; kind++) {
        scratch_run run = start_gpu_run();
        float data[4][WIDTH];
        fd_storage storages[4] = {0};
        view x[4];
        for (int i = 0; i < 4; i++) {
            x[i] = whole(data[i], &storages[i], WIDTH);
        }
        const fd_stream side = new_stream(0);
        double_set_pace(DOUBLE_AT_ONCE);
        if (kind == OTHER_IS_WRITING || kind == OTHER_WAS_AWAITED) {
            switch_to(side);
            fill(&run, 1, x[3], 0);
            switch_to((fd_stream){0, NULL});
        }
        if (kind == OTHER_WAS_AWAITED) {
            fd_recorder_synchronize(run.recorder, &side);
        }
        fill(&run, 1, x[0], 0);
        add_trusted(&run, x[0], x[1]);
        if (kind == READ_ELSEWHERE) {
            switch_to(side);
        }
        const view half = part(x[1], 0, WIDTH / 2, 1);
        if (kind == DROPPED) {
            begin_at(&run, (fd_place){0}, "dropped", 3);
            fd_call_trust(run.call);
            read_view(&run, half);
        }
        const view input = kind == DROPPED ? half : x[1];
        const uint64_t last = add_trusted(&run, input, part(x[2], 0, input.count, 1));
        fd_run opened = {0};
        fd_step step = load_step(reopen(&run, &opened), 0);
        const fd_access *read = op_at(&step, last)->accesses;
        CHECK(read->is_reused == (kind == ALONE || kind == OTHER_WAS_AWAITED));
        CHECK(read->digest == digest_of_fill(1, input.count));
        end_run(&run, &opened, &step);
    }
}

static void many_marks_take_one_launch(void) {
    scratch_run run = start_gpu_run();
    float data[WIDTH];
    const view x = whole(data, &(fd_storage){0}, WIDTH);
    double_set_pace(DOUBLE_HELD);
    fill(&run, 1, x, 3);
    const uint64_t before = double_count().launches;
    const char *const names[] = {"first", "second", "third"};
    begin_at(&run, (fd_place){.kind = FD_MARK, .role = FD_PARAMETER}, "", 2);
    for (int i = 0; i < 3; i++) {
        const view marked = part(x, 0, 10 + i, 1);
        const fd_operand operand = operand_of(&marked, 0);
        fd_call_mark(run.call, fd_recorder_string(run.recorder, names[i]), 0, 0, &operand);
    }
    CHECK(fd_call_end(run.call, false) == 4 && double_count().launches == before + 1);
    CHECK(fill(&run, 3, x, 4) == 5);
    double_finish_all();
    fd_run opened = {0};
    fd_step step = load_step(reopen(&run, &opened), 0);
    for (int i = 0; i < 3; i++) {
        const fd_op *op = &step.ops[1 + i];
        CHECK(!strcmp(op->site->name, names[i]) && op->access_count == 1);
        CHECK(op->accesses[0].digest == digest_of_fill(3, 10 + i));
    }
    end_run(&run, &opened, &step);
}

/* No GPU is of use after this. */
static void a_crash_of_the_gpu_keeps_the_ops(void) {
    scratch_run run = start_gpu_run();
    float data[WIDTH];
    const view x = whole(data, &(fd_storage){0}, WIDTH);
    double_set_pace(DOUBLE_HELD);
    fill(&run, 1, x, 1);
    double_crash();
    fill(&run, 2, x, 2);
    fd_run opened = {0};
    const fd_process *process = reopen(&run, &opened);
    fd_step step = load_step(process, 0);
    CHECK(step.op_count == 2 && process->steps.items[0].summary.unreadable == 2);
    CHECK(strstr(fd_fact_at(&process->facts, "record.lost_because", 0), "illegal memory access"));
    end_run(&run, &opened, &step);
}

/* A GPU starts once in a process, so this one has a process of its own. */
static void in_a_child(void (*test)(void)) {
    fflush(stdout);
    const pid_t child = fork();
    if (!child) {
        test();
        exit(0);
    }
    int status = 0;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

int main(void) {
    double_install();
    in_a_child(a_gpu_that_fails_its_test_stops_the_recording);
    RUN(nothing_waits_and_a_step_is_written_when_its_work_is_done);
    RUN(threads_streams_and_gpus_finish_in_any_order);
    RUN(a_full_ring_is_counted_and_recovers);
    RUN(a_gpu_that_is_only_behind_loses_nothing);
    RUN(pinned_memory_is_read_by_few_thread_blocks);
    RUN(a_stalled_gpu_costs_bounded_memory);
    RUN(a_capture_is_left_alone);
    RUN(a_queued_copy_to_the_host_is_read_when_it_is_there);
    RUN(a_collective_is_read_at_its_wait_and_a_mark_skips_what_is_being_written);
    RUN(a_fingerprint_is_reused_before_it_has_come);
    RUN(marks_of_state_need_no_launch_however_far_the_gpu_is_behind);
    RUN(nothing_is_reused_across_streams_or_while_another_is_writing);
    RUN(many_marks_take_one_launch);
    RUN(a_crash_of_the_gpu_keeps_the_ops);
    return finish();
}
