/* A recorder's life: threads, misuse and failures, and which processes make up a run. */
#include <pthread.h>

#include "support/trace_support.h"

enum { THREADS = 4, OPS_EACH = 3000 };

static const int64_t eight = 8;
static const float ones[8] = {1, 1, 1, 1, 1, 1, 1, 1};
static fd_storage shared_storage;

static uint64_t add_op(const scratch_run *run, fd_kind kind, fd_storage *storage) {
    const fd_operand operand = floats(ones, storage, 0, &eight);
    begin_op(run, kind, "op");
    (kind == FD_ALLOCATE ? fd_call_write : fd_call_read)(run->call, &operand);
    return fd_call_end(run->call, false);
}

static void *work(void *context) {
    scratch_run run = *(const scratch_run *)context;
    run.call = fd_call_new();
    for (size_t i = 1; i <= OPS_EACH; i++) {
        CHECK(add_op(&run, FD_COMPUTE, &shared_storage));
        if (i % 500 == 0) {
            fd_recorder_step(run.recorder);
        }
    }
    fd_call_free(run.call);
    return NULL;
}

static void threads_share_a_recorder(void) {
    scratch_run run = start_run(NULL);
    add_op(&run, FD_ALLOCATE, &shared_storage);
    pthread_t threads[THREADS];
    for (size_t i = 0; i < THREADS; i++) {
        CHECK(pthread_create(&threads[i], NULL, work, &run) == 0);
    }
    for (size_t i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
    }
    fd_run opened = {0};
    const fd_process *process = reopen(&run, &opened);
    size_t ops = 0;
    for (size_t i = 0; i < process->steps.count; i++) {
        fd_step step = load_step(process, process->steps.items[i].number);
        ops += step.op_count;
        fd_arena_free(&step.arena);
    }
    CHECK(ops == 1 + THREADS * OPS_EACH);
    fd_run_close(&opened);
    remove_run(&run);
}

static void memory_that_no_op_filled_enters_once(void) {
    const scratch_run run = start_run(NULL);
    fd_storage foreign = {0};
    fd_storage unwritten = {0};
    fd_storage exposed = {.expects_data = true};
    CHECK(add_op(&run, FD_COMPUTE, &foreign) == 2);
    CHECK(add_op(&run, FD_COMPUTE, &foreign) == 3);
    add_op(&run, FD_ALLOCATE, &unwritten);
    CHECK(add_op(&run, FD_COMPUTE, &unwritten) == 5);
    add_op(&run, FD_ALLOCATE, &exposed);
    CHECK(add_op(&run, FD_VIEW, &exposed) == 7);
    CHECK(add_op(&run, FD_COMPUTE, &exposed) == 9);
    CHECK(add_op(&run, FD_COMPUTE, &exposed) == 10);
    fd_recorder_discard(run.recorder);
    remove_run(&run);
}

static void misuse(const scratch_run *run, int way) {
    fd_place place = {.name = way == 0 ? 999 : 0, .kind = way == 1 ? FD_LAUNCH : FD_COMPUTE};
    fd_call_begin(run->call, run->recorder, &place);
    fd_call_text(run->call, 0, way == 2 ? 999 : 0);
    fd_call_belongs(run->call, 0, 0, way == 3 ? 999 : 0);
    const int64_t count = way == 4 ? -1 : way == 5 ? INT64_MAX : 8;
    fd_operand operand = floats(ones, NULL, 0, &count);
    operand.offset = way == 6 ? -4 : 0;
    fd_call_read(run->call, &operand);
    CHECK(!fd_call_end(run->call, false));
}

static void misuse_stops_the_recording_and_spoils_nothing(void) {
    for (int way = 0; way < 7; way++) {
        const scratch_run run = start_run(NULL);
        add_op(&run, FD_COMPUTE, NULL);
        fd_recorder_step(run.recorder);
        misuse(&run, way);
        CHECK(!add_op(&run, FD_COMPUTE, NULL));
        CHECK(fd_recorder_close(run.recorder, true, NULL) == FD_INVALID);
        fd_run opened = {0};
        CHECK(fd_run_open(run.folder, &opened, NULL) == FD_OK && !opened.problems.count);
        CHECK(opened.processes.count == 1 && opened.processes.items[0]->fate == FD_KILLED);
        fd_run_close(&opened);
        remove_run(&run);
    }
}

static void a_vanished_folder_is_reported(void) {
    const scratch_run run = start_run(NULL);
    add_op(&run, FD_COMPUTE, NULL);
    remove_run(&run);
    fd_recorder_step(run.recorder);
    fd_error error;
    CHECK(fd_recorder_close(run.recorder, true, &error) == FD_IO &&
          strstr(error.message, run.folder));
    fd_recorder *recorder = NULL;
    CHECK(fd_recorder_open(run.folder, NULL, &recorder, NULL) == FD_MISSING && !recorder);
    fd_run opened = {0};
    CHECK(fd_run_open(run.folder, &opened, NULL) == FD_MISSING);
    fd_run_close(&opened);
}

static void add_process(scratch_run *run, const char *rank, const char *started) {
    CHECK(fd_recorder_open(run->folder, NULL, &run->recorder, NULL) == FD_OK);
    add_op(run, FD_COMPUTE, NULL);
    if (rank) {
        fd_recorder_fact(run->recorder, "process.rank", rank);
        fd_recorder_fact(run->recorder, "process.started", started);
        fd_recorder_step(run->recorder);
    }
    CHECK(fd_recorder_close(run->recorder, rank != NULL, NULL) == FD_OK);
}

static void a_run_has_ranks_and_attempts_and_no_launchers(void) {
    scratch_run run = start_run(NULL);
    CHECK(fd_recorder_close(run.recorder, true, NULL) == FD_OK);
    add_process(&run, "1", "20");
    add_process(&run, NULL, NULL);
    add_process(&run, "0", "30");
    add_process(&run, "0", "10");
    CHECK(fd_run_create(run.folder, NULL, NULL) == FD_EXISTS);
    fd_run opened = {0};
    CHECK(fd_run_open(run.folder, &opened, NULL) == FD_OK);
    CHECK(opened.processes.count == 3 && opened.helper_processes == 1);
    for (int64_t i = 0; i < 3; i++) {
        const fd_process *process = opened.processes.items[i];
        CHECK(process->rank == i % 2 && process->attempt == i / 2);
        CHECK(fd_fact_at(&process->facts, "process.started", 0)[0] == '1' + i);
    }
    fd_run_close(&opened);
    remove_run(&run);
}

int main(void) {
    RUN(threads_share_a_recorder);
    RUN(memory_that_no_op_filled_enters_once);
    RUN(misuse_stops_the_recording_and_spoils_nothing);
    RUN(a_vanished_folder_is_reported);
    RUN(a_run_has_ranks_and_attempts_and_no_launchers);
    return finish();
}
