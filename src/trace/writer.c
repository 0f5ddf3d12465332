/* An op goes into two streams. Its structure repeats from layer to layer and is compressed; its
 * fingerprints look random and are stored as they are, which keeps zlib off most of the bytes. */
#include "trace/writer.h"

#include <inttypes.h>
#include <time.h>
#include <unistd.h>

#include "base/assert.h"
#include "base/files.h"

enum { FULL_CHUNK = 512 << 10, OP_FIELDS = 20, ACCESS_FIELDS = 6, MEMORY_FIELDS = 3 };

uint64_t fd_microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

void fd_writer_start(fd_writer *writer, const char *folder, const char *prefix) {
    writer->tables.arena = &writer->arena;
    writer->output.arena = &writer->arena;
    writer->output.identity = fd_unique_number();
    writer->output.path = fd_format(&writer->arena, "%s/%s%016" PRIx64 FD_TRACE_SUFFIX, folder,
                                    prefix, writer->output.identity);
    writer->start_time = fd_microseconds();
}

static fd_status queue_tables(fd_writer *writer, fd_error *error) {
    fd_bytes *pending = &writer->tables.pending;
    if (pending->count) {
        const fd_chunk chunk = {.kind = FD_CHUNK_TABLES, .step = writer->step};
        FD_TRY(fd_output_add(&writer->output, chunk, pending, NULL, error));
        pending->count = 0;
        writer->written.chunks++;
        writer->written.strings = writer->tables.counts[FD_TABLE_STRING];
        writer->written.frames = writer->tables.counts[FD_TABLE_FRAME];
    }
    return FD_OK;
}

static fd_status commit(fd_writer *writer, fd_error *error) {
    FD_TRY(fd_output_commit(&writer->output, error));
    fd_rotation_drop(&writer->rotation, &writer->output);
    return FD_OK;
}

static fd_status queue_ops(fd_writer *writer, bool ends_step, fd_error *error) {
    FD_TRY(queue_tables(writer, error));
    if (writer->chunk_op_count) {
        /* A reader must meet each definition before the ops that use it. */
        FD_ASSERT(!writer->tables.pending.count);
        FD_ASSERT(writer->chunk_op_count <= writer->op_count);
        const fd_chunk chunk = {.kind = FD_CHUNK_OPS,
                                .step = writer->step,
                                .op_count = writer->chunk_op_count,
                                .first_serial = writer->op_count - writer->chunk_op_count + 1};
        const fd_bytes parts[] = {writer->structure, writer->values};
        FD_TRY(writer->rotation.kept_steps
                   ? fd_rotation_add(&writer->rotation, &writer->output, chunk, parts, ends_step,
                                     error)
                   : fd_output_add(&writer->output, chunk, &parts[0], &parts[1], error));
        writer->chunk_op_count = 0;
    }
    return FD_OK;
}

static void begin_chunk(fd_writer *writer) {
    writer->structure.count = writer->values.count = 0;
    writer->first_new_storage = writer->last_storage = writer->storage_count;
    writer->last_module_call = writer->last_time = 0;
    fd_bytes_reserve(&writer->arena, &writer->structure, FD_VARINT_BYTES);
    fd_put_varint(&writer->structure, writer->first_new_storage);
}

static void put_context(fd_writer *writer, const fd_new_op *op) {
    fd_bytes *record = &writer->record;
    const uint32_t flags = op->flags | (op->link ? FD_OP_LINK : 0) |
                           (op->module_call ? FD_OP_MODULE_CALL : 0) |
                           (op->loader ? FD_OP_LOADER : 0);
    fd_put_varint(record, flags);
    if (op->link) {
        fd_put_varint(record, writer->op_count - op->link);
    }
    if (op->module_call) {
        fd_put_varint(record, fd_zigzag((int64_t)(op->module_call - writer->last_module_call)));
        writer->last_module_call = op->module_call;
    }
    if (op->loader) {
        fd_put_varint(record, op->loader);
    }
    if (flags & FD_OP_DRAW) {
        fd_put_varint(record, op->draw.generator);
        fd_put_varint(record, op->draw.seed);
        fd_put(record, &op->draw.state_before, sizeof(uint64_t));
        fd_put(record, &op->draw.state_after, sizeof(uint64_t));
    }
    if (flags & FD_OP_COLLECTIVE) {
        const fd_launch *launch = &op->launch;
        const uint64_t fields[] = {
            launch->pattern,    launch->group,           launch->group_size,
            launch->group_rank, fd_zigzag(launch->peer), fd_zigzag(launch->tag),
            op->sequence,       launch->visible_wait};
        for (size_t i = 0; i < FD_COUNT(fields); i++) {
            fd_put_varint(record, fields[i]);
        }
    }
}

static void put_argument(fd_bytes *record, const fd_new_argument *argument) {
    fd_put_varint(record, argument->slot << FD_TYPE_BITS | argument->type);
    if (argument->type == FD_REAL) {
        fd_put(record, &argument->bits, sizeof argument->bits);
    } else {
        fd_put_varint(record, fd_zigzag((int64_t)argument->bits));
    }
}

static void put_values(fd_bytes *values, const fd_new_access *access) {
    const fd_fingerprint *print = &access->fingerprint;
    if (access->has_table_rows) {
        fd_put(values, &access->table_rows, sizeof access->table_rows);
    }
    if (access->evidence == FD_BYTES) {
        fd_put(values, print->bytes, print->byte_count);
    }
    if (access->evidence == FD_DIGEST || access->evidence == FD_STATISTICS) {
        fd_put(values, &print->digest, sizeof print->digest);
    }
    if (access->evidence == FD_STATISTICS) {
        const uint8_t flags = print->flags & (FD_HAS_NAN | FD_HAS_INF);
        fd_put(values, &flags, sizeof flags);
        fd_put(values, &print->norm, sizeof print->norm);
        fd_put(values, &print->max_abs, sizeof print->max_abs);
        fd_put(values, print->sketch, sizeof print->sketch);
    }
}

static void put_access(fd_writer *writer, const fd_new_access *access) {
    fd_bytes *record = &writer->record;
    fd_put_varint(record, access->slot);
    fd_put_varint(record, access->evidence << FD_USE_BITS | access->use |
                              (access->is_reused ? FD_ACCESS_REUSED : 0) |
                              (access->has_table_rows ? FD_ACCESS_TABLE_ROWS : 0));
    fd_put_varint(record, access->layout);
    if (access->storage > writer->first_new_storage) {
        fd_put_varint(record,
                      fd_zigzag((int64_t)(access->storage - writer->last_storage)) << 1 | 1);
        writer->last_storage = access->storage;
    } else {
        fd_put_varint(record, access->storage << 1);
    }
    fd_put_varint(record, (uint64_t)access->offset);
    fd_put_varint(record, access->earlier_step ? writer->step + 1 - access->earlier_step : 0);
    put_values(&writer->values, access);
}

static void put_order(fd_writer *writer, const fd_new_op *op) {
    fd_bytes *record = &writer->record;
    const size_t fields = 2 + 2 * op->order.after.count + MEMORY_FIELDS * op->accesses.count;
    fd_bytes_reserve(&writer->arena, record, fields * FD_VARINT_BYTES);
    fd_put_varint(record, op->order.time);
    fd_put_varint(record, op->order.after.count);
    for (size_t i = 0; i < op->order.after.count; i++) {
        fd_put_varint(record, op->order.after.items[i].stream);
        fd_put_varint(record, op->order.after.items[i].time);
    }
    for (size_t i = 0; i < op->accesses.count; i++) {
        const fd_memory *memory = &op->accesses.items[i].memory;
        const uint64_t tag = (uint64_t)memory->pool << FD_MEMORY_BITS | FD_MEMORY_FOLLOWED |
                             (memory->is_held ? FD_MEMORY_HELD : 0);
        fd_put_varint(record, memory->is_followed ? tag : 0);
        if (memory->is_followed) {
            fd_put_varint(record, memory->address);
            fd_put_varint(record,
                          memory->born ? fd_zigzag((int64_t)(op->order.time - memory->born)) : 0);
        }
    }
    writer->summary.streams |= (uint64_t)1 << (op->place.stream < 63 ? op->place.stream : 63);
}

static void summarise(fd_writer *writer, const fd_new_op *op) {
    fd_summary *summary = &writer->summary;
    const fd_kind kind = op->place.kind;
    const fd_role role = kind == FD_MARK || kind == FD_ESCAPE ? op->place.role : FD_NO_ROLE;
    const uint64_t name = fd_tables_string_hash(&writer->tables, op->place.name);
    summary->kinds |= (uint64_t)1 << kind;
    summary->roles |= kind == FD_MARK || role ? (uint64_t)1 << role : 0;
    summary->computed += kind != FD_VIEW && kind != FD_ALLOCATE && kind != FD_MARK;
    summary->visible_launches += (op->flags & FD_OP_COLLECTIVE) && op->launch.visible_wait;
    for (size_t i = 0; i < op->accesses.count; i++) {
        const fd_new_access *access = &op->accesses.items[i];
        if (access->evidence == FD_UNREADABLE) {
            summary->unreadable++;
            summary->unreadable_roles |= (uint64_t)1 << role;
        } else if (access->evidence != FD_NOT_READ &&
                   (kind == FD_MARK || role || access->use == FD_WRITES)) {
            summary->digests[role] +=
                fd_mix(fd_mix(name, access->type_key), access->fingerprint.digest);
            summary->not_finite += (access->fingerprint.flags & (FD_HAS_NAN | FD_HAS_INF)) != 0;
        }
    }
}

fd_status fd_writer_op(fd_writer *writer, const fd_new_op *op, fd_error *error) {
    if (!writer->chunk_op_count) {
        begin_chunk(writer);
    }
    writer->op_count++;
    writer->step_op_count++;
    writer->chunk_op_count++;
    fd_bytes *record = &writer->record;
    record->count = 0;
    const size_t fields = OP_FIELDS + 2 * op->arguments.count + ACCESS_FIELDS * op->accesses.count;
    fd_bytes_reserve(&writer->arena, record, fields * FD_VARINT_BYTES);
    fd_bytes_reserve(&writer->arena, &writer->values,
                     FD_VARINT_BYTES + op->accesses.count * FD_STATISTICS_BYTES);
    const uint64_t time = (op->ended ? op->ended : fd_microseconds()) - writer->start_time;
    fd_put_varint(&writer->values, time - writer->last_time);
    writer->last_time = time;

    fd_put_varint(record, fd_tables_site(&writer->tables, &op->place));
    put_context(writer, op);
    fd_put_varint(record, op->arguments.count);
    for (size_t i = 0; i < op->arguments.count; i++) {
        put_argument(record, &op->arguments.items[i]);
    }
    fd_put_varint(record, op->accesses.count);
    for (size_t i = 0; i < op->accesses.count; i++) {
        put_access(writer, &op->accesses.items[i]);
    }
    if (op->flags & FD_OP_ORDER) {
        put_order(writer, op);
    }
    if (op->flags & FD_OP_ROWS) {
        fd_bytes_reserve(&writer->arena, &writer->values, FD_VARINT_BYTES + op->rows.count);
        fd_put_varint(&writer->values, op->rows.count);
        fd_put(&writer->values, op->rows.items, op->rows.count);
    }
    fd_bytes_reserve(&writer->arena, &writer->structure, FD_VARINT_BYTES + record->count);
    fd_put_varint(&writer->structure, record->count);
    fd_put(&writer->structure, record->items, record->count);
    summarise(writer, op);

    const bool is_full = writer->structure.count + writer->values.count >= FULL_CHUNK;
    /* A server ends no step, and is killed once its tokens have been taken. */
    writer->has_new_rows |= op->flags & FD_OP_ROWS && !(op->place.traits & FD_GRAD_ENABLED);
    const bool sends_tokens =
        writer->has_new_rows && op->place.role == FD_READ_OUT && !writer->step;
    writer->has_new_rows &= !sends_tokens;
    return is_full || sends_tokens ? fd_writer_flush_tables(writer, error) : FD_OK;
}

static fd_status queue_step(fd_writer *writer, fd_ending ending, fd_error *error) {
    FD_TRY(queue_ops(writer, ending == FD_STEPPED, error));
    if (!writer->step_op_count) {
        return FD_OK;
    }
    const fd_summary *summary = &writer->summary;
    const uint64_t fields[] = {ending,
                               summary->roles,
                               summary->kinds,
                               summary->computed,
                               summary->unreadable,
                               summary->unreadable_roles,
                               summary->not_finite,
                               summary->visible_launches,
                               FD_ROLE_COUNT};
    fd_bytes *record = &writer->record;
    record->count = 0;
    fd_bytes_reserve(&writer->arena, record,
                     (FD_COUNT(fields) + 1) * FD_VARINT_BYTES + sizeof summary->digests);
    for (size_t i = 0; i < FD_COUNT(fields); i++) {
        fd_put_varint(record, fields[i]);
    }
    fd_put(record, summary->digests, sizeof summary->digests);
    if (summary->streams) {
        fd_put_varint(record, summary->streams);
    }
    writer->summary = (fd_summary){0};
    writer->step_op_count = 0;
    const fd_chunk chunk = {.kind = FD_CHUNK_SUMMARY, .step = writer->step};
    return fd_output_add(&writer->output, chunk, record, NULL, error);
}

fd_status fd_writer_step(fd_writer *writer, fd_error *error) {
    if (writer->step_op_count) {
        FD_TRY(queue_step(writer, FD_STEPPED, error));
        FD_TRY(commit(writer, error));
        writer->rotation.finished_steps++;
    }
    writer->step++;
    return FD_OK;
}

fd_status fd_writer_flush_tables(fd_writer *writer, fd_error *error) {
    FD_TRY(queue_ops(writer, false, error));
    return commit(writer, error);
}

fd_status fd_writer_finish(fd_writer *writer, fd_fate fate, fd_error *error) {
    if (!writer->op_count) {
        fd_writer_erase(writer);
        return FD_OK;
    }
    FD_TRY(queue_step(writer, FD_CLOSED, error));
    uint8_t byte = fate;
    const fd_bytes payload = {&byte, 1, 1};
    const fd_chunk chunk = {.kind = FD_CHUNK_END, .step = writer->step};
    FD_TRY(fd_output_add(&writer->output, chunk, &payload, NULL, error));
    return commit(writer, error);
}

void fd_writer_erase(fd_writer *writer) {
    if (writer->output.exists) {
        unlink(writer->output.path);
    }
    fd_rotation_drop_all(&writer->rotation, &writer->output);
}

void fd_writer_free(fd_writer *writer) {
    fd_output_close(&writer->output);
    fd_output_close(&writer->rotation.output);
    fd_arena_free(&writer->arena);
}
