/* Writes a run of any size through the C API, by replaying the ops of a short real one.
 *
 * The pattern's last whole step is repeated. Nothing is computed: an op fills its results with
 * noise that depends on the op and the step, and passes on two bits from its inputs. One says that
 * a value comes from the rank's own data, the other that the fault has reached it. So values
 * differ between two runs, and between two ranks, just where they would in training. */
#include <getopt.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/hash.h"
#include "base/map.h"
#include "base/text.h"
#include "trace/extent.h"
#include "trace/reader.h"

enum { OWN_DATA = 1, FAULTY = 1 << 10, TAGS = OWN_DATA | FAULTY, NOISE_WORDS = 1 << 16 };

static const char usage[] =
    "usage: bench_replay PATTERN NEW_RUN [OPTION...]\n"
    "  --ranks N, --steps N\n"
    "  --fault STEP       the first aten::silu of that step gives a wrong result\n"
    "  --faulty-rank N    on this rank (default: 0)\n"
    "  --one-step         leave out the ends of steps, so that the run is one step\n"
    "  --repeat N         each step's first aten::silu runs N more times, in place\n"
    "  --unrelated        other data, and each op under the name and line of a random other\n"
    "  --light            record only marks and collectives\n"
    "  --nan              each step has an op whose result is NaN, and reaches nothing\n"
    "  --visible-waits    record each collective's wait, so that races are searched for\n"
    "It prints how many records it wrote: ops, views, allocations and marks.\n";

typedef struct request {
    long ranks;
    long steps;
    long fault_step;
    long faulty_rank;
    long repeats;
    bool is_one_step;
    bool is_unrelated;
    bool is_light;
    bool has_nan;
    bool has_visible_waits;
} request;

typedef struct memory {
    fd_storage storage;
    char *bytes;
    int64_t size;
} memory;

typedef struct replay {
    request settings;
    fd_arena arena;
    const fd_process *pattern;
    FD_VECTOR(fd_step) steps;
    FD_VECTOR(memory) memories; /* by the pattern's storage numbers */
    size_t lasting_memories;    /* the later ones are made anew in each step */
    FD_VECTOR(const fd_site *) computing_sites;
    uint32_t noise[NOISE_WORDS];
    FD_VECTOR(bool) spoiled; /* for each word that the faulty rank gave to an all-reduce */
    fd_call *call;
    uint64_t records;
    /* The rest is of one rank. */
    long rank;
    long step;
    fd_recorder *recorder;
    fd_map frames;
    fd_place *places;
    size_t place_count;
    uint64_t *serials; /* by the pattern's */
    size_t reduced_words;
} replay;

static void check(fd_status status, const fd_error *error) {
    if (status != FD_OK) {
        fprintf(stderr, "bench_replay: %s\n", error->message);
        exit(2);
    }
}

static fd_id frame_id(replay *state, const fd_frame *frame) {
    fd_id id = frame ? fd_map_get(&state->frames, (uintptr_t)frame) : 0;
    if (frame && !id) {
        id = fd_recorder_frame(state->recorder, frame_id(state, frame->caller), frame->file,
                               frame->function, frame->line);
        fd_map_put(&state->arena, &state->frames, (uintptr_t)frame, id);
    }
    return id;
}

static const fd_place *place_of(replay *state, const fd_site *site) {
    fd_place *place = &state->places[site->index];
    fd_recorder *to = state->recorder;
    if (!place->name && !place->role) {
        *place = (fd_place){.kind = site->kind,
                            .role = site->role,
                            .phase = site->phase,
                            .name = fd_recorder_string(to, site->name),
                            .overload = fd_recorder_string(to, site->overload),
                            .parameters = fd_recorder_string(to, site->parameters),
                            .stack = frame_id(state, site->stack),
                            .forward_stack = frame_id(state, site->forward_stack),
                            .node = fd_recorder_string(to, site->node),
                            .module = fd_recorder_string(to, site->module),
                            .module_class = fd_recorder_string(to, site->module_class),
                            .traits = site->traits};
    }
    return place;
}

static char *data_of(const replay *state, const fd_access *access) {
    return state->memories.items[access->storage].bytes + access->offset;
}

static fd_operand operand_of(const replay *state, const fd_access *access) {
    return (fd_operand){.tensor = {.data = data_of(state, access),
                                   .dtype = access->layout->dtype,
                                   .ndim = access->layout->ndim,
                                   .shape = access->layout->shape,
                                   .strides = access->layout->strides},
                        .storage = access->storage ? &state->memories.items[access->storage].storage
                                                   : NULL,
                        .offset = access->offset,
                        .slot = access->slot};
}

/* Results are dense, so a tensor is all the words of its hull. */
static size_t words_in(const fd_access *access) {
    const fd_span hull = fd_access_hull(access);
    return (size_t)(hull.end - hull.start) / sizeof(uint32_t);
}

static uint32_t *words_of(const replay *state, const fd_access *access) {
    return (uint32_t *)data_of(state, access);
}

static void fill(const replay *state, const fd_access *access, uint64_t seed, uint32_t tags) {
    seed = fd_mix(fd_mix(seed, (uint64_t)state->step), tags & OWN_DATA ? (uint64_t)state->rank : 0);
    uint32_t *words = words_of(state, access);
    const size_t count = words_in(access);
    const uint32_t *noise = state->noise + (seed >> 32) % (NOISE_WORDS - count);
    const uint32_t salt = (uint32_t)seed & 0x7ff3fe;
    for (size_t i = 0; i < count; i++) {
        words[i] = (noise[i] ^ (salt & ~(uint32_t)TAGS)) | tags;
    }
}

/* The faulty rank is replayed first, and tells the others which words it spoils. */
static void reduce(replay *state, const fd_access *result, uint64_t seed) {
    uint32_t *words = words_of(state, result);
    const size_t count = words_in(result);
    for (size_t i = 0; state->rank == state->settings.faulty_rank && i < count; i++) {
        FD_PUSH(&state->arena, state->spoiled, (words[i] & FAULTY) != 0);
    }
    fill(state, result, seed, 0);
    for (size_t i = 0; i < count; i++) {
        words[i] |= state->spoiled.items[state->reduced_words++] ? FAULTY : 0;
    }
}

static void add_arguments(const replay *state, const fd_op *op) {
    for (uint32_t i = 0; i < op->argument_count; i++) {
        const fd_argument *argument = &op->arguments[i];
        if (argument->type == FD_INTEGER) {
            fd_call_integer(state->call, argument->slot, argument->integer);
        } else if (argument->type == FD_REAL) {
            fd_call_real(state->call, argument->slot, argument->real);
        } else if (argument->type == FD_FLAG) {
            fd_call_flag(state->call, argument->slot, argument->integer);
        } else {
            fd_call_text(state->call, argument->slot,
                         fd_recorder_string(state->recorder, argument->text));
        }
    }
}

static void add_context(const replay *state, const fd_op *op) {
    const uint64_t position_op = fd_mix(op->serial, (uint64_t)state->step);
    if (op->extras->draw) {
        fd_call_draw(state->call,
                     &(fd_draw){.state_before = position_op, .state_after = position_op + 1});
    }
    if (op->extras->collective) {
        fd_call_launch(state->call,
                       &(fd_launch){.pattern = op->extras->collective->pattern,
                                    .group = fd_recorder_string(state->recorder,
                                                                op->extras->collective->group),
                                    .group_size = (uint32_t)state->settings.ranks,
                                    .group_rank = (uint32_t)state->rank,
                                    .peer = op->extras->collective->peer,
                                    .visible_wait = op->extras->collective->visible_wait ||
                                                    state->settings.has_visible_waits});
    }
    const uint64_t calls_before = (uint64_t)state->step << 10;
    fd_call_belongs(state->call, op->module_call ? calls_before + op->module_call : 0,
                    op->extras->loader, state->serials[op->link]);
}

static void write_result(const replay *state, const fd_op *op, const fd_access *access,
                         uint32_t tags) {
    const fd_access *source = op->accesses;
    if ((op->site->traits & FD_COPIES) && source->use == FD_READS &&
        source->layout->dtype == access->layout->dtype &&
        fd_same_arrangement(source->layout, access->layout)) {
        memmove(data_of(state, access), data_of(state, source), words_in(access) * sizeof tags);
    } else {
        const uint64_t seed = fd_mix(op->serial, (uint64_t)(access - op->accesses));
        fill(state, access, seed + state->settings.is_unrelated, tags);
    }
}

static void run_unrecorded(const replay *state, const fd_op *op, uint32_t tags) {
    for (const fd_access *access = op->accesses; access < op->accesses + op->access_count;
         access++) {
        if (access->use == FD_READS) {
            tags |= words_in(access) ? *words_of(state, access) & TAGS : 0;
        } else if (access->use == FD_WRITES && op->site->kind != FD_ALLOCATE) {
            write_result(state, op, access, tags);
        }
    }
}

static void run_op(replay *state, const fd_op *op, uint32_t tags) {
    const fd_site *site = op->site;
    if (state->settings.is_unrelated && site->kind == FD_COMPUTE) {
        const uint64_t pick = fd_mix(op->serial, (uint64_t)state->step);
        site = state->computing_sites.items[pick % state->computing_sites.count];
    }
    tags |= op->extras->draw && site->phase != FD_SETUP ? OWN_DATA : 0;
    if (state->settings.is_light && site->kind != FD_MARK && site->kind != FD_LAUNCH) {
        run_unrecorded(state, op, tags);
        return;
    }
    fd_call_begin(state->call, state->recorder, place_of(state, site));
    add_arguments(state, op);
    add_context(state, op);
    for (uint32_t i = 0; i < op->access_count; i++) {
        const fd_access *access = &op->accesses[i];
        const fd_operand operand = operand_of(state, access);
        if (access->use == FD_VIEW_BASE && site->kind != FD_VIEW) {
            fd_call_refer(state->call, &operand);
        } else if (access->use == FD_READS || access->use == FD_VIEW_BASE) {
            fd_call_read(state->call, &operand);
            tags |= words_in(access) ? *words_of(state, access) & TAGS : 0;
        } else {
            if (access->use == FD_WRITES && site->kind != FD_ALLOCATE) {
                fd_call_will_write(state->call, &operand);
                write_result(state, op, access, tags);
            }
            fd_call_write(state->call, &operand);
        }
    }
    state->serials[op->serial] = fd_call_end(state->call, op->threw);
    for (uint32_t i = 0; op->extras->collective && i < op->access_count; i++) {
        if (op->accesses[i].use == FD_WILL_RECEIVE &&
            op->extras->collective->pattern == FD_ELEMENTWISE) {
            reduce(state, &op->accesses[i], op->serial);
        }
    }
}

/* The same op again and again on its own result, which it leaves as it is. */
static void repeat_op(replay *state, const fd_op *op) {
    const fd_operand result = operand_of(state, &op->accesses[op->access_count - 1]);
    for (long i = 0; i < state->settings.repeats; i++) {
        fd_call_begin(state->call, state->recorder, place_of(state, op->site));
        fd_call_read(state->call, &result);
        fd_call_write(state->call, &result);
        fd_call_end(state->call, false);
    }
    state->records += (uint64_t)state->settings.repeats;
}

static void add_nan(const replay *state, const fd_op *op) {
    const float value = NAN;
    fd_call_begin(state->call, state->recorder, &state->places[op->site->index]);
    fd_call_write(state->call, &(fd_operand){.tensor = {.data = &value, .dtype = FD_FLOAT32}});
    fd_call_end(state->call, false);
}

static void run_step(replay *state, const fd_step *step) {
    bool has_met_target = false;
    for (size_t i = 0; i < step->op_count; i++) {
        const fd_op *op = &step->ops[i];
        const bool is_target = !has_met_target && fd_equal(op->site->name, "aten::silu");
        const bool is_faulty = is_target && state->step == state->settings.fault_step &&
                               state->rank == state->settings.faulty_rank;
        /* The recorder adds first sights, and the waits that cannot be seen, by itself. */
        if (op->site->kind == FD_FIRST_SEEN) {
            write_result(state, op, op->accesses, 0);
        } else if (op->site->kind != FD_WAIT) {
            run_op(state, op, is_faulty ? FAULTY : 0);
        } else if (!op->inferred || state->settings.has_visible_waits) {
            fd_recorder_wait(state->recorder, state->serials[op->link], NULL);
        }
        if (is_target) {
            has_met_target = true;
            repeat_op(state, op);
            if (state->settings.has_nan) {
                add_nan(state, op);
            }
        }
    }
    state->records += step->op_count;
}

static void forget_storages(const replay *state, size_t first) {
    for (size_t i = first; i < state->memories.count; i++) {
        state->memories.items[i].storage = (fd_storage){0};
    }
}

static void add_facts(replay *state) {
    fd_text all = {.arena = &state->arena};
    for (long rank = 0; rank < state->settings.ranks; rank++) {
        fd_append(&all, "%s%ld", rank ? "," : "", rank);
    }
    for (size_t i = 0; i < state->pattern->facts.count; i++) {
        const fd_fact *fact = &state->pattern->facts.items[i];
        if (!fd_starts_with(fact->key, "process.") && !fd_starts_with(fact->key, "source.")) {
            fd_recorder_fact(state->recorder, fact->key,
                             fd_starts_with(fact->key, "group.") ? fd_text_string(&all)
                                                                 : fact->value);
        }
    }
    if (state->settings.is_light) {
        fd_recorder_fact(state->recorder, "record.level", "light");
    }
    fd_recorder_fact(state->recorder, "process.rank", fd_format(&state->arena, "%ld", state->rank));
    fd_recorder_fact(state->recorder, "process.world_size",
                     fd_format(&state->arena, "%ld", state->settings.ranks));
}

static void run_rank(replay *state, const char *folder, long rank) {
    fd_error error;
    check(fd_recorder_open(folder, NULL, &state->recorder, &error), &error);
    state->rank = rank;
    state->reduced_words = 0;
    fd_map_clear(&state->frames);
    state->places = FD_NEW(&state->arena, fd_place, state->place_count);
    forget_storages(state, 0);
    add_facts(state);
    const long last = (long)state->steps.count - 1;
    for (state->step = 0; state->step < state->settings.steps; state->step++) {
        forget_storages(state, state->lasting_memories);
        run_step(state, &state->steps.items[state->step < last ? state->step : last]);
        if (!state->settings.is_one_step || state->step + 1 == state->settings.steps) {
            fd_recorder_step(state->recorder);
        }
    }
    check(fd_recorder_close(state->recorder, true, &error), &error);
}

static void measure_memories(replay *state, const fd_op *op) {
    for (uint32_t i = 0; i < op->access_count; i++) {
        while (state->memories.count <= op->accesses[i].storage) {
            FD_PUSH(&state->arena, state->memories, (memory){.size = 0});
        }
        memory *used = &state->memories.items[op->accesses[i].storage];
        const int64_t end = fd_access_hull(&op->accesses[i]).end;
        used->size = end > used->size ? end : used->size;
    }
}

static void load_pattern(replay *state) {
    const fd_process *pattern = state->pattern;
    uint64_t serial_count = 1;
    for (size_t i = 0; i < pattern->steps.count; i++) {
        if (pattern->steps.items[i].summary.ending != FD_STEPPED) {
            break;
        }
        fd_step step = {.op_count = 0};
        fd_error error;
        check(fd_step_load(pattern, &pattern->steps.items[i], &step, &error), &error);
        FD_PUSH(&state->arena, state->steps, step);
        state->lasting_memories = state->memories.count;
        serial_count += step.op_count;
        for (size_t k = 0; k < step.op_count; k++) {
            measure_memories(state, &step.ops[k]);
            if (step.ops[k].site->kind == FD_COMPUTE) {
                FD_PUSH(&state->arena, state->computing_sites, step.ops[k].site);
            }
        }
    }
    for (size_t i = 0; i < state->memories.count; i++) {
        memory *used = &state->memories.items[i];
        if (used->size >= (int64_t)sizeof state->noise) {
            check(FD_INVALID, &(fd_error){"the pattern's tensors are too large"});
        }
        used->bytes = FD_NEW(&state->arena, char, (size_t)used->size);
    }
    state->serials = FD_NEW(&state->arena, uint64_t, serial_count);
    state->place_count = pattern->sites.count;
    for (size_t i = 0; i < NOISE_WORDS; i++) {
        /* As floats, from 1 to 2 in either sign. */
        state->noise[i] = ((uint32_t)fd_mix(1, i) & 0x807fffffU & ~(uint32_t)TAGS) | 0x3f800000U;
    }
}

static bool read_options(int argc, char **argv, request *settings) {
    static const struct option options[] = {{"ranks", required_argument, NULL, 0},
                                            {"steps", required_argument, NULL, 0},
                                            {"fault", required_argument, NULL, 0},
                                            {"faulty-rank", required_argument, NULL, 0},
                                            {"repeat", required_argument, NULL, 0},
                                            {"one-step", no_argument, NULL, 'o'},
                                            {"unrelated", no_argument, NULL, 'u'},
                                            {"light", no_argument, NULL, 'l'},
                                            {"nan", no_argument, NULL, 'n'},
                                            {"visible-waits", no_argument, NULL, 'w'},
                                            {0}};
    long *const numbers[] = {&settings->ranks, &settings->steps, &settings->fault_step,
                             &settings->faulty_rank, &settings->repeats};
    for (int index = 0, letter = 0;
         (letter = getopt_long(argc, argv, "", options, &index)) != -1;) {
        if (letter == '?') {
            return false;
        }
        settings->is_one_step |= letter == 'o';
        settings->is_unrelated |= letter == 'u';
        settings->is_light |= letter == 'l';
        settings->has_nan |= letter == 'n';
        settings->has_visible_waits |= letter == 'w';
        if (!letter) {
            *numbers[index] = strtol(optarg, NULL, 10);
        }
    }
    return optind + 2 == argc && settings->faulty_rank >= 0 &&
           settings->faulty_rank < settings->ranks;
}

int main(int argc, char **argv) {
    replay state = {.settings = {.ranks = 1, .steps = 10, .fault_step = -1}};
    fd_run pattern = {0};
    if (!read_options(argc, argv, &state.settings)) {
        fputs(usage, stderr);
        return 2;
    }
    fd_error error;
    check(fd_run_open(argv[optind], &pattern, &error), &error);
    state.call = fd_call_new();
    state.pattern = pattern.processes.count ? pattern.processes.items[0] : NULL;
    if (!state.call || !state.pattern) {
        check(FD_INVALID, &(fd_error){"the pattern recorded nothing"});
    }
    load_pattern(&state);
    const char *folder = argv[optind + 1];
    check(fd_run_create(folder, NULL, &error), &error);
    for (long i = 0; i < state.settings.ranks; i++) {
        run_rank(&state, folder, (state.settings.faulty_rank + i) % state.settings.ranks);
    }
    printf("%llu\n", (unsigned long long)state.records);
    return 0;
}
