/* Keeps the position file up to date: each thread's last op, the collectives in flight, and the
 * names that the trace does not have yet. It is an extra, so no failure here stops the recording.
 */
#ifndef FD_RECORD_POSITION_H
#define FD_RECORD_POSITION_H

#include "base/arena.h"
#include "trace/cells.h"
#include "trace/writer.h"

enum {
    FD_THREAD_PAIRS = 16,
    FD_GROUP_PAIRS = 64,
    /* With one pair for marks, one for the definitions and one for the reason. */
    FD_PAIRS = FD_THREAD_PAIRS + FD_GROUP_PAIRS + 3,
    FD_INFLIGHT_CELLS = FD_CELL_COUNT - 2 * FD_PAIRS
};

struct fd_inflight;

/* The cell of an op that has begun, and its seal once it has ended. */
typedef struct fd_begun {
    fd_cell *cell;
    uint64_t seal;
} fd_begun;

/* The file may turn to zeros at any time, so this has what must be remembered. */
typedef struct fd_position {
    fd_position_file *file; /* NULL before the first op, or if it could not be made */
    const char *path;
    bool is_tried;
    uint64_t order;
    uint8_t current_cells[FD_PAIRS];
    struct {
        fd_id name;
        uint64_t launches;
    } groups[FD_GROUP_PAIRS];
    size_t group_count;
    struct {
        uint64_t serial; /* 0 if the cell is free */
        uint64_t step;
        fd_id group;
        bool is_message;
    } inflight_ops[FD_INFLIGHT_CELLS];
    size_t inflight_end;
    fd_cell_content definitions;
    uint64_t table_chunks; /* the writer's, when `seen` was taken */
    size_t seen;           /* bytes of its pending definitions */
} fd_position;

/* These two do not need the recorder's lock. */
void fd_position_begin(fd_call *call);
void fd_position_wait(fd_recorder *recorder, const struct fd_inflight *inflight,
                      const fd_place *place, bool is_over);

/* The rest need it. */
void fd_position_end(fd_call *call);
void fd_position_launch(fd_recorder *recorder, const struct fd_inflight *inflight);
/* The trace has the wait for this launch, so a GPU too is done with it. */
void fd_position_complete(fd_position *position, uint64_t launch);
void fd_position_expire(fd_position *position, uint64_t step);
/* Call it after anything that may have defined a string, a frame or a fact. */
fd_status fd_position_copy_definitions(fd_recorder *recorder, fd_error *error);
void fd_position_stop(fd_recorder *recorder);
/* Puts in the trace what other ranks' positions are compared with. */
void fd_position_note_launches(fd_recorder *recorder);
void fd_position_close(fd_position *position, bool keeps_file);

static inline bool fd_position_is_behind(const fd_position *position, const fd_writer *writer) {
    return position->file && (position->seen != writer->tables.pending.count ||
                              position->table_chunks != writer->written.chunks);
}

/* A file that is written by storing into memory, so that what was stored outlives the process. */

/* Creates it, full of zeros. NULL if that fails, which leaves no file. Should the file be truncated
 * or its disk fail, it turns into plain memory. Call it under fd_catch_oom. */
fd_position_file *fd_mapping_create(fd_arena *scratch, const char *path);
void fd_mapping_close(fd_position_file *file);

#endif
