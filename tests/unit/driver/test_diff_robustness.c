/* Traces that are well formed and make no sense. Every analysis must end, and give a report. */
#include "firstdiff/outputs.h"
#include "firstdiff/replicas.h"
#include "model/report.h"
#include "report/wording/wording.h"
#include "support/trace_support.h"

enum { TRIALS = 250, RANKS = 2, STORAGES = 5, ELEMENTS = 24, EVENTS = 120 };

/* Two runs share most of their choices, so that much can be paired and much cannot. */
typedef struct dice {
    uint64_t shared;
    uint64_t own;
    uint64_t rarity;
} dice;

typedef struct rank_state {
    fd_recorder *recorder;
    fd_call *call;
    dice chance;
    float memory[STORAGES][ELEMENTS];
    fd_storage storages[STORAGES];
    uint64_t last_serial;
    uint64_t last_launch;
} rank_state;

static uint32_t roll(rank_state *state, uint32_t sides) {
    dice *chance = &state->chance;
    const uint64_t shared = next_random(&chance->shared);
    return (next_random(&chance->own) % chance->rarity ? shared : next_random(&chance->own)) %
           sides;
}

static void add_tensor(rank_state *state, bool writes) {
    static const int64_t shapes[][2] = {{4, 6}, {4, 6}, {6, 4}, {2, 3}, {1, 1}, {0, 2}};
    static const int64_t strides[][2] = {{6, 1}, {6, 1}, {1, 6}, {6, 1}, {1, 1}, {2, 1}};
    const uint32_t which = roll(state, STORAGES);
    const uint32_t form = roll(state, FD_COUNT(shapes));
    const uint32_t first = roll(state, 3) * (form >= 3);
    const uint32_t oddity = roll(state, 40);
    float *data = state->memory[which] + first;
    const float value = (float)roll(state, 9) / (float)roll(state, 30);
    data[0] = writes || oddity == 0 ? value : data[0];
    const fd_operand operand = {.tensor = {.data = oddity == 1 ? NULL : data,
                                           .dtype = oddity == 2 ? FD_INT32 : FD_FLOAT32,
                                           .ndim = 2,
                                           .shape = shapes[form],
                                           .strides = strides[form]},
                                .storage = oddity == 3 ? NULL : &state->storages[which],
                                .offset = (int64_t)(first * sizeof(float)),
                                .slot = roll(state, 2) * (writes ? FD_RESULT_SLOT : 1)};
    (writes ? fd_call_write : fd_call_read)(state->call, &operand);
}

static fd_place random_place(rank_state *state) {
    static const char *const names[] = {
        "aten::add_", "aten::mm", "aten::set_",       "aten::_foreach_mul_",
        "aten::cat",  "x",        "aten::_chunk_cat", "c10d::reduce_scatter_"};
    fd_place place = {.phase = roll(state, FD_OTHER + 1), .traits = roll(state, 8)};
    const uint32_t kind = roll(state, 3 * (FD_REGION + 1));
    place.kind = kind <= FD_REGION ? kind : (kind % 3 ? FD_COMPUTE : FD_MARK);
    place.role = roll(state, FD_HYPERPARAMETERS + 1) * (place.kind == FD_MARK);
    place.name = fd_recorder_string(state->recorder, names[roll(state, FD_COUNT(names))]);
    place.node = roll(state, 4) ? 0 : fd_recorder_string(state->recorder, "AccumulateGrad");
    const uint32_t line = roll(state, 4);
    place.stack = line ? fd_recorder_frame(state->recorder, 0, "program", "main", line) : 0;
    return place;
}

static void mark_parameters(rank_state *state) {
    static const int64_t shape[] = {4, 6};
    static const char *const names[] = {"a.weight", "b.weight"};
    static const fd_role roles[] = {FD_GRADIENT, FD_PARAMETER};
    for (uint32_t i = 0; i < 4; i++) {
        const fd_place place = {.kind = FD_MARK,
                                .role = roles[i / 2],
                                .phase = FD_OPTIMIZER,
                                .name = fd_recorder_string(state->recorder, names[i % 2])};
        fd_call_begin(state->call, state->recorder, &place);
        fd_call_read(state->call, &(fd_operand){.tensor = {.data = state->memory[i],
                                                           .dtype = FD_FLOAT32,
                                                           .ndim = 2,
                                                           .shape = shape},
                                                .storage = &state->storages[i]});
        fd_call_end(state->call, false);
    }
}

/* A real declaration, with a few characters changed or cut off. */
static void declare_sharding(rank_state *state) {
    char words[] =
        "placements=S(0),R mesh=a:1,b:2@0,1 root_mesh=c:2,b:2@all tensor_model_parallel=1";
    for (uint32_t changes = roll(state, 3); changes > 0; changes--) {
        words[roll(state, sizeof words - 1)] = ":,@=09( "[roll(state, 9)];
    }
    fd_recorder_fact(state->recorder, "sharding..a.weight", words);
    fd_recorder_fact(state->recorder, "group.", roll(state, 2) ? "0,1" : ",x,");
}

static void add_event(rank_state *state, uint32_t rank) {
    const fd_place place = random_place(state);
    fd_call_begin(state->call, state->recorder, &place);
    const uint32_t distance = roll(state, 8);
    fd_call_belongs(state->call, roll(state, 2), roll(state, 6) == 0,
                    distance < 3 && distance < state->last_serial ? state->last_serial - distance
                                                                  : 0);
    const fd_launch launch = {.pattern = roll(state, FD_BARRIER + 1),
                              .group_size = RANKS,
                              .group_rank = rank,
                              .peer = (int32_t)roll(state, 3) - 1,
                              .visible_wait = roll(state, 2)};
    if (place.kind == FD_LAUNCH) {
        fd_call_launch(state->call, &launch);
    }
    const fd_draw draw = {roll(state, 2), roll(state, 2), roll(state, 3), roll(state, 3)};
    if (roll(state, 5) == 0) {
        fd_call_draw(state->call, &draw);
    }
    fd_call_integer(state->call, roll(state, 3), roll(state, 4));
    fd_call_real(state->call, roll(state, 3), roll(state, 4));
    /* The counts must not change how many dice are rolled, or the runs would part for good. */
    const uint32_t reads = roll(state, 4);
    const uint32_t writes = roll(state, 3);
    const uint64_t resume = state->chance.shared;
    for (uint32_t i = 0; i < reads + writes; i++) {
        add_tensor(state, i >= reads);
    }
    state->chance.shared = resume + 1;
    const uint64_t serial = fd_call_end(state->call, roll(state, 30) == 0);
    state->last_serial = serial ? serial : state->last_serial;
    state->last_launch = place.kind == FD_LAUNCH ? serial : state->last_launch;
    if (roll(state, 4) == 0) {
        fd_recorder_wait(state->recorder, state->last_launch, &place);
    }
    if (roll(state, 30) == 0) {
        mark_parameters(state);
        fd_recorder_step(state->recorder);
    }
}

static scratch_run record_nonsense(uint64_t shared, uint64_t own) {
    const scratch_run run = start_run(NULL);
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        rank_state state = {run.recorder, run.call,
                            .chance = {shared, own * RANKS + rank, 20 + shared % 400}};
        CHECK(!rank || fd_recorder_open(run.folder, NULL, &state.recorder, NULL) == FD_OK);
        fd_recorder_fact(state.recorder, "process.rank", rank ? "1" : "0");
        fd_recorder_fact(state.recorder, "process.world_size", "2");
        declare_sharding(&state);
        for (int event = 0; event < EVENTS; event++) {
            add_event(&state, rank);
        }
        CHECK(fd_recorder_close(state.recorder, true, NULL) == FD_OK);
    }
    return run;
}

static size_t check_report(fd_status status, fd_report **made, FILE *sink) {
    CHECK(status == FD_OK);
    const size_t findings = fd_report_finding_count(*made);
    CHECK((fd_report_verdict(*made) == FD_DIVERGED) == (findings > 0));
    for (size_t i = 0; i < findings; i++) {
        const fd_finding finding =
            fd_worded_finding(&(*made)->arena, *made, &(*made)->findings.items[i]);
        CHECK(*finding.text.summary && *finding.text.next);
    }
    CHECK(fd_report_write_text(*made, sink, false, NULL) == FD_OK);
    CHECK(fd_report_write_json(*made, sink, NULL) == FD_OK);
    CHECK(fd_report_write_html(*made, sink, NULL) == FD_OK);
    CHECK(fd_report_write_perfetto(*made, sink, NULL) == FD_OK);
    fd_report_free(*made);
    return findings;
}

static void nonsense_gets_a_report(void) {
    FILE *sink = fopen("/dev/null", "w");
    fd_options *options = fd_options_new();
    CHECK(sink && options && fd_options_replicated(options, "*", NULL) == FD_OK);
    fd_options_output(options, FD_OUTPUT_HTML);
    fd_options_output(options, FD_OUTPUT_PERFETTO);
    size_t drifts = 0;
    size_t findings = 0;
    for (uint64_t trial = 1; trial <= TRIALS; trial++) {
        const scratch_run a = record_nonsense(trial * 7919, 2 * trial);
        const scratch_run b = record_nonsense(trial * 7919, 2 * trial + 1);
        CHECK(setenv("FIRSTDIFF_MEMORY_MB", trial % 2 ? "0" : "", 1) == 0);
        fd_report *report = NULL;
        findings +=
            check_report(fd_diff(a.folder, b.folder, options, &report, NULL), &report, sink);
        CHECK(check_report(fd_diff(a.folder, a.folder, NULL, &report, NULL), &report, sink) == 0);
        check_report(fd_races(a.folder, options, &report, NULL), &report, sink);
        check_report(fd_first_nan(a.folder, options, &report, NULL), &report, sink);
        check_report(fd_replicas(a.folder, NULL, &report, NULL), &report, sink);
        drifts += check_report(fd_replicas(b.folder, options, &report, NULL), &report, sink);
        remove_run(&a);
        remove_run(&b);
    }
    CHECK(findings > TRIALS && drifts > TRIALS / 4);
    fd_options_free(options);
    fclose(sink);
}

int main(void) {
    RUN(nonsense_gets_a_report);
    return finish();
}
