/* Writes a run as large as is asked for, with no PyTorch: a chain of ops on each rank.
 *
 * many_ranks FOLDER RANKS STEPS OPS [FAULTY_RANK]
 *
 * The faulty rank's middle op gives a wrong result in the middle step, and every other rank's does
 * in the next step. Each op has a module of its own, which is the
 * worst case for the page's size. */
#include <stdlib.h>

#include "firstdiff/firstdiff.h"

enum { WIDTH = 8 };

typedef struct tensor {
    float values[WIDTH];
    fd_storage storage;
} tensor;

typedef struct process {
    fd_recorder *recorder;
    fd_call *call;
} process;

static fd_operand operand_of(tensor *from, uint32_t slot) {
    static const int64_t shape[] = {WIDTH};
    return (fd_operand){
        .tensor = {.data = from->values, .dtype = FD_FLOAT32, .ndim = 1, .shape = shape},
        .storage = &from->storage,
        .slot = slot};
}

static void mark(const process *on, fd_role role, fd_operand operand) {
    const fd_id name = fd_recorder_string(on->recorder, role == FD_LOSS ? "" : "weight");
    fd_call_begin(on->call, on->recorder, &(fd_place){.kind = FD_MARK, .role = role, .name = name});
    fd_call_read(on->call, &operand);
    fd_call_end(on->call, false);
}

static void scale(const process *on, long number, tensor *value, float fault) {
    char module[96];
    snprintf(module, sizeof module, "model.decoder.layers.%ld.experts.%ld.gate_projection",
             number / 32, number % 32);
    fd_call_begin(on->call, on->recorder,
                  &(fd_place){.phase = FD_FORWARD,
                              .name = fd_recorder_string(on->recorder, "aten::mul_"),
                              .module = fd_recorder_string(on->recorder, module)});
    const fd_operand operand = operand_of(value, 0);
    fd_call_read(on->call, &operand);
    for (int i = 0; i < WIDTH; i++) {
        value->values[i] = value->values[i] * 0.99999F + fault;
    }
    fd_call_write(on->call, &operand);
    fd_call_end(on->call, false);
}

static void train(const process *on, long steps, long ops, bool is_faulty, bool has_fault) {
    tensor weight = {.values = {1, 2, 3, 4, 5, 6, 7, 8}};
    for (long step = 0; step < steps; step++) {
        for (long op = 0; op < ops; op++) {
            const bool strikes = op == ops / 2 && step == steps / 2 + !is_faulty && has_fault;
            scale(on, op, &weight, strikes ? 0.01F : 0);
        }
        fd_operand loss = operand_of(&weight, 0);
        loss.tensor.ndim = 0;
        mark(on, FD_LOSS, loss);
        mark(on, FD_PARAMETER, operand_of(&weight, 0));
        fd_recorder_step(on->recorder);
    }
}

int main(int argc, char **argv) {
    if (argc < 5 || fd_run_create(argv[1], NULL, NULL) != FD_OK) {
        fputs("usage: many_ranks NEW_FOLDER RANKS STEPS OPS [FAULTY_RANK]\n", stderr);
        return 2;
    }
    const long faulty_rank = argc > 5 ? strtol(argv[5], NULL, 10) : -1;
    process on = {.call = fd_call_new()};
    bool is_whole = on.call;
    for (long rank = 0; is_whole && rank < strtol(argv[2], NULL, 10); rank++) {
        char number[24];
        snprintf(number, sizeof number, "%ld", rank);
        is_whole = fd_recorder_open(argv[1], NULL, &on.recorder, NULL) == FD_OK;
        if (is_whole) {
            fd_recorder_fact(on.recorder, "process.rank", number);
            fd_recorder_fact(on.recorder, "process.world_size", argv[2]);
            train(&on, strtol(argv[3], NULL, 10), strtol(argv[4], NULL, 10), rank == faulty_rank,
                  faulty_rank >= 0);
            is_whole = fd_recorder_close(on.recorder, true, NULL) == FD_OK;
        }
    }
    fd_call_free(on.call);
    return !is_whole;
}
