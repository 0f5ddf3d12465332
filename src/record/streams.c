/* Wherever knowledge runs out, more order is assumed, which can hide a race and never invents one.
 */
#include "record/streams.h"

#include "record/recorder.h"

enum { HOST = 0, LAST_SPECIAL_HANDLE = 2, MOST_ALLOCATIONS = 1 << 20 };

typedef struct notice {
    fd_recorder *recorder;
    const fd_stream *stream;
    uintptr_t key;
    const fd_operand *operand;
    bool answer;
} notice;

static uint64_t time_now(const fd_streams *streams) {
    return __atomic_load_n(&streams->now, __ATOMIC_RELAXED);
}

/* NULL is the host. Streams beyond the limit share the last lane. */
static uint32_t lane_of(fd_recorder *recorder, const fd_stream *stream) {
    if (!stream) {
        return HOST;
    }
    fd_streams *streams = recorder->streams;
    /* Each GPU has a default stream, and all of them have one handle. */
    const uintptr_t handle = (uintptr_t)stream->handle;
    const uint64_t key = fd_mix(handle, handle > LAST_SPECIAL_HANDLE ? 0 : stream->device_index);
    uint32_t lane = (uint32_t)fd_map_get(&streams->lane_indices, key);
    if (lane || streams->lane_count == FD_MOST_STREAMS) {
        return lane ? lane : FD_MOST_STREAMS - 1;
    }
    lane = streams->lane_count++;
    streams->lanes[lane].stream = *stream;
    fd_map_put(&recorder->writer.arena, &streams->lane_indices, key, lane);
    return lane;
}

static uint32_t current_lane(fd_recorder *recorder, uint32_t device_index) {
    return lane_of(recorder, &(fd_stream){device_index, recorder->streams->current(device_index)});
}

static void join(uint64_t *clock, const uint64_t *other, size_t count) {
    for (size_t i = 0; i < count; i++) {
        clock[i] = other[i] > clock[i] ? other[i] : clock[i];
    }
}

/* What comes before anything that is queued on the lane from now on. */
static const uint64_t *clock_of(fd_streams *streams, uint32_t lane) {
    uint64_t *clock = streams->lanes[lane].clock;
    join(clock, streams->lanes[HOST].clock, streams->lane_count);
    clock[lane] = time_now(streams);
    return clock;
}

static void wait_for_all(fd_streams *streams, uint32_t lane) {
    for (uint32_t i = 0; i < streams->lane_count; i++) {
        streams->lanes[lane].clock[i] = time_now(streams);
    }
}

static fd_event *place_of(fd_streams *streams, uintptr_t key) {
    return &streams->events[fd_mix(0, key) % FD_REMEMBERED_EVENTS];
}

static void record(fd_recorder *recorder, uint32_t lane, uintptr_t key) {
    fd_streams *streams = recorder->streams;
    fd_event *event = place_of(streams, key);
    FD_RESERVE(&recorder->writer.arena, event->clock, streams->lane_count);
    event->key = key;
    event->device_index = streams->lanes[lane].stream.device_index;
    event->clock.count = streams->lane_count;
    memcpy(event->clock.items, clock_of(streams, lane), streams->lane_count * sizeof(uint64_t));
}

static void wait_for(fd_streams *streams, uint32_t lane, uintptr_t key) {
    const fd_event *event = place_of(streams, key);
    if (event->key == key) {
        join(streams->lanes[lane].clock, event->clock.items, event->clock.count);
    } else {
        wait_for_all(streams, lane);
    }
}

/* A collective is an event too. No handle of a real one has this bit. */
static uintptr_t launch_key(uint64_t serial) { return serial | (uintptr_t)1 << 63; }

static fd_allocation *allocation_at(fd_recorder *recorder, uintptr_t start) {
    fd_streams *streams = recorder->streams;
    uint64_t number = fd_map_get(&streams->allocation_indices, start);
    if (!number) {
        if (streams->allocations.count == MOST_ALLOCATIONS) {
            streams->allocations.count = 0;
            fd_map_clear(&streams->allocation_indices);
        }
        FD_PUSH(&recorder->writer.arena, streams->allocations, (fd_allocation){0});
        number = streams->allocations.count;
        fd_map_put(&recorder->writer.arena, &streams->allocation_indices, start, number);
    }
    return &streams->allocations.items[number - 1];
}

static uintptr_t start_of(const fd_operand *operand) {
    return (uintptr_t)operand->tensor.data - (uintptr_t)operand->offset;
}

static void note_memory(fd_call *call, const fd_operand *operand, fd_new_access *access) {
    const uint32_t lane = lane_of(call->recorder, &call->stream);
    const uint64_t bit = (uint64_t)1 << lane % 64;
    fd_allocation *allocation = allocation_at(call->recorder, start_of(operand));
    allocation->held |= call->op.place.traits & FD_HOLDS ? bit : 0;
    if (access->use == FD_WRITES) {
        allocation->written = call->op.order.time;
        allocation->writer = (uint8_t)lane;
        call->recorder->streams->lanes[lane].written = call->op.order.time;
    }
    access->memory.address = start_of(operand);
    access->memory.born = allocation->born;
    access->memory.pool = allocation->home;
    access->memory.is_held = allocation->held & bit;
}

/* Marks and entries are our reads, not the job's, and an inferred wait is only a guess at its
 * stream. */
static bool takes_part(const fd_call *call, const fd_new_access *access) {
    const fd_kind kind = call->op.place.kind;
    if (kind == FD_VIEW) {
        return call->op.place.traits & FD_HOLDS;
    }
    const bool is_op = kind == FD_COMPUTE || kind == FD_ESCAPE || kind == FD_LAUNCH;
    return access->use != FD_VIEW_BASE && (is_op || (kind == FD_WAIT && call->orders_stream));
}

void fd_streams_note_access(fd_call *call, const fd_operand *operand, fd_new_access *access) {
    if (!operand->storage || !takes_part(call, access)) {
        return;
    }
    if (operand->device != FD_CUDA) {
        access->is_on_host = true;
        access->memory.is_followed = operand->storage->is_pinned;
        return;
    }
    if (!call->has_stream) {
        call->stream = (fd_stream){operand->device_index,
                                   call->recorder->streams->current(operand->device_index)};
        call->has_stream = true;
    }
    /* An op on several GPUs does not use one stream for all of them. */
    access->memory.is_followed = operand->device_index == call->stream.device_index;
    if (access->memory.is_followed && operand->tensor.data) {
        note_memory(call, operand, access);
    }
}

bool fd_streams_are_quiet(const fd_call *call) {
    fd_streams *streams = call->recorder->streams;
    const uint64_t *clock = clock_of(streams, lane_of(call->recorder, &call->stream));
    for (uint32_t i = HOST + 1; i < streams->lane_count; i++) {
        if (streams->lanes[i].written > clock[i] &&
            streams->lanes[i].stream.device_index == call->stream.device_index) {
            return false;
        }
    }
    return true;
}

static void number_lane(fd_recorder *recorder, fd_stream_state *lane, const fd_stream *stream) {
    lane->stream = *stream;
    lane->number = ++recorder->streams->numbered;
    const char *kind = (uintptr_t)lane->stream.handle > LAST_SPECIAL_HANDLE ? "side" : "default";
    fd_tables_fact(&recorder->writer.tables,
                   fd_format(&recorder->scratch, FD_STREAM_KEY "%u", lane->number),
                   fd_format(&recorder->scratch, "%s, cuda:%u", kind, lane->stream.device_index),
                   recorder->step);
}

/* The host is done with its memory when a GPU's op returns, unless that is a queued copy. */
static bool settle_accesses(fd_call *call) {
    bool has_any = false;
    for (size_t i = 0; i < call->op.accesses.count; i++) {
        fd_new_access *access = &call->op.accesses.items[i];
        access->memory.is_followed &= !access->is_on_host || !call->has_stream || call->is_queued;
        has_any |= access->memory.is_followed;
    }
    return has_any;
}

void fd_streams_note_op(fd_call *call, uint64_t serial) {
    if (!settle_accesses(call)) {
        return;
    }
    fd_recorder *recorder = call->recorder;
    fd_streams *streams = recorder->streams;
    fd_new_op *op = &call->op;
    const uint32_t lane = lane_of(recorder, call->has_stream ? &call->stream : NULL);
    if (lane != HOST && !streams->lanes[lane].number) {
        number_lane(recorder, &streams->lanes[lane], &call->stream);
    }
    if (lane != HOST && op->place.kind == FD_WAIT) {
        wait_for(streams, lane, launch_key(op->link));
        record(recorder, lane, launch_key(op->link));
    } else if (lane != HOST && op->place.kind == FD_LAUNCH) {
        record(recorder, lane, launch_key(serial));
    }
    op->flags |= FD_OP_ORDER;
    op->place.stream = streams->lanes[lane].number;
    const uint64_t *clock = clock_of(streams, lane);
    for (uint32_t i = HOST + 1; i < streams->lane_count; i++) {
        if (i != lane && streams->lanes[i].number && clock[i]) {
            FD_PUSH(&call->arena, op->order.after,
                    (fd_stream_time){streams->lanes[i].number, clock[i]});
        }
    }
}

static fd_status check_written(void *context, fd_error *error) {
    (void)error;
    notice *told = context;
    const fd_allocation *allocation = allocation_at(told->recorder, start_of(told->operand));
    const uint32_t lane = current_lane(told->recorder, told->operand->device_index);
    told->answer =
        clock_of(told->recorder->streams, lane)[allocation->writer] >= allocation->written;
    return FD_OK;
}

bool fd_streams_have_written(fd_recorder *recorder, const fd_operand *operand) {
    notice told = {.recorder = recorder, .operand = operand};
    return fd_locked(recorder, check_written, &told) && told.answer;
}

static fd_status note_second_wait(void *context, fd_error *error) {
    (void)error;
    const notice *told = context;
    fd_streams *streams = told->recorder->streams;
    const fd_event *event = place_of(streams, told->key);
    if (event->key == told->key) {
        wait_for(streams, current_lane(told->recorder, event->device_index), told->key);
    }
    return FD_OK;
}

static fd_status note_event(void *context, fd_error *error) {
    (void)error;
    const notice *told = context;
    record(told->recorder, lane_of(told->recorder, told->stream), told->key);
    return FD_OK;
}

static fd_status note_wait(void *context, fd_error *error) {
    (void)error;
    const notice *told = context;
    wait_for(told->recorder->streams, lane_of(told->recorder, told->stream), told->key);
    return FD_OK;
}

static fd_status note_synchronization(void *context, fd_error *error) {
    (void)error;
    const notice *told = context;
    fd_streams *streams = told->recorder->streams;
    if (told->stream) {
        const uint64_t *clock = clock_of(streams, lane_of(told->recorder, told->stream));
        join(streams->lanes[HOST].clock, clock, streams->lane_count);
    } else {
        wait_for_all(streams, HOST);
        fd_inflight_lose_gpu_waits(told->recorder);
    }
    return FD_OK;
}

static fd_status note_allocation(void *context, fd_error *error) {
    (void)error;
    const notice *told = context;
    const uint32_t home = lane_of(told->recorder, told->stream);
    const uint64_t born = __atomic_add_fetch(&told->recorder->streams->now, 1, __ATOMIC_RELAXED);
    *allocation_at(told->recorder, told->key) = (fd_allocation){born, .home = (uint8_t)home};
    return FD_OK;
}

static void report_to_streams(fd_recorder *recorder,
                              fd_status (*note)(void *context, fd_error *error),
                              const fd_stream *stream, uintptr_t key) {
    if (recorder->streams) {
        fd_locked(recorder, note, &(notice){.recorder = recorder, .stream = stream, .key = key});
    }
}

void fd_streams_wait_again(fd_recorder *recorder, uint64_t launch) {
    report_to_streams(recorder, note_second_wait, NULL, launch_key(launch));
}

void fd_recorder_event(fd_recorder *recorder, const fd_stream *stream, const void *event) {
    report_to_streams(recorder, note_event, stream, (uintptr_t)event);
}

void fd_recorder_wait_event(fd_recorder *recorder, const fd_stream *stream, const void *event) {
    report_to_streams(recorder, note_wait, stream, (uintptr_t)event);
}

void fd_recorder_synchronize(fd_recorder *recorder, const fd_stream *stream) {
    report_to_streams(recorder, note_synchronization, stream, 0);
}

void fd_recorder_allocation(fd_recorder *recorder, const fd_stream *stream, const void *start) {
    report_to_streams(recorder, note_allocation, stream, (uintptr_t)start);
}

static fd_status start_tracking(void *context, fd_error *error) {
    (void)error;
    fd_recorder *recorder = context;
    if (!recorder->streams) {
        recorder->streams = FD_NEW(&recorder->writer.arena, fd_streams, 1);
        recorder->streams->lane_count = HOST + 1;
    }
    return FD_OK;
}

void fd_recorder_follow_streams(fd_recorder *recorder, void *(*current)(uint32_t device_index)) {
    if (current && fd_locked(recorder, start_tracking, recorder)) {
        recorder->streams->current = current;
    }
}
