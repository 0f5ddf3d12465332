/* How a timeline's ops are kept, and how they are got out again. Names, sites and tensors' types
 * repeat at every step, so each is stored once and an op holds its index. An op's tensors are a
 * run of words: two inputs and an output of 8 regions each are
 *
 *     2, 1, type, 8 words, type, 8 words, type, 8 words */
#include <inttypes.h>

#include "base/hash.h"
#include "import/call.h"
#include "import/timeline.h"
#include "trace/describe.h"

enum { TEXT_KEY = 1, SITE_KEY, TYPE_KEY };

/* Sets `*place` to the index of the key's item. A new key gets `count`, the end of its list. */
static bool is_new(fd_timeline *timeline, uint64_t key, size_t count, uint32_t *place) {
    const uint64_t known = fd_map_get(&timeline->known, key);
    if (!known) {
        fd_map_put(&timeline->arena, &timeline->known, key, count + 1);
    }
    *place = (uint32_t)(known ? known - 1 : count);
    return !known;
}

uint32_t fd_keep_text(fd_timeline *timeline, const char *text) {
    uint32_t place = 0;
    if (is_new(timeline, fd_mix(fd_hash_string(text), TEXT_KEY), timeline->texts.count, &place)) {
        FD_PUSH(&timeline->arena, timeline->texts,
                fd_copy_string(&timeline->arena, text, strlen(text)));
    }
    return place;
}

static const char *kept(fd_timeline *timeline, const char *text) {
    const uint32_t place = fd_keep_text(timeline, text);
    return timeline->texts.items[place];
}

static fd_call_site site_of(fd_timeline *timeline, const char *function, const char *file) {
    /* A module that is called has no name but that of its class's file, and reads its weights. */
    const char *anonymous = strstr(function, ".<anonymous>");
    const size_t length = anonymous ? (size_t)(anonymous - function) : strlen(function);
    const char *name =
        fd_call_name(&timeline->scratch, fd_copy_string(&timeline->scratch, function, length));
    const char *path = function + (*function == '<');
    return (fd_call_site){
        .name = kept(timeline, anonymous ? fd_format(&timeline->scratch, "%s module", name) : name),
        .file = kept(timeline, file),
        .hides_receiver = anonymous || fd_is_method_name(function),
        .is_pytorch = (fd_starts_with(path, "torch.") && !strstr(path, ".modules.")) ||
                      fd_starts_with(path, "_operator."),
        .loose_key = fd_mix(fd_hash_string(function), fd_hash_string(fd_base_name(file)))};
}

uint32_t fd_keep_site(fd_timeline *timeline, const char *function, const char *file,
                      uint32_t line) {
    const uint64_t key = fd_mix(fd_mix(fd_hash_string(function), fd_hash_string(file)), line);
    uint32_t place = 0;
    if (is_new(timeline, fd_mix(key, SITE_KEY), timeline->sites.count, &place)) {
        fd_call_site site = site_of(timeline, function, file);
        site.line = line;
        FD_PUSH(&timeline->arena, timeline->sites, site);
    }
    return place;
}

static void keep_tensor(fd_timeline *timeline, const fd_signature *tensor) {
    const uint64_t key =
        fd_mix(fd_mix(fd_hash_string(tensor->type), (uint64_t)tensor->bytes), tensor->regions);
    uint32_t place = 0;
    if (is_new(timeline, fd_mix(key, TYPE_KEY), timeline->types.count, &place)) {
        fd_signature type = *tensor;
        type.type = kept(timeline, tensor->type);
        type.words = NULL;
        FD_PUSH(&timeline->arena, timeline->types, type);
    }
    FD_PUSH(&timeline->arena, timeline->words, place);
    uint32_t bits = 0;
    for (uint32_t i = 0; i < tensor->regions; i++) {
        FD_PUSH(&timeline->arena, timeline->words, tensor->words[i]);
        bits |= tensor->words[i];
    }
    timeline->tensors++;
    timeline->zero_tensors += bits == 0;
    timeline->blind_tensors += fd_is_blind(tensor);
}

uint32_t fd_keep_tensors(fd_timeline *timeline, const fd_signatures io[2]) {
    const size_t start = timeline->words.count;
    FD_PUSH(&timeline->arena, timeline->words, (uint32_t)io[0].count);
    FD_PUSH(&timeline->arena, timeline->words, (uint32_t)io[1].count);
    for (int list = 0; list < 2; list++) {
        for (size_t i = 0; i < io[list].count; i++) {
            keep_tensor(timeline, &io[list].items[i]);
        }
    }
    return (uint32_t)start;
}

fd_tensor_cursor fd_tensors_of(const fd_timeline *timeline, const fd_timeline_op *op) {
    const uint32_t *start = &timeline->words.items[op->tensors];
    return (fd_tensor_cursor){.timeline = timeline, .at = start + 2, .left = {start[0], start[1]}};
}

bool fd_next_tensor(fd_tensor_cursor *cursor, fd_signature *tensor) {
    cursor->is_output = cursor->left[0] == 0;
    if (!cursor->left[cursor->is_output]) {
        return false;
    }
    cursor->left[cursor->is_output]--;
    *tensor = cursor->timeline->types.items[*cursor->at];
    tensor->words = cursor->at + 1;
    cursor->at += 1 + tensor->regions;
    return true;
}

void fd_compare_ops(const fd_timeline *timeline, const fd_timeline_op *a, const fd_timeline_op *b,
                    fd_agreement agreement[2]) {
    fd_tensor_cursor cursors[] = {fd_tensors_of(timeline, a), fd_tensors_of(timeline, b)};
    for (int list = 0; list < 2; list++) {
        const bool is_as_long = cursors[0].left[list] == cursors[1].left[list];
        agreement[list] = is_as_long ? FD_SAME_VALUE : FD_OTHER_TYPE;
        while (cursors[0].left[list] || cursors[1].left[list]) {
            fd_signature tensors[2] = {0};
            for (int side = 0; side < 2; side++) {
                if (cursors[side].left[list]) {
                    fd_next_tensor(&cursors[side], &tensors[side]);
                }
            }
            const fd_agreement pair =
                is_as_long ? fd_compare_signatures(&tensors[0], &tensors[1]) : FD_OTHER_TYPE;
            agreement[list] = pair > agreement[list] ? pair : agreement[list];
        }
    }
}

/* Copying an op into a report. */

enum { DEEPEST_STACK = 256 }; /* frames that a location keeps */

/* The op's own line, and then its stack. The innermost frame is nearly always that same call, and
 * is left out if it has the same line. Without the source it may have that of the copy. */
static fd_call_stack frames_of(const fd_timeline *timeline, const fd_timeline_op *op) {
    const fd_call_site *site = fd_site_of_op(timeline, op);
    const fd_frame *stack = op->stack ? &op->stack->frame : NULL;
    const bool is_same_file =
        stack && fd_equal(fd_base_name(stack->file), fd_base_name(site->file));
    if (stack && !*site->file) {
        return *op->stack;
    }
    return (fd_call_stack){
        .frame = {.caller = is_same_file && stack->line == site->line ? stack->caller : stack,
                  .file = site->file,
                  .function = is_same_file ? stack->function : "",
                  .line = site->line},
        .source = stack && fd_equal(stack->file, site->file)
                      ? op->stack->source
                      : fd_find_source(timeline, site->file)};
}

const fd_embedded_source *fd_source_of_op(const fd_timeline *timeline, const fd_timeline_op *op) {
    return frames_of(timeline, op).source;
}

static const fd_embedded_source *source_of(const fd_frame *frame) {
    return ((const fd_call_stack *)frame)->source;
}

static fd_line line_of(fd_report *report, const fd_frame *frame) {
    return (fd_line){fd_report_format(report, "%s", frame->file),
                     fd_report_format(report, "%s", frame->function),
                     fd_quote_source_line(report, source_of(frame), frame->line), frame->line};
}

fd_imported_call fd_call_of_op(fd_report *report, const fd_timeline *timeline,
                               const fd_timeline_process *process, const fd_timeline_op *op) {
    const fd_call_site *site = fd_site_of_op(timeline, op);
    fd_imported_call call = {.op = fd_report_format(report, "%s", site->name),
                             .rank = process->rank,
                             .serial = (uint64_t)op->counter,
                             .hides_receiver = site->hides_receiver,
                             .has_scalars = true};
    const fd_call_stack own = frames_of(timeline, op);
    for (const fd_frame *frame = *own.frame.file ? &own.frame : NULL;
         frame && call.stack.count < DEEPEST_STACK; frame = frame->caller) {
        FD_PUSH(&report->arena, call.stack, line_of(report, frame));
    }
    fd_tensor_cursor cursor = fd_tensors_of(timeline, op);
    for (fd_signature tensor; fd_next_tensor(&cursor, &tensor);) {
        fd_signatures *list = cursor.is_output ? &call.outputs : &call.inputs;
        FD_PUSH(&report->arena, *list, tensor);
    }
    return call;
}

static bool is_inside_optimizer(const fd_timeline_op *op) {
    for (const fd_frame *frame = op->stack ? &op->stack->frame : NULL; frame;
         frame = frame->caller) {
        if (fd_ends_with(frame->file, "torch/optim/optimizer.py") &&
            fd_equal(frame->function, "wrapper")) {
            return true;
        }
    }
    return false;
}

/* A timeline has no step numbers, but each Optimizer.step opens a profiler range with its name. An
 * op's step is the number of those before it, less one if the op is inside the last. */
static int64_t step_of(const fd_timeline *timeline, const fd_timeline_process *process,
                       const fd_timeline_op *op) {
    int64_t started = 0;
    for (const fd_timeline_op *other = process->ops.items;
         other < process->ops.items + process->ops.count; other++) {
        if (fd_starts_with(timeline->texts.items[other->scalars], "Optimizer.step#")) {
            if (other > op) {
                return started - (started && is_inside_optimizer(op));
            }
            started++;
        }
    }
    return started ? started - is_inside_optimizer(op) : FD_UNKNOWN_STEP;
}

static const fd_line *quoted_line(fd_report *report, int side, const fd_frame *frame) {
    const fd_line line = line_of(report, frame);
    fd_quote_source_window(report, source_of(frame), side, &line);
    return fd_copy(&report->arena, &line, sizeof line);
}

const fd_location *fd_location_of_op(fd_report *report, const fd_timeline *timeline,
                                     const fd_timeline_process *process, const fd_timeline_op *op) {
    const fd_imported_call call = fd_call_of_op(report, timeline, process, op);
    fd_location location = *fd_location_of_call(report, &call, process->side);
    location.step = step_of(timeline, process, op);
    if (call.stack.count) {
        const fd_call_stack own = frames_of(timeline, op);
        const fd_frame *user = fd_user_frame(&own.frame);
        const fd_frame *caller = fd_caller_frame(&own.frame);
        location.user = quoted_line(report, process->side, user);
        location.caller = caller == user ? NULL : quoted_line(report, process->side, caller);
    }
    return fd_copy(&report->arena, &location, sizeof location);
}

fd_numbered_op fd_numbered_op_of(fd_report *report, const fd_timeline *timeline,
                                 const fd_timeline_op *op) {
    const fd_call_site *site = fd_site_of_op(timeline, op);
    return (fd_numbered_op){op->counter, fd_report_format(report, "%s", site->name),
                            fd_report_format(report, "%s", site->file), site->line};
}

const char *fd_cite_line(fd_report *report, const char *run, const char *file, uint32_t line) {
    const char *installed = strstr(file, "-packages/");
    const char *path = installed ? strchr(installed, '/') : file;
    return fd_report_format(report, "%s/%s:%" PRIu32, run, path + (*path == '/'), line);
}
