#include "import/timeline_stacks.h"

#include <stdlib.h>

#include "base/hash.h"

typedef struct mark {
    double time;
    uint32_t order; /* in the file, which settles ties */
    uint32_t frame; /* its place plus 1, or 0 where a frame ends */
} mark;

typedef struct fd_stack_thread {
    fd_lane *lane; /* NULL until a frame begins, since an end does not name its run */
    FD_VECTOR(mark) marks;
} fd_stack_thread;

void fd_put_in_order(void *items, size_t count, size_t size,
                     int (*compare)(const void *, const void *)) {
    const char *bytes = items;
    for (size_t i = 1; i < count; i++) {
        if (compare(bytes + (i - 1) * size, bytes + i * size) > 0) {
            qsort(items, count, size, compare);
            return;
        }
    }
}

static uint64_t add_thread(fd_timeline *timeline, fd_stack_log *log) {
    FD_PUSH(&timeline->arena, log->threads, FD_NEW(&timeline->arena, fd_stack_thread, 1));
    return log->threads.count;
}

static void add_mark(fd_timeline *timeline, fd_stack_thread *thread, double time, uint64_t frame) {
    FD_PUSH(&timeline->arena, thread->marks,
            (mark){time, (uint32_t)thread->marks.count, (uint32_t)frame});
}

static uint64_t keep_frame(fd_timeline *timeline, fd_stack_log *log, const fd_frame *frame) {
    const uint32_t file = fd_keep_text(timeline, frame->file);
    const uint32_t function = fd_keep_text(timeline, frame->function);
    const uint64_t key = fd_mix(fd_mix(fd_mix(0, file), function), frame->line);
    if (!fd_map_get(&log->frame_places, key)) {
        const char *const *texts = timeline->texts.items;
        FD_PUSH(&timeline->arena, log->frames,
                (fd_frame){NULL, texts[file], texts[function], frame->line});
        fd_map_put(&timeline->arena, &log->frame_places, key, log->frames.count);
    }
    return fd_map_get(&log->frame_places, key);
}

void fd_begin_frame(fd_timeline *timeline, fd_stack_log *log, uint64_t thread, fd_lane *lane,
                    double time, const fd_frame *frame) {
    const uint64_t key = fd_mix(thread, (uintptr_t)lane);
    uint64_t place = fd_map_get(&log->by_lane, key);
    if (!place) {
        place = fd_map_get(&log->latest, thread);
        place = place && !log->threads.items[place - 1]->lane ? place : add_thread(timeline, log);
        log->threads.items[place - 1]->lane = lane;
        fd_map_put(&timeline->arena, &log->by_lane, key, place);
    }
    fd_map_put(&timeline->arena, &log->latest, thread, place);
    add_mark(timeline, log->threads.items[place - 1], time, keep_frame(timeline, log, frame));
}

void fd_end_frame(fd_timeline *timeline, fd_stack_log *log, uint64_t thread, double time) {
    uint64_t place = fd_map_get(&log->latest, thread);
    if (!place) {
        place = add_thread(timeline, log);
        fd_map_put(&timeline->arena, &log->latest, thread, place);
    }
    add_mark(timeline, log->threads.items[place - 1], time, 0);
}

static const fd_call_stack *pushed(fd_timeline *timeline, fd_stack_log *log,
                                   const fd_call_stack *below, uint32_t frame) {
    const uint64_t identity = fd_mix(fd_mix(0, (uintptr_t)below), frame);
    if (!fd_map_get(&log->stack_places, identity)) {
        fd_call_stack stack = {.frame = log->frames.items[frame - 1]};
        stack.frame.caller = below ? &below->frame : NULL;
        stack.key = fd_mix(below ? below->key : 0, fd_hash_string(fd_base_name(stack.frame.file)));
        stack.key = fd_mix(stack.key, stack.frame.line);
        FD_PUSH(&timeline->arena, log->stacks, fd_copy(&timeline->arena, &stack, sizeof stack));
        fd_map_put(&timeline->arena, &log->stack_places, identity, log->stacks.count);
    }
    return log->stacks.items[fd_map_get(&log->stack_places, identity) - 1];
}

static int by_mark_time(const void *left, const void *right) {
    const mark *a = left;
    const mark *b = right;
    if (a->time != b->time) {
        return a->time < b->time ? -1 : 1;
    }
    return (a->order > b->order) - (a->order < b->order);
}

static int by_op_time(const void *left, const void *right) {
    const fd_timed_op *a = left;
    const fd_timed_op *b = right;
    return (a->time > b->time) - (a->time < b->time);
}

static size_t first_op_from(const fd_lane *lane, double time) {
    size_t low = 0;
    for (size_t high = lane->ops.count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (lane->ops.items[middle].time < time) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

/* An op has the stack that every mark up to its own time leaves. */
static void replay(fd_timeline *timeline, fd_stack_log *log, fd_stack_thread *thread) {
    const mark *marks = thread->marks.items;
    fd_put_in_order(thread->marks.items, thread->marks.count, sizeof(mark), by_mark_time);
    const fd_call_stack *stack = NULL;
    size_t next = 0;
    for (size_t i = first_op_from(thread->lane, marks[0].time);
         i < thread->lane->ops.count && (stack || next < thread->marks.count); i++) {
        fd_timed_op *op = &thread->lane->ops.items[i];
        for (; next < thread->marks.count && marks[next].time <= op->time; next++) {
            if (marks[next].frame) {
                stack = pushed(timeline, log, stack, marks[next].frame);
            } else if (stack) {
                stack = (const fd_call_stack *)stack->frame.caller;
            }
        }
        op->stack = stack ? stack : op->stack;
    }
}

void fd_apply_stacks(fd_timeline *timeline, fd_stack_log *log) {
    for (size_t i = 0; i < timeline->lanes.count; i++) {
        fd_lane *lane = timeline->lanes.items[i];
        fd_put_in_order(lane->ops.items, lane->ops.count, sizeof(fd_timed_op), by_op_time);
    }
    for (size_t i = 0; i < log->threads.count; i++) {
        if (log->threads.items[i]->lane) {
            replay(timeline, log, log->threads.items[i]);
        }
    }
}
