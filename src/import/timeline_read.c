/* Reads a Chrome trace one event at a time, and keeps OpGuard's ops and stacks. */
#include <ctype.h>
#include <inttypes.h>
#include <math.h>

#include "base/hash.h"
#include "import/timeline_stacks.h"

enum { LONGEST_SCALARS = 120, MOST_STACK_THREADS = 1 << 16 };

typedef struct reading {
    fd_timeline *timeline;
    fd_json_reader json;
    const char *name;
    fd_stack_log stacks;
    fd_map lanes;         /* from a side and a rank to the lane's place plus 1 */
    fd_map process_lanes; /* from a pid to that of its last op, for frames that name no run */
    uint64_t events;
    uint64_t ops;
} reading;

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

static fd_status find_side(reading *state, const fd_json_node *args, int *side, fd_error *error) {
    fd_timeline *timeline = state->timeline;
    const char *run = id_text(&timeline->scratch, fd_json_member(args, "run"));
    if (!*run) {
        return fd_json_reject(state->name, args, error,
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
    return fd_json_reject(state->name, args, error,
                          "\"%.40s\" is a third run, after \"%.40s\" and \"%.40s\"; export a "
                          "timeline of two",
                          run, timeline->runs[0], timeline->runs[1]);
}

static fd_status find_lane(reading *state, const fd_json_node *args, uint64_t *place,
                           fd_error *error) {
    fd_timeline *timeline = state->timeline;
    fd_lane lane = {.rank = fd_json_integer_at(args, "rank", 0)};
    const fd_json_node *rank = fd_json_member(args, "rank");
    if (rank && rank->type != FD_JSON_NULL && (!rank->is_integer || lane.rank < 0)) {
        return fd_json_reject(state->name, rank, error,
                              "a rank must be a whole number from 0; export the timeline again");
    }
    FD_TRY(find_side(state, args, &lane.side, error));
    const uint64_t key = (uint64_t)lane.rank * 2 + (uint64_t)lane.side;
    if (!fd_map_get(&state->lanes, key)) {
        FD_PUSH(&timeline->arena, timeline->lanes, fd_copy(&timeline->arena, &lane, sizeof lane));
        fd_map_put(&timeline->arena, &state->lanes, key, timeline->lanes.count);
    }
    *place = fd_map_get(&state->lanes, key);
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

static fd_status read_op(reading *state, const fd_json_node *event, fd_error *error) {
    fd_timeline *timeline = state->timeline;
    const fd_json_node *args = fd_json_member(event, "args");
    const char *function = fd_json_text_at(args, "fn", "");
    const fd_json_node *io = fd_json_member(args, "io");
    if (!*function || (io && io->type != FD_JSON_OBJECT && io->type != FD_JSON_NULL)) {
        return fd_json_reject(state->name, event, error,
                              "an op's \"args\" must hold its \"fn\", and its tensors in the "
                              "object \"io\"; export the timeline again");
    }
    uint64_t lane = 0;
    FD_TRY(find_lane(state, args, &lane, error));
    fd_map_put(&timeline->arena, &state->process_lanes, id_key(event, "pid"), lane);
    fd_signatures tensors[2] = {0};
    for (int list = 0; list < 2; list++) {
        FD_TRY(fd_read_signatures(&timeline->scratch, state->name,
                                  fd_json_member(io, list ? "outputs" : "inputs"), &tensors[list],
                                  error));
    }
    const char *scalars =
        scalars_of(&timeline->scratch, fd_json_text_at(args, "sig", ""), function);
    const fd_timed_op op = {
        .counter = fd_json_integer_at(args, "counter", -1),
        .time = time_of(event),
        .site = fd_keep_site(timeline, function, fd_json_text_at(args, "file", ""), line_of(args)),
        .scalars = fd_keep_text(timeline, scalars),
        .tensors = fd_keep_tensors(timeline, tensors),
        .partner = FD_NO_PARTNER};
    FD_PUSH(&timeline->arena, timeline->lanes.items[lane - 1]->ops, op);
    state->ops++;
    return FD_OK;
}

static fd_status read_frame(reading *state, const fd_json_node *event, uint64_t thread,
                            fd_error *error) {
    const fd_json_node *args = fd_json_member(event, "args");
    uint64_t lane = fd_map_get(&state->process_lanes, id_key(event, "pid"));
    if (fd_json_member(args, "run")) {
        FD_TRY(find_lane(state, args, &lane, error));
    }
    const fd_frame frame = {
        .file = fd_json_text_at(args, "original_path", fd_json_text_at(args, "file", "")),
        .function = fd_json_text_at(args, "func", ""),
        .line = line_of(args)};
    if (lane) {
        fd_begin_frame(state->timeline, &state->stacks, thread,
                       state->timeline->lanes.items[lane - 1], time_of(event), &frame);
    }
    return FD_OK;
}

static fd_status read_event(reading *state, const fd_json_node *event, fd_error *error) {
    if (event->type != FD_JSON_OBJECT) {
        return fd_json_reject(state->name, event, error,
                              "a timeline's event must be an object; export the timeline again");
    }
    if (state->stacks.threads.count > MOST_STACK_THREADS) {
        return fd_json_reject(state->name, event, error,
                              "stacks are on more than the limit of %d threads; export fewer ranks",
                              MOST_STACK_THREADS);
    }
    const char *phase = fd_json_text_at(event, "ph", "");
    const char *category = fd_json_text_at(event, "cat", "");
    const uint64_t thread = fd_mix(id_key(event, "pid"), id_key(event, "tid"));
    if (fd_equal(phase, "X") && fd_equal(category, "opguard")) {
        return read_op(state, event, error);
    }
    if (fd_equal(phase, "B") && fd_equal(category, "opguard:stack")) {
        return read_frame(state, event, thread, error);
    }
    if (fd_equal(phase, "E") && (!*category || fd_equal(category, "opguard:stack"))) {
        fd_end_frame(state->timeline, &state->stacks, thread, time_of(event));
    }
    return FD_OK;
}

static fd_status read_events(reading *state, fd_error *error) {
    FD_TRY(fd_json_enter(&state->json, FD_JSON_ARRAY, error));
    for (bool more = true;; state->events++) {
        FD_TRY(fd_json_next(&state->json, &more, error));
        if (!more) {
            return FD_OK;
        }
        const fd_json_node *event = NULL;
        FD_TRY(fd_json_read(&state->json, &state->timeline->scratch, &event, error));
        FD_TRY(read_event(state, event, error));
        fd_arena_free(&state->timeline->scratch);
    }
}

static fd_status read_document(reading *state, fd_error *error) {
    fd_json_type type = FD_JSON_NULL;
    FD_TRY(fd_json_peek(&state->json, &type, error));
    if (type == FD_JSON_ARRAY) {
        return read_events(state, error);
    }
    FD_TRY(fd_json_enter(&state->json, FD_JSON_OBJECT, error));
    for (bool more = true;;) {
        FD_TRY(fd_json_next(&state->json, &more, error));
        if (!more) {
            return FD_OK;
        }
        FD_TRY(fd_equal(fd_json_key(&state->json), "traceEvents")
                   ? read_events(state, error)
                   : fd_json_skip(&state->json, error));
    }
}

static int by_counter(const void *left, const void *right) {
    const fd_timed_op *a = left;
    const fd_timed_op *b = right;
    if (a->counter != b->counter) {
        return a->counter < b->counter ? -1 : 1;
    }
    if (a->time != b->time) {
        return a->time < b->time ? -1 : 1;
    }
    return (a->tensors > b->tensors) - (a->tensors < b->tensors);
}

static int by_rank(const void *left, const void *right) {
    const fd_lane *a = *(fd_lane *const *)left;
    const fd_lane *b = *(fd_lane *const *)right;
    return a->rank != b->rank ? (a->rank > b->rank) - (a->rank < b->rank) : a->side - b->side;
}

/* Run A is the one whose name sorts first, whichever the file mentions first. */
static void arrange(fd_timeline *timeline) {
    const char *const runs[] = {timeline->runs[0], timeline->runs[1]};
    const int swap = runs[0] && runs[1] && strverscmp(runs[0], runs[1]) > 0;
    timeline->runs[0] = runs[swap];
    timeline->runs[1] = runs[1 - swap];
    size_t kept = 0;
    for (size_t i = 0; i < timeline->lanes.count; i++) {
        fd_lane *lane = timeline->lanes.items[i];
        lane->side ^= swap;
        fd_put_in_order(lane->ops.items, lane->ops.count, sizeof(fd_timed_op), by_counter);
        for (size_t k = 0; k < lane->ops.count; k++) {
            fd_timed_op *op = &lane->ops.items[k];
            op->counter = op->counter < 0 ? (int64_t)k + 1 : op->counter;
        }
        if (lane->ops.count) {
            timeline->lanes.items[kept++] = lane;
        }
    }
    timeline->lanes.count = kept;
    fd_put_in_order(timeline->lanes.items, kept, sizeof(fd_lane *), by_rank);
}

fd_status fd_read_timeline(fd_timeline *timeline, fd_input_stream *input, fd_error *error) {
    reading state = {.timeline = timeline,
                     .json = {.input = input, .scratch.arena = &timeline->arena},
                     .name = input->name};
    FD_TRY(read_document(&state, error));
    if (!state.ops) {
        return FD_FAIL(
            error, FD_FOREIGN,
            "%s: none of this trace's %" PRIu64
            " events is one of OpGuard's ops (\"ph\": \"X\", \"cat\": \"opguard\"); give "
            "the timeline that OpGuard exported",
            input->name, state.events);
    }
    fd_apply_stacks(timeline, &state.stacks);
    arrange(timeline);
    return FD_OK;
}
