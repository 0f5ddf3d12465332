#include "trace/rank_status.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/files.h"
#include "base/text.h"
#include "trace/cells.h"
#include "trace/chunk.h"
#include "trace/reader.h"

typedef struct position_reader {
    fd_arena *arena;
    const fd_process *process;
    const fd_position_file *file;
    fd_last_position *position;
    uint64_t strings_before;
    uint64_t frames_before;
    fd_strings strings;
    FD_VECTOR(const fd_frame *) frames;
} position_reader;

/* A running job may have added names to its trace since we read that. */
static const char *string_of(const position_reader *state, uint64_t id) {
    if (id < state->process->strings.count) {
        return state->process->strings.items[id];
    }
    const uint64_t index = id - state->strings_before - 1;
    return index < state->strings.count ? state->strings.items[index] : id ? "?" : "";
}

static const fd_frame *frame_of(const position_reader *state, uint64_t id) {
    if (id < state->process->frames.count) {
        return state->process->frames.items[id];
    }
    const uint64_t index = id - state->frames_before - 1;
    return index < state->frames.count ? state->frames.items[index] : NULL;
}

static void read_definition(position_reader *state, uint64_t table, fd_cursor record) {
    if (table == FD_TABLE_STRING) {
        FD_PUSH(state->arena, state->strings,
                fd_copy_string(state->arena, (const char *)record.at, record.left));
    } else if (table == FD_TABLE_FRAME) {
        fd_frame *frame = FD_NEW(state->arena, fd_frame, 1);
        frame->caller = frame_of(state, fd_take_varint(&record));
        frame->file = string_of(state, fd_take_varint(&record));
        frame->function = string_of(state, fd_take_varint(&record));
        frame->line = fd_take_varint(&record);
        FD_PUSH(state->arena, state->frames, frame);
    } else if (table == FD_TABLE_FACT) {
        fd_fact fact = {.key = string_of(state, fd_take_varint(&record))};
        fact.value = string_of(state, fd_take_varint(&record));
        fact.step = (int64_t)fd_take_below(&record, FD_NUMBER_LIMIT);
        FD_PUSH(state->arena, state->position->facts, fact);
    }
}

static bool has_seal(const position_reader *state, const fd_cell *cell, bool is_inverted) {
    const uint64_t seal = fd_seal(state->process->identity, &cell->content);
    return cell->seal == (is_inverted ? ~seal : seal);
}

/* The cell whose checksum covers most of `text`, or NULL. */
static const fd_cell_content *find_text(const position_reader *state, fd_cell_type type,
                                        const void *text, size_t room) {
    const fd_cell_content *best = NULL;
    for (size_t i = 0; i < FD_CELL_COUNT; i++) {
        const fd_cell_content *content = &state->file->cells[i].content;
        if (content->text.type == type && has_seal(state, &state->file->cells[i], false) &&
            content->text.size <= room && (!best || content->text.size > best->text.size) &&
            content->text.checksum == fd_checksum(text, content->text.size)) {
            best = content;
        }
    }
    return best;
}

static bool read_definitions(position_reader *state) {
    const uint8_t *bytes = state->file->definitions;
    const fd_cell_content *cell = find_text(state, FD_CELL_DEFINITIONS, bytes, FD_DEFINITION_BYTES);
    state->position->has_trace = !cell || cell->text.strings_before;
    if (cell) {
        state->strings_before = cell->text.strings_before;
        state->frames_before = cell->text.frames_before;
        for (fd_cursor rest = {bytes, cell->text.size, false}; rest.left;) {
            const uint64_t table = fd_take_varint(&rest);
            read_definition(state, table, fd_take_record(&rest));
        }
    }
    return cell != NULL;
}

static bool read_op(const position_reader *state, const fd_cell *cell,
                    fd_position_op *position_op) {
    const __typeof__(cell->content.op) *op = &cell->content.op;
    const bool is_running = has_seal(state, cell, true);
    if (op->type < FD_CELL_OP || op->type > FD_CELL_LATEST ||
        !(is_running || has_seal(state, cell, false)) || op->kind > FD_REGION ||
        op->role >= FD_ROLE_COUNT || op->phase > FD_OTHER || op->pattern > FD_BARRIER ||
        op->step >= FD_NUMBER_LIMIT || op->sequence >= FD_NUMBER_LIMIT) {
        return false;
    }
    *position_op = (fd_position_op){.site = {.kind = op->kind,
                                             .role = op->role,
                                             .phase = op->phase,
                                             .name = string_of(state, op->name),
                                             .module = string_of(state, op->module),
                                             .stack = frame_of(state, op->stack)},
                                    .step = (int64_t)op->step,
                                    .order = op->order,
                                    .is_running = is_running,
                                    .collective = {.pattern = op->pattern,
                                                   .group = string_of(state, op->group),
                                                   .group_size = op->group_size,
                                                   .peer = op->peer,
                                                   .sequence = op->sequence}};
    return true;
}

/* A mark is no op of the job's, but a light run has little else. */
static int priority(const fd_position_op *position_op, bool is_light) {
    return position_op->is_running ? 2 : is_light || position_op->site.kind != FD_MARK;
}

static int by_order(const void *left, const void *right) {
    const uint64_t a = ((const fd_position_op *)left)->order;
    const uint64_t b = ((const fd_position_op *)right)->order;
    return (a > b) - (a < b);
}

static void read_ops(const position_reader *state) {
    fd_last_position *position = state->position;
    const bool is_light = fd_fact_at(&position->facts, "record.level", INT64_MAX);
    for (const fd_cell *cell = state->file->cells; cell < state->file->cells + FD_CELL_COUNT;
         cell++) {
        fd_position_op position_op;
        if (!read_op(state, cell, &position_op)) {
            continue;
        }
        const fd_position_op *best = position->op;
        const int lead = best ? priority(&position_op, is_light) - priority(best, is_light) : 1;
        if (cell->content.op.type == FD_CELL_IN_FLIGHT) {
            FD_PUSH(state->arena, position->in_flight, position_op);
        } else if (cell->content.op.type == FD_CELL_LATEST) {
            FD_PUSH(state->arena, position->latest, position_op);
        } else if (lead > 0 || (lead == 0 && position_op.order > best->order)) {
            position->op = fd_copy(state->arena, &position_op, sizeof position_op);
        }
    }
    if (position->in_flight.count) {
        qsort(position->in_flight.items, position->in_flight.count, sizeof(fd_position_op),
              by_order);
    }
}

const fd_last_position *fd_read_position(fd_arena *arena, fd_arena *scratch, const char *folder,
                                         const fd_process *process) {
    size_t size = 0;
    const char *path =
        fd_format(scratch, "%s/" FD_POSITION_PREFIX "%016" PRIx64, folder, process->identity);
    const void *bytes = fd_read_file(scratch, path, sizeof(fd_position_file), &size);
    if (!bytes || size != sizeof(fd_position_file)) {
        return NULL;
    }
    fd_last_position *position = FD_NEW(arena, fd_last_position, 1);
    position_reader state = {
        .arena = arena, .process = process, .file = bytes, .position = position};
    for (size_t i = 0; i < process->facts.count; i++) {
        FD_PUSH(arena, position->facts, process->facts.items[i]);
    }
    const bool has_names = read_definitions(&state);
    const char *reason = state.file->reason;
    const fd_cell_content *stop = find_text(&state, FD_CELL_REASON, reason, FD_REASON_BYTES);
    if (stop) {
        position->stopped_because = fd_copy_string(arena, reason, stop->text.size);
        position->stopped_step = (int64_t)(stop->text.step % FD_NUMBER_LIMIT);
    } else if (has_names) {
        read_ops(&state);
    }
    return stop || has_names ? position : NULL;
}
