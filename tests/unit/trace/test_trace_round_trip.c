/* Random ops go in through the recorder, and must come out of the reader as they went in. */
#include "support/trace_support.h"
#include "trace/describe.h"

enum { STORAGES = 40, MOST_TENSORS = 4, MOST_ARGUMENTS = 5, DIMS = 3, STORAGE_BYTES = 4096 };

static const char *const words[] = {"", "aten::mm", "blocks.3", "caf\xc3\xa9", "\xff\x01"};
static _Alignas(16) uint8_t memory[STORAGES][STORAGE_BYTES];

typedef struct made_tensor {
    int64_t dims[4][DIMS]; /* shape, strides, global shape and offset */
    fd_operand operand;
    size_t storage;
    bool is_written;
} made_tensor;

/* Writing and checking each draw the same op from the same seed. */
typedef struct made_op {
    size_t name, module, tensor_count, argument_count;
    fd_phase phase;
    uint32_t line, thread;
    uint64_t link, module_call, loader, bits[MOST_ARGUMENTS];
    bool threw, draws, ends_step;
    fd_draw draw;
    made_tensor tensors[MOST_TENSORS];
} made_op;

static uint64_t below(uint64_t *seed, uint64_t limit) { return next_random(seed) % limit; }

/* Of any magnitude, so that varints have every length. */
static uint64_t any_number(uint64_t *seed) {
    const uint64_t bits = next_random(seed);
    return bits >> below(seed, 64);
}

static void make_tensor(uint64_t *seed, made_tensor *made) {
    fd_tensor *tensor = &made->operand.tensor;
    made->storage = below(seed, STORAGES);
    made->is_written = below(seed, 2);
    made->operand.slot = below(seed, FD_HIDDEN_SLOT + 1);
    made->operand.offset = STORAGE_BYTES / 2 + 16 * (int64_t)below(seed, 8);
    tensor->data = memory[made->storage] + made->operand.offset;
    tensor->dtype = 1 + below(seed, FD_DTYPE_COUNT - 1);
    tensor->ndim = (int)below(seed, DIMS + 1);
    for (int dim = 0; dim < DIMS; dim++) {
        made->dims[0][dim] = (int64_t)below(seed, 5);
        made->dims[1][dim] = (int64_t)below(seed, 15) - 5;
        made->dims[3][dim] = (int64_t)below(seed, 3);
        made->dims[2][dim] = made->dims[0][dim] + made->dims[3][dim];
    }
    tensor->shape = made->dims[0];
    tensor->strides = made->dims[1];
    if (!below(seed, 4)) {
        tensor->global_shape = made->dims[2];
        tensor->global_offset = made->dims[3];
    }
}

static void make_op(uint64_t *seed, uint64_t serial, uint64_t ops_in_a_step, made_op *op) {
    *op = (made_op){.name = below(seed, FD_COUNT(words))};
    op->module = below(seed, FD_COUNT(words));
    op->phase = below(seed, FD_OTHER + 1);
    op->line = below(seed, 9);
    op->thread = below(seed, 2);
    op->link = below(seed, serial);
    op->module_call = any_number(seed);
    op->loader = any_number(seed);
    op->threw = below(seed, 2);
    op->draws = below(seed, 2);
    op->draw.generator = any_number(seed);
    op->draw.seed = any_number(seed);
    op->draw.state_before = next_random(seed);
    op->draw.state_after = next_random(seed);
    op->ends_step = !below(seed, ops_in_a_step);
    op->argument_count = below(seed, MOST_ARGUMENTS + 1);
    for (size_t i = 0; i < op->argument_count; i++) {
        op->bits[i] = any_number(seed);
    }
    op->tensor_count = below(seed, MOST_TENSORS + 1);
    for (size_t i = 0; i < op->tensor_count; i++) {
        make_tensor(seed, &op->tensors[i]);
    }
}

static void write_op(const scratch_run *run, made_op *op, fd_storage *storages) {
    const fd_id caller = fd_recorder_frame(run->recorder, 0, "absent.py", "main", 1);
    const fd_place place = {
        .phase = op->phase,
        .name = fd_recorder_string(run->recorder, words[op->name]),
        .module = fd_recorder_string(run->recorder, words[op->module]),
        .stack = fd_recorder_frame(run->recorder, caller, "absent.py", "forward", op->line),
        .thread = op->thread};
    fd_call_begin(run->call, run->recorder, &place);
    fd_call_belongs(run->call, op->module_call, op->loader, op->link);
    for (uint32_t i = 0; i < op->argument_count; i++) {
        double real = 0;
        memcpy(&real, &op->bits[i], sizeof real);
        if (i % 2) {
            fd_call_real(run->call, i, real);
        } else {
            fd_call_integer(run->call, i, (int64_t)op->bits[i]);
        }
    }
    for (made_tensor *made = op->tensors; made < op->tensors + op->tensor_count; made++) {
        made->operand.storage = &storages[made->storage];
        /* Otherwise its first read would add an op. */
        made->is_written |= !made->operand.storage->serial;
        (made->is_written ? fd_call_write : fd_call_read)(run->call, &made->operand);
    }
    if (op->draws) {
        fd_call_draw(run->call, &op->draw);
    }
    CHECK(fd_call_end(run->call, op->threw));
}

/* What the checker knows of a storage so far. Steps count from 1. */
typedef struct history {
    uint64_t serial;
    int64_t written, written_before;
} history;

static void check_access(const fd_access *access, const made_tensor *made, history *past,
                         int64_t step) {
    const fd_tensor *tensor = &made->operand.tensor;
    const fd_layout *layout = access->layout;
    const size_t size = (size_t)tensor->ndim * sizeof(int64_t);
    const bool is_written = made->is_written || !past->written;
    CHECK(access->slot == made->operand.slot && access->offset == made->operand.offset);
    CHECK(access->storage == past->serial && access->use == (is_written ? FD_WRITES : FD_READS));
    CHECK(layout->dtype == tensor->dtype && layout->ndim == tensor->ndim);
    CHECK(!memcmp(layout->shape, tensor->shape, size));
    CHECK(!memcmp(layout->strides, tensor->strides, size));
    CHECK(!layout->global_shape == !tensor->global_shape);
    CHECK(!layout->global_shape || !memcmp(layout->global_shape, made->dims[2], size));
    CHECK(!layout->global_shape || !memcmp(layout->global_offset, made->dims[3], size));

    const int64_t earlier = past->written == step + 1 ? past->written_before : past->written;
    CHECK(access->steps_back == (earlier ? step + 1 - earlier : 0));
    if (is_written) {
        *past = (history){past->serial, step + 1, earlier};
    }
    fd_fingerprint expected;
    fd_fingerprint found;
    CHECK(fd_fingerprint_tensor(tensor, FD_FULL, NULL, &expected, NULL) == FD_OK);
    CHECK(fd_access_fingerprint(access, &found));
    CHECK(access->digest == expected.digest && found.digest == expected.digest);
    CHECK(!is_written || (found.norm == expected.norm && found.max_abs == expected.max_abs));
}

static void check_op(const fd_op *op, const made_op *made, history *histories, int64_t step) {
    const fd_site *site = op->site;
    CHECK(fd_equal(site->name, words[made->name]) && fd_equal(site->module, words[made->module]));
    CHECK(site->phase == made->phase && site->thread == made->thread);
    CHECK(site->stack->line == made->line && fd_equal(site->stack->caller->function, "main"));
    CHECK(op->link == made->link && op->module_call == made->module_call);
    CHECK(op->extras->loader == made->loader && op->threw == made->threw &&
          !op->extras->draw == !made->draws);
    CHECK(!op->extras->draw || !memcmp(op->extras->draw, &made->draw, sizeof made->draw));
    CHECK(op->argument_count == made->argument_count && op->access_count == made->tensor_count);
    for (uint32_t i = 0; i < op->argument_count; i++) {
        const fd_argument *argument = &op->arguments[i];
        CHECK(argument->slot == i && argument->type == (i % 2 ? FD_REAL : FD_INTEGER));
        CHECK((uint64_t)argument->integer == made->bits[i]);
    }
    for (uint32_t i = 0; i < op->access_count; i++) {
        const made_tensor *tensor = &made->tensors[i];
        check_access(&op->accesses[i], tensor, &histories[tensor->storage], step);
    }
}

static void round_trip(uint64_t first_seed, uint64_t op_count, uint64_t ops_in_a_step) {
    const scratch_run run = start_run(NULL);
    fd_storage storages[STORAGES] = {0};
    made_op made;
    uint64_t seed = first_seed;
    for (uint64_t serial = 1; serial <= op_count; serial++) {
        make_op(&seed, serial, ops_in_a_step, &made);
        write_op(&run, &made, storages);
        /* Twice, so that every other step is empty. */
        for (int i = 0; i < 2 * made.ends_step; i++) {
            fd_recorder_step(run.recorder);
        }
    }
    history histories[STORAGES];
    for (size_t i = 0; i < STORAGES; i++) {
        histories[i] = (history){.serial = storages[i].serial};
    }
    fd_run opened = {0};
    const fd_process *process = reopen(&run, &opened);
    seed = first_seed;
    uint64_t serial = 1;
    for (int64_t number = 0; serial <= op_count; number += 2) {
        fd_step step = load_step(process, number);
        CHECK(!fd_find_step(process, number + 1));
        for (size_t i = 0; i < step.op_count; i++, serial++) {
            make_op(&seed, serial, ops_in_a_step, &made);
            CHECK(step.ops[i].serial == serial &&
                  fd_find_step_of(process, serial)->number == number);
            CHECK(serial == op_count || made.ends_step == (i + 1 == step.op_count));
            check_op(&step.ops[i], &made, histories, number);
        }
        fd_arena_free(&step.arena);
    }
    CHECK(process->fate == FD_FINISHED && !fd_find_step_of(process, serial));
    fd_run_close(&opened);
    remove_run(&run);
}

static void many_short_steps(void) {
    for (uint64_t seed = 0; seed < 20; seed++) {
        round_trip(seed, 200, 1 + seed);
    }
}

static void steps_of_several_chunks(void) { round_trip(99, 30000, 20000); }

int main(void) {
    uint64_t seed = 1;
    for (size_t i = 0; i < (size_t)STORAGES * STORAGE_BYTES; i++) {
        memory[i / STORAGE_BYTES][i % STORAGE_BYTES] = (uint8_t)next_random(&seed);
    }
    RUN(many_short_steps);
    RUN(steps_of_several_chunks);
    return finish();
}
