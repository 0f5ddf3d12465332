/* Copies the tensors of an op that may be wanted. dump_matches.c and dump_rerun.c choose the ops,
 * and write the files. */
#include "record/dump.h"
#include "base/hash.h"
#include "base/text.h"
#include "firstdiff/replay.h"
#include "trace/describe.h"
#include "trace/extent.h"
#include <inttypes.h>
#include <stdlib.h>

#include "fingerprint/dtype.h"
#include "fingerprint/signs.h"

/* Brings a GPU's tensor to the host. Unlike a fingerprint this waits for the op's stream, which can
 * hide a race; but only an op that is to be saved comes here. */

typedef struct download {
    fd_gpu *gpu;
    fd_cu_stream stream;
    const char *from;
    char *to; /* NULL for pinned memory of the host's, which only has to be waited for */
    size_t bytes;
    bool is_capturing;
} download;

static fd_status copy_and_wait(void *context, fd_error *error) {
    download *job = context;
    const fd_driver *driver = &job->gpu->driver;
    unsigned capture = FD_CU_STREAM_CAPTURE_STATUS_NONE;
    FD_CU(driver, cuStreamIsCapturing, job->stream, &capture);
    job->is_capturing = capture != FD_CU_STREAM_CAPTURE_STATUS_NONE;
    if (job->is_capturing) {
        return FD_OK;
    }
    if (job->to) {
        FD_CU(driver, cuMemcpyDtoHAsync_v2, job->to, (fd_cu_pointer)job->from, job->bytes,
              job->stream);
    }
    FD_CU(driver, cuStreamSynchronize, job->stream);
    return FD_OK;
}

/* `data` is NULL if the stream is capturing a graph. */
static fd_status fetch_from_gpu(const fd_call *call, const fd_operand *operand, fd_arena *arena,
                                const void **data, fd_error *error) {
    const bool is_on_host = operand->device == FD_CPU;
    const uint32_t device = is_on_host ? call->stream.device_index : operand->device_index;
    const bool has_own_stream = call->has_stream && call->stream.device_index == device;
    const fd_span hull = fd_tensor_hull(&operand->tensor, 0);
    download job = {.stream = has_own_stream ? call->stream.handle
                                             : call->recorder->streams->current(device),
                    .from = (const char *)operand->tensor.data + hull.start,
                    .bytes = (size_t)(hull.end - hull.start)};
    job.to = is_on_host ? NULL : FD_NEW(arena, char, job.bytes);
    FD_TRY(fd_gpu_open(device, &job.gpu, error));
    FD_TRY(fd_gpu_within(job.gpu, copy_and_wait, &job, error));
    const void *fetched = is_on_host ? operand->tensor.data : job.to - hull.start;
    *data = job.is_capturing ? NULL : fetched;
    return FD_OK;
}

typedef struct addition {
    fd_call *call;
    const fd_operand *operand;
    fd_use use;
    uint64_t serial;
    fd_arena staging;
} addition;

static void read_patterns(fd_arena *arena, const char *lines, fd_strings *patterns) {
    for (char *rest = fd_format(arena, "%s", lines); rest;) {
        const char *pattern = strsep(&rest, "\n");
        if (*pattern) {
            FD_PUSH(arena, *patterns, pattern);
        }
    }
}

fd_dumper *fd_dumper_new(fd_recorder *recorder) {
    fd_arena *arena = &recorder->writer.arena;
    const char *request = getenv(FD_CONFIRM_VARIABLE);
    const char *patterns = getenv(FD_DUMP_VARIABLE);
    const char *limit = getenv(FD_DUMP_LIMIT_VARIABLE);
    fd_dumper dumper = {.limit = limit ? strtoull(limit, NULL, 10) : FD_DEFAULT_DUMP_LIMIT};
    if (request && fd_read_dump_request(request, &dumper.request)) {
        dumper.limit = dumper.request.limit;
        for (unsigned part = 0; part < FD_PART_COUNT; part++) {
            dumper.missing |= dumper.request.targets[part].occurrence ? 1U << part : 0;
        }
    } else if (patterns) {
        read_patterns(arena, patterns, &dumper.patterns);
    }
    return dumper.missing || dumper.patterns.count ? fd_copy(arena, &dumper, sizeof dumper) : NULL;
}

/* An id that the recorder never gave is refused later, when the op ends. */
static const char *text_of(const fd_tables *tables, fd_id id) {
    return id && id <= tables->texts.count ? tables->texts.items[id - 1] : "";
}

fd_site fd_site_of_call(const fd_call *call) {
    const fd_tables *tables = &call->recorder->writer.tables;
    const fd_place *place = &call->op.place;
    return (fd_site){.kind = place->kind,
                     .role = place->role,
                     .phase = place->phase,
                     .name = text_of(tables, place->name),
                     .overload = text_of(tables, place->overload),
                     .parameters = text_of(tables, place->parameters),
                     .module = text_of(tables, place->module)};
}

const char *fd_stated_rank(const fd_recorder *recorder) {
    const fd_tables *tables = &recorder->writer.tables;
    const uint64_t key =
        fd_map_get(&tables->numbers[FD_TABLE_STRING], fd_hash_string("process.rank"));
    const uint64_t value = key ? fd_map_get(&tables->fact_values, key) : 0;
    return value ? text_of(tables, value - 1) : NULL;
}

static fd_status choose(void *context, fd_error *error) {
    (void)error;
    fd_call *call = context;
    const fd_recorder *recorder = call->recorder;
    const fd_dumper *dumper = recorder->dumper;
    const fd_site site = fd_site_of_call(call);
    const fd_part part = fd_requested_part(recorder, &site);
    const bool is_wanted = part != FD_PART_COUNT || fd_matches_patterns(&dumper->patterns, &site);
    call->dump = is_wanted && !dumper->has_stopped ? calloc(1, sizeof *call->dump) : NULL;
    if (call->dump) {
        call->dump->site = site;
        call->dump->step = recorder->step;
        call->dump->rank = fd_stated_rank(recorder);
        call->dump->will_replay = part == FD_PART_OP && dumper->request.replays;
    }
    return FD_OK;
}

void fd_dump_drop(fd_call *call) {
    if (call->dump) {
        fd_arena_free(&call->dump->arena);
        free(call->dump);
        call->dump = NULL;
    }
}

void fd_dump_begin(fd_call *call) {
    fd_dump_drop(call);
    if (call->recorder->dumper) {
        fd_locked(call->recorder, choose, call);
    }
}

bool fd_call_will_replay(const fd_call *call) { return call->dump && call->dump->will_replay; }

static fd_status copy_tensor(void *context, fd_error *error) {
    addition *added = context;
    const fd_operand *operand = added->operand;
    fd_tensor tensor = operand->tensor;
    fd_dump *dump = added->call->dump;
    const char *name =
        fd_saved_name(&dump->arena, &dump->name_counts, &dump->site, operand->slot, added->use);
    const size_t bytes = fd_dense_bytes(&tensor);
    const bool follows_gpus = added->call->recorder->streams;
    const bool is_readable =
        operand->device == FD_CPU || (follows_gpus && operand->device == FD_CUDA);
    if (!is_readable || operand->sparse || !fd_dtype_size(tensor.dtype) ||
        (bytes && !tensor.data)) {
        return FD_OK;
    }
    const uint64_t limit = added->call->recorder->dumper->limit;
    if (bytes > limit - dump->bytes) {
        return FD_FAIL(error, FD_INVALID,
                       "the tensors of %s at step %" PRIu64 " exceed the limit of %" PRIu64
                       " bytes; raise --dump-limit",
                       dump->site.name, dump->step, limit);
    }
    if (follows_gpus && fd_is_gpu_operand(added->call, operand)) {
        FD_TRY(fetch_from_gpu(added->call, operand, &added->staging, &tensor.data, error));
    }
    if (tensor.data || !bytes) {
        dump->bytes += bytes;
        fd_safetensors_add(&dump->arena, &dump->contents, name, &tensor);
        const fd_dtype part = fd_dtypes[tensor.dtype].part;
        const fd_named_tensor *copy =
            &dump->contents.tensors.items[dump->contents.tensors.count - 1];
        fd_apply_signs((uint8_t *)copy->tensor.data, 0, bytes / fd_dtype_size(part), part,
                       operand->signs);
    }
    return FD_OK;
}

void fd_dump_tensor(fd_call *call, const fd_operand *operand, fd_use use) {
    fd_dump *dump = call->dump;
    if (dump->status == FD_OK && fd_is_saved_access(&dump->site, operand->slot, use)) {
        addition added = {.call = call, .operand = operand, .use = use};
        dump->status = fd_catch_oom(copy_tensor, &added, &dump->error);
        fd_arena_free(&added.staging);
    }
}

static fd_status label(void *context, fd_error *error) {
    (void)error;
    const addition *added = context;
    fd_dump *dump = added->call->dump;
    const fd_site *site = &dump->site;
    const char *const labels[][2] = {
        {"op", site->name},
        {"overload", site->overload},
        {"kind", fd_kind_name(site->kind)},
        {"role", fd_role_name(site->role)},
        {"module", site->module},
        {"phase", fd_phase_name(site->phase)},
        {"rank", dump->rank ? dump->rank : "0"},
        {"step", fd_format(&dump->arena, "%" PRIu64, dump->step)},
        {"serial", fd_format(&dump->arena, "%" PRIu64, added->serial)}};
    for (size_t i = 0; i < FD_COUNT(labels); i++) {
        FD_PUSH(&dump->arena, dump->contents.metadata,
                (fd_fact){.key = labels[i][0], .value = labels[i][1]});
    }
    return FD_OK;
}

static fd_status save_match(void *context, fd_error *error) {
    const addition *added = context;
    return fd_save_match(added->call->recorder, added->call->dump, added->serial, error);
}

void fd_dump_end(fd_call *call, uint64_t serial) {
    fd_dump *dump = call->dump;
    addition ended = {.call = call, .serial = serial};
    if (dump && dump->status == FD_OK) {
        dump->status = fd_catch_oom(label, &ended, &dump->error);
    }
    if (serial && !call->recorder->dumper->patterns.count) {
        fd_serve_dump_request(call);
    } else if (serial && dump) {
        if (dump->status == FD_OK && dump->contents.tensors.count) {
            dump->status = fd_catch_oom(save_match, &ended, &dump->error);
        }
        if (dump->status != FD_OK) {
            fd_stop_matching(call->recorder, dump->error.message);
        }
    }
    fd_dump_drop(call);
}
