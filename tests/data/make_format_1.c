/* Made tests/data/format-1, which stays as it is so that every release is tested against it.
 *
 *     cc -D_GNU_SOURCE -Isrc -Iinclude tests/data/make_format_1.c build/libfirstdiff.a -lz -lm
 *     ./a.out NEW_FOLDER
 *
 * It holds every kind, role, pattern, use, evidence and type of argument. */
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <unistd.h>

#include "base/files.h"
#include "trace/launch.h"

/* These stand in for libc's, so that the sample says nothing about the machine that made it. */
int gethostname(char *name, size_t len) { return snprintf(name, len, "sample-host") < 0; }
char *getcwd(char *buf, size_t size) { return snprintf(buf, size, "/sample") < 0 ? NULL : buf; }

static fd_recorder *recorder;
static fd_call *call;
static fd_place place;
static const int64_t shape[] = {2, 3};
static float weights[6] = {1, 2, 3, 4, 5, 6};
static float results[6];
static fd_storage weight_storage;
static fd_storage result_storage;

static fd_id string(const char *text) { return fd_recorder_string(recorder, text); }

static void begin(fd_kind kind, fd_phase phase, const char *name) {
    place.kind = kind;
    place.phase = phase;
    place.name = string(name);
    fd_call_begin(call, recorder, &place);
}

static fd_operand matrix(const float *data, fd_storage *storage, uint32_t slot) {
    return (fd_operand){.tensor = {.data = data, .dtype = FD_FLOAT32, .ndim = 2, .shape = shape},
                        .storage = storage,
                        .slot = slot};
}

static void set_up(void) {
    begin(FD_RESEED, FD_SETUP, "torch.manual_seed");
    fd_call_draw(call, &(fd_draw){0, 7, 100, 100});
    fd_call_end(call, false);
    const fd_operand result = matrix(results, &result_storage, FD_RESULT_SLOT);
    begin(FD_ALLOCATE, FD_SETUP, "aten::empty");
    fd_call_write(call, &result);
    fd_call_end(call, false);
    begin(FD_ENTRY, FD_DATA, "aten::lift_fresh");
    fd_call_belongs(call, 0, 1, 0);
    fd_call_write(call, &result);
    fd_call_end(call, false);
}

static uint64_t forward(void) {
    const fd_operand weight = matrix(weights, &weight_storage, 0);
    const fd_operand result = matrix(results, &result_storage, FD_RESULT_SLOT);
    place.overload = string("Tensor");
    place.module = string("blocks.0");
    place.module_class = string("Block");
    place.autocast = FD_BFLOAT16;
    place.traits = FD_GRAD_ENABLED | FD_NONDETERMINISTIC;
    begin(FD_COMPUTE, FD_FORWARD, "sample::scale");
    fd_call_belongs(call, 1, 0, 0);
    fd_call_read(call, &weight);
    fd_call_real(call, 1, 0.5);
    fd_call_integer(call, 2, 0);
    fd_call_integer(call, 2, -1);
    fd_call_flag(call, 3, true);
    fd_call_text(call, 4, string("tanh"));
    fd_call_draw(call, &(fd_draw){0, 7, 100, 200});
    for (size_t i = 0; i < 6; i++) {
        results[i] = weights[i] / 2;
    }
    fd_call_write(call, &result);
    return fd_call_end(call, false);
}

static void look_at_a_column(void) {
    const fd_operand base = matrix(results, &result_storage, 0);
    fd_operand column = base;
    column.tensor = (fd_tensor){results + 1, FD_FLOAT32, 1, shape, shape + 1, NULL, NULL};
    column.offset = sizeof(float);
    column.slot = FD_RESULT_SLOT;
    begin(FD_VIEW, FD_OTHER, "aten::select");
    fd_call_read(call, &base);
    fd_call_write(call, &column);
    fd_call_end(call, false);
    begin(FD_ESCAPE, FD_OTHER, "tolist or numpy");
    fd_call_read(call, &column);
    fd_call_end(call, false);
}

static void backward(uint64_t forward_op) {
    begin(FD_REGION, FD_BACKWARD, "torch.compile");
    fd_call_end(call, false);
    place.node = string("ScaleBackward");
    place.forward_stack = place.stack;
    place.thread = 1;
    place.stream = 2;
    begin(FD_COMPUTE, FD_BACKWARD, "sample::scale_backward");
    fd_call_belongs(call, 1, 0, forward_op);
    fd_operand on_a_gpu = matrix(NULL, NULL, 0);
    on_a_gpu.device = FD_CUDA;
    on_a_gpu.device_index = 3;
    fd_call_read(call, &on_a_gpu);
    const float overflowed[6] = {NAN, INFINITY, 3, 4};
    const fd_operand hidden = matrix(overflowed, &(fd_storage){0}, FD_HIDDEN_SLOT);
    fd_call_write(call, &hidden);
    fd_call_end(call, true);
    place = (fd_place){.stack = place.stack, .parameters = place.parameters};
}

static void communicate(void) {
    const fd_operand buffer = matrix(results, &result_storage, 0);
    for (fd_pattern pattern = FD_EXCHANGE; pattern <= FD_BARRIER; pattern++) {
        const bool is_seen = pattern != FD_ELEMENTWISE;
        begin(FD_LAUNCH, FD_BACKWARD, "c10d::sample");
        fd_call_launch(call, &(fd_launch){pattern, string("0"), 2, 1,
                                          pattern < FD_BROADCAST ? -1 : 0, 5, is_seen});
        fd_call_read(call, &buffer);
        fd_call_write(call, &buffer);
        const uint64_t launch = fd_call_end(call, false);
        if (is_seen) {
            fd_recorder_wait(recorder, launch, &place);
        }
    }
}

static void mark_every_role(void) {
    fd_operand shard = matrix(weights, &weight_storage, 0);
    shard.tensor.global_shape = (const int64_t[]){4, 3};
    shard.tensor.global_offset = (const int64_t[]){2, 0};
    for (place.role = FD_LOSS; place.role <= FD_HYPERPARAMETERS; place.role++) {
        begin(FD_MARK, FD_OPTIMIZER, "weight");
        if (place.role == FD_HYPERPARAMETERS) {
            fd_call_real(call, 1, 0.125);
        } else {
            fd_call_read(call, &shard);
        }
        fd_call_end(call, false);
    }
}

int main(int count, char **words) {
    call = fd_call_new();
    fd_arena arena = {0};
    fd_launch_file launch = {.arena = &arena, .folder = count == 2 ? words[1] : NULL};
    if (count != 2 || !call ||
        fd_launch_begin(&launch, (const char *[]){"python", "train.py", "a b", NULL}, NULL) ||
        fd_recorder_open(words[1], NULL, &recorder, NULL)) {
        return 1;
    }
    fd_recorder_fact(recorder, "process.rank", "1");
    fd_recorder_fact(recorder, "process.world_size", "2");
    fd_recorder_fact(recorder, "setting.threads", "1");
    fd_recorder_source(recorder, "/sample/train.py", "def main():\n    scale(weight)\nmain()\n");
    place.stack = fd_recorder_frame(recorder, 0, "/sample/train.py", "<module>", 3);
    place.stack = fd_recorder_frame(recorder, place.stack, "/sample/train.py", "main", 2);
    place.parameters = string("self,factor,dims,keep,mode");
    set_up();
    const uint64_t forward_op = forward();
    look_at_a_column();
    backward(forward_op);
    fd_recorder_step(recorder);
    fd_recorder_step(recorder);
    fd_recorder_fact(recorder, "setting.threads", "4");
    communicate();
    mark_every_role();
    fd_call_free(call);
    char problem[4096];
    snprintf(problem, sizeof problem, "%s/problem-0.txt", words[1]);
    return fd_recorder_close(recorder, true, NULL) || fd_launch_finish(&launch, 0, NULL) ||
           fd_write_file(problem, O_CREAT, "rank 0 runs unrecorded", 22, NULL);
}
