/* Collectives between their launch and their wait.
 *
 * A collective's results exist only once it is over, so they are fingerprinted at the job's own
 * wait. We never wait for one ourselves: that would hide the races that we look for. */
#include "base/occurrence.h"
#include "record/recorder.h"
#include "trace/extent.h"

typedef enum ending {
    WAITED_FOR, /* on a GPU, by the current stream */
    SEEN_OVER,  /* by the host */
    INFERRED
} ending;

typedef struct inflight_query {
    fd_recorder *recorder;
    bool (*matches)(const struct inflight_query *, const fd_inflight *);
    uint64_t serial;
    fd_id group;
    const fd_storage *storage;
    fd_span hull;
    const fd_place *place;
    bool found;
    fd_inflight taken;
} inflight_query;

void fd_inflight_add_buffer(fd_inflight *inflight, const fd_operand *operand, bool is_result) {
    fd_buffer buffer = {*operand, is_result};
    fd_tensor *tensor = &buffer.operand.tensor;
    const size_t size = (size_t)tensor->ndim * sizeof(int64_t);
    tensor->shape = fd_copy(&inflight->arena, tensor->shape, size);
    tensor->strides = tensor->strides ? fd_copy(&inflight->arena, tensor->strides, size) : NULL;
    tensor->global_shape = tensor->global_offset = NULL;
    FD_PUSH(&inflight->arena, inflight->buffers, buffer);
    inflight->is_on_gpu |= operand->device == FD_CUDA;
    __atomic_add_fetch(&operand->storage->launches, 1, __ATOMIC_RELEASE);
}

uint64_t fd_inflight_sequence(fd_recorder *recorder, const fd_launch *launch) {
    uint64_t channel = fd_mix(0, launch->group);
    if (fd_is_message(launch->pattern)) {
        channel = fd_mix(fd_mix(channel, launch->pattern), (uint32_t)launch->peer);
        channel = fd_mix(channel, (uint32_t)launch->tag);
    }
    return fd_count_occurrence(&recorder->writer.arena, &recorder->launch_counts, channel);
}

void fd_inflight_launch(fd_recorder *recorder, fd_call *call) {
    fd_inflight *inflight = &call->inflight;
    inflight->step = recorder->step;
    inflight->sequence = call->op.sequence;
    inflight->launch = call->op.launch;
    inflight->place = call->op.place;
    if (call->op.flags & FD_OP_THREW) {
        fd_inflight_release(inflight);
    } else {
        FD_PUSH(&recorder->writer.arena, recorder->inflight_ops, *inflight);
        fd_position_launch(recorder, inflight);
    }
    *inflight = (fd_inflight){.serial = inflight->serial};
}

void fd_inflight_release(fd_inflight *inflight) {
    for (size_t i = 0; i < inflight->buffers.count; i++) {
        __atomic_sub_fetch(&inflight->buffers.items[i].operand.storage->launches, 1,
                           __ATOMIC_RELEASE);
    }
    fd_arena_free(&inflight->arena);
}

void fd_inflight_expire(fd_recorder *recorder) {
    size_t kept = 0;
    for (size_t i = 0; i < recorder->inflight_ops.count; i++) {
        fd_inflight *inflight = &recorder->inflight_ops.items[i];
        if (recorder->step - inflight->step < FD_LONGEST_FLIGHT_STEPS) {
            recorder->inflight_ops.items[kept++] = *inflight;
        } else {
            fd_inflight_release(inflight);
        }
    }
    recorder->inflight_ops.count = kept;
}

void fd_inflight_lose_gpu_waits(fd_recorder *recorder) {
    for (size_t i = 0; i < recorder->inflight_ops.count; i++) {
        recorder->inflight_ops.items[i].launch.visible_wait &=
            !recorder->inflight_ops.items[i].is_on_gpu;
    }
}

static size_t find(const inflight_query *query) {
    const fd_recorder *recorder = query->recorder;
    size_t at = 0;
    while (at < recorder->inflight_ops.count &&
           !query->matches(query, &recorder->inflight_ops.items[at])) {
        at++;
    }
    return at;
}

static fd_status take(void *context, fd_error *error) {
    (void)error;
    inflight_query *query = context;
    fd_recorder *recorder = query->recorder;
    const size_t at = find(query);
    query->found = at < recorder->inflight_ops.count;
    if (query->found) {
        fd_inflight *inflight = &recorder->inflight_ops.items[at];
        query->taken = *inflight;
        memmove(inflight, inflight + 1, (--recorder->inflight_ops.count - at) * sizeof *inflight);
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

static void complete(fd_recorder *recorder, fd_inflight *inflight, const fd_place *where,
                     ending how) {
    const bool inferred = how == INFERRED;
    fd_place place = inferred || !where ? inflight->place : *where;
    place.kind = FD_WAIT;
    place.role = FD_NO_ROLE;
    place.name = inflight->place.name;
    place.overload = inflight->place.overload;
    place.parameters = inflight->place.parameters;
    if (!inferred) {
        fd_position_wait(recorder, inflight, &place, true);
    }
    fd_call wait = {0};
    fd_call_begin(&wait, recorder, &place);
    wait.op.link = inflight->serial;
    wait.orders_stream = how == WAITED_FOR;
    wait.op.flags = inferred ? FD_OP_INFERRED : 0;
    for (size_t i = 0; i < inflight->buffers.count; i++) {
        if (inflight->buffers.items[i].is_result) {
            write_result(&wait, inflight->buffers.items[i].operand);
        }
    }
    fd_call_end(&wait, false);
    fd_arena_free(&wait.arena);
    pthread_mutex_lock(&recorder->lock);
    fd_inflight_release(inflight);
    pthread_mutex_unlock(&recorder->lock);
}

static bool complete_next(inflight_query *query, const fd_place *place, ending how) {
    if (!fd_locked(query->recorder, take, query) || !query->found) {
        return false;
    }
    complete(query->recorder, &query->taken, place, how);
    return true;
}

static bool has_serial(const inflight_query *query, const fd_inflight *inflight) {
    return inflight->serial == query->serial;
}

static bool precedes_in_group(const inflight_query *query, const fd_inflight *inflight) {
    return inflight->launch.group == query->group && inflight->serial < query->serial &&
           !fd_is_message(inflight->launch.pattern);
}

static bool uses(const inflight_query *query, const fd_inflight *inflight, bool results_only) {
    for (size_t i = 0; i < inflight->buffers.count; i++) {
        const fd_buffer *buffer = &inflight->buffers.items[i];
        if (buffer->operand.storage == query->storage && (buffer->is_result || !results_only) &&
            fd_span_overlaps(query->hull,
                             fd_tensor_hull(&buffer->operand.tensor, buffer->operand.offset))) {
            return true;
        }
    }
    return false;
}

static bool writes_there(const inflight_query *query, const fd_inflight *inflight) {
    return uses(query, inflight, true);
}

/* Its inputs may be read while it runs, so only the use of a result shows that it is over. */
static bool is_unseen_there(const inflight_query *query, const fd_inflight *inflight) {
    return !inflight->launch.visible_wait && uses(query, inflight, true);
}

/* A collective whose wait we cannot see may have finished long ago. */
static bool precedes_on_gpu(const inflight_query *query, const fd_inflight *inflight) {
    return inflight->is_on_gpu && inflight->launch.visible_wait &&
           precedes_in_group(query, inflight);
}

/* A barrier returns only when its group's earlier collectives are over. On a GPU that holds for any
 * collective, since NCCL runs a group's one after another. */
static void complete_earlier(fd_recorder *recorder, const fd_inflight *over,
                             const fd_place *place) {
    const bool is_barrier = over->launch.pattern == FD_BARRIER;
    inflight_query query = {.recorder = recorder,
                            .matches = is_barrier ? precedes_in_group : precedes_on_gpu,
                            .serial = over->serial,
                            .group = over->launch.group};
    if (is_barrier || (over->is_on_gpu && !fd_is_message(over->launch.pattern))) {
        while (complete_next(&query, place, is_barrier ? SEEN_OVER : WAITED_FOR)) {
        }
    }
}

void fd_recorder_wait(fd_recorder *recorder, uint64_t launch, const fd_place *place) {
    inflight_query query = {.recorder = recorder, .matches = has_serial, .serial = launch};
    if (complete_next(&query, place, WAITED_FOR)) {
        complete_earlier(recorder, &query.taken, place);
    } else {
        fd_streams_wait_again(recorder, launch);
    }
}

void fd_recorder_wait_storage(fd_recorder *recorder, const fd_storage *storage,
                              const fd_place *place) {
    inflight_query query = {
        .recorder = recorder, .matches = writes_there, .storage = storage, .hull = {0, INT64_MAX}};
    while (complete_next(&query, place, WAITED_FOR)) {
        complete_earlier(recorder, &query.taken, place);
    }
}

static fd_status begin_wait(void *context, fd_error *error) {
    (void)error;
    const inflight_query *query = context;
    const size_t at = find(query);
    if (at < query->recorder->inflight_ops.count) {
        const fd_inflight *inflight = &query->recorder->inflight_ops.items[at];
        fd_position_wait(query->recorder, inflight, query->place ? query->place : &inflight->place,
                         false);
    }
    return FD_OK;
}

void fd_recorder_will_wait(fd_recorder *recorder, uint64_t launch, const fd_place *place) {
    inflight_query query = {
        .recorder = recorder, .matches = has_serial, .serial = launch, .place = place};
    fd_locked(recorder, begin_wait, &query);
}

void fd_recorder_will_wait_storage(fd_recorder *recorder, const fd_storage *storage,
                                   const fd_place *place) {
    inflight_query query = {.recorder = recorder,
                            .matches = writes_there,
                            .storage = storage,
                            .hull = {0, INT64_MAX},
                            .place = place};
    fd_locked(recorder, begin_wait, &query);
}

static bool is_unseen(const inflight_query *query, const fd_inflight *inflight) {
    (void)query;
    return !inflight->launch.visible_wait;
}

void fd_inflight_infer_waits(fd_recorder *recorder) {
    inflight_query query = {.recorder = recorder, .matches = is_unseen};
    while (complete_next(&query, NULL, INFERRED)) {
    }
}

static fd_status hide_wait(void *context, fd_error *error) {
    (void)error;
    const inflight_query *query = context;
    const size_t at = find(query);
    if (at < query->recorder->inflight_ops.count) {
        query->recorder->inflight_ops.items[at].launch.visible_wait = false;
    }
    return FD_OK;
}

void fd_recorder_lose_wait(fd_recorder *recorder, uint64_t launch) {
    fd_locked(recorder, hide_wait,
              &(inflight_query){.recorder = recorder, .matches = has_serial, .serial = launch});
}

static fd_status check_use(void *context, fd_error *error) {
    (void)error;
    inflight_query *query = context;
    query->found = find(query) < query->recorder->inflight_ops.count;
    return FD_OK;
}

bool fd_inflight_before_use(fd_recorder *recorder, const fd_operand *operand,
                            const fd_place *place) {
    inflight_query query = {.recorder = recorder,
                            .matches = is_unseen_there,
                            .storage = operand->storage,
                            .hull = fd_tensor_hull(&operand->tensor, operand->offset)};
    while (complete_next(&query, place, INFERRED)) {
    }
    query.matches = writes_there;
    return fd_locked(recorder, check_use, &query) && query.found;
}
