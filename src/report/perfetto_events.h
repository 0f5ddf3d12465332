/* The events of Chrome's trace format that a timeline is made of. */
#ifndef FD_REPORT_PERFETTO_EVENTS_H
#define FD_REPORT_PERFETTO_EVENTS_H

#include "base/json_writer.h"
#include "base/map.h"
#include "report/view/view.h"

/* The microseconds that a row takes. Its op keeps clear of the first and the last fifth. */
enum { FD_SLOT = 100 };

typedef enum fd_lane_track {
    FD_ORIGINS_TRACK = 1,
    FD_STATUS_TRACK,
    FD_OPS_TRACK,
    FD_TRACKS
} fd_lane_track;

/* One rank of one run, which viewers take for a process. */
typedef struct fd_perfetto_track {
    int side;
    int64_t pid;
} fd_perfetto_track;

typedef struct fd_timeline_writer {
    FILE *out;
    fd_json json;
    fd_arena arena;
    const fd_report *report;
    fd_map pids;
    bool *is_marked; /* for each finding */
    uint64_t events;
    uint64_t flows;
} fd_timeline_writer;

/* Names the lane and its tracks, the first time that it is asked for. */
fd_perfetto_track fd_perfetto_track_of(fd_timeline_writer *to, int side, int64_t rank);
/* The caller adds what else the event has, and calls fd_json_finish. */
fd_json *fd_begin_slice(fd_timeline_writer *to, const char *category, const char *name,
                        fd_perfetto_track on, fd_lane_track which, uint64_t start, uint64_t length);
/* `number` counts findings from 1. */
void fd_draw_marker(fd_timeline_writer *to, fd_perfetto_track on, size_t number,
                    uint64_t slot_start);
/* Its ops, the flow between them, and its origin's markers. */
void fd_draw_row(fd_timeline_writer *to, const fd_perfetto_track lanes[2], const fd_row *row,
                 uint64_t slot_start);
/* A slice for each stretch of rows that agree in the same way. */
void fd_draw_statuses(fd_timeline_writer *to, fd_perfetto_track on, const fd_op_table *op_table,
                      uint64_t start);

#endif
