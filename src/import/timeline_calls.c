#include "import/timeline_calls.h"

#include <inttypes.h>

#include "model/location.h"
#include "trace/describe.h"

enum { DEEPEST_STACK = 256 };

/* The op's own line, and then its stack. The innermost frame is nearly always that same call, at
 * its line in the instrumented copy. */
static fd_frame frames_of(const fd_timeline *timeline, const fd_timed_op *op) {
    const fd_call_site *site = fd_site_of_op(timeline, op);
    const fd_frame *stack = op->stack ? &op->stack->frame : NULL;
    const bool is_same_file =
        stack && fd_equal(fd_base_name(stack->file), fd_base_name(site->file));
    if (stack && !*site->file) {
        return *stack;
    }
    return (fd_frame){.caller = is_same_file && stack->line == site->line ? stack->caller : stack,
                      .file = site->file,
                      .function = is_same_file ? stack->function : "",
                      .line = site->line};
}

static fd_line line_of(fd_report *report, const fd_frame *frame) {
    return (fd_line){fd_report_format(report, "%s", frame->file),
                     fd_report_format(report, "%s", frame->function), "", frame->line};
}

fd_seen_call fd_call_of_op(fd_report *report, const fd_timeline *timeline, const fd_lane *lane,
                           const fd_timed_op *op) {
    const fd_call_site *site = fd_site_of_op(timeline, op);
    fd_seen_call call = {.op = fd_report_format(report, "%s", site->name),
                         .rank = lane->rank,
                         .serial = (uint64_t)op->counter,
                         .hides_receiver = site->hides_receiver,
                         .has_scalars = true};
    const fd_frame own = frames_of(timeline, op);
    for (const fd_frame *frame = *own.file ? &own : NULL; frame && call.stack.count < DEEPEST_STACK;
         frame = frame->caller) {
        FD_PUSH(&report->arena, call.stack, line_of(report, frame));
    }
    fd_tensor_cursor cursor = fd_tensors_of(timeline, op);
    for (fd_signature tensor; fd_next_tensor(&cursor, &tensor);) {
        fd_signatures *list = cursor.is_output ? &call.outputs : &call.inputs;
        FD_PUSH(&report->arena, *list, tensor);
    }
    return call;
}

static bool is_inside_optimizer(const fd_timed_op *op) {
    for (const fd_frame *frame = op->stack ? &op->stack->frame : NULL; frame;
         frame = frame->caller) {
        if (fd_ends_with(frame->file, "torch/optim/optimizer.py") &&
            fd_equal(frame->function, "wrapper")) {
            return true;
        }
    }
    return false;
}

/* An optimizer's step shows only by the label that it gives the profiler as it starts. */
static int64_t step_of(const fd_timeline *timeline, const fd_lane *lane, const fd_timed_op *op) {
    int64_t started = 0;
    for (const fd_timed_op *other = lane->ops.items; other < lane->ops.items + lane->ops.count;
         other++) {
        if (fd_starts_with(timeline->texts.items[other->scalars], "Optimizer.step#")) {
            if (other > op) {
                return started - (started && is_inside_optimizer(op));
            }
            started++;
        }
    }
    return started ? started - is_inside_optimizer(op) : FD_UNKNOWN_STEP;
}

static const fd_line *kept_line(fd_report *report, const fd_frame *frame) {
    const fd_line line = line_of(report, frame);
    return fd_copy(&report->arena, &line, sizeof line);
}

const fd_location *fd_location_of_op(fd_report *report, const fd_timeline *timeline,
                                     const fd_lane *lane, const fd_timed_op *op) {
    const fd_seen_call call = fd_call_of_op(report, timeline, lane, op);
    fd_location location = *fd_location_of_call(report, &call, lane->side);
    location.step = step_of(timeline, lane, op);
    if (call.stack.count) {
        const fd_frame own = frames_of(timeline, op);
        const fd_frame *user = fd_user_frame(&own);
        const fd_frame *caller = fd_caller_frame(&own);
        location.user = kept_line(report, user);
        location.caller = caller == user ? NULL : kept_line(report, caller);
    }
    return fd_copy(&report->arena, &location, sizeof location);
}

const char *fd_title_of_op(fd_report *report, const fd_timeline *timeline, const fd_timed_op *op) {
    const fd_call_site *site = fd_site_of_op(timeline, op);
    return fd_report_format(report, "op %" PRId64 " (%s at %s:%" PRIu32 ")", op->counter,
                            site->name, *site->file ? fd_base_name(site->file) : "?", site->line);
}

const char *fd_cite_op(fd_report *report, const fd_timeline *timeline, const fd_lane *lane,
                       const fd_timed_op *op) {
    const fd_call_site *site = fd_site_of_op(timeline, op);
    const char *installed = strstr(site->file, "-packages/");
    const char *path = installed ? strchr(installed, '/') : site->file;
    return fd_report_format(report, "%s/%s:%" PRIu32, timeline->runs[lane->side],
                            path + (*path == '/'), site->line);
}
