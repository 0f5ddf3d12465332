/* Properties of the analysis, on random programs that are recorded through the C API. */
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "base/files.h"
#include "base/text.h"
#include "model/report.h"
#include "support/trace_support.h"

enum { WIDTH = 32, STEPS = 4, OPS = 40, TRIALS = 150 };

typedef enum fault { NO_FAULT, WRONG_RESULT, WRONG_SCALAR, SKIPPED_OP, CHANGED_MEMORY } fault;

typedef struct program {
    uint64_t seed;       /* of its graph */
    uint64_t noise_seed; /* of the ops that feed nothing; 0 for none */
    fault fault;
    int fault_step;
    int fault_op;
} program;

typedef struct tensor {
    float values[WIDTH];
    fd_storage storage;
} tensor;

typedef struct machine {
    fd_recorder *recorder;
    fd_call *call;
} machine;

static char root[] = "/tmp/firstdiff-test-XXXXXX";
static fd_arena arena;

static fd_operand operand_of(tensor *from, uint32_t slot) {
    static const int64_t shape[] = {WIDTH};
    return (fd_operand){
        .tensor = {.data = from->values, .dtype = FD_FLOAT32, .ndim = 1, .shape = shape},
        .storage = &from->storage,
        .slot = slot};
}

static void begin(const machine *on, fd_place place, const char *name, int line) {
    place.name = fd_recorder_string(on->recorder, name);
    place.stack = fd_recorder_frame(on->recorder, 0, "program", "main", (uint32_t)line);
    fd_call_begin(on->call, on->recorder, &place);
}

/* out = (x + scale * y) / 2 */
static void blend(const machine *on, int line, tensor *x, tensor *y, float scale, bool is_faulty,
                  tensor *out) {
    begin(on, (fd_place){.phase = FD_FORWARD}, "blend", line);
    const fd_operand inputs[] = {operand_of(x, 0), operand_of(y, 1)};
    fd_call_read(on->call, &inputs[0]);
    fd_call_read(on->call, &inputs[1]);
    fd_call_real(on->call, 2, scale);
    for (int i = 0; i < WIDTH; i++) {
        out->values[i] = (x->values[i] + scale * y->values[i]) / 2;
    }
    out->values[3] += is_faulty ? 1e6F : 0;
    const fd_operand result = operand_of(out, FD_RESULT_SLOT);
    fd_call_write(on->call, &result);
    CHECK(fd_call_end(on->call, false));
}

static void mark(const machine *on, fd_role role, tensor *value) {
    begin(on, (fd_place){.kind = FD_MARK, .role = role}, "state", 0);
    const fd_operand operand = operand_of(value, 0);
    fd_call_read(on->call, &operand);
    CHECK(fd_call_end(on->call, false));
}

/* Op i is on line i + 1. It takes the op before it and a random earlier one, so every op matters.
 */
static void run_step(const machine *on, const program *what, int step, tensor *weight,
                     tensor *input) {
    tensor results[OPS] = {0};
    tensor *outputs[OPS];
    uint64_t graph = what->seed;
    uint64_t noise = what->noise_seed + (uint64_t)step;
    for (int op = 0; op < OPS; op++) {
        const fault now = step == what->fault_step && op == what->fault_op ? what->fault : NO_FAULT;
        tensor *last = op ? outputs[op - 1] : weight;
        const int pick = (int)(next_random(&graph) % OPS);
        tensor *other = pick < op - 1 ? outputs[pick] : input;
        const float scale = 1 + (float)(next_random(&graph) % 64) / 128;
        last->values[5] += now == CHANGED_MEMORY ? 1e6F : 0;
        outputs[op] = now == SKIPPED_OP ? last : &results[op];
        if (now != SKIPPED_OP) {
            blend(on, op + 1, last, other, now == WRONG_SCALAR ? 1e4F : scale, now == WRONG_RESULT,
                  &results[op]);
        }
        if (what->noise_seed && next_random(&noise) % 3 == 0) {
            blend(on, OPS + 2, outputs[op], weight, (float)(next_random(&noise) % 9), false,
                  &(tensor){0});
        }
    }
    mark(on, FD_LOSS, outputs[OPS - 1]);
    blend(on, OPS + 1, weight, outputs[OPS - 1], 0.01F, false, weight);
    mark(on, FD_PARAMETER, weight);
    fd_recorder_step(on->recorder);
}

static const char *record(const program *what) {
    static int count;
    const char *folder = fd_format(&arena, "%s/%d", root, count++);
    machine on = {.call = fd_call_new()};
    CHECK(fd_run_create(folder, NULL, NULL) == FD_OK);
    CHECK(on.call && fd_recorder_open(folder, NULL, &on.recorder, NULL) == FD_OK);
    tensor weight = {0};
    tensor input = {0};
    uint64_t data = what->seed;
    for (int i = 0; i < WIDTH; i++) {
        weight.values[i] = (float)(next_random(&data) % 1000) / 999;
        input.values[i] = (float)(next_random(&data) % 1000) / 999;
    }
    for (int step = 0; step < STEPS; step++) {
        run_step(&on, what, step, &weight, &input);
    }
    fd_call_free(on.call);
    CHECK(fd_recorder_close(on.recorder, true, NULL) == FD_OK);
    return folder;
}

static fd_report *compare(const char *a, const char *b) {
    fd_report *report = NULL;
    CHECK(fd_diff(a, b, NULL, &report, NULL) == FD_OK);
    return report;
}

static void ops_that_feed_nothing_make_no_difference(void) {
    for (uint64_t seed = 1; seed <= TRIALS / 5; seed++) {
        fd_report *report = compare(record(&(program){.seed = seed, .noise_seed = seed * 7}),
                                    record(&(program){.seed = seed, .noise_seed = seed * 1001}));
        CHECK(report->verdict == FD_IDENTICAL && report->steps == STEPS);
        fd_report_free(report);
    }
}

static void any_fault_is_placed_at_its_op_in_either_order(void) {
    static const fd_cause causes[] = {[WRONG_RESULT] = FD_CAUSE_OPERATOR,
                                      [WRONG_SCALAR] = FD_CAUSE_ARGUMENT,
                                      [SKIPPED_OP] = FD_CAUSE_CODE_PATH,
                                      [CHANGED_MEMORY] = FD_CAUSE_UNSEEN_WRITE};
    uint64_t chance = 42;
    for (int trial = 0; trial < TRIALS; trial++) {
        program faulty = {.seed = next_random(&chance), .fault = WRONG_RESULT + trial % 4};
        faulty.fault_step = (int)(next_random(&chance) % STEPS);
        /* A late op, since forty halvings would wash a difference out. */
        faulty.fault_op = OPS - 1 - (int)(next_random(&chance) % 12);
        faulty.noise_seed = next_random(&chance) % 3;
        const char *runs[] = {
            record(&(program){.seed = faulty.seed, .noise_seed = next_random(&chance) % 3}),
            record(&faulty)};
        for (int good = 0; good < 2; good++) {
            fd_report *report = compare(runs[good], runs[1 - good]);
            CHECK(report->verdict == FD_DIVERGED && report->findings.count == 1);
            const fd_finding *finding = report->findings.items;
            CHECK(finding->cause == causes[faulty.fault] && finding->step == faulty.fault_step);
            CHECK(finding->locations[good]->user->line == (uint32_t)faulty.fault_op + 1);
            CHECK(report->loss_differs && report->loss_step == faulty.fault_step);
            fd_report_free(report);
        }
    }
}

static void unrelated_runs_diverge(void) {
    for (uint64_t seed = 1; seed <= 10; seed++) {
        fd_report *report = compare(record(&(program){.seed = seed, .noise_seed = 1}),
                                    record(&(program){.seed = seed + 100}));
        CHECK(report->verdict == FD_DIVERGED && report->findings.items[0].step == 0);
        fd_report_free(report);
    }
}

static const char *process_file(const char *run) {
    fd_strings names = {0};
    CHECK(fd_list_folder(&arena, run, &names) == 0 && names.count == 2);
    CHECK(fd_starts_with(names.items[1], "process-"));
    return fd_format(&arena, "%s/%s", run, names.items[1]);
}

static void damage_is_neither_identical_nor_blamed_on_training(void) {
    const char *sound = record(&(program){.seed = 5});
    const char *spoiled = record(&(program){.seed = 5});
    const char *path = process_file(spoiled);
    size_t size = 0;
    char *bytes = fd_read_file(&arena, path, 1 << 20, &size);
    CHECK(bytes && size);
    uint64_t chance = 7;
    for (int trial = 0; trial < 2 * TRIALS; trial++) {
        const size_t at = next_random(&chance) % size;
        const unsigned char bit = trial % 2 ? 1U << next_random(&chance) % 8 : 0;
        ((unsigned char *)bytes)[at] ^= bit;
        CHECK(fd_write_file(path, O_TRUNC, bytes, bit ? size : at, NULL) == FD_OK);
        ((unsigned char *)bytes)[at] ^= bit;
        fd_report *report = compare(sound, spoiled);
        CHECK(report->verdict == FD_INCONCLUSIVE && report->lacking.count);
        fd_report_free(report);
    }
}

int main(void) {
    CHECK(mkdtemp(root));
    RUN(ops_that_feed_nothing_make_no_difference);
    RUN(any_fault_is_placed_at_its_op_in_either_order);
    RUN(unrelated_runs_diverge);
    RUN(damage_is_neither_identical_nor_blamed_on_training);
    CHECK(nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS) == 0);
    fd_arena_free(&arena);
    return finish();
}
