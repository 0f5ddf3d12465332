/* What changes is kept in a pair of cells. The new one is sealed before the old one is cleared, so
 * a process that dies between any two stores leaves at least one. */
#include "record/position.h"

#include <inttypes.h>
#include <unistd.h>
#include <zlib.h>

#include "record/recorder.h"
#include "trace/chunk.h"

enum { MARK_PAIR = FD_THREAD_PAIRS, DEFINITIONS_PAIR, REASON_PAIR, FIRST_GROUP_PAIR };

static void clear(fd_cell *cell) { __atomic_store_n(&cell->seal, 0, __ATOMIC_RELEASE); }

static void fill(fd_cell *cell, const fd_cell_content *content, uint64_t seal) {
    for (int i = 0; i < FD_CELL_WORDS; i++) {
        __atomic_store_n(&cell->content.words[i], content->words[i], __ATOMIC_RELAXED);
    }
    __atomic_store_n(&cell->seal, seal, __ATOMIC_RELEASE);
}

static inline fd_begun replace(fd_recorder *recorder, size_t pair, const fd_cell_content *content,
                               bool is_running) {
    fd_position *position = &recorder->position;
    const uint8_t turn = !__atomic_load_n(&position->current_cells[pair], __ATOMIC_RELAXED);
    __atomic_store_n(&position->current_cells[pair], turn, __ATOMIC_RELAXED);
    fd_cell *cells = &position->file->cells[2 * pair];
    const uint64_t seal = fd_seal(recorder->writer.output.identity, content);
    fill(&cells[turn], content, is_running ? ~seal : seal);
    clear(&cells[!turn]);
    return (fd_begun){is_running ? &cells[turn] : NULL, seal};
}

static inline fd_cell_content describe(fd_recorder *recorder, const fd_place *place) {
    /* Two threads may get the same number, which is cheaper than keeping them apart. */
    const uint64_t order = __atomic_load_n(&recorder->position.order, __ATOMIC_RELAXED) + 1;
    __atomic_store_n(&recorder->position.order, order, __ATOMIC_RELAXED);
    return (fd_cell_content){
        .op = {.type = FD_CELL_OP,
               .kind = place->kind,
               .role = place->role,
               .phase = place->phase,
               .name = place->name,
               .stack = place->forward_stack ? place->forward_stack : place->stack,
               .module = place->module,
               .step = __atomic_load_n(&recorder->step, __ATOMIC_RELAXED),
               .order = order}};
}

static fd_cell_content describe_inflight(fd_recorder *recorder, const fd_inflight *inflight,
                                         const fd_place *place) {
    fd_cell_content content = describe(recorder, place);
    content.op.name = inflight->place.name;
    content.op.sequence = inflight->sequence;
    content.op.group = inflight->launch.group;
    content.op.group_size = inflight->launch.group_size;
    content.op.peer = inflight->launch.peer;
    content.op.pattern = inflight->launch.pattern;
    return content;
}

static fd_status create(void *context, fd_error *error) {
    (void)error;
    fd_recorder *recorder = context;
    fd_position *position = &recorder->position;
    if (!position->is_tried) {
        position->path = fd_format(&recorder->writer.arena, "%s/" FD_POSITION_PREFIX "%016" PRIx64,
                                   recorder->folder, recorder->writer.output.identity);
        position->file = fd_mapping_create(&recorder->scratch, position->path);
        __atomic_store_n(&position->is_tried, true, __ATOMIC_RELEASE);
    }
    return FD_OK;
}

void fd_position_begin(fd_call *call) {
    fd_recorder *recorder = call->recorder;
    const fd_place *place = &call->op.place;
    call->begun.cell = NULL;
    if ((!__atomic_load_n(&recorder->position.is_tried, __ATOMIC_ACQUIRE) &&
         !fd_locked(recorder, create, recorder)) ||
        !recorder->position.file) {
        return;
    }
    /* The recorder adds these inside another op. */
    if (place->kind != FD_FIRST_SEEN && place->kind != FD_WAIT) {
        /* Other kinds take no time, and a host may drop such a call without ending it. */
        const bool does_work =
            place->kind == FD_COMPUTE || place->kind == FD_ESCAPE || place->kind == FD_LAUNCH;
        const fd_cell_content content = describe(recorder, place);
        const size_t pair = place->kind == FD_MARK ? MARK_PAIR : place->thread % FD_THREAD_PAIRS;
        call->begun = replace(recorder, pair, &content, does_work);
    }
}

void fd_position_end(fd_call *call) {
    const fd_begun *begun = &call->begun;
    if (begun->cell && __atomic_load_n(&begun->cell->seal, __ATOMIC_RELAXED) == ~begun->seal) {
        __atomic_store_n(&begun->cell->seal, begun->seal, __ATOMIC_RELEASE);
    }
}

void fd_position_wait(fd_recorder *recorder, const fd_inflight *inflight, const fd_place *place,
                      bool is_over) {
    if (recorder->position.file) {
        fd_cell_content content = describe_inflight(recorder, inflight, place);
        content.op.kind = FD_WAIT;
        replace(recorder, place->thread % FD_THREAD_PAIRS, &content, !is_over);
    }
}

static fd_cell *inflight_cell(const fd_position *position, size_t index) {
    return &position->file->cells[(size_t)2 * FD_PAIRS + index];
}

static void note_latest(fd_recorder *recorder, fd_cell_content content) {
    fd_position *position = &recorder->position;
    size_t at = 0;
    while (at < position->group_count && position->groups[at].name != content.op.group) {
        at++;
    }
    if (at < FD_GROUP_PAIRS) {
        position->group_count += at == position->group_count;
        position->groups[at].name = content.op.group;
        position->groups[at].launches = content.op.sequence + 1;
        content.op.type = FD_CELL_LATEST;
        if (position->file) {
            replace(recorder, FIRST_GROUP_PAIR + at, &content, false);
        }
    }
}

void fd_position_launch(fd_recorder *recorder, const fd_inflight *inflight) {
    fd_position *position = &recorder->position;
    fd_cell_content content = describe_inflight(recorder, inflight, &inflight->place);
    const bool is_message = fd_is_message(inflight->launch.pattern);
    if (!is_message) {
        note_latest(recorder, content);
    }
    size_t at = 0;
    while (at < position->inflight_end && position->inflight_ops[at].serial) {
        at++;
    }
    /* When there is no room the oldest stay, since the later ones queue behind them. */
    if (position->file && at < FD_INFLIGHT_CELLS) {
        position->inflight_end += at == position->inflight_end;
        position->inflight_ops[at].serial = inflight->serial;
        position->inflight_ops[at].step = inflight->step;
        position->inflight_ops[at].group = inflight->launch.group;
        position->inflight_ops[at].is_message = is_message;
        content.op.type = FD_CELL_IN_FLIGHT;
        fill(inflight_cell(position, at), &content,
             fd_seal(recorder->writer.output.identity, &content));
    }
}

static void forget_inflight(fd_position *position, size_t index) {
    position->inflight_ops[index].serial = 0;
    clear(inflight_cell(position, index));
}

/* All members have then launched the group's earlier collectives too, so none of those is stuck. */
void fd_position_complete(fd_position *position, uint64_t launch) {
    size_t at = 0;
    while (at < position->inflight_end && position->inflight_ops[at].serial != launch) {
        at++;
    }
    if (at == position->inflight_end) {
        return;
    }
    for (size_t i = 0; i < position->inflight_end && !position->inflight_ops[at].is_message; i++) {
        if (position->inflight_ops[i].serial && position->inflight_ops[i].serial < launch &&
            position->inflight_ops[i].group == position->inflight_ops[at].group &&
            !position->inflight_ops[i].is_message) {
            forget_inflight(position, i);
        }
    }
    forget_inflight(position, at);
}

void fd_position_expire(fd_position *position, uint64_t step) {
    for (size_t i = 0; i < position->inflight_end; i++) {
        if (position->inflight_ops[i].serial &&
            position->inflight_ops[i].step + FD_LONGEST_FLIGHT_STEPS < step) {
            forget_inflight(position, i);
        }
    }
}

/* Returns false if they do not fit. Layouts and sites are left out, since no cell names them. */
static bool copy_pending(fd_recorder *recorder) {
    fd_position *position = &recorder->position;
    const fd_writer *writer = &recorder->writer;
    fd_cell_content *copied = &position->definitions;
    bool has_changed = position->table_chunks != writer->written.chunks;
    if (has_changed || !position->seen) {
        *copied = (fd_cell_content){.text = {.type = FD_CELL_DEFINITIONS,
                                             .strings_before = writer->written.strings,
                                             .frames_before = writer->written.frames}};
        position->table_chunks = writer->written.chunks;
        position->seen = 0;
    }
    const fd_bytes *pending = &writer->tables.pending;
    fd_cursor rest = {pending->items + position->seen, pending->count - position->seen, false};
    position->seen = pending->count;
    while (rest.left) {
        const uint8_t *start = rest.at;
        const uint64_t table = fd_take_varint(&rest);
        fd_take_record(&rest);
        const size_t size = (size_t)(rest.at - start);
        if (table == FD_TABLE_LAYOUT || table == FD_TABLE_SITE) {
            continue;
        }
        if (size > FD_DEFINITION_BYTES - copied->text.size) {
            return false;
        }
        memcpy(position->file->definitions + copied->text.size, start, size);
        copied->text.size += size;
        copied->text.checksum = crc32(copied->text.checksum, start, size);
        has_changed = true;
    }
    if (has_changed) {
        replace(recorder, DEFINITIONS_PAIR, copied, false);
    }
    return true;
}

fd_status fd_position_copy_definitions(fd_recorder *recorder, fd_error *error) {
    if (!copy_pending(recorder)) {
        FD_TRY(fd_writer_flush_tables(&recorder->writer, error));
        copy_pending(recorder);
    }
    return FD_OK;
}

void fd_position_stop(fd_recorder *recorder) {
    fd_position_file *file = recorder->position.file;
    if (file) {
        const char *reason = recorder->error.message;
        const size_t size = strnlen(reason, sizeof file->reason);
        memcpy(file->reason, reason, size);
        const fd_cell_content content = {
            .text = {FD_CELL_REASON, size, fd_checksum(reason, size), recorder->writer.step}};
        replace(recorder, REASON_PAIR, &content, false);
    }
}

void fd_position_note_launches(fd_recorder *recorder) {
    const fd_position *position = &recorder->position;
    fd_tables *tables = &recorder->writer.tables;
    for (size_t i = 0; i < position->group_count; i++) {
        const fd_id name = position->groups[i].name;
        fd_tables_fact(tables,
                       fd_format(&recorder->scratch, FD_LAUNCHES_KEY "%s",
                                 name ? tables->texts.items[name - 1] : ""),
                       fd_format(&recorder->scratch, "%" PRIu64, position->groups[i].launches),
                       recorder->step);
    }
}

void fd_position_close(fd_position *position, bool keeps_file) {
    if (position->file) {
        fd_mapping_close(position->file);
        if (!keeps_file) {
            unlink(position->path);
        }
    }
}
