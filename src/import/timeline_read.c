/* Reads a Chrome trace one event at a time. An op is one "X" event. Its stack is not part of it:
 * frames are "B" and "E" events on a thread of their own, which may stand anywhere in the file. So
 * the frames are logged as they come, and at the end each thread's log is replayed by time. With
 * B main at 0, B forward at 1 and E at 5, an op at 3 is in main > forward, and one at 6 in main. */
#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/assert.h"
#include "base/hash.h"
#include "import/timeline.h"

/* Stacks. */

/* A frame begins or ends. */
typedef struct frame_event {
    double time;
    uint32_t order; /* in the file, which settles ties */
    uint32_t frame; /* its place plus 1, or 0 where a frame ends */
} frame_event;

typedef struct stack_thread {
    fd_timeline_process
        *process; /* NULL until a frame begins, since an end does not name its run */
    FD_VECTOR(frame_event) events;
} stack_thread;

typedef struct logged_frame {
    fd_frame frame;
    const char *source_name; /* the runs may have different copies of one file */
} logged_frame;

/* All zeros is an empty one. Its memory is the timeline's. */
typedef struct stack_log {
    FD_VECTOR(stack_thread *) threads;
    fd_map latest;     /* from a thread's key to its place plus 1 */
    fd_map by_process; /* the same, from the key mixed with a process: two runs may share a pid */
    FD_VECTOR(logged_frame) frames;
    fd_map frame_places;
    FD_VECTOR(const fd_call_stack *) stacks;
    fd_map stack_places;
} stack_log;

/* Sorts, unless the items are in order already, as they nearly always are. */
static void sort_if_needed(void *items, size_t count, size_t size,
                           int (*compare)(const void *, const void *)) {
    const char *bytes = items;
    for (size_t i = 1; i < count; i++) {
        if (compare(bytes + (i - 1) * size, bytes + i * size) > 0) {
            qsort(items, count, size, compare);
            return;
        }
    }
}

static uint64_t add_thread(fd_timeline *timeline, stack_log *log) {
    FD_PUSH(&timeline->arena, log->threads, FD_NEW(&timeline->arena, stack_thread, 1));
    return log->threads.count;
}

static void add_frame_event(fd_timeline *timeline, stack_thread *thread, double time,
                            uint64_t frame) {
    FD_PUSH(&timeline->arena, thread->events,
            (frame_event){time, (uint32_t)thread->events.count, (uint32_t)frame});
}

static uint64_t keep_frame(fd_timeline *timeline, stack_log *log, const logged_frame *logged) {
    const fd_frame *frame = &logged->frame;
    const uint32_t source = fd_keep_text(timeline, logged->source_name);
    const uint32_t file = fd_keep_text(timeline, frame->file);
    const uint32_t function = fd_keep_text(timeline, frame->function);
    const uint64_t key = fd_mix(fd_mix(fd_mix(fd_mix(0, source), file), function), frame->line);
    if (!fd_map_get(&log->frame_places, key)) {
        const char *const *texts = timeline->texts.items;
        FD_PUSH(&timeline->arena, log->frames,
                (logged_frame){{NULL, texts[file], texts[function], frame->line}, texts[source]});
        fd_map_put(&timeline->arena, &log->frame_places, key, log->frames.count);
    }
    return fd_map_get(&log->frame_places, key);
}

/* `thread` is a key of the event's pid and tid. The frame's strings are copied. */
static void begin_frame(fd_timeline *timeline, stack_log *log, uint64_t thread,
                        fd_timeline_process *process, double time, const logged_frame *frame) {
    const uint64_t key = fd_mix(thread, (uintptr_t)process);
    uint64_t place = fd_map_get(&log->by_process, key);
    if (!place) {
        place = fd_map_get(&log->latest, thread);
        place =
            place && !log->threads.items[place - 1]->process ? place : add_thread(timeline, log);
        log->threads.items[place - 1]->process = process;
        fd_map_put(&timeline->arena, &log->by_process, key, place);
    }
    fd_map_put(&timeline->arena, &log->latest, thread, place);
    add_frame_event(timeline, log->threads.items[place - 1], time,
                    keep_frame(timeline, log, frame));
}

static void end_frame(fd_timeline *timeline, stack_log *log, uint64_t thread, double time) {
    uint64_t place = fd_map_get(&log->latest, thread);
    if (!place) {
        place = add_thread(timeline, log);
        fd_map_put(&timeline->arena, &log->latest, thread, place);
    }
    add_frame_event(timeline, log->threads.items[place - 1], time, 0);
}

static const fd_call_stack *pushed(fd_timeline *timeline, stack_log *log,
                                   const fd_call_stack *below, uint32_t frame) {
    const uint64_t identity = fd_mix(fd_mix(0, (uintptr_t)below), frame);
    if (!fd_map_get(&log->stack_places, identity)) {
        const logged_frame *logged = &log->frames.items[frame - 1];
        fd_call_stack stack = {.frame = logged->frame,
                               .source = fd_find_source(timeline, logged->source_name)};
        stack.frame.line = fd_original_line(stack.source, stack.frame.line);
        stack.frame.caller = below ? &below->frame : NULL;
        stack.key = fd_mix(below ? below->key : 0, fd_hash_string(fd_base_name(stack.frame.file)));
        stack.key = fd_mix(stack.key, stack.frame.line);
        FD_PUSH(&timeline->arena, log->stacks, fd_copy(&timeline->arena, &stack, sizeof stack));
        fd_map_put(&timeline->arena, &log->stack_places, identity, log->stacks.count);
    }
    return log->stacks.items[fd_map_get(&log->stack_places, identity) - 1];
}

static int by_event_time(const void *left, const void *right) {
    const frame_event *a = left;
    const frame_event *b = right;
    if (a->time != b->time) {
        return a->time < b->time ? -1 : 1;
    }
    return (a->order > b->order) - (a->order < b->order);
}

static int by_op_time(const void *left, const void *right) {
    const fd_timeline_op *a = left;
    const fd_timeline_op *b = right;
    return (a->time > b->time) - (a->time < b->time);
}

static size_t first_op_from(const fd_timeline_process *process, double time) {
    size_t low = 0;
    for (size_t high = process->ops.count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (process->ops.items[middle].time < time) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

/* An op has the stack that every event up to its own time leaves. */
static void replay(fd_timeline *timeline, stack_log *log, stack_thread *thread) {
    FD_ASSERT(thread->events.count > 0);
    const frame_event *events = thread->events.items;
    sort_if_needed(thread->events.items, thread->events.count, sizeof(frame_event), by_event_time);
    const fd_call_stack *stack = NULL;
    size_t next = 0;
    for (size_t i = first_op_from(thread->process, events[0].time);
         i < thread->process->ops.count && (stack || next < thread->events.count); i++) {
        fd_timeline_op *op = &thread->process->ops.items[i];
        for (; next < thread->events.count && events[next].time <= op->time; next++) {
            if (events[next].frame) {
                stack = pushed(timeline, log, stack, events[next].frame);
            } else if (stack) {
                stack = (const fd_call_stack *)stack->frame.caller;
            }
        }
        op->stack = stack ? stack : op->stack;
    }
}

/* It leaves the ops in the order of their times. */
static void apply_stacks(fd_timeline *timeline, stack_log *log) {
    for (size_t i = 0; i < timeline->processes.count; i++) {
        fd_timeline_process *process = timeline->processes.items[i];
        sort_if_needed(process->ops.items, process->ops.count, sizeof(fd_timeline_op), by_op_time);
    }
    for (size_t i = 0; i < log->threads.count; i++) {
        if (log->threads.items[i]->process) {
            replay(timeline, log, log->threads.items[i]);
        }
    }
}

/* Events. */

/* These bound the memory that a file can make us take. */
enum { LONGEST_SCALARS = 120, MOST_STACK_THREADS = 1 << 16 };

typedef struct timeline_reader {
    fd_timeline *timeline;
    fd_json_reader json;
    const char *name;
    stack_log stacks;
    fd_map processes; /* from a side and a rank to the process's place plus 1 */
    fd_map by_pid;    /* from a pid to that of its last op, for frames that name no run */
    uint64_t events;
    uint64_t ops;
} timeline_reader;

/* Ids are numbers in some files and strings in others. */
static const char *id_text(fd_arena *arena, const fd_json_node *node) {
    if (node && node->is_integer) {
        return fd_format(arena, "%" PRId64, node->integer);
    }
    return node && node->type == FD_JSON_STRING ? node->text : "";
}

static uint64_t id_key(const fd_json_node *event, const char *key) {
    const fd_json_node *id = fd_json_member(event, key);
    if (id && id->type == FD_JSON_STRING) {
        return fd_hash_string(id->text);
    }
    return fd_mix(0, (uint64_t)fd_json_integer_at(event, key, 0));
}

static uint32_t line_of(const fd_json_node *args) {
    const int64_t line = fd_json_integer_at(args, "line", 0);
    return line > 0 && line <= UINT32_MAX ? (uint32_t)line : 0;
}

static double time_of(const fd_json_node *event) {
    const double time = fd_json_number_at(event, "ts", 0);
    return isnan(time) ? 0 : time;
}

static fd_status find_side(timeline_reader *reader, const fd_json_node *args, int *side,
                           fd_error *error) {
    fd_timeline *timeline = reader->timeline;
    const char *run = id_text(&timeline->scratch, fd_json_member(args, "run"));
    if (!*run) {
        return fd_json_reject(reader->name, args, error,
                              "this op does not name its \"run\"; export the timeline again");
    }
    for (*side = 0; *side < 2; ++*side) {
        if (!timeline->runs[*side]) {
            timeline->runs[*side] = fd_format(&timeline->arena, "%s", run);
        }
        if (fd_equal(run, timeline->runs[*side])) {
            return FD_OK;
        }
    }
    return fd_json_reject(reader->name, args, error,
                          "\"%.40s\" is a third run, after \"%.40s\" and \"%.40s\"; export a "
                          "timeline of two",
                          run, timeline->runs[0], timeline->runs[1]);
}

static fd_status find_process(timeline_reader *reader, const fd_json_node *args, uint64_t *place,
                              fd_error *error) {
    fd_timeline *timeline = reader->timeline;
    fd_timeline_process process = {.rank = fd_json_integer_at(args, "rank", 0)};
    const fd_json_node *rank = fd_json_member(args, "rank");
    if (rank && rank->type != FD_JSON_NULL && (!rank->is_integer || process.rank < 0)) {
        return fd_json_reject(reader->name, rank, error,
                              "a rank must be a whole number from 0; export the timeline again");
    }
    FD_TRY(find_side(reader, args, &process.side, error));
    const uint64_t key = (uint64_t)process.rank * 2 + (uint64_t)process.side;
    if (!fd_map_get(&reader->processes, key)) {
        FD_PUSH(&timeline->arena, timeline->processes,
                fd_copy(&timeline->arena, &process, sizeof process));
        fd_map_put(&timeline->arena, &reader->processes, key, timeline->processes.count);
    }
    *place = fd_map_get(&reader->processes, key);
    return FD_OK;
}

/* The length of a tensor such as "a1[(8, 16):torch.float32]" that starts here, or 0. */
static size_t tensor_length(const char *text) {
    const size_t digits = *text == 'a' ? strspn(text + 1, "0123456789") : 0;
    return digits && fd_starts_with(text + 1 + digits, "[(") ? strcspn(text, "]") : 0;
}

/* "2.0, None" from "<f>(<f>, a1[(8,):torch.float32], 2.0, None)". Addresses and the numbers of
 * devices change from launch to launch, and are left out too. */
static const char *scalars_of(fd_arena *arena, const char *call, const char *function) {
    call += fd_starts_with(call, function) ? strlen(function) : 0;
    call += *call == '(';
    call += *call == '<' ? strcspn(call, ",)") : 0;
    char text[LONGEST_SCALARS + 1];
    size_t length = 0;
    while (*call && !fd_equal(call, ")") && length < LONGEST_SCALARS) {
        const size_t comma = fd_starts_with(call, ", ") ? 2 : 0;
        const size_t tensor = tensor_length(call + comma);
        if (tensor || (comma && !length)) {
            call += comma + tensor + (tensor && call[comma + tensor]);
        } else if (fd_starts_with(call, "0x") ||
                   (*call == ':' && isdigit((unsigned char)call[1]))) {
            call += 2 + strspn(call + 2, "0123456789abcdef");
        } else {
            text[length++] = *call++;
        }
    }
    return fd_copy_string(arena, text, length);
}

static fd_status read_op(timeline_reader *reader, const fd_json_node *event, fd_error *error) {
    fd_timeline *timeline = reader->timeline;
    const fd_json_node *args = fd_json_member(event, "args");
    const char *function = fd_json_text_at(args, "fn", "");
    const fd_json_node *io = fd_json_member(args, "io");
    if (!*function || (io && io->type != FD_JSON_OBJECT && io->type != FD_JSON_NULL)) {
        return fd_json_reject(reader->name, event, error,
                              "an op's \"args\" must hold its \"fn\", and its tensors in the "
                              "object \"io\"; export the timeline again");
    }
    uint64_t process = 0;
    FD_TRY(find_process(reader, args, &process, error));
    fd_map_put(&timeline->arena, &reader->by_pid, id_key(event, "pid"), process);
    fd_signatures tensors[2] = {0};
    for (int list = 0; list < 2; list++) {
        FD_TRY(fd_read_signatures(&timeline->scratch, reader->name,
                                  fd_json_member(io, list ? "outputs" : "inputs"), &tensors[list],
                                  error));
    }
    const char *scalars =
        scalars_of(&timeline->scratch, fd_json_text_at(args, "sig", ""), function);
    const fd_timeline_op op = {
        .counter = fd_json_integer_at(args, "counter", -1),
        .time = time_of(event),
        .site = fd_keep_site(timeline, function, fd_json_text_at(args, "file", ""), line_of(args)),
        .scalars = fd_keep_text(timeline, scalars),
        .tensors = fd_keep_tensors(timeline, tensors),
        .partner = FD_NO_PARTNER};
    FD_PUSH(&timeline->arena, timeline->processes.items[process - 1]->ops, op);
    reader->ops++;
    return FD_OK;
}

static fd_status read_frame(timeline_reader *reader, const fd_json_node *event, uint64_t thread,
                            fd_error *error) {
    const fd_json_node *args = fd_json_member(event, "args");
    uint64_t process = fd_map_get(&reader->by_pid, id_key(event, "pid"));
    if (fd_json_member(args, "run")) {
        FD_TRY(find_process(reader, args, &process, error));
    }
    const char *file = fd_json_text_at(args, "original_path", fd_json_text_at(args, "file", ""));
    const logged_frame frame = {.frame = {.file = file,
                                          .function = fd_json_text_at(args, "func", ""),
                                          .line = line_of(args)},
                                .source_name = fd_json_text_at(args, "source_file", file)};
    if (process) {
        begin_frame(reader->timeline, &reader->stacks, thread,
                    reader->timeline->processes.items[process - 1], time_of(event), &frame);
    }
    return FD_OK;
}

static fd_status read_event(timeline_reader *reader, const fd_json_node *event, fd_error *error) {
    if (event->type != FD_JSON_OBJECT) {
        return fd_json_reject(reader->name, event, error,
                              "a timeline's event must be an object; export the timeline again");
    }
    if (reader->stacks.threads.count > MOST_STACK_THREADS) {
        return fd_json_reject(reader->name, event, error,
                              "stacks are on more than the limit of %d threads; export fewer ranks",
                              MOST_STACK_THREADS);
    }
    const char *phase = fd_json_text_at(event, "ph", "");
    const char *category = fd_json_text_at(event, "cat", "");
    const uint64_t thread = fd_mix(id_key(event, "pid"), id_key(event, "tid"));
    if (fd_equal(phase, "X") && fd_equal(category, "opguard")) {
        return read_op(reader, event, error);
    }
    if (fd_equal(phase, "B") && fd_equal(category, "opguard:stack")) {
        return read_frame(reader, event, thread, error);
    }
    if (fd_equal(phase, "E") && (!*category || fd_equal(category, "opguard:stack"))) {
        end_frame(reader->timeline, &reader->stacks, thread, time_of(event));
    }
    return FD_OK;
}

static fd_status read_events(timeline_reader *reader, fd_error *error) {
    FD_TRY(fd_json_enter(&reader->json, FD_JSON_ARRAY, error));
    for (bool more = true;; reader->events++) {
        FD_TRY(fd_json_next(&reader->json, &more, error));
        if (!more) {
            return FD_OK;
        }
        const fd_json_node *event = NULL;
        FD_TRY(fd_json_read(&reader->json, &reader->timeline->scratch, &event, error));
        FD_TRY(read_event(reader, event, error));
        fd_arena_free(&reader->timeline->scratch);
    }
}

/* The findings need no source, so "sourceFiles" in a form that we do not know is passed over. */
static fd_status read_sources(timeline_reader *reader, fd_error *error) {
    fd_arena *scratch = &reader->timeline->scratch;
    fd_json_type type = FD_JSON_NULL;
    FD_TRY(fd_json_peek(&reader->json, &type, error));
    if (type != FD_JSON_OBJECT) {
        return fd_json_skip(&reader->json, error);
    }
    FD_TRY(fd_json_enter(&reader->json, FD_JSON_OBJECT, error));
    for (bool more = true;;) {
        FD_TRY(fd_json_next(&reader->json, &more, error));
        if (!more) {
            return FD_OK;
        }
        const char *path = fd_format(scratch, "%s", fd_json_key(&reader->json));
        const fd_json_node *entry = NULL;
        FD_TRY(fd_json_read(&reader->json, scratch, &entry, error));
        fd_keep_source(reader->timeline, path, entry);
        fd_arena_free(scratch);
    }
}

static fd_status read_member(timeline_reader *reader, fd_error *error) {
    const char *key = fd_json_key(&reader->json);
    if (fd_equal(key, "traceEvents")) {
        return read_events(reader, error);
    }
    return fd_equal(key, "sourceFiles") ? read_sources(reader, error)
                                        : fd_json_skip(&reader->json, error);
}

static fd_status read_document(timeline_reader *reader, fd_error *error) {
    fd_json_type type = FD_JSON_NULL;
    FD_TRY(fd_json_peek(&reader->json, &type, error));
    if (type == FD_JSON_ARRAY) {
        return read_events(reader, error);
    }
    FD_TRY(fd_json_enter(&reader->json, FD_JSON_OBJECT, error));
    for (bool more = true;;) {
        FD_TRY(fd_json_next(&reader->json, &more, error));
        if (!more) {
            return FD_OK;
        }
        FD_TRY(read_member(reader, error));
    }
}

static int by_counter(const void *left, const void *right) {
    const fd_timeline_op *a = left;
    const fd_timeline_op *b = right;
    if (a->counter != b->counter) {
        return a->counter < b->counter ? -1 : 1;
    }
    if (a->time != b->time) {
        return a->time < b->time ? -1 : 1;
    }
    return (a->tensors > b->tensors) - (a->tensors < b->tensors);
}

static int by_rank(const void *left, const void *right) {
    const fd_timeline_process *a = *(fd_timeline_process *const *)left;
    const fd_timeline_process *b = *(fd_timeline_process *const *)right;
    return a->rank != b->rank ? (a->rank > b->rank) - (a->rank < b->rank) : a->side - b->side;
}

/* Run A is the one whose name sorts first, whichever the file mentions first. */
static void sort_runs_and_ops(fd_timeline *timeline) {
    const char *const runs[] = {timeline->runs[0], timeline->runs[1]};
    const int swap = runs[0] && runs[1] && strverscmp(runs[0], runs[1]) > 0;
    timeline->runs[0] = runs[swap];
    timeline->runs[1] = runs[1 - swap];
    size_t kept = 0;
    for (size_t i = 0; i < timeline->processes.count; i++) {
        fd_timeline_process *process = timeline->processes.items[i];
        process->side ^= swap;
        sort_if_needed(process->ops.items, process->ops.count, sizeof(fd_timeline_op), by_counter);
        for (size_t k = 0; k < process->ops.count; k++) {
            fd_timeline_op *op = &process->ops.items[k];
            op->counter = op->counter < 0 ? (int64_t)k + 1 : op->counter;
        }
        if (process->ops.count) {
            timeline->processes.items[kept++] = process;
        }
    }
    timeline->processes.count = kept;
    sort_if_needed(timeline->processes.items, kept, sizeof(fd_timeline_process *), by_rank);
}

fd_status fd_read_timeline(fd_timeline *timeline, fd_input_stream *input, fd_error *error) {
    timeline_reader reader = {.timeline = timeline,
                              .json = {.input = input, .scratch.arena = &timeline->arena},
                              .name = input->name};
    FD_TRY(read_document(&reader, error));
    if (!reader.ops) {
        return FD_FAIL(
            error, FD_FOREIGN,
            "%s: none of this trace's %" PRIu64
            " events is one of OpGuard's ops (\"ph\": \"X\", \"cat\": \"opguard\"); give "
            "the timeline that OpGuard exported",
            input->name, reader.events);
    }
    apply_stacks(timeline, &reader.stacks);
    sort_runs_and_ops(timeline);
    return FD_OK;
}
