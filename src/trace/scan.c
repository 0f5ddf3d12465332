#include "trace/scan.h"

#include "base/text.h"
#include "trace/segments.h"

typedef struct scan {
    fd_process *process;
    fd_definitions tables;
    fd_arena drafts;
    fd_input input;
    uint64_t next_serial;
    uint64_t first_kept;
} scan;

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
        FD_PUSH(&state->drafts, process->steps,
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
    if (payload->failed || !entry || entry->number != (int64_t)chunk->step ||
        entry->summary.ending != FD_CUT) {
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
        FD_TRY(fd_input_payload(&state->input, position, chunk, NULL, &payload, &plain, error));
        if (chunk->kind == FD_CHUNK_TABLES) {
            sound = fd_definitions_read(&state->tables, &payload);
        } else if (chunk->kind == FD_CHUNK_SUMMARY) {
            sound = read_summary(state, chunk, &payload);
        } else if (chunk->kind == FD_CHUNK_POINTER) {
            fd_pointer ops;
            sound = fd_read_pointer(&payload, &ops) && index_ops(state, chunk, &ops);
        } else if (chunk->kind == FD_CHUNK_END) {
            state->process->fate =
                fd_take_varint(&payload) == FD_FINISHED ? FD_FINISHED : FD_RAISED;
        }
    }
    return sound ? FD_OK : FD_DAMAGE(error, state->input.path, position);
}

static fd_status read_chunks(scan *state, fd_error *error) {
    fd_process *process = state->process;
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

static fd_status read_file(void *context, fd_error *error) {
    scan *state = context;
    fd_process *process = state->process;
    fd_definitions_start(&state->tables);
    const fd_status status = read_chunks(state, error);
    fd_definitions_finish(&state->tables);
    process->steps.capacity = process->steps.count;
    process->steps.items = fd_copy(state->tables.pool->arena, process->steps.items,
                                   process->steps.count * sizeof(fd_step_entry));
    /* A last chunk that is cut short is what a killed job leaves. */
    const bool is_sound = status == FD_OK || status == FD_MISSING;
    process->fate = is_sound ? process->fate : FD_CORRUPT;
    const fd_status settled =
        fd_settle_segments(process, state->first_kept, is_sound ? error : NULL);
    return is_sound ? settled : status;
}

fd_status fd_scan_process(fd_pool *pool, fd_process *process, fd_error *error) {
    scan state = {.process = process, .tables = {process, pool, &state.drafts}, .next_serial = 1};
    const fd_status status = fd_catch_oom(read_file, &state, error);
    fd_input_close(&state.input);
    fd_arena_free(&state.drafts);
    if (status == FD_NO_MEMORY) {
        *process = (fd_process){.run = process->run, .path = process->path};
    }
    return status;
}

fd_status fd_scan_alone(fd_arena *arena, fd_process *process, fd_error *error) {
    fd_pool pool = {.arena = arena};
    const fd_status status = fd_scan_process(&pool, process, error);
    fd_arena_free(&pool.index);
    return status;
}

bool fd_is_trace_name(const char *name, const char *prefix) {
    return fd_starts_with(name, prefix) && fd_ends_with(name, FD_TRACE_SUFFIX);
}
