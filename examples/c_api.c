/* Records two runs of a tiny training loop and compares them, with no PyTorch. The second run's
 * learning rate decays one step early, and the report says so.
 *
 *     cc c_api.c $(pkg-config --cflags --libs firstdiff) -o c_api
 *     ./c_api good bad
 */
#include <firstdiff/firstdiff.h>

#include <stdio.h>

enum { SIZE = 8, STEPS = 5 };

typedef struct vector {
    float values[SIZE];
    fd_storage storage; /* lets the recorder follow this memory from op to op */
} vector;

typedef struct tracer {
    fd_recorder *recorder;
    fd_call *call;
} tracer;

/* `slot` says which of the op's parameters the vector is. */
static fd_operand operand_of(vector *item, uint32_t slot) {
    static const int64_t shape[] = {SIZE};
    return (fd_operand){
        .tensor = {.data = item->values, .dtype = FD_FLOAT32, .ndim = 1, .shape = shape},
        .storage = &item->storage,
        .slot = slot};
}

static void note_read(const tracer *trace, vector *item, uint32_t slot) {
    const fd_operand operand = operand_of(item, slot);
    fd_call_read(trace->call, &operand);
}

static void note_write(const tracer *trace, vector *item, uint32_t slot) {
    const fd_operand operand = operand_of(item, slot);
    fd_call_write(trace->call, &operand);
}

static void begin_op(const tracer *trace, fd_phase phase, const char *name, const char *parameters,
                     uint32_t line) {
    const fd_place place = {.kind = FD_COMPUTE,
                            .phase = phase,
                            .name = fd_recorder_string(trace->recorder, name),
                            .parameters = fd_recorder_string(trace->recorder, parameters),
                            .stack =
                                fd_recorder_frame(trace->recorder, 0, __FILE__, "train", line)};
    fd_call_begin(trace->call, trace->recorder, &place);
}

/* The gradient of half the squared distance from the weight to the target. */
static void differentiate(const tracer *trace, vector *gradient, vector *weight, vector *target,
                          uint32_t line) {
    begin_op(trace, FD_BACKWARD, "differentiate", "weight,target", line);
    note_read(trace, weight, 0);
    note_read(trace, target, 1);
    for (int i = 0; i < SIZE; i++) {
        gradient->values[i] = weight->values[i] - target->values[i];
    }
    note_write(trace, gradient, FD_RESULT_SLOT);
    fd_call_end(trace->call, false);
}

static void descend(const tracer *trace, vector *weight, vector *gradient, float lr,
                    uint32_t line) {
    begin_op(trace, FD_OPTIMIZER, "descend", "weight,gradient,lr", line);
    note_read(trace, weight, 0);
    note_read(trace, gradient, 1);
    fd_call_real(trace->call, 2, lr);
    for (int i = 0; i < SIZE; i++) {
        weight->values[i] -= lr * gradient->values[i];
    }
    note_write(trace, weight, 0);
    fd_call_end(trace->call, false);
}

/* Only differences that reach marked state count. */
static void mark_parameter(const tracer *trace, const char *name, vector *item) {
    const fd_place place = {.kind = FD_MARK,
                            .role = FD_PARAMETER,
                            .phase = FD_OPTIMIZER,
                            .name = fd_recorder_string(trace->recorder, name)};
    fd_call_begin(trace->call, trace->recorder, &place);
    note_read(trace, item, 0);
    fd_call_end(trace->call, false);
}

static void train(const tracer *trace, int decay_step) {
    vector target = {.values = {3, 1, 4, 1, 5, 9, 2, 6}};
    vector weight = {.values = {1, 1, 1, 1, 1, 1, 1, 1}};
    vector gradient = {.values = {0}};
    for (int step = 0; step < STEPS; step++) {
        differentiate(trace, &gradient, &weight, &target, __LINE__);
        descend(trace, &weight, &gradient, step < decay_step ? 0.5F : 0.125F, __LINE__);
        mark_parameter(trace, "weight", &weight);
        fd_recorder_step(trace->recorder);
    }
}

static fd_status record(const char *folder, int decay_step, fd_error *error) {
    const char *const command[] = {"c_api", NULL};
    tracer trace = {0};
    fd_status status = fd_run_create(folder, command, error);
    if (status == FD_OK) {
        status = fd_recorder_open(folder, NULL, &trace.recorder, error);
    }
    if (status != FD_OK) {
        return status;
    }
    trace.call = fd_call_new();
    if (trace.call) {
        train(&trace, decay_step);
    } else {
        fd_recorder_fail(trace.recorder, "out of memory");
    }
    fd_call_free(trace.call);
    /* Any failure along the way is reported here. */
    return fd_recorder_close(trace.recorder, true, error);
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fputs("usage: c_api A B, where A and B are new folders for the two runs\n", stderr);
        return 2;
    }
    fd_error error;
    fd_report *report = NULL;
    const bool done = record(argv[1], 3, &error) == FD_OK && record(argv[2], 2, &error) == FD_OK &&
                      fd_diff(argv[1], argv[2], NULL, &report, &error) == FD_OK &&
                      fd_report_write_text(report, stdout, false, &error) == FD_OK;
    if (!done) {
        fprintf(stderr, "c_api: %s\n", error.message);
    }
    const bool found = done && fd_report_verdict(report) == FD_DIVERGED;
    fd_report_free(report);
    return found ? 0 : 1;
}
