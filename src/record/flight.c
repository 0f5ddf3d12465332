/* Collectives between their launch and their wait.
 *
 * A collective's results exist only once it is over, so they are fingerprinted at the job's own
 * wait. We never wait for one ourselves: that would hide the races that we look for. */
#include "record/recorder.h"
#include "trace/extent.h"

typedef enum ending {
    WAITED_FOR, /* on a GPU, by the current stream */
    SEEN_OVER,  /* by the host */
    INFERRED
} ending;

typedef struct search {
    fd_recorder *recorder;
    bool (*matches)(const struct search *, const fd_flight *);
    uint64_t serial;
    fd_id group;
    const fd_storage *storage;
    fd_span hull;
    const fd_place *place;
    bool found;
    fd_flight taken;
} search;

void fd_flight_add_buffer(fd_flight *flight, const fd_operand *operand, bool is_result) {
    fd_buffer buffer = {*operand, is_result};
    fd_tensor *tensor = &buffer.operand.tensor;
    const size_t size = (size_t)tensor->ndim * sizeof(int64_t);
    tensor->shape = fd_copy(&flight->arena, tensor->shape, size);
    tensor->strides = tensor->strides ? fd_copy(&flight->arena, tensor->strides, size) : NULL;
    tensor->global_shape = tensor->global_offset = NULL;
    FD_PUSH(&flight->arena, flight->buffers, buffer);
    flight->is_on_gpu |= operand->device == FD_CUDA;
    __atomic_add_fetch(&operand->storage->launches, 1, __ATOMIC_RELEASE);
}

uint64_t fd_flight_sequence(fd_recorder *recorder, const fd_launch *launch) {
    uint64_t channel = fd_mix(0, launch->group);
    if (fd_is_message(launch->pattern)) {
        channel = fd_mix(fd_mix(channel, launch->pattern), (uint32_t)launch->peer);
        channel = fd_mix(channel, (uint32_t)launch->tag);
    }
    const uint64_t earlier = fd_map_get(&recorder->launch_counts, channel);
    fd_map_put(&recorder->writer.arena, &recorder->launch_counts, channel, earlier + 1);
    return earlier;
}

void fd_flight_launch(fd_recorder *recorder, fd_call *call) {
    fd_flight *flight = &call->flight;
    flight->step = recorder->step;
    flight->sequence = call->op.sequence;
    flight->launch = call->op.launch;
    flight->place = call->op.place;
    if (call->op.flags & FD_OP_THREW) {
        fd_flight_release(flight);
    } else {
        FD_PUSH(&recorder->writer.arena, recorder->flights, *flight);
        fd_position_launch(recorder, flight);
    }
    *flight = (fd_flight){.serial = flight->serial};
}

void fd_flight_release(fd_flight *flight) {
    for (size_t i = 0; i < flight->buffers.count; i++) {
        __atomic_sub_fetch(&flight->buffers.items[i].operand.storage->launches, 1,
                           __ATOMIC_RELEASE);
    }
    fd_arena_free(&flight->arena);
}

void fd_flight_expire(fd_recorder *recorder) {
    size_t kept = 0;
    for (size_t i = 0; i < recorder->flights.count; i++) {
        fd_flight *flight = &recorder->flights.items[i];
        if (recorder->step - flight->step < FD_LONGEST_FLIGHT_STEPS) {
            recorder->flights.items[kept++] = *flight;
        } else {
            fd_flight_release(flight);
        }
    }
    recorder->flights.count = kept;
}

void fd_flight_lose_gpu_waits(fd_recorder *recorder) {
    for (size_t i = 0; i < recorder->flights.count; i++) {
        recorder->flights.items[i].launch.visible_wait &= !recorder->flights.items[i].is_on_gpu;
    }
}

static size_t find(const search *wanted) {
    const fd_recorder *recorder = wanted->recorder;
    size_t at = 0;
    while (at < recorder->flights.count && !wanted->matches(wanted, &recorder->flights.items[at])) {
        at++;
    }
    return at;
}

static fd_status take(void *context, fd_error *error) {
    (void)error;
    search *wanted = context;
    fd_recorder *recorder = wanted->recorder;
    const size_t at = find(wanted);
    wanted->found = at < recorder->flights.count;
    if (wanted->found) {
        fd_flight *flight = &recorder->flights.items[at];
        wanted->taken = *flight;
        memmove(flight, flight + 1, (--recorder->flights.count - at) * sizeof *flight);
    }
    return FD_OK;
}

static void write_result(fd_call *wait, fd_operand operand) {
    const fd_host *host = &wait->recorder->host;
    if (!host->pin) {
        fd_call_write(wait, &operand);
        return;
    }
    size_t bytes = 0;
    const char *start = host->pin(operand.storage, &bytes);
    if (start) {
        /* FSDP shrinks the storages that it has done with. */
        if (fd_tensor_hull(&operand.tensor, operand.offset).end <= (int64_t)bytes) {
            operand.tensor.data = operand.tensor.data ? start + operand.offset : NULL;
            fd_call_write(wait, &operand);
        }
        host->unpin(operand.storage);
    }
}

static void land(fd_recorder *recorder, fd_flight *flight, const fd_place *where, ending how) {
    const bool inferred = how == INFERRED;
    fd_place place = inferred || !where ? flight->place : *where;
    place.kind = FD_WAIT;
    place.role = FD_NO_ROLE;
    place.name = flight->place.name;
    place.overload = flight->place.overload;
    place.parameters = flight->place.parameters;
    if (!inferred) {
        fd_position_wait(recorder, flight, &place, true);
    }
    fd_call wait = {0};
    fd_call_begin(&wait, recorder, &place);
    wait.op.link = flight->serial;
    wait.orders_stream = how == WAITED_FOR;
    wait.op.flags = inferred ? FD_OP_INFERRED : 0;
    for (size_t i = 0; i < flight->buffers.count; i++) {
        if (flight->buffers.items[i].is_result) {
            write_result(&wait, flight->buffers.items[i].operand);
        }
    }
    fd_call_end(&wait, false);
    fd_arena_free(&wait.arena);
    pthread_mutex_lock(&recorder->lock);
    fd_flight_release(flight);
    pthread_mutex_unlock(&recorder->lock);
}

static bool land_next(search *wanted, const fd_place *place, ending how) {
    if (!fd_locked(wanted->recorder, take, wanted) || !wanted->found) {
        return false;
    }
    land(wanted->recorder, &wanted->taken, place, how);
    return true;
}

static bool has_serial(const search *wanted, const fd_flight *flight) {
    return flight->serial == wanted->serial;
}

static bool precedes_in_group(const search *wanted, const fd_flight *flight) {
    return flight->launch.group == wanted->group && flight->serial < wanted->serial &&
           !fd_is_message(flight->launch.pattern);
}

static bool uses(const search *wanted, const fd_flight *flight, bool results_only) {
    for (size_t i = 0; i < flight->buffers.count; i++) {
        const fd_buffer *buffer = &flight->buffers.items[i];
        if (buffer->operand.storage == wanted->storage && (buffer->is_result || !results_only) &&
            fd_span_overlaps(wanted->hull,
                             fd_tensor_hull(&buffer->operand.tensor, buffer->operand.offset))) {
            return true;
        }
    }
    return false;
}

static bool writes_there(const search *wanted, const fd_flight *flight) {
    return uses(wanted, flight, true);
}

/* Its inputs may be read while it runs, so only the use of a result shows that it is over. */
static bool is_unseen_there(const search *wanted, const fd_flight *flight) {
    return !flight->launch.visible_wait && uses(wanted, flight, true);
}

/* One whose wait is out of our sight may have been over for long. */
static bool precedes_on_gpu(const search *wanted, const fd_flight *flight) {
    return flight->is_on_gpu && flight->launch.visible_wait && precedes_in_group(wanted, flight);
}

/* A barrier returns only when its group's earlier collectives are over. On a GPU that holds for any
 * collective, since NCCL runs a group's one after another. */
static void land_earlier(fd_recorder *recorder, const fd_flight *over, const fd_place *place) {
    const bool is_barrier = over->launch.pattern == FD_BARRIER;
    search wanted = {.recorder = recorder,
                     .matches = is_barrier ? precedes_in_group : precedes_on_gpu,
                     .serial = over->serial,
                     .group = over->launch.group};
    if (is_barrier || (over->is_on_gpu && !fd_is_message(over->launch.pattern))) {
        while (land_next(&wanted, place, is_barrier ? SEEN_OVER : WAITED_FOR)) {
        }
    }
}

void fd_recorder_wait(fd_recorder *recorder, uint64_t launch, const fd_place *place) {
    search wanted = {.recorder = recorder, .matches = has_serial, .serial = launch};
    if (land_next(&wanted, place, WAITED_FOR)) {
        land_earlier(recorder, &wanted.taken, place);
    } else {
        fd_streams_wait_again(recorder, launch);
    }
}

void fd_recorder_wait_storage(fd_recorder *recorder, const fd_storage *storage,
                              const fd_place *place) {
    search wanted = {
        .recorder = recorder, .matches = writes_there, .storage = storage, .hull = {0, INT64_MAX}};
    while (land_next(&wanted, place, WAITED_FOR)) {
        land_earlier(recorder, &wanted.taken, place);
    }
}

static fd_status begin_wait(void *context, fd_error *error) {
    (void)error;
    const search *wanted = context;
    const size_t at = find(wanted);
    if (at < wanted->recorder->flights.count) {
        const fd_flight *flight = &wanted->recorder->flights.items[at];
        fd_position_wait(wanted->recorder, flight, wanted->place ? wanted->place : &flight->place,
                         false);
    }
    return FD_OK;
}

void fd_recorder_will_wait(fd_recorder *recorder, uint64_t launch, const fd_place *place) {
    search wanted = {.recorder = recorder, .matches = has_serial, .serial = launch, .place = place};
    fd_locked(recorder, begin_wait, &wanted);
}

void fd_recorder_will_wait_storage(fd_recorder *recorder, const fd_storage *storage,
                                   const fd_place *place) {
    search wanted = {.recorder = recorder,
                     .matches = writes_there,
                     .storage = storage,
                     .hull = {0, INT64_MAX},
                     .place = place};
    fd_locked(recorder, begin_wait, &wanted);
}

static bool is_unseen(const search *wanted, const fd_flight *flight) {
    (void)wanted;
    return !flight->launch.visible_wait;
}

void fd_flight_infer_waits(fd_recorder *recorder) {
    search wanted = {.recorder = recorder, .matches = is_unseen};
    while (land_next(&wanted, NULL, INFERRED)) {
    }
}

static fd_status hide_wait(void *context, fd_error *error) {
    (void)error;
    const search *wanted = context;
    const size_t at = find(wanted);
    if (at < wanted->recorder->flights.count) {
        wanted->recorder->flights.items[at].launch.visible_wait = false;
    }
    return FD_OK;
}

void fd_recorder_lose_wait(fd_recorder *recorder, uint64_t launch) {
    fd_locked(recorder, hide_wait,
              &(search){.recorder = recorder, .matches = has_serial, .serial = launch});
}

static fd_status look(void *context, fd_error *error) {
    (void)error;
    search *wanted = context;
    wanted->found = find(wanted) < wanted->recorder->flights.count;
    return FD_OK;
}

bool fd_flight_before_use(fd_recorder *recorder, const fd_operand *operand, const fd_place *place) {
    search wanted = {.recorder = recorder,
                     .matches = is_unseen_there,
                     .storage = operand->storage,
                     .hull = fd_tensor_hull(&operand->tensor, operand->offset)};
    while (land_next(&wanted, place, INFERRED)) {
    }
    wanted.matches = writes_there;
    return fd_locked(recorder, look, &wanted) && wanted.found;
}
