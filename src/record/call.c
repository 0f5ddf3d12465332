/* What one op's tensors and arguments become in a trace. */
#include <stdlib.h>

#include "fingerprint/signs.h"
#include "record/dump.h"
#include "record/recorder.h"
#include "record/table_rows.h"
#include "trace/extent.h"

/* An entry may be a whole dataset mapped from disk. Above this size it is fingerprinted only where
 * ops read it. */
#define LARGEST_ENTRY ((int64_t)256 << 20)

typedef struct new_tensor {
    fd_call *call;
    const fd_operand *operand;
    bool is_describable;
    fd_detail detail;
    const void *on_gpu; /* its data, if a GPU is to fingerprint it */
    fd_new_access access;
} new_tensor;

fd_call *fd_call_new(void) { return calloc(1, sizeof(fd_call)); }

void fd_call_free(fd_call *call) {
    if (call) {
        fd_dump_drop(call);
        fd_pending_forget(&call->gpu_pending);
        fd_arena_free(&call->inflight.arena);
        fd_arena_free(&call->arena);
        free(call);
    }
}

static void begin_on_streams(fd_call *call) {
    fd_streams *streams = call->recorder->streams;
    fd_pending_forget(&call->gpu_pending);
    call->has_stream = call->is_queued = false;
    call->op.order.after.count = 0;
    call->op.order.time = streams ? __atomic_add_fetch(&streams->now, 1, __ATOMIC_RELAXED) : 0;
}

void fd_call_begin(fd_call *call, fd_recorder *recorder, const fd_place *place) {
    fd_new_op *op = &call->op;
    call->recorder = recorder;
    op->place = *place;
    op->flags = 0;
    op->link = op->module_call = op->loader = 0;
    op->arguments.count = op->accesses.count = op->rows.count = 0;
    op->is_mark_list = false;
    fd_reuse_begin(call);
    if (recorder->streams || call->gpu_pending.gpu) {
        begin_on_streams(call);
    }
    if (recorder->dumper || call->dump) {
        fd_dump_begin(call);
    }
    fd_position_begin(call);
}

static fd_status make_argument_room(void *context, fd_error *error) {
    (void)error;
    fd_call *call = context;
    FD_RESERVE(&call->arena, call->op.arguments, call->op.arguments.count + 1);
    return FD_OK;
}

static uint32_t stored_slot(uint32_t slot) {
    return slot < FD_SLOT_LIMIT ? slot : FD_RESULT_SLOT - 1;
}

static void add_argument(fd_call *call, uint32_t slot, fd_value_type type, uint64_t bits) {
    fd_new_op *op = &call->op;
    if (op->arguments.count < op->arguments.capacity ||
        fd_locked(call->recorder, make_argument_room, call)) {
        op->arguments.items[op->arguments.count++] =
            (fd_new_argument){stored_slot(slot), type, bits};
    }
}

void fd_call_integer(fd_call *call, uint32_t slot, int64_t value) {
    add_argument(call, slot, FD_INTEGER, (uint64_t)value);
}

void fd_call_real(fd_call *call, uint32_t slot, double value) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    add_argument(call, slot, FD_REAL, bits);
}

void fd_call_flag(fd_call *call, uint32_t slot, bool value) {
    add_argument(call, slot, FD_FLAG, value);
}

void fd_call_text(fd_call *call, uint32_t slot, fd_id value) {
    add_argument(call, slot, FD_TEXT, value);
}

/* Whatever passes here, the reader must accept. */
static bool is_describable(const fd_operand *operand) {
    const fd_tensor *tensor = &operand->tensor;
    return tensor->ndim >= 0 && tensor->ndim <= FD_MAX_DIMS && (tensor->shape || !tensor->ndim) &&
           (unsigned)tensor->dtype < FD_DTYPE_COUNT &&
           (uint64_t)operand->offset < FD_NUMBER_LIMIT &&
           (unsigned)operand->device <= FD_OTHER_DEVICE &&
           operand->signs <= (FD_CONJUGATED | FD_NEGATED) &&
           (!tensor->global_shape || tensor->global_offset) && fd_is_countable(tensor);
}

static void note_storage(fd_recorder *recorder, fd_storage *storage, fd_kind kind,
                         fd_new_access *access) {
    if (!storage->serial) {
        __atomic_store_n(&storage->serial, ++recorder->writer.storage_count, __ATOMIC_RELEASE);
    }
    const uint64_t step = recorder->step + 1;
    access->storage = storage->serial;
    access->earlier_step =
        storage->written_step == step ? storage->previous_step : storage->written_step;
    if (access->use == FD_WRITES) {
        storage->previous_step = access->earlier_step;
        storage->written_step = step;
    }
    if (access->use == FD_WILL_RECEIVE || (access->use == FD_WRITES && kind != FD_ALLOCATE)) {
        storage->has_data = true;
    }
}

/* Follows which storages hold something that was computed from a model's weights, since only such a
 * value is a result when the job reads it out. An op hands that on from its reads to its writes. */
static void follow_weights(fd_new_op *op, fd_storage *storage, fd_use use) {
    fd_place *place = &op->place;
    uint8_t added = 0;
    if (place->kind == FD_MARK) {
        const bool is_output = place->role == FD_MODULE_OUTPUT || place->role == FD_MODEL_OUTPUT;
        added = is_output && place->phase != FD_DATA ? FD_FROM_WEIGHTS : 0;
        added |= place->role == FD_INITIAL_PARAMETER ? FD_FROM_WEIGHTS | FD_UPDATED : 0;
    } else if (use == FD_WRITES || use == FD_WILL_RECEIVE) {
        added = op->flags & FD_OP_READS_WEIGHTS ? FD_FROM_WEIGHTS : 0;
    }
    const uint8_t lineage = __atomic_load_n(&storage->lineage, __ATOMIC_RELAXED);
    if (added & ~lineage) {
        __atomic_fetch_or(&storage->lineage, added, __ATOMIC_RELAXED);
    }
    if (place->kind == FD_MARK) {
        place->traits |= place->role == FD_FINAL_STATE && (lineage & FD_UPDATED) ? FD_TRAINED : 0;
    } else if (use == FD_READS && (lineage & FD_FROM_WEIGHTS)) {
        op->flags |= FD_OP_READS_WEIGHTS;
        place->role = place->kind == FD_ESCAPE ? FD_READ_OUT : place->role;
    }
}

static fd_status append_access(void *context, fd_error *error) {
    new_tensor *tensor_entry = context;
    fd_call *call = tensor_entry->call;
    fd_writer *writer = &call->recorder->writer;
    const fd_operand *operand = tensor_entry->operand;
    const fd_kind kind = call->op.place.kind;
    if (!tensor_entry->is_describable) {
        return FD_FAIL(error, FD_INVALID, "an op was given a tensor with an impossible layout");
    }
    if (call->op.is_mark_list && !fd_tables_know(&writer->tables, &call->op.place)) {
        return FD_FAIL(error, FD_INVALID, "a mark names what this recorder does not know");
    }
    const bool is_new = operand->storage && !operand->storage->serial;
    tensor_entry->access.layout = fd_tables_layout(&writer->tables, operand);
    tensor_entry->access.type_key = fd_type_key(&operand->tensor);
    if (operand->storage) {
        note_storage(call->recorder, operand->storage, kind, &tensor_entry->access);
        follow_weights(&call->op, operand->storage, tensor_entry->access.use);
        if (kind == FD_LAUNCH) {
            fd_inflight_add_buffer(&call->inflight, operand,
                                   tensor_entry->access.use == FD_WILL_RECEIVE);
        }
    }
    if (call->recorder->streams) {
        fd_streams_note_access(call, operand, &tensor_entry->access);
    }
    if (tensor_entry->on_gpu && !tensor_entry->access.is_reused) {
        fd_tensor tensor = operand->tensor;
        tensor.data = tensor_entry->on_gpu;
        fd_pending_add(call, &tensor, operand->device, tensor_entry->detail, &tensor_entry->access);
    }
    if (!tensor_entry->access.is_reused) {
        fd_reuse_keep(call, operand, tensor_entry->detail, is_new, &tensor_entry->access);
    }
    tensor_entry->access.mark.name = call->op.place.name;
    tensor_entry->access.mark.module_class = call->op.place.module_class;
    tensor_entry->access.mark.traits = call->op.place.traits;
    FD_PUSH(&call->arena, call->op.accesses, tensor_entry->access);
    return FD_OK;
}

static fd_status append_if_kept(void *context, fd_error *error) {
    new_tensor *tensor_entry = context;
    return fd_reuse_find(tensor_entry->call, tensor_entry->operand, tensor_entry->detail,
                         &tensor_entry->access)
               ? append_access(context, error)
               : FD_OK;
}

/* One that a GPU is to give counts as unreadable until it comes. One that is reused is appended. */
static fd_evidence take_fingerprint(new_tensor *tensor_entry) {
    fd_call *call = tensor_entry->call;
    fd_recorder *recorder = call->recorder;
    const fd_operand *operand = tensor_entry->operand;
    const bool is_on_gpu = recorder->streams && fd_is_gpu_operand(call, operand);
    if (is_on_gpu) {
        tensor_entry->on_gpu = operand->signs ? NULL : fd_pending_prepare(call, operand);
    }
    if (fd_reuse_may_find(call, operand, tensor_entry->access.use) &&
        fd_locked(recorder, append_if_kept, tensor_entry) && tensor_entry->access.is_reused) {
        return tensor_entry->access.evidence;
    }
    if (is_on_gpu) {
        return FD_UNREADABLE;
    }
    /* That leaves a GPU's tensors only if they have no elements. */
    const bool is_here =
        operand->device == FD_CPU || (recorder->streams && operand->device == FD_CUDA);
    fd_fingerprint *out = &tensor_entry->access.fingerprint;
    if (!is_here) {
        return FD_UNREADABLE;
    }
    const fd_status status =
        operand->sparse
            ? fd_fingerprint_sparse(&operand->tensor, operand->sparse, tensor_entry->detail, out,
                                    NULL)
            : fd_fingerprint_with_signs(&operand->tensor, operand->signs, tensor_entry->detail,
                                        recorder->host.parallel, out, NULL);
    if (status != FD_OK) {
        return FD_UNREADABLE;
    }
    return fd_evidence_of(out, operand->tensor.global_shape != NULL);
}

static bool is_huge(const fd_operand *operand) {
    const fd_span hull = fd_tensor_hull(&operand->tensor, 0);
    return hull.end - hull.start > LARGEST_ENTRY;
}

/* `indices` is NULL unless the op takes only those rows. */
static void add_access(fd_call *call, const fd_operand *operand, fd_use use,
                       const fd_operand *indices) {
    const fd_kind kind = call->op.place.kind;
    new_tensor tensor_entry = {
        .call = call,
        .operand = operand,
        .is_describable = is_describable(operand),
        .access = {.offset = operand->offset, .slot = stored_slot(operand->slot), .use = use}};
    const bool is_entry = kind == FD_ENTRY || kind == FD_FIRST_SEEN;
    /* With no ops, a wait is inferred so late that its results may have been overwritten. */
    const bool is_stale = (call->op.flags & FD_OP_INFERRED) && call->recorder->is_light;
    if (indices && tensor_entry.is_describable && is_describable(indices) &&
        fd_read_table_rows(operand, indices, &tensor_entry.access.table_rows)) {
        tensor_entry.access.has_table_rows = true;
    } else if ((use == FD_READS || use == FD_WRITES) && kind != FD_ALLOCATE &&
               tensor_entry.is_describable && !is_stale && !(is_entry && is_huge(operand))) {
        /* An op's inputs have their statistics where they were written. */
        const bool is_plain_input = use == FD_READS && kind != FD_MARK && kind != FD_ESCAPE;
        tensor_entry.detail = is_plain_input ? FD_DIGEST_ONLY : FD_FULL;
        tensor_entry.access.evidence = take_fingerprint(&tensor_entry);
    }
    if (call->dump && tensor_entry.is_describable) {
        fd_dump_tensor(call, operand, use);
    }
    if (tensor_entry.access.is_reused || fd_locked(call->recorder, append_access, &tensor_entry)) {
        fd_note_tokens(call, operand);
    }
}

/* These two are asked of every tensor, so they do without the lock. */
static bool is_first_sight(const fd_operand *operand) {
    return operand->storage && !__atomic_load_n(&operand->storage->serial, __ATOMIC_ACQUIRE);
}

static bool is_in_flight(const fd_operand *operand) {
    return operand->storage && __atomic_load_n(&operand->storage->launches, __ATOMIC_ACQUIRE) &&
           is_describable(operand);
}

static bool was_filled_unseen(const fd_operand *operand) {
    return operand->storage && operand->storage->expects_data && !operand->storage->has_data;
}

static void add_first_sight(const fd_call *reader, const fd_operand *operand) {
    fd_place place = reader->op.place;
    place.kind = FD_FIRST_SEEN;
    place.role = FD_NO_ROLE;
    place.name = fd_recorder_string(reader->recorder, "first seen");
    place.overload = place.parameters = 0;
    place.traits = 0;
    fd_call entry = {0};
    fd_call_begin(&entry, reader->recorder, &place);
    fd_call_belongs(&entry, reader->op.module_call, reader->op.loader, 0);
    fd_operand local = *operand;
    local.slot = FD_RESULT_SLOT;
    local.tensor.global_shape = local.tensor.global_offset = NULL;
    add_access(&entry, &local, FD_WRITES, NULL);
    fd_call_end(&entry, false);
    fd_arena_free(&entry.arena);
}

static bool is_written_elsewhere(fd_recorder *recorder, const fd_operand *operand) {
    return recorder->streams && operand->device == FD_CUDA && operand->tensor.data &&
           !fd_streams_have_written(recorder, operand);
}

static void add_read(fd_call *call, const fd_operand *operand, const fd_operand *indices) {
    const fd_kind kind = call->op.place.kind;
    if (!call->recorder->is_light &&
        (is_first_sight(operand) || (kind != FD_VIEW && was_filled_unseen(operand)))) {
        add_first_sight(call, operand);
    }
    if (kind == FD_VIEW) {
        add_access(call, operand, FD_VIEW_BASE, NULL);
        return;
    }
    const bool is_changing =
        is_in_flight(operand) && fd_inflight_before_use(call->recorder, operand, &call->op.place);
    /* A mark is a read of ours, not the job's, so it could catch a collective or another stream in
     * the middle of a write. */
    if (kind != FD_MARK || !(is_changing || is_written_elsewhere(call->recorder, operand))) {
        add_access(call, operand, FD_READS, indices);
    }
}

void fd_call_read(fd_call *call, const fd_operand *operand) { add_read(call, operand, NULL); }

void fd_call_read_rows(fd_call *call, const fd_operand *table, const fd_operand *indices) {
    /* A collective may be changing the indices under us. */
    const bool has_rows = call->op.place.kind == FD_COMPUTE && !is_in_flight(indices);
    add_read(call, table, has_rows ? indices : NULL);
}

void fd_call_mark(fd_call *call, fd_id name, fd_id module_class, uint32_t traits,
                  const fd_operand *operand) {
    fd_new_op *op = &call->op;
    if (op->place.kind != FD_MARK || op->arguments.count ||
        (op->accesses.count && !op->is_mark_list)) {
        fd_recorder_fail(call->recorder, "fd_call_mark needs a mark that has nothing else");
        return;
    }
    op->place.name = name;
    op->place.module_class = module_class;
    op->place.traits = traits;
    op->is_mark_list = true;
    if (call->recorder->dumper) {
        fd_dump_begin(call);
    }
    fd_call_read(call, operand);
    /* Saved tensors and the rows of tokens belong to one op. */
    if (call->recorder->dumper || (op->flags & FD_OP_ROWS)) {
        fd_call_end(call, false);
        op->flags = 0;
        op->accesses.count = op->rows.count = 0;
    }
}

void fd_call_refer(fd_call *call, const fd_operand *operand) {
    fd_operand shape = *operand;
    /* Numbering a new storage here would hide its first sight from the op that does read it. */
    if (is_first_sight(operand)) {
        shape.storage = NULL;
    }
    add_access(call, &shape, FD_VIEW_BASE, NULL);
}

void fd_call_will_write(fd_call *call, const fd_operand *operand) {
    if (is_in_flight(operand)) {
        fd_inflight_before_use(call->recorder, operand, &call->op.place);
    }
}

void fd_call_stream(fd_call *call, const fd_stream *stream) {
    call->stream = *stream;
    call->has_stream = call->is_queued = call->recorder->streams != NULL;
}

void fd_call_start(fd_call *call) { fd_pending_launch(call); }

void fd_call_write(fd_call *call, const fd_operand *operand) {
    const fd_kind kind = call->op.place.kind;
    const fd_use use = kind == FD_LAUNCH ? FD_WILL_RECEIVE : FD_WRITES;
    add_access(call, operand, kind == FD_VIEW ? FD_VIEW_RESULT : use, NULL);
}

void fd_call_draw(fd_call *call, const fd_draw *draw) {
    call->op.flags |= FD_OP_DRAW;
    call->op.draw = *draw;
}

void fd_call_launch(fd_call *call, const fd_launch *launch) {
    call->op.flags |= FD_OP_COLLECTIVE;
    call->op.launch = *launch;
}

void fd_call_belongs(fd_call *call, uint64_t module_call, uint64_t loader, uint64_t forward) {
    call->op.module_call = module_call;
    call->op.loader = loader;
    call->op.link = forward;
}

static bool is_well_formed(const fd_recorder *recorder, const fd_new_op *op) {
    const fd_writer *writer = &recorder->writer;
    const fd_id strings = writer->tables.counts[FD_TABLE_STRING];
    for (size_t i = 0; i < op->arguments.count; i++) {
        if (op->arguments.items[i].type == FD_TEXT && op->arguments.items[i].bits > strings) {
            return false;
        }
    }
    const bool is_launch = op->flags & FD_OP_COLLECTIVE;
    if (is_launch && (op->launch.group > strings || (unsigned)op->launch.pattern > FD_BARRIER)) {
        return false;
    }
    return fd_tables_know(&writer->tables, &op->place) && op->link <= recorder->op_count &&
           is_launch == (op->place.kind == FD_LAUNCH);
}

static fd_status append_op(void *context, fd_error *error) {
    fd_call *call = context;
    fd_recorder *recorder = call->recorder;
    fd_new_op *op = &call->op;
    if (!is_well_formed(recorder, op)) {
        return FD_FAIL(error, FD_INVALID,
                       "an op names what this recorder does not know, or is half a launch");
    }
    const bool is_launch = op->place.kind == FD_LAUNCH;
    op->sequence = is_launch ? fd_inflight_sequence(recorder, &op->launch) : 0;
    recorder->op_count += op->is_mark_list ? op->accesses.count : 1;
    call->inflight.serial = recorder->op_count;
    if (recorder->streams) {
        fd_streams_note_op(call, call->inflight.serial);
    }
    FD_TRY(fd_queue_op(call, error));
    if (is_launch) {
        fd_inflight_launch(recorder, call);
    }
    return FD_OK;
}

uint64_t fd_call_end(fd_call *call, bool threw) {
    if (call->op.place.kind == FD_MARK && !call->op.accesses.count && !call->op.arguments.count) {
        return 0;
    }
    call->op.flags |= threw ? FD_OP_THREW : 0;
    if (call->recorder->streams) {
        fd_pending_launch(call);
    }
    const uint64_t serial = fd_locked(call->recorder, append_op, call) ? call->inflight.serial : 0;
    fd_reuse_end(call);
    if (call->recorder->streams) {
        fd_pending_forget(&call->gpu_pending);
        fd_queue_trim(call->recorder);
    }
    if (call->recorder->dumper) {
        fd_dump_end(call, serial);
    }
    return serial;
}
