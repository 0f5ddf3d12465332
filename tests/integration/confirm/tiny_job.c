/* A job that trains without PyTorch, so that a test can afford to run it many times.
 *
 *     tiny_job FAULT [OP]
 *
 * Its one op scales a matrix. The fault comes at step 2, and a file `finished` marks its end. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "firstdiff/firstdiff.h"
#include "firstdiff/replay.h"

enum { ROWS = 4, COLUMNS = 8, ELEMENTS = ROWS * COLUMNS, STEPS = 5, FAULTY_STEP = 2 };

static const int64_t shape[] = {ROWS, COLUMNS};
static const char *fault;
static float inputs[ELEMENTS];
static int step;
static int calls;

static bool has_fault(const char *name) { return step >= FAULTY_STEP && strcmp(fault, name) == 0; }

static bool exists(const char *file) { return access(file, F_OK) == 0; }

static void touch(const char *path, const char *text) {
    FILE *file = fopen(path, "w");
    if (!file || fputs(text, file) < 0 || fclose(file) != 0) {
        abort();
    }
}

static void scale(float *result) {
    const bool is_first_time = calls++ == FAULTY_STEP;
    for (int i = 0; i < ELEMENTS; i++) {
        result[i] = inputs[has_fault("swap") && i < 2 * COLUMNS ? i ^ COLUMNS : i] / 2;
    }
    const bool flips = has_fault("kernel") || (has_fault("once") && is_first_time) ||
                       (has_fault("glitch") && is_first_time && exists("glitch")) ||
                       (has_fault("variable") && getenv("MKL_FAULT"));
    /* Its sign, so that the test knows the values. */
    result[COLUMNS + 3] *= flips ? -1 : 1;
    result[0] += has_fault("noise") ? (float)(calls + getpid() % 100000) : 0;
}

static fd_tensor tensor_of(const float *data) {
    return (fd_tensor){.data = data, .dtype = FD_FLOAT32, .ndim = 2, .shape = shape};
}

static void replay(const char *folder, uint32_t times) {
    FILE *lines = chdir(folder) == 0 ? fopen("replays.txt", "w") : NULL;
    if (!lines) {
        abort();
    }
    touch("call.json", "{}");
    for (uint32_t i = 0; i < times; i++) {
        float result[ELEMENTS];
        scale(result);
        const fd_tensor tensor = tensor_of(result);
        fd_fingerprint print;
        fd_fingerprint_tensor(&tensor, FD_DIGEST_ONLY, NULL, &print, NULL);
        fprintf(lines, "%llx\n", (unsigned long long)print.digest);
    }
    fclose(lines);
}

static void train(fd_recorder *recorder, fd_call *call, const char *name) {
    static fd_storage storage;
    static float weight[ELEMENTS];
    const fd_place op = {.phase = FD_OPTIMIZER,
                         .name = fd_recorder_string(recorder, name),
                         .parameters = fd_recorder_string(recorder, "self")};
    const fd_place mark = {
        .kind = FD_MARK, .role = FD_PARAMETER, .name = fd_recorder_string(recorder, "weight")};
    const fd_operand operand = {.tensor = tensor_of(weight), .storage = &storage};
    for (int i = 0; i < ELEMENTS; i++) {
        weight[i] = (float)(exists("other_start") ? i + 2 : i + 1);
    }
    for (step = 0; step < STEPS; step++) {
        if (!exists("skip") || step != FAULTY_STEP) {
            fd_call_begin(call, recorder, &op);
            fd_call_read(call, &operand);
            memcpy(inputs, weight, sizeof inputs);
            scale(weight);
            fd_call_write(call, &operand);
            fd_call_end(call, false);
        }
        fd_call_begin(call, recorder, &mark);
        fd_call_read(call, &operand);
        fd_call_end(call, false);
        fd_recorder_step(recorder);
    }
}

int main(int argc, char **argv) {
    fd_recorder *recorder = NULL;
    const char *run = getenv("FIRSTDIFF_RUN");
    if (argc < 2 || !run || exists("fail") || fd_recorder_open(run, NULL, &recorder, NULL)) {
        return 3;
    }
    fault = argv[1];
    fd_recorder_environment(recorder);
    fd_set_replayer(replay);
    fd_call *call = fd_call_new();
    train(recorder, call, argc > 2 ? argv[2] : "tiny::scale_");
    fd_call_free(call);
    touch("finished", "");
    return fd_recorder_close(recorder, true, NULL);
}
