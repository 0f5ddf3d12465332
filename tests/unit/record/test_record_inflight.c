/* Collectives between their launch and their wait. */
#include "support/trace_support.h"

static const int64_t eight = 8;
static float memory[16];
static fd_storage storage;
static scratch_run run;
static fd_run opened;
static fd_step step;
static fd_operand front;
static fd_operand back;

static void start(const fd_host *host) {
    run = start_run(host);
    storage = (fd_storage){0};
    memset(memory, 0, sizeof memory);
    front = floats(memory, &storage, 0, &eight);
    back = floats(memory, &storage, 8, &eight);
}

/* Loads the step, whose ops must be these: Launch, Wait, inferred wait, Compute, Mark. */
static void expect(int64_t number, const char *letters) {
    step = load_step(reopen(&run, &opened), number);
    CHECK(step.op_count == strlen(letters));
    for (size_t i = 0; i < step.op_count; i++) {
        CHECK((step.ops[i].inferred ? 'w' : "C??????LWM"[step.ops[i].site->kind]) == letters[i]);
    }
}

static void end(void) {
    fd_arena_free(&step.arena);
    fd_run_close(&opened);
    remove_run(&run);
}

static uint64_t launch(fd_pattern pattern, const char *group, const fd_operand *result,
                       bool visible_wait) {
    begin_op(&run, FD_LAUNCH, "collective");
    fd_call_launch(run.call, &(fd_launch){.pattern = pattern,
                                          .group = fd_recorder_string(run.recorder, group),
                                          .visible_wait = visible_wait});
    if (result) {
        fd_call_write(run.call, result);
    }
    return fd_call_end(run.call, false);
}

static void use(fd_kind kind, const fd_operand *operand) {
    begin_op(&run, kind, "use");
    fd_call_read(run.call, operand);
    fd_call_end(run.call, false);
}

static void the_first_wait_has_the_result(void) {
    start(NULL);
    const uint64_t serial = launch(FD_ELEMENTWISE, "0", &front, true);
    use(FD_COMPUTE, &front);
    memory[3] = 5;
    fd_recorder_wait(run.recorder, serial, NULL);
    fd_recorder_wait(run.recorder, serial, NULL);
    expect(0, "LCW");
    CHECK(step.ops[0].accesses[0].use == FD_WILL_RECEIVE && !storage.launches);
    CHECK(step.ops[1].accesses[0].digest == 0 && step.ops[2].link == serial);
    CHECK(step.ops[2].accesses[0].digest == digest_of(&front));
    end();
}

static void an_unseen_wait_is_the_first_use_of_the_same_bytes(void) {
    start(NULL);
    launch(FD_ELEMENTWISE, "0", &front, false);
    use(FD_COMPUTE, &back);
    use(FD_COMPUTE, &front);
    fd_recorder_lose_wait(run.recorder, launch(FD_ELEMENTWISE, "0", &back, true));
    fd_call_will_write(run.call, &back);
    expect(0, "LCwCLw");
    end();
}

static void a_mark_does_not_look_at_a_buffer_in_flight(void) {
    start(NULL);
    launch(FD_ELEMENTWISE, "0", &front, true);
    use(FD_MARK, &front);
    use(FD_MARK, &back);
    fd_recorder_wait_storage(run.recorder, &storage, NULL);
    use(FD_MARK, &front);
    expect(0, "LMWM");
    end();
}

static void a_barrier_ends_its_groups_collectives(void) {
    start(NULL);
    const uint64_t ours = launch(FD_EXCHANGE, "0", &front, true);
    launch(FD_EXCHANGE, "1", &back, true);
    launch(FD_RECEIVE, "0", NULL, true);
    fd_recorder_wait(run.recorder, launch(FD_BARRIER, "0", NULL, true), NULL);
    expect(0, "LLLLWW");
    CHECK(step.ops[5].link == ours && storage.launches == 1);
    for (size_t i = 0; i < 4; i++) {
        CHECK(step.ops[i].extras->collective->sequence == (i == 3));
    }
    end();
}

static void a_launch_that_nothing_waits_for_is_forgotten(void) {
    start(NULL);
    launch(FD_ELEMENTWISE, "0", &front, false);
    for (int i = 0; i < 5; i++) {
        fd_recorder_step(run.recorder);
    }
    CHECK(!storage.launches);
    use(FD_COMPUTE, &front);
    expect(5, "C");
    end();
}

static float moved[8] = {7};
static bool is_freed;
static int pins;

static const void *pin(fd_storage *pinned, size_t *bytes) {
    CHECK(pinned == &storage);
    *bytes = sizeof moved;
    pins += !is_freed;
    return is_freed ? NULL : moved;
}

static void unpin(fd_storage *pinned) { pins -= pinned == &storage; }

static void memory_that_moved_shrank_or_went_is_not_read_where_it_was(void) {
    start(&(fd_host){.pin = pin, .unpin = unpin});
    fd_recorder_wait(run.recorder, launch(FD_EXCHANGE, "0", &front, true), NULL);
    fd_recorder_wait(run.recorder, launch(FD_EXCHANGE, "0", &back, true), NULL);
    is_freed = true;
    fd_recorder_wait(run.recorder, launch(FD_EXCHANGE, "0", &front, true), NULL);
    expect(0, "LWLWLW");
    const fd_operand now = floats(moved, NULL, 0, &eight);
    CHECK(step.ops[1].accesses[0].digest == digest_of(&now) && !pins);
    CHECK(!step.ops[3].access_count && !step.ops[5].access_count);
    end();
}

int main(void) {
    RUN(the_first_wait_has_the_result);
    RUN(an_unseen_wait_is_the_first_use_of_the_same_bytes);
    RUN(a_mark_does_not_look_at_a_buffer_in_flight);
    RUN(a_barrier_ends_its_groups_collectives);
    RUN(a_launch_that_nothing_waits_for_is_forgotten);
    RUN(memory_that_moved_shrank_or_went_is_not_read_where_it_was);
    return finish();
}
