/* Decodes the ops of one step. */
#include <limits.h>

#include "trace/reader.h"
#include "trace/segments.h"

enum { EXTRA_FLAGS = FD_OP_LOADER | FD_OP_DRAW | FD_OP_COLLECTIVE | FD_OP_ORDER | FD_OP_ROWS };

typedef struct decoder {
    const fd_process *process;
    const fd_step_entry *entry;
    fd_step *step;
    bool decodes; /* else it only checks */
    fd_input *input;
    fd_unpacked_parts *known;
    char *path; /* room for that of a segment */
    fd_cursor values;
    uint64_t last_storage;
    uint64_t last_module_call;
    uint64_t time;
} decoder;

static const char *take_string(const decoder *state, fd_cursor *record) {
    return state->process->strings.items[fd_take_below(record, state->process->strings.count)];
}

static const fd_draw *read_draw(decoder *state, fd_cursor *record) {
    fd_draw *draw = FD_NEW(&state->step->arena, fd_draw, 1);
    draw->generator = fd_take_varint(record);
    draw->seed = fd_take_varint(record);
    draw->state_before = fd_take_u64(record);
    draw->state_after = fd_take_u64(record);
    return draw;
}

static const fd_collective *read_collective(decoder *state, fd_cursor *record) {
    fd_collective *collective = FD_NEW(&state->step->arena, fd_collective, 1);
    collective->pattern = fd_take_below(record, FD_BARRIER + 1);
    collective->group = take_string(state, record);
    collective->group_size = fd_take_varint(record);
    collective->group_rank = fd_take_varint(record);
    collective->peer = (int32_t)fd_unzigzag(fd_take_varint(record));
    collective->tag = (int32_t)fd_unzigzag(fd_take_varint(record));
    collective->sequence = fd_take_varint(record);
    collective->visible_wait = fd_take_varint(record);
    return collective;
}

/* Returns the op's flags. */
static uint64_t read_context(decoder *state, fd_cursor *record, fd_op *op) {
    const uint64_t flags = fd_take_varint(record);
    op->threw = flags & FD_OP_THREW;
    op->reads_weights = flags & FD_OP_READS_WEIGHTS;
    op->inferred = flags & FD_OP_INFERRED;
    if (flags & FD_OP_LINK) {
        const uint64_t distance = fd_take_below(record, op->serial);
        op->link = distance ? op->serial - distance : 0;
    }
    if (flags & FD_OP_MODULE_CALL) {
        state->last_module_call += (uint64_t)fd_unzigzag(fd_take_varint(record));
        op->module_call = state->last_module_call;
    }
    return flags;
}

static void read_argument(const decoder *state, fd_cursor *record, fd_argument *argument) {
    const uint64_t tag = fd_take_below(record, FD_SLOT_LIMIT << FD_TYPE_BITS);
    argument->slot = tag >> FD_TYPE_BITS;
    argument->type = tag & ((1U << FD_TYPE_BITS) - 1);
    if (argument->type == FD_REAL) {
        const uint64_t bits = fd_take_u64(record);
        memcpy(&argument->real, &bits, sizeof bits);
        return;
    }
    argument->integer = fd_unzigzag(fd_take_varint(record));
    if (argument->type == FD_TEXT) {
        const uint64_t id = (uint64_t)argument->integer;
        record->failed |= id >= state->process->strings.count;
        argument->text = record->failed ? "" : state->process->strings.items[id];
    }
}

static bool read_values(decoder *state, fd_access *access) {
    if (access->evidence == FD_BYTES) {
        const size_t size = fd_dtype_size(access->layout->dtype);
        if (!size || access->layout->elements > (int64_t)(FD_EXACT_BYTES / size)) {
            return false;
        }
        access->values = fd_take(&state->values, (uint64_t)access->layout->elements * size);
        const fd_tensor tensor = {.data = access->values,
                                  .dtype = access->layout->dtype,
                                  .ndim = access->layout->ndim,
                                  .shape = access->layout->shape};
        fd_fingerprint print;
        if (!access->values ||
            fd_fingerprint_tensor(&tensor, FD_DIGEST_ONLY, NULL, &print, NULL) != FD_OK) {
            return false;
        }
        access->digest = print.digest;
    } else if (access->evidence >= FD_DIGEST) {
        access->values = state->values.at;
        access->digest = fd_take_u64(&state->values);
        if (access->evidence == FD_STATISTICS) {
            fd_take(&state->values, FD_STATISTICS_BYTES - sizeof access->digest);
        }
    } else if (access->has_table_rows) {
        access->values = fd_take(&state->values, sizeof(fd_table_rows));
    }
    return !state->values.failed;
}

static bool read_access(decoder *state, fd_cursor *record, fd_access *access) {
    *access = (fd_access){.slot = fd_take_below(record, FD_SLOT_LIMIT)};
    const uint64_t tag = fd_take_below(record, FD_ACCESS_TABLE_ROWS << 1);
    access->use = tag & ((1U << FD_USE_BITS) - 1);
    access->evidence = tag % FD_ACCESS_REUSED >> FD_USE_BITS;
    access->is_reused = tag & FD_ACCESS_REUSED;
    access->has_table_rows = tag & FD_ACCESS_TABLE_ROWS;
    access->layout =
        state->process->layouts.items[fd_take_below(record, state->process->layouts.count)];
    const uint64_t storage = fd_take_varint(record);
    if (storage & 1) {
        state->last_storage += (uint64_t)fd_unzigzag(storage >> 1);
    }
    access->storage = storage & 1 ? state->last_storage : storage >> 1;
    access->offset = (int64_t)fd_take_below(record, FD_NUMBER_LIMIT);
    const uint64_t age = fd_take_below(record, (uint64_t)state->step->number + 1);
    access->steps_back = age < UINT32_MAX ? age : UINT32_MAX;
    if (access->use == FD_WRITES) {
        fd_step *step = state->step;
        step->write_count++;
        step->highest_storage =
            access->storage > step->highest_storage ? access->storage : step->highest_storage;
    }
    return access->layout && access->use <= FD_WILL_RECEIVE &&
           access->evidence <= (access->has_table_rows ? FD_NOT_READ : FD_BYTES) &&
           read_values(state, access);
}

static fd_memory read_memory(fd_cursor *record, uint64_t time) {
    const uint64_t tag = fd_take_below(record, FD_MOST_STREAMS << FD_MEMORY_BITS);
    fd_memory memory = {.pool = (uint8_t)(tag >> FD_MEMORY_BITS),
                        .is_held = tag & FD_MEMORY_HELD,
                        .is_followed = tag & FD_MEMORY_FOLLOWED};
    if (memory.is_followed) {
        memory.address = fd_take_varint(record);
        const uint64_t age = (uint64_t)fd_unzigzag(fd_take_varint(record));
        memory.born = age ? time - age : 0;
    }
    return memory;
}

static const fd_stream_order *read_order(decoder *state, fd_cursor *record, const fd_op *op) {
    fd_arena *arena = &state->step->arena;
    fd_stream_order *order = FD_NEW(arena, fd_stream_order, 1);
    order->time = fd_take_varint(record);
    order->after_count = fd_take_below(record, FD_MOST_STREAMS);
    fd_stream_time *after = FD_NEW(arena, fd_stream_time, order->after_count);
    for (uint32_t i = 0; i < order->after_count; i++) {
        after[i].stream = fd_take_below(record, FD_MOST_STREAMS);
        after[i].time = fd_take_varint(record);
    }
    fd_memory *memory = FD_NEW(arena, fd_memory, op->access_count);
    for (uint32_t i = 0; i < op->access_count; i++) {
        memory[i] = read_memory(record, order->time);
    }
    order->after = after;
    order->memory = memory;
    record->failed |= op->site && op->site->stream >= FD_MOST_STREAMS;
    return order;
}

/* Those of the extras that come before the op's arguments. */
static fd_op_extras *read_extras(decoder *state, fd_cursor *record, uint64_t flags) {
    fd_op_extras *extras = FD_NEW(&state->step->arena, fd_op_extras, 1);
    extras->loader = flags & FD_OP_LOADER ? fd_take_varint(record) : 0;
    extras->draw = flags & FD_OP_DRAW ? read_draw(state, record) : NULL;
    extras->collective = flags & FD_OP_COLLECTIVE ? read_collective(state, record) : NULL;
    return extras;
}

static bool read_op(decoder *state, fd_cursor *record, fd_op *op) {
    fd_arena *arena = &state->step->arena;
    op->site = state->process->sites.items[fd_take_below(record, state->process->sites.count)];
    state->time += fd_take_varint(&state->values);
    op->microseconds = state->time;
    const uint64_t flags = read_context(state, record, op);
    static const fd_op_extras no_extras;
    fd_op_extras *extras = flags & EXTRA_FLAGS ? read_extras(state, record, flags) : NULL;
    op->extras = extras ? extras : &no_extras;

    op->argument_count = fd_take_below(record, record->left);
    fd_argument *arguments = fd_take_room(arena, op->argument_count, sizeof(fd_argument));
    op->arguments = arguments;
    for (uint32_t i = 0; i < op->argument_count; i++) {
        read_argument(state, record, &arguments[i]);
    }
    op->access_count = fd_take_below(record, record->left);
    fd_access *accesses = fd_take_room(arena, op->access_count, sizeof(fd_access));
    op->accesses = accesses;
    for (uint32_t i = 0; i < op->access_count; i++) {
        if (!read_access(state, record, &accesses[i])) {
            return false;
        }
    }
    state->step->access_count += op->access_count;
    if (extras && (flags & FD_OP_ORDER)) {
        extras->order = read_order(state, record, op);
    }
    if (extras && (flags & FD_OP_ROWS)) {
        const fd_cursor rows = fd_take_record(&state->values);
        extras->rows = rows.at;
        extras->row_bytes = (uint32_t)rows.left;
    }
    return op->site && !record->failed && !state->values.failed;
}

/* The state is a copy, and all is inlined, so that the cursors can stay in registers. */
__attribute__((flatten)) static bool read_records(decoder state, fd_cursor structure,
                                                  uint32_t count) {
    fd_step *step = state.step;
    state.last_storage = fd_take_varint(&structure);
    for (uint32_t i = 0; i < count; i++) {
        fd_cursor record = fd_take_record(&structure);
        fd_op *op = &step->ops[step->op_count];
        *op = (fd_op){.serial = state.entry->first_serial + step->op_count};
        if (!read_op(&state, &record, op)) {
            return false;
        }
        step->op_count++;
    }
    return true;
}

static fd_status read_ops(decoder *state, const fd_chunk *chunk, uint64_t position,
                          fd_error *error) {
    fd_cursor structure;
    FD_TRY(fd_input_payload(state->input, position, chunk, &state->step->arena, &structure,
                            &state->values, error));
    return read_records(*state, structure, chunk->op_count)
               ? FD_OK
               : FD_DAMAGE(error, state->input->path, position);
}

static fd_status check_ops(decoder *state, const fd_chunk *chunk, uint64_t position,
                           fd_error *error) {
    state->step->op_count += chunk->op_count;
    return fd_input_check(state->input, position, chunk, error);
}

static fd_status read_step(void *context, fd_error *error) {
    decoder *state = context;
    const fd_step_entry *entry = state->entry;
    fd_step *step = state->step;
    step->number = entry->number;
    FD_TRY(fd_open_ops(state->process, entry, state->path, state->input, error));
    state->input->known = state->known;
    step->ops = state->decodes ? fd_take_room(&step->arena, entry->op_count, sizeof(fd_op)) : NULL;
    for (uint64_t position = entry->start; position < entry->end;) {
        fd_chunk chunk;
        FD_TRY(fd_input_chunk(state->input, position, &chunk, error));
        if (chunk.kind == FD_CHUNK_OPS) {
            /* The file may have been replaced since the scan, or be another process's segment. */
            if (chunk.identity != state->process->identity ||
                chunk.first_serial != entry->first_serial + step->op_count ||
                chunk.op_count > entry->op_count - step->op_count) {
                return FD_DAMAGE(error, state->input->path, position);
            }
            FD_TRY((state->decodes ? read_ops : check_ops)(state, &chunk, position, error));
        }
        position += fd_chunk_bytes(&chunk);
    }
    return step->op_count == entry->op_count ? FD_OK
                                             : FD_DAMAGE(error, state->input->path, entry->end);
}

static fd_status visit_step(decoder *state, fd_error *error) {
    char path[PATH_MAX];
    fd_input input = {0};
    state->path = path;
    state->input = &input;
    const fd_status status = fd_catch_oom(read_step, state, error);
    fd_input_close(state->input);
    state->path = NULL;
    state->input = NULL;
    return status;
}

/* On transformer steps, a decoded op takes about 400 with its node and values. The rest is for what
 * aligning and searching it add. */
enum { BYTES_FOR_A_RECORD = 600 };

size_t fd_graph_bytes(const fd_step_entry *entry) {
    return entry && !entry->is_dropped ? entry->op_count * BYTES_FOR_A_RECORD : 0;
}

fd_status fd_step_load(const fd_process *process, const fd_step_entry *entry, fd_step *step,
                       fd_error *error) {
    return fd_step_load_beside(process, entry, step, NULL, error);
}

fd_status fd_step_load_beside(const fd_process *process, const fd_step_entry *entry, fd_step *step,
                              fd_unpacked_parts *known, fd_error *error) {
    step->arena.spill = process->run->spill;
    fd_arena_expect(&step->arena, fd_graph_bytes(entry));
    return visit_step(
        &(decoder){
            .process = process, .entry = entry, .step = step, .decodes = true, .known = known},
        error);
}

fd_status fd_step_verify(const fd_process *process, const fd_step_entry *entry, fd_error *error) {
    fd_step step = {0};
    const fd_status status =
        visit_step(&(decoder){.process = process, .entry = entry, .step = &step}, error);
    fd_arena_free(&step.arena);
    return status;
}

/* The last step whose number, or first serial, is at most `key`. */
static const fd_step_entry *step_at_most(const fd_process *process, int64_t key, bool by_serial) {
    size_t low = 0;
    for (size_t high = process->steps.count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        const fd_step_entry *entry = &process->steps.items[middle];
        if ((by_serial ? (int64_t)entry->first_serial : entry->number) <= key) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low ? &process->steps.items[low - 1] : NULL;
}

const fd_step_entry *fd_find_step(const fd_process *process, int64_t number) {
    const fd_step_entry *entry = step_at_most(process, number, false);
    return entry && entry->number == number ? entry : NULL;
}

const fd_step_entry *fd_find_step_of(const fd_process *process, uint64_t serial) {
    const fd_step_entry *entry = step_at_most(process, (int64_t)serial, true);
    return entry && serial - entry->first_serial < entry->op_count ? entry : NULL;
}
