/* The sample of each format must open, and say the same, in every release. */
#include "support/trace_support.h"
#include "trace/describe.h"
#include "trace/rank_status.h"

static fd_run run;
static const fd_process *process;

static void the_run_and_its_facts(void) {
    CHECK(run.problems.count == 1 && fd_equal(run.problems.items[0], "rank 0 runs unrecorded"));
    CHECK(fd_equal(fd_fact_at(&run.facts, "launch.command", 0), "python train.py 'a b'"));
    CHECK(fd_equal(fd_fact_at(&run.facts, "launch.status", 0), "0"));
    CHECK(process->rank == 1 && process->world_size == 2 && process->fate == FD_FINISHED);
    CHECK(fd_equal(fd_fact_at(&process->facts, "setting.threads", 1), "1"));
    CHECK(fd_equal(fd_fact_at(&process->facts, "setting.threads", 2), "4"));
    CHECK(fd_equal(fd_source_line(process, "/sample/train.py", 2), "scale(weight)"));
    CHECK(!*fd_source_line(process, "/sample/train.py", 4) && !*fd_source_line(process, "x", 1));
    CHECK(process->steps.count == 2 && process->steps.items[0].summary.ending == FD_STEPPED);
    CHECK(process->steps.items[1].number == 2 &&
          process->steps.items[1].summary.ending == FD_CLOSED);
}

static void forward_and_backward(void) {
    static const fd_kind kinds[] = {FD_RESEED, FD_ALLOCATE, FD_ENTRY,  FD_FIRST_SEEN, FD_COMPUTE,
                                    FD_VIEW,   FD_ESCAPE,   FD_REGION, FD_COMPUTE};
    fd_step step = load_step(process, 0);
    CHECK(step.op_count == FD_COUNT(kinds));
    for (size_t i = 0; i < step.op_count; i++) {
        CHECK(step.ops[i].site->kind == kinds[i]);
    }
    const fd_op *forward = &step.ops[4];
    const fd_site *site = forward->site;
    CHECK(fd_equal(site->name, "sample::scale") && fd_equal(site->module, "blocks.0"));
    CHECK(site->phase == FD_FORWARD && site->autocast == FD_BFLOAT16 && site->stack->line == 2);
    CHECK(forward->extras->draw->seed == 7 && forward->extras->draw->state_after == 200 &&
          step.ops[2].extras->loader == 1);
    CHECK(forward->argument_count == 5 && forward->arguments[0].real == 0.5);
    CHECK(forward->arguments[2].integer == -1 && fd_equal(forward->arguments[4].text, "tanh"));

    const float halves[] = {0.5F, 1, 1.5F, 2, 2.5F, 3};
    const fd_operand expected = floats(halves, NULL, 0, &(int64_t){6});
    fd_fingerprint print;
    CHECK(fd_access_fingerprint(&forward->accesses[1], &print));
    CHECK(print.digest == digest_of(&expected) && print.max_abs == 3);
    const fd_access *column = &step.ops[6].accesses[0];
    CHECK(column->offset == 4 && column->layout->strides[0] == 3);
    CHECK(fd_access_fingerprint(column, &print) &&
          fd_dtype_value(FD_FLOAT32, print.bytes + 4) == 2.5);

    const fd_op *backward = &step.ops[8];
    CHECK(backward->link == forward->serial && backward->threw && backward->site->stream == 2);
    CHECK(backward->accesses[0].evidence == FD_UNREADABLE);
    CHECK(fd_access_fingerprint(&backward->accesses[1], &print) && print.norm == 5);
    CHECK((print.flags & FD_HAS_NAN) && (print.flags & FD_HAS_INF));
    fd_arena_free(&step.arena);
}

static void collectives_and_marks(void) {
    fd_step step = load_step(process, 2);
    CHECK(step.op_count == 2 * (FD_BARRIER + 1) + FD_HYPERPARAMETERS);
    const fd_op *op = step.ops;
    for (fd_pattern pattern = FD_EXCHANGE; pattern <= FD_BARRIER; pattern++, op += 2) {
        CHECK(op->extras->collective->pattern == pattern &&
              op->extras->collective->group_rank == 1);
        CHECK(op[1].link == op->serial && op[1].inferred == (pattern == FD_ELEMENTWISE));
        CHECK(op[1].accesses[0].steps_back == 2);
    }
    for (fd_role role = FD_LOSS; role < FD_HYPERPARAMETERS; role++, op++) {
        CHECK(op->site->role == role && op->accesses[0].layout->global_offset[0] == 2);
    }
    CHECK(op->site->role == FD_HYPERPARAMETERS && op->arguments[0].real == 0.125);
    fd_arena_free(&step.arena);
}

static void check_step_of_format_2(int64_t number) {
    const float weights[6] = {(float)number};
    const fd_operand expected = floats(weights, NULL, 0, &(int64_t){6});
    fd_step step = load_step(process, number);
    CHECK(step.op_count == 2 && step.ops[0].accesses[0].digest == digest_of(&expected));
    fd_arena_free(&step.arena);
}

static void the_sample_of_format_2(void) {
    fd_arena scratch = {0};
    CHECK(fd_run_open(FD_TEST_DATA "/format-2", &run, NULL) == FD_OK && !run.problems.count);
    process = run.processes.items[0];
    CHECK(process->fate == FD_KILLED && process->steps.count == 4);
    CHECK(process->steps.items[1].is_dropped && process->steps.items[1].summary.computed == 1);
    check_step_of_format_2(2);
    check_step_of_format_2(3);
    const fd_position_op *wait = fd_read_rank_statuses(&run, &scratch).items[0].position->op;
    CHECK(wait->is_running && wait->site.kind == FD_WAIT && wait->step == 4);
    CHECK(fd_equal(wait->site.name, "sample::barrier") && wait->site.stack->line == 2);
    fd_run_close(&run);
}

int main(void) {
    CHECK(fd_run_open(FD_TEST_DATA "/format-1", &run, NULL) == FD_OK && run.processes.count == 1);
    process = run.processes.items[0];
    RUN(the_run_and_its_facts);
    RUN(forward_and_backward);
    RUN(collectives_and_marks);
    fd_run_close(&run);
    RUN(the_sample_of_format_2);
    return finish();
}
