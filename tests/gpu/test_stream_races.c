/* Races between streams, in traces that are written through the C API. */
#include "gpu_support.h"
#include "model/report.h"
#include "support/wording_support.h"

enum { WIDTH = 64, STEPS = 3 };

static const fd_stream compute;
static fd_stream side;
static float memory[8][WIDTH];
static fd_storage storages[64];
static size_t storage_count;

static scratch_run start(void) {
    memset(memory, 0, sizeof memory);
    memset(storages, 0, sizeof storages);
    storage_count = 0;
    double_set_pace(DOUBLE_AT_ONCE);
    return start_gpu_run();
}

/* On the current stream. What had that block before is thereby freed. */
static view allocate(const scratch_run *run, int block) {
    fd_recorder_allocation(run->recorder, &current_streams[0], memory[block]);
    return whole(memory[block], &storages[storage_count++], WIDTH);
}

static void wait_stream(const scratch_run *run, const fd_stream *waiter, const fd_stream *other) {
    fd_recorder_event(run->recorder, other, &side);
    fd_recorder_wait_event(run->recorder, waiter, &side);
}

static void record_stream(const scratch_run *run, view tensor, const fd_stream *stream) {
    begin_at(run, (fd_place){.kind = FD_VIEW, .traits = FD_HOLDS}, "record_stream", 0);
    fd_call_stream(run->call, stream);
    read_view(run, tensor);
    fd_call_end(run->call, false);
}

static uint64_t all_reduce(const scratch_run *run, int line, view buffer) {
    begin_at(run, (fd_place){.kind = FD_LAUNCH}, "allreduce", line);
    fd_call_launch(run->call,
                   &(fd_launch){FD_ELEMENTWISE, .group_size = 1, .peer = -1, .visible_wait = true});
    return finish_addition(run, buffer, buffer, 1);
}

static void close_run(const scratch_run *run) {
    double_finish_all();
    CHECK(fd_recorder_close(run->recorder, true, NULL) == FD_OK);
}

static fd_report *races_in(const scratch_run *run) {
    fd_report *report = NULL;
    close_run(run);
    CHECK(fd_races(run->folder, NULL, &report, NULL) == FD_OK);
    remove_run(run);
    return report;
}

static void check_clean(const scratch_run *run) {
    fd_report *report = races_in(run);
    CHECK(report->verdict == FD_IDENTICAL);
    fd_report_free(report);
}

static void check_finding(const fd_report *report, uint32_t earlier, uint32_t later,
                          const char *words) {
    CHECK(report->verdict == FD_DIVERGED && report->findings.count == 1);
    const fd_finding *finding = worded(report)->findings.items;
    CHECK(finding->cause == FD_CAUSE_RACE && strstr(finding->text.summary, words));
    CHECK(finding->related.items[0].location->user->line == earlier);
    CHECK(finding->related.items[1].location->user->line == later);
}

static void check_race(const scratch_run *run, uint32_t earlier, uint32_t later,
                       const char *words) {
    fd_report *report = races_in(run);
    check_finding(report, earlier, later, words);
    fd_report_free(report);
}

/* Gradients go into two buffers in turn, and each is reduced on another stream. If that stream
 * lags, it runs only at the end of each step. */
static scratch_run run_deepspeed(bool is_fixed, bool lags) {
    const scratch_run run = start();
    const view buffers[] = {allocate(&run, 0), allocate(&run, 1)};
    const view gradient = allocate(&run, 2);
    const view reduced = allocate(&run, 3);
    double_set_pace(lags ? DOUBLE_HELD : DOUBLE_AT_ONCE);
    for (int turn = 0; turn < 4 * STEPS; turn++) {
        const view buffer = part(buffers[turn % 2], 0, WIDTH / 4, 1);
        fill(&run, 10, gradient, (float)turn);
        add(&run, 11, part(gradient, 0, WIDTH / 4, 1), buffer, 0);
        wait_stream(&run, &side, &compute);
        if (is_fixed) {
            wait_stream(&run, &compute, &side);
        }
        switch_to(side);
        fd_recorder_wait(run.recorder, all_reduce(&run, 12, buffer), NULL);
        add(&run, 13, buffer, part(reduced, turn % 4 * WIDTH / 4, WIDTH / 4, 1), 0);
        switch_to(compute);
        if (turn % 4 == 3) {
            double_finish_all();
            fd_recorder_synchronize(run.recorder, NULL);
            mark(&run, FD_GRADIENT, reduced);
            double_finish_all();
            fd_recorder_step(run.recorder);
        }
    }
    return run;
}

static void deepspeed_waits_in_one_direction_only(void) {
    scratch_run run = run_deepspeed(false, false);
    fd_report *report = races_in(&run);
    check_finding(report, 12, 11,
                  "add on stream 1 (default, cuda:0) writes a buffer while allreduce on stream 2 "
                  "(side, cuda:0) may still be writing it.");
    const fd_finding *finding = worded(report)->findings.items;
    CHECK(finding->confidence == FD_HIGH && finding->repeats == 2 * STEPS - 1);
    CHECK(strstr(finding->notes.items[0].text, "Stream 2 has waited for stream 1"));
    CHECK(strstr(finding->text.next, "make stream 1 wait for stream 2"));
    fd_report_free(report);
    run = run_deepspeed(true, false);
    check_clean(&run);
}

static void diff_blames_the_race_or_warns_of_it(void) {
    for (int lags = 0; lags < 2; lags++) {
        const scratch_run good = run_deepspeed(true, false);
        close_run(&good);
        const scratch_run bad = run_deepspeed(false, lags);
        close_run(&bad);
        fd_report *report = NULL;
        CHECK(fd_diff(good.folder, bad.folder, NULL, &report, NULL) == FD_OK);
        if (lags) {
            check_finding(report, 12, 11, "writes a buffer while allreduce");
        } else {
            CHECK(report->verdict == FD_IDENTICAL && worded(report)->warnings.count == 1);
            CHECK(strstr(worded(report)->warnings.items[0], "job:11") &&
                  strstr(worded(report)->warnings.items[0], "job:12"));
        }
        fd_report_free(report);
        remove_run(&good);
        remove_run(&bad);
    }
}

static void views_race_only_where_they_share_bytes(void) {
    static const struct {
        int64_t views[2][3];
        bool race;
    } cases[] = {{{{0, 32, 1}, {32, 32, 1}}, false},
                 {{{0, 33, 1}, {32, 32, 1}}, true},
                 {{{0, 32, 2}, {1, 32, 2}}, false},
                 {{{0, 16, 2}, {3, 16, 3}}, true}};
    for (size_t i = 0; i < FD_COUNT(cases); i++) {
        const scratch_run run = start();
        const view bucket = allocate(&run, 0);
        for (int k = 0; k < 2; k++) {
            const int64_t *shape = cases[i].views[k];
            switch_to(k ? side : compute);
            fill(&run, k + 1, part(bucket, shape[0], shape[1], shape[2]), 1);
        }
        cases[i].race ? check_race(&run, 1, 2, "may still be writing") : check_clean(&run);
    }
}

static void one_missing_wait_is_one_finding_even_across_steps(void) {
    const scratch_run run = start();
    const view x = allocate(&run, 0);
    const view y = allocate(&run, 1);
    fill(&run, 1, x, 1);
    fill(&run, 2, y, 1);
    fd_recorder_step(run.recorder);
    switch_to(side);
    add(&run, 3, x, allocate(&run, 2), 1);
    add(&run, 4, y, allocate(&run, 3), 1);
    check_race(&run, 1, 3, "reads a buffer while fill");
}

static void every_kind_of_wait_orders(void) {
    const fd_stream third = new_stream(0);
    for (int kind = 0; kind < 8; kind++) {
        const scratch_run run = start();
        const view x = allocate(&run, 0);
        fd_recorder_event(run.recorder, &compute, &compute);
        fill(&run, 1, x, 1);
        if (kind == 0) {
            wait_stream(&run, &third, &compute);
            wait_stream(&run, &side, &third);
        } else if (kind == 1) {
            wait_stream(&run, NULL, &compute);
        } else if (kind <= 3) {
            fd_recorder_synchronize(run.recorder, kind == 2 ? &compute : NULL);
        } else if (kind == 4) {
            fd_recorder_wait_event(run.recorder, &side, "an event that was never reported");
        } else if (kind == 5) {
            fd_recorder_wait_event(run.recorder, &side, &compute); /* recorded too early */
        } else if (kind == 6) {
            wait_stream(&run, &side, &third); /* the wrong way round */
            wait_stream(&run, &third, &compute);
        } else {
            fd_recorder_synchronize(run.recorder, &(fd_stream){1, NULL}); /* another GPU's */
        }
        switch_to(side);
        add(&run, 2, x, allocate(&run, 1), 1);
        kind < 5 ? check_clean(&run) : check_race(&run, 1, 2, "reads a buffer");
    }
}

static void a_wait_inside_an_op_covers_that_op(void) {
    const scratch_run run = start();
    const view x = allocate(&run, 0);
    begin_at(&run, (fd_place){0}, "blocking copy", 1);
    fd_recorder_synchronize(run.recorder, &compute);
    write_view(&run, x);
    fd_call_end(run.call, false);
    switch_to(side);
    add(&run, 2, x, allocate(&run, 1), 1);
    switch_to(compute);
    add(&run, 3, x, allocate(&run, 2), 1);
    check_clean(&run);
}

static void a_collective_is_over_only_for_streams_that_wait(void) {
    for (int kind = 0; kind < 5; kind++) {
        const scratch_run run = start();
        const view x = allocate(&run, 0);
        const view y = allocate(&run, 1);
        fill(&run, 1, x, 1);
        fill(&run, 1, y, 1);
        const uint64_t launches[] = {all_reduce(&run, 2, x), all_reduce(&run, 2, y)};
        wait_stream(&run, &side, &compute);
        if (kind == 4) {
            fd_recorder_synchronize(run.recorder, NULL);
        } else if (kind) {
            fd_recorder_wait(run.recorder, launches[kind == 3], NULL);
        }
        switch_to(kind == 3 ? compute : side);
        if (kind == 2) {
            fd_recorder_wait(run.recorder, launches[0], NULL);
        }
        add(&run, 3, x, allocate(&run, 2), 1);
        kind < 2 ? check_race(&run, 2, 3, "allreduce") : check_clean(&run);
    }
}

static void freed_memory_needs_record_stream_or_a_wait(void) {
    for (int kind = 0; kind < 6; kind++) {
        const scratch_run run = start();
        const view x = allocate(&run, 0);
        fill(&run, 1, x, 1);
        if (kind == 2) {
            record_stream(&run, x, &side);
            fd_recorder_step(run.recorder);
            fill(&run, 1, x, 1);
            fd_recorder_step(run.recorder);
        }
        wait_stream(&run, &side, &compute);
        switch_to(side);
        add(&run, 2, x, allocate(&run, 1), 1);
        if (kind == 1 || kind == 3) {
            record_stream(&run, x, kind == 1 ? &compute : &side);
        } else if (kind == 4) {
            wait_stream(&run, &compute, &side);
        }
        /* Only by way of the driver does memory reach another stream's pool. */
        switch_to(kind == 5 ? new_stream(0) : compute);
        fill(&run, 3, allocate(&run, 0), 1);
        kind < 2 ? check_race(&run, 2, 3, "memory that was freed") : check_clean(&run);
    }
}

static void the_host_must_wait_for_a_queued_copy(void) {
    for (int waits = 0; waits < 2; waits++) {
        const scratch_run run = start();
        const view x = allocate(&run, 0);
        view pinned = whole(memory[1], &(fd_storage){.is_pinned = true}, WIDTH);
        pinned.device = FD_CPU;
        fill(&run, 1, pinned, 1);
        begin_at(&run, (fd_place){0}, "copy", 2);
        fd_call_stream(run.call, &compute);
        finish_addition(&run, pinned, x, 0);
        if (waits) {
            fd_recorder_synchronize(run.recorder, &compute);
        }
        fill(&run, 3, pinned, 2);
        waits ? check_clean(&run) : check_race(&run, 2, 3, "fill on the host writes a buffer");
    }
}

static void a_trace_with_no_data_needs_no_gpu(void) {
    const scratch_run run = start();
    const uint64_t launches = double_count().launches;
    for (int op = 0; op < 3; op++) {
        const fd_operand operand = {
            .tensor = {.dtype = FD_FLOAT32}, .storage = &storages[op % 2], .device = FD_CUDA};
        switch_to(op ? side : compute);
        begin_at(&run, (fd_place){0}, "op", op + 1);
        fd_call_write(run.call, &operand);
        fd_call_end(run.call, false);
    }
    check_race(&run, 1, 3, "writes a buffer");
    CHECK(double_count().launches == launches);
}

enum { STREAMS = 3, LONGEST_PROGRAM = 12 };

/* The oracle keeps, for each stream and event, the set of the ops that come before it. */
static bool run_random_program(const scratch_run *run, const fd_stream *streams, uint64_t *seed) {
    const view buffer = allocate(run, 0);
    uint32_t before[STREAMS] = {0};
    uint32_t events[2] = {0};
    uint64_t bytes[LONGEST_PROGRAM] = {0};
    bool writes[LONGEST_PROGRAM] = {0};
    bool has_race = false;
    fd_recorder_event(run->recorder, streams, &events[0]);
    fd_recorder_event(run->recorder, streams, &events[1]);
    for (int op = 0; op < LONGEST_PROGRAM; op++) {
        const size_t lane = next_random(seed) % STREAMS;
        for (int turn = 0; turn < 6; turn++) {
            uint32_t *event = &events[next_random(seed) % 2];
            const size_t other = next_random(seed) % STREAMS;
            if (next_random(seed) % 2) {
                fd_recorder_event(run->recorder, &streams[other], event);
                *event = before[other];
            } else {
                fd_recorder_wait_event(run->recorder, &streams[other], event);
                before[other] |= *event;
            }
        }
        const view touched = part(buffer, (int64_t)(next_random(seed) % 56), 7, 1);
        bytes[op] = (uint64_t)0x7f << touched.first;
        writes[op] = next_random(seed) % 3 == 0;
        for (int k = 0; k < op; k++) {
            has_race |=
                !(before[lane] >> k & 1) && bytes[k] & bytes[op] && (writes[k] || writes[op]);
        }
        before[lane] |= 1U << op;
        switch_to(streams[lane]);
        begin_at(run, (fd_place){0}, "op", op);
        (writes[op] ? write_view : read_view)(run, touched);
        fd_call_end(run->call, false);
    }
    return has_race;
}

static void random_programs_agree_with_an_oracle(void) {
    const fd_stream streams[STREAMS] = {compute, side, new_stream(0)};
    uint64_t seed = 1;
    int racy = 0;
    for (int trial = 0; trial < 120; trial++) {
        const scratch_run run = start();
        const bool has_race = run_random_program(&run, streams, &seed);
        fd_report *report = races_in(&run);
        CHECK(report->verdict == (has_race ? FD_DIVERGED : FD_IDENTICAL));
        fd_report_free(report);
        racy += has_race;
    }
    CHECK(racy > 10 && racy < 110);
}

int main(void) {
    double_install();
    side = new_stream(0);
    RUN(deepspeed_waits_in_one_direction_only);
    RUN(diff_blames_the_race_or_warns_of_it);
    RUN(views_race_only_where_they_share_bytes);
    RUN(one_missing_wait_is_one_finding_even_across_steps);
    RUN(every_kind_of_wait_orders);
    RUN(a_wait_inside_an_op_covers_that_op);
    RUN(a_collective_is_over_only_for_streams_that_wait);
    RUN(freed_memory_needs_record_stream_or_a_wait);
    RUN(the_host_must_wait_for_a_queued_copy);
    RUN(a_trace_with_no_data_needs_no_gpu);
    RUN(random_programs_agree_with_an_oracle);
    return finish();
}
