/* When a fingerprint is reused, and when the memory is read again. */
#include "support/trace_support.h"

enum { SIDE = 64, COUNT = SIDE * SIDE };

static const int64_t count = COUNT;
static float source_data[COUNT];
static float data[COUNT];

/* `tensor` has just been computed by a trusted op, and then changed by none. */
typedef struct job {
    scratch_run run;
    fd_storage storages[2];
    fd_operand source;
    fd_operand tensor;
} job;

static void begin_trusted(const job *self, fd_place place) {
    fd_call_begin(self->run.call, self->run.recorder, &place);
    fd_call_trust(self->run.call);
}

static void start(job *self, bool is_trusted, bool reads) {
    *self = (job){.run = start_run(NULL)};
    self->source = floats(source_data, &self->storages[0], 0, &count);
    self->tensor = floats(data, &self->storages[1], 0, &count);
    self->tensor.slot = FD_RESULT_SLOT;
    for (int i = 0; i < COUNT; i++) {
        data[i] = (float)i;
    }
    begin_op(&self->run, FD_COMPUTE, "make");
    if (is_trusted) {
        fd_call_trust(self->run.call);
    }
    if (reads) {
        fd_call_read(self->run.call, &self->source);
    }
    fd_call_write(self->run.call, &self->tensor);
    fd_call_end(self->run.call, false);
    data[5] = -1;
}

/* Ends the job with a read. Returns whether it was reused, and checks that else it saw the change.
 */
static bool is_reused_at(job *self, fd_place place, const fd_operand *operand) {
    begin_trusted(self, place);
    fd_call_read(self->run.call, operand);
    const uint64_t serial = fd_call_end(self->run.call, false);
    fd_run opened = {0};
    const fd_process *process = reopen(&self->run, &opened);
    fd_step step = load_step(process, fd_find_step_of(process, serial)->number);
    const fd_access *read = step.ops[step.op_count - 1].accesses;
    const bool is_reused = read->is_reused;
    CHECK(read->evidence == (place.kind == FD_MARK ? FD_STATISTICS : FD_DIGEST));
    data[5] = is_reused ? 5 : data[5];
    CHECK(read->digest == digest_of(operand));
    fd_arena_free(&step.arena);
    fd_run_close(&opened);
    remove_run(&self->run);
    return is_reused;
}

static bool is_reused(job *self) { return is_reused_at(self, (fd_place){0}, &self->tensor); }

static void only_what_a_trusted_op_has_computed_is_reused(void) {
    job self;
    for (int variant = 0; variant < 3; variant++) {
        start(&self, variant != 1, variant != 2);
        CHECK(is_reused(&self) == (variant == 0));
    }
    start(&self, true, true);
    CHECK(!is_reused_at(&self, (fd_place){0}, &self.source));
}

static void an_epoch_ends_with_anything_that_is_not_trusted(void) {
    job self;
    start(&self, true, true);
    fd_recorder_expose(self.run.recorder);
    CHECK(!is_reused(&self));
    start(&self, true, true);
    fd_recorder_step(self.run.recorder);
    CHECK(!is_reused(&self));
    start(&self, true, true);
    begin_op(&self.run, FD_COMPUTE, "an extension");
    fd_call_end(self.run.call, false);
    CHECK(!is_reused(&self));
    start(&self, true, true);
    begin_trusted(&self, (fd_place){.thread = 1});
    fd_call_end(self.run.call, false);
    CHECK(!is_reused(&self));
    start(&self, true, true);
    begin_trusted(&self, (fd_place){0});
    fd_call_read(self.run.call, &(fd_operand){.device = FD_OTHER_DEVICE});
    fd_call_end(self.run.call, false);
    CHECK(!is_reused(&self));
    start(&self, true, true);
    self.storages[1].is_pinned = true;
    CHECK(!is_reused(&self));
}

static void an_exposed_storage_stays_so_when_it_is_written_again(void) {
    job self;
    start(&self, true, true);
    fd_recorder_expose(self.run.recorder);
    begin_trusted(&self, (fd_place){0});
    fd_call_read(self.run.call, &self.source);
    fd_call_write(self.run.call, &self.tensor);
    fd_call_end(self.run.call, false);
    data[5] = -2;
    CHECK(!is_reused(&self));
}

static void a_write_to_a_part_makes_the_whole_stale(void) {
    job self;
    start(&self, true, true);
    const fd_operand part = floats(data, &self.storages[1], 5, &(int64_t){1});
    begin_trusted(&self, (fd_place){0});
    fd_call_write(self.run.call, &part);
    fd_call_end(self.run.call, false);
    CHECK(!is_reused(&self));
}

static void a_fingerprint_lasts_a_few_ops(void) {
    for (int ops = 10; ops <= 100; ops *= 10) {
        job self;
        start(&self, true, true);
        for (int i = 0; i < ops; i++) {
            begin_trusted(&self, (fd_place){.kind = FD_VIEW});
            fd_call_end(self.run.call, false);
        }
        CHECK(is_reused(&self) == (ops == 10));
    }
}

static void a_view_must_have_the_same_elements_in_the_same_order(void) {
    const int64_t shape[] = {SIDE, 1, SIDE};
    const int64_t strides[][3] = {{SIDE, 7, 1}, {1, 1, SIDE}, {0, 1, 1}};
    for (size_t i = 0; i <= FD_COUNT(strides); i++) {
        job self;
        start(&self, true, true);
        fd_operand view = self.tensor;
        view.tensor.ndim = 3;
        view.tensor.shape = shape;
        view.tensor.strides = strides[i % FD_COUNT(strides)];
        view.tensor.dtype = i < FD_COUNT(strides) ? FD_FLOAT32 : FD_INT32;
        CHECK(is_reused_at(&self, (fd_place){0}, &view) == (i == 0));
    }
}

/* The source stands for a parameter: no op has computed it. */
static void update(job *self, const fd_operand *written) {
    begin_trusted(self, (fd_place){.phase = FD_OPTIMIZER});
    fd_call_write(self->run.call, written);
    fd_call_end(self->run.call, false);
}

static void a_mark_of_state_takes_the_fingerprint_of_its_update(void) {
    enum { UPDATED, AS_A_GRADIENT, AS_AN_INPUT, NOT_BEGUN, BEGUN_AGAIN, EXPOSED, IN_PART, CASES };
    for (int kind = 0; kind < CASES; kind++) {
        job self;
        start(&self, true, true);
        if (kind != NOT_BEGUN) {
            fd_recorder_begin_update(self.run.recorder);
        }
        for (int i = 0; i < 200; i++) {
            source_data[7] = (float)i;
            update(&self, i < 100 ? &self.source : &self.tensor);
        }
        source_data[7] = kind == UPDATED ? 99 : -1;
        if (kind == BEGUN_AGAIN) {
            fd_recorder_begin_update(self.run.recorder);
        } else if (kind == EXPOSED) {
            fd_recorder_expose(self.run.recorder);
        } else if (kind == IN_PART) {
            const fd_operand part = floats(source_data, &self.storages[0], 7, &(int64_t){1});
            update(&self, &part);
        }
        const fd_place mark = {.kind = FD_MARK,
                               .role = kind == AS_A_GRADIENT ? FD_GRADIENT : FD_PARAMETER};
        CHECK(is_reused_at(&self, kind == AS_AN_INPUT ? (fd_place){0} : mark, &self.source) ==
              (kind == UPDATED));
    }
}

static void other_results_are_always_read(void) {
    for (int role = FD_LOSS; role < FD_ROLE_COUNT; role++) {
        job self;
        start(&self, true, true);
        const fd_place mark = {.kind = FD_MARK, .role = (fd_role)role};
        CHECK(is_reused_at(&self, mark, &self.tensor) == (role == FD_MODULE_OUTPUT));
    }
}

static void the_environment_can_forbid_it(void) {
    job self;
    setenv("FIRSTDIFF_REREAD", "1", 1);
    start(&self, true, true);
    unsetenv("FIRSTDIFF_REREAD");
    CHECK(!is_reused(&self));
}

int main(void) {
    RUN(only_what_a_trusted_op_has_computed_is_reused);
    RUN(an_epoch_ends_with_anything_that_is_not_trusted);
    RUN(an_exposed_storage_stays_so_when_it_is_written_again);
    RUN(a_write_to_a_part_makes_the_whole_stale);
    RUN(a_fingerprint_lasts_a_few_ops);
    RUN(a_view_must_have_the_same_elements_in_the_same_order);
    RUN(a_mark_of_state_takes_the_fingerprint_of_its_update);
    RUN(other_results_are_always_read);
    RUN(the_environment_can_forbid_it);
    return finish();
}
