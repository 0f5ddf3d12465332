#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "double.h"
#include "gpu/compile.h"
#include "support/check.h"

/* NOLINTBEGIN(performance-no-int-to-ptr): a GPU's addresses are numbers */

enum { DEVICES = 2, MOST_STREAMS = 256, PROCESSORS = 3, DEEPEST_STACK = 4, SLOW_QUERIES = 20 };
enum { INVALID_DEVICE = 101, ILLEGAL_ADDRESS = 700 };
enum { MOST_SHARED_MEMORY = 97 }; /* an attribute that Triton asks for */

typedef struct work {
    struct work *next;
    void (*run)(void *argument);
    max_align_t argument[];
} work;

struct CUctx_st {
    bool is_spoilt;
};

struct CUstream_st {
    fd_cu_context context;
    work *first;
    work *last;
    uint64_t queued;
    uint64_t done;
    bool is_capturing;
};

struct CUevent_st {
    fd_cu_context context;
    fd_cu_stream stream;
    uint64_t position;
};

typedef struct kernel_call {
    fd_gpu_launch_args order;
    uint32_t blocks;
    bool is_spoilt;
} kernel_call;

typedef struct copy_call {
    void *to;
    const void *from;
    size_t size;
} copy_call;

static const char image[] = "compiled";
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct CUctx_st contexts[DEVICES];
static struct CUstream_st streams[MOST_STREAMS] = {{.context = &contexts[0]},
                                                   {.context = &contexts[1]}};
static size_t stream_count = DEVICES;
static double_pace pace;
static double_counts counts;
static uint64_t seed = 1;
static int captures;
static bool has_crashed;
static bool serves_runtime;
static bool only_counts;
static uint64_t queries;
static _Thread_local fd_cu_context stack[DEEPEST_STACK];
static _Thread_local int depth;
static _Thread_local unsigned capture_mode;

static void unlock(const int *unused) {
    (void)unused;
    pthread_mutex_unlock(&lock);
}

#define LOCKED __attribute__((cleanup(unlock))) const int held = pthread_mutex_lock(&lock)

static fd_cu_context current(void) {
    CHECK(depth > 0 || serves_runtime);
    return depth > 0 ? stack[depth - 1] : contexts;
}

/* A stream that the host made in another way is taken for the default one. */
static fd_cu_stream resolve(fd_cu_stream stream) {
    const bool is_ours = (uintptr_t)stream - (uintptr_t)streams < sizeof streams;
    stream = is_ours ? stream : &streams[current() - contexts];
    CHECK(stream->context == current());
    return stream;
}

/* In the default mode, such a call spoils any thread's capture. */
static void check_safe(void) {
    CHECK(!captures || capture_mode == FD_CU_STREAM_CAPTURE_MODE_RELAXED);
}

static void advance(fd_cu_stream stream, uint64_t position) {
    while (stream->first && stream->done < position) {
        work *next = stream->first;
        stream->first = next->next;
        next->run(next->argument);
        free(next);
        stream->done++;
    }
}

static void let_time_pass(void) {
    for (int turns = 0; pace == DOUBLE_AT_RANDOM && turns < 4; turns++) {
        fd_cu_stream stream = &streams[next_random(&seed) % stream_count];
        advance(stream, stream->done + next_random(&seed) % 3);
    }
}

static void queue(fd_cu_stream stream, void (*run)(void *), const void *argument, size_t size) {
    CHECK(!stream->is_capturing);
    work *added = calloc(1, sizeof *added + size);
    CHECK(added);
    added->run = run;
    memcpy(added->argument, argument, size);
    *(stream->first ? &stream->last->next : &stream->first) = added;
    stream->last = added;
    stream->queued++;
    advance(stream, pace == DOUBLE_AT_ONCE ? UINT64_MAX : 0);
}

static void run_kernel(void *argument) {
    const kernel_call *call = argument;
    if (only_counts) {
        counts.bytes += double_skip_kernel(&call->order);
        return;
    }
    double_run_kernel(&call->order, call->blocks, next_random(&seed));
    if (call->is_spoilt) {
        ((fd_gpu_result *)call->order.results)->sums.digest++;
    }
}

static void run_copy(void *argument) {
    const copy_call *call = argument;
    if (call->from) {
        memcpy(call->to, call->from, call->size);
    } else {
        memset(call->to, 0, call->size);
    }
}

static void *dirty_memory(size_t size) {
    void *memory = malloc(size);
    CHECK(memory);
    return memset(memory, 0x5a, size);
}

static fd_cu_stream new_stream(fd_cu_context context) {
    LOCKED;
    CHECK(stream_count < MOST_STREAMS);
    streams[stream_count].context = context;
    return &streams[stream_count++];
}

void double_install(void) {
    Dl_info found;
    CHECK(dladdr(image, &found));
    setenv("FIRSTDIFF_CUDA_DRIVER", found.dli_fname, 1);
    setenv("FIRSTDIFF_NVRTC", found.dli_fname, 1);
}

void double_set_pace(double_pace chosen) {
    LOCKED;
    pace = chosen;
}

fd_cu_stream double_stream(int device) { return new_stream(&contexts[device]); }

void double_queue(fd_cu_stream stream, void (*run)(void *), const void *argument, size_t size) {
    LOCKED;
    queue(stream ? stream : streams, run, argument, size);
}

void double_finish(fd_cu_stream stream) {
    LOCKED;
    advance(stream ? stream : streams, UINT64_MAX);
}

void double_finish_all(void) {
    LOCKED;
    for (size_t i = 0; i < stream_count; i++) {
        advance(&streams[i], UINT64_MAX);
    }
}

void double_set_capturing(fd_cu_stream stream, bool is_capturing) {
    LOCKED;
    captures += is_capturing - stream->is_capturing;
    stream->is_capturing = is_capturing;
}

void double_serve_runtime(void) { serves_runtime = true; }

void double_only_count(void) { only_counts = true; }

bool double_is_only_counting(void) { return only_counts; }

void double_spoil(int device) { contexts[device].is_spoilt = true; }

void double_crash(void) {
    LOCKED;
    has_crashed = true;
}

double_counts double_count(void) {
    LOCKED;
    return counts;
}

fd_cu_result cuInit(unsigned flags) { return flags; }

fd_cu_result cuGetErrorString(fd_cu_result result, const char **text) {
    *text = result == ILLEGAL_ADDRESS ? "an illegal memory access" : "invalid device ordinal";
    return 0;
}

fd_cu_result cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return ordinal < DEVICES ? 0 : INVALID_DEVICE;
}

fd_cu_result cuDeviceGetAttribute(int *value, unsigned attribute, int device) {
    CHECK(device < DEVICES);
    *value = attribute == FD_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0;
    *value = attribute == MOST_SHARED_MEMORY ? 227 << 10 : *value;
    *value = attribute == FD_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT ? PROCESSORS : *value;
    return 0;
}

fd_cu_result cuDevicePrimaryCtxRetain(fd_cu_context *context, int device) {
    *context = &contexts[device];
    return 0;
}

fd_cu_result cuCtxPushCurrent_v2(fd_cu_context context) {
    CHECK(depth < DEEPEST_STACK);
    stack[depth++] = context;
    return 0;
}

fd_cu_result cuCtxPopCurrent_v2(fd_cu_context *context) {
    *context = current();
    depth--;
    return 0;
}

fd_cu_result cuThreadExchangeStreamCaptureMode(unsigned *mode) {
    const unsigned earlier = capture_mode;
    capture_mode = *mode;
    *mode = earlier;
    return 0;
}

fd_cu_result cuModuleLoadData(fd_cu_module *module, const void *bytes) {
    CHECK(strlen(bytes) > 0);
    *module = (fd_cu_module)current();
    return 0;
}

fd_cu_result cuModuleGetFunction(fd_cu_function *function, fd_cu_module module, const char *name) {
    const bool is_ours = !strcmp(name, FD_GPU_KERNEL_NAME);
    CHECK(is_ours || serves_runtime);
    *function = is_ours ? (fd_cu_function)module : (fd_cu_function)&serves_runtime;
    return 0;
}

fd_cu_result cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, fd_cu_function function,
                                                         int threads, size_t shared) {
    CHECK((fd_cu_context)function == current() && threads == FD_GPU_THREADS && !shared);
    *blocks = 1;
    return 0;
}

fd_cu_result cuMemAlloc_v2(fd_cu_pointer *pointer, size_t size) {
    LOCKED;
    check_safe();
    *pointer = (uintptr_t)dirty_memory(size);
    return 0;
}

fd_cu_result cuMemHostAlloc(void **pointer, size_t size, unsigned flags) {
    CHECK(current() && flags & FD_CU_MEMHOSTALLOC_DEVICEMAP);
    *pointer = dirty_memory(size);
    return 0;
}

fd_cu_result cuMemHostGetDevicePointer_v2(fd_cu_pointer *mapped, void *pointer, unsigned flags) {
    CHECK(current() && !flags);
    *mapped = (uintptr_t)pointer;
    return 0;
}

fd_cu_result cuMemsetD8Async(fd_cu_pointer to, unsigned char value, size_t size,
                             fd_cu_stream stream) {
    LOCKED;
    CHECK(!value);
    queue(resolve(stream), run_copy, &(copy_call){(void *)to, NULL, size}, sizeof(copy_call));
    return 0;
}

fd_cu_result cuMemcpyHtoDAsync_v2(fd_cu_pointer to, const void *from, size_t size,
                                  fd_cu_stream stream) {
    LOCKED;
    queue(resolve(stream), run_copy, &(copy_call){(void *)to, from, size}, sizeof(copy_call));
    return 0;
}

fd_cu_result cuMemcpyDtoHAsync_v2(void *to, fd_cu_pointer from, size_t size, fd_cu_stream stream) {
    return cuMemcpyHtoDAsync_v2((uintptr_t)to, (const void *)from, size, stream);
}

fd_cu_result cuStreamCreate(fd_cu_stream *stream, unsigned flags) {
    CHECK(flags == FD_CU_STREAM_NON_BLOCKING);
    *stream = new_stream(current());
    return 0;
}

fd_cu_result cuStreamIsCapturing(fd_cu_stream stream, unsigned *status) {
    LOCKED;
    *status = resolve(stream)->is_capturing;
    return 0;
}

fd_cu_result cuStreamSynchronize(fd_cu_stream stream) {
    LOCKED;
    check_safe();
    counts.waits++;
    advance(resolve(stream), UINT64_MAX);
    return 0;
}

fd_cu_result cuStreamDestroy_v2(fd_cu_stream stream) {
    LOCKED;
    resolve(stream)->context = NULL;
    return 0;
}

fd_cu_result cuEventCreate(fd_cu_event *event, unsigned flags) {
    LOCKED;
    *event = calloc(1, sizeof **event);
    CHECK(*event && flags == FD_CU_EVENT_DISABLE_TIMING);
    (*event)->context = current();
    return 0;
}

fd_cu_result cuEventRecord(fd_cu_event event, fd_cu_stream stream) {
    LOCKED;
    event->stream = resolve(stream);
    event->position = event->stream->queued;
    counts.events++;
    CHECK(event->context == event->stream->context && !event->stream->is_capturing);
    return 0;
}

fd_cu_result cuEventQuery(fd_cu_event event) {
    LOCKED;
    check_safe();
    let_time_pass();
    const bool is_due = pace == DOUBLE_SLOW && ++queries % SLOW_QUERIES == 0;
    for (size_t i = 0; is_due && i < stream_count; i++) {
        advance(&streams[i], streams[i].done + 1);
    }
    if (has_crashed) {
        return ILLEGAL_ADDRESS;
    }
    return event->stream && event->stream->done < event->position ? FD_CU_ERROR_NOT_READY : 0;
}

fd_cu_result cuLaunchKernel(fd_cu_function function, unsigned blocks, unsigned rows,
                            unsigned layers, unsigned threads, unsigned thread_rows,
                            unsigned thread_layers, unsigned shared, fd_cu_stream stream,
                            void **parameters, void **extra) {
    LOCKED;
    if (function == (fd_cu_function)&serves_runtime) {
        return 0;
    }
    CHECK((fd_cu_context)function == current() && blocks > 0 && threads == FD_GPU_THREADS);
    CHECK(rows * layers * thread_rows * thread_layers == 1 && !shared && !extra);
    if (has_crashed) {
        return ILLEGAL_ADDRESS;
    }
    const kernel_call call = {*(fd_gpu_launch_args *)parameters[0], blocks, current()->is_spoilt};
    queue(resolve(stream), run_kernel, &call, sizeof call);
    counts.launches++;
    counts.blocks += blocks;
    return 0;
}

/* NOLINTEND(performance-no-int-to-ptr) */
