/* A small job on the test double's GPUs, recorded through the C API. */
#ifndef FD_TESTS_GPU_SUPPORT_H
#define FD_TESTS_GPU_SUPPORT_H

#include "double/double.h"
#include "support/trace_support.h"
#include "trace/describe.h"

/* A view of floats in an allocation. */
typedef struct view {
    float *data;
    fd_storage *storage;
    int64_t first;
    int64_t count;
    int64_t stride;
    fd_device device;
    uint32_t device_index;
} view;

typedef struct addition {
    view from;
    view to;
    float amount;
} addition;

static _Thread_local fd_stream current_streams[2] = {{0, NULL}, {1, NULL}};

static inline void *current_stream(uint32_t device) { return current_streams[device].handle; }
static inline void switch_to(fd_stream stream) { current_streams[stream.device_index] = stream; }
static inline fd_stream new_stream(uint32_t device) {
    return (fd_stream){device, double_stream((int)device)};
}

static inline scratch_run start_gpu_run(void) {
    scratch_run run = start_run(NULL);
    fd_recorder_follow_streams(run.recorder, current_stream);
    switch_to((fd_stream){0, NULL});
    return run;
}

static inline view whole(float *data, fd_storage *storage, int64_t count) {
    return (view){data, storage, 0, count, 1, FD_CUDA, 0};
}

static inline view part(view from, int64_t first, int64_t count, int64_t stride) {
    from.first = first;
    from.count = count;
    from.stride = stride;
    return from;
}

static inline fd_operand operand_of(const view *from, uint32_t slot) {
    fd_operand operand = floats(from->data, from->storage, from->first, &from->count);
    operand.tensor.strides = &from->stride;
    operand.slot = slot;
    operand.device = from->device;
    operand.device_index = from->device_index;
    return operand;
}

static inline void begin_at(const scratch_run *run, fd_place place, const char *name, int line) {
    place.name = fd_recorder_string(run->recorder, name);
    place.stack = fd_recorder_frame(run->recorder, 0, "job", "main", (uint32_t)line);
    fd_call_begin(run->call, run->recorder, &place);
}

static inline void read_view(const scratch_run *run, view from) {
    const fd_operand operand = operand_of(&from, 0);
    fd_call_read(run->call, &operand);
}

static inline void write_view(const scratch_run *run, view to) {
    const fd_operand operand = operand_of(&to, FD_RESULT_SLOT);
    fd_call_write(run->call, &operand);
}

static inline void run_addition(void *argument) {
    const addition *op = argument;
    for (int64_t i = 0; i < op->to.count; i++) {
        const float x = op->from.data ? op->from.data[op->from.first + i * op->from.stride] : 0;
        op->to.data[op->to.first + i * op->to.stride] = x + op->amount;
    }
}

/* Queues to = from + amount, or a fill if `from` has no data, in a call that has begun. */
static inline uint64_t finish_addition(const scratch_run *run, view from, view to, float amount) {
    if (from.data) {
        read_view(run, from);
    }
    fd_call_start(run->call);
    const addition op = {from, to, amount};
    double_queue(current_stream(to.device_index), run_addition, &op, sizeof op);
    write_view(run, to);
    return fd_call_end(run->call, false);
}

static inline uint64_t add(const scratch_run *run, int line, view from, view to, float amount) {
    begin_at(run, (fd_place){0}, from.data ? "add" : "fill", line);
    return finish_addition(run, from, to, amount);
}

static inline uint64_t fill(const scratch_run *run, int line, view to, float amount) {
    return add(run, line, (view){0}, to, amount);
}

static inline void mark(const scratch_run *run, fd_role role, view value) {
    begin_at(run, (fd_place){.kind = FD_MARK, .role = role}, "state", 0);
    read_view(run, value);
    fd_call_end(run->call, false);
}

#endif
