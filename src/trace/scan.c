#include "trace/scan.h"

#include "trace/segments.h"

typedef struct scan {
    fd_process *process;
    fd_arena *arena;
    fd_arena scratch;
    fd_input input;
    uint64_t next_serial;
    uint64_t first_kept;
} scan;

#define TAKE_FROM(cursor, table) ((table).items[fd_take_below(cursor, (table).count)])

static void read_frame(scan *state, fd_cursor *record) {
    fd_process *process = state->process;
    fd_frame *frame = FD_NEW(state->arena, fd_frame, 1);
    frame->caller = TAKE_FROM(record, process->frames);
    frame->file = TAKE_FROM(record, process->strings);
    frame->function = TAKE_FROM(record, process->strings);
    frame->line = fd_take_varint(record);
    FD_PUSH(state->arena, process->frames, frame);
}

static const int64_t *read_dims(scan *state, fd_cursor *record, int ndim, bool is_signed) {
    int64_t *dims = FD_NEW(state->arena, int64_t, ndim);
    for (int dim = 0; dim < ndim; dim++) {
        const uint64_t value = fd_take_varint(record);
        dims[dim] = is_signed ? fd_unzigzag(value) : (int64_t)(value & INT64_MAX);
    }
    return dims;
}

static void read_layout(scan *state, fd_cursor *record) {
    fd_layout *layout = FD_NEW(state->arena, fd_layout, 1);
    layout->dtype = fd_take_below(record, FD_DTYPE_COUNT);
    layout->device = fd_take_below(record, FD_OTHER_DEVICE + 1);
    layout->device_index = fd_take_varint(record);
    layout->ndim = (int)fd_take_below(record, FD_MAX_DIMS + 1);
    const bool is_shard = fd_take_varint(record);
    layout->shape = read_dims(state, record, layout->ndim, false);
    layout->strides = read_dims(state, record, layout->ndim, true);
    if (is_shard) {
        layout->global_shape = read_dims(state, record, layout->ndim, false);
        layout->global_offset = read_dims(state, record, layout->ndim, false);
    }
    const fd_tensor tensor = {.dtype = layout->dtype,
                              .ndim = layout->ndim,
                              .shape = layout->shape,
                              .strides = layout->strides,
                              .global_shape = layout->global_shape,
                              .global_offset = layout->global_offset};
    record->failed |= !fd_is_countable(&tensor);
    uint64_t elements = 1;
    for (int dim = 0; dim < layout->ndim; dim++) {
        elements *= (uint64_t)layout->shape[dim];
    }
    layout->elements = record->failed ? 0 : (int64_t)elements;
    layout->type_key = fd_type_key(&tensor);
    FD_PUSH(state->arena, state->process->layouts, layout);
}

static void read_site(scan *state, fd_cursor *record) {
    fd_process *process = state->process;
    fd_site *site = FD_NEW(state->arena, fd_site, 1);
    site->index = process->sites.count;
    site->kind = fd_take_below(record, FD_REGION + 1);
    site->role = fd_take_below(record, FD_ROLE_COUNT);
    site->phase = fd_take_below(record, FD_OTHER + 1);
    site->name = TAKE_FROM(record, process->strings);
    site->overload = TAKE_FROM(record, process->strings);
    site->parameters = TAKE_FROM(record, process->strings);
    site->stack = TAKE_FROM(record, process->frames);
    site->forward_stack = TAKE_FROM(record, process->frames);
    site->node = TAKE_FROM(record, process->strings);
    site->module = TAKE_FROM(record, process->strings);
    site->module_class = TAKE_FROM(record, process->strings);
    site->autocast = fd_take_below(record, FD_DTYPE_COUNT);
    site->traits = fd_take_varint(record);
    site->thread = fd_take_varint(record);
    site->stream = fd_take_varint(record);
    FD_PUSH(state->arena, process->sites, site);
}

static void read_fact(scan *state, fd_cursor *record) {
    fd_fact fact = {.key = TAKE_FROM(record, state->process->strings)};
    fact.value = TAKE_FROM(record, state->process->strings);
    fact.step = (int64_t)fd_take_below(record, FD_NUMBER_LIMIT);
    FD_PUSH(state->arena, state->process->facts, fact);
}

static bool read_tables(scan *state, fd_cursor *payload) {
    while (payload->left) {
        const uint64_t table = fd_take_varint(payload);
        fd_cursor record = fd_take_record(payload);
        if (table == FD_TABLE_STRING) {
            FD_PUSH(state->arena, state->process->strings,
                    fd_copy_string(state->arena, (const char *)record.at, record.left));
        } else if (table == FD_TABLE_FRAME) {
            read_frame(state, &record);
        } else if (table == FD_TABLE_LAYOUT) {
            read_layout(state, &record);
        } else if (table == FD_TABLE_SITE) {
            read_site(state, &record);
        } else if (table == FD_TABLE_FACT) {
            read_fact(state, &record);
        }
        if (record.failed) {
            return false;
        }
    }
    return true;
}

static fd_step_entry *last_step(const fd_process *process) {
    return process->steps.count ? &process->steps.items[process->steps.count - 1] : NULL;
}

static bool index_ops(scan *state, const fd_chunk *chunk, const fd_pointer *ops) {
    fd_process *process = state->process;
    const fd_step_entry *last = last_step(process);
    const int64_t number = (int64_t)chunk->step;
    const bool continues = last && last->summary.ending == FD_CUT;
    if (ops->first_serial != state->next_serial || !ops->op_count ||
        (last && (continues ? number != last->number || ops->segment != last->segment
                            : number <= last->number))) {
        return false;
    }
    if (!continues) {
        FD_PUSH(state->arena, process->steps,
                (fd_step_entry){.number = number,
                                .first_serial = ops->first_serial,
                                .segment = ops->segment,
                                .start = ops->start});
    }
    fd_step_entry *entry = &process->steps.items[process->steps.count - 1];
    entry->op_count += ops->op_count;
    entry->end = ops->end;
    state->next_serial += ops->op_count;
    state->first_kept = ops->first_kept;
    return true;
}

static bool read_summary(scan *state, const fd_chunk *chunk, fd_cursor *payload) {
    fd_summary summary = {.ending = fd_take_below(payload, FD_CLOSED + 1)};
    uint64_t *const fields[] = {&summary.roles,
                                &summary.kinds,
                                &summary.computed,
                                &summary.unreadable,
                                &summary.unreadable_roles,
                                &summary.not_finite,
                                &summary.visible_launches};
    for (size_t i = 0; i < FD_COUNT(fields); i++) {
        *fields[i] = fd_take_varint(payload);
    }
    const uint64_t digest_count = fd_take_varint(payload);
    for (size_t role = 0; role < digest_count && role < FD_ROLE_COUNT; role++) {
        summary.digests[role] = fd_take_u64(payload);
    }
    for (uint64_t role = FD_ROLE_COUNT; role < digest_count && !payload->failed; role++) {
        fd_take_u64(payload);
    }
    summary.streams = payload->left ? fd_take_varint(payload) : 0;
    fd_step_entry *entry = last_step(state->process);
    if (payload->failed || !entry || entry->number != (int64_t)chunk->step) {
        return false;
    }
    entry->summary = summary;
    state->process->roles |= summary.roles;
    return true;
}

static fd_status read_chunk(scan *state, const fd_chunk *chunk, uint64_t position,
                            fd_error *error) {
    bool sound = true;
    if (chunk->kind == FD_CHUNK_OPS) {
        sound = index_ops(state, chunk,
                          &(fd_pointer){.first_serial = chunk->first_serial,
                                        .op_count = chunk->op_count,
                                        .start = position,
                                        .end = position + fd_chunk_bytes(chunk)});
    } else {
        fd_cursor payload;
        fd_cursor plain;
        FD_TRY(fd_input_payload(&state->input, position, chunk, &state->scratch, &payload, &plain,
                                error));
        if (chunk->kind == FD_CHUNK_TABLES) {
            sound = read_tables(state, &payload);
        } else if (chunk->kind == FD_CHUNK_SUMMARY) {
            sound = read_summary(state, chunk, &payload);
        } else if (chunk->kind == FD_CHUNK_POINTER) {
            fd_pointer ops;
            sound = fd_read_pointer(&payload, &ops) && index_ops(state, chunk, &ops);
        } else if (chunk->kind == FD_CHUNK_END) {
            state->process->fate =
                fd_take_varint(&payload) == FD_FINISHED ? FD_FINISHED : FD_RAISED;
        }
        fd_arena_free(&state->scratch);
    }
    return sound ? FD_OK : FD_DAMAGE(error, state->input.path, position);
}

static fd_status read_chunks(void *context, fd_error *error) {
    scan *state = context;
    fd_process *process = state->process;
    FD_PUSH(state->arena, process->strings, "");
    FD_PUSH(state->arena, process->frames, NULL);
    FD_PUSH(state->arena, process->layouts, NULL);
    FD_PUSH(state->arena, process->sites, NULL);
    FD_TRY(fd_input_open(&state->input, process->path, error));
    uint64_t position = FD_FILE_HEADER_BYTES;
    for (uint32_t sequence = 0; position < state->input.size; sequence++) {
        fd_chunk chunk;
        FD_TRY(fd_input_chunk(&state->input, position, &chunk, error));
        process->identity = sequence ? process->identity : chunk.identity;
        if (chunk.sequence != sequence || chunk.identity != process->identity) {
            return FD_DAMAGE(error, process->path, position);
        }
        FD_TRY(read_chunk(state, &chunk, position, error));
        position += fd_chunk_bytes(&chunk);
    }
    return FD_OK;
}

fd_status fd_scan_process(fd_process *process, fd_error *error) {
    scan state = {.process = process, .arena = &process->run->arena, .next_serial = 1};
    const fd_status status = fd_guard(read_chunks, &state, error);
    fd_input_close(&state.input);
    fd_arena_free(&state.scratch);
    if (status == FD_DAMAGED) {
        process->fate = FD_CORRUPT;
    }
    /* A last chunk that is cut short is what a killed job leaves. */
    const bool is_sound = status == FD_OK || status == FD_MISSING;
    const fd_status settled =
        fd_settle_segments(process, state.first_kept, is_sound ? error : NULL);
    return is_sound ? settled : status;
}
