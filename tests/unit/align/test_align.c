/* Alignment: of two sequences by position, and of the ops, state and steps of recorded runs. */
#include "align/align.h"
#include "align/in_order.h"
#include "graph/step_cache.h"
#include "support/trace_support.h"

enum { LONGEST = 40, ROUNDS = 300 };

/* Items of one letter are alike. */
typedef struct words {
    const char *text[2];
    size_t partners[LONGEST];
} words;

static size_t partner_of(void *context, size_t a) { return ((words *)context)->partners[a]; }

static uint32_t same_letter(void *context, size_t a, size_t b) {
    const words *both = context;
    return both->text[0][a] == both->text[1][b];
}

static void join_letters(void *context, size_t a, size_t b) { ((words *)context)->partners[a] = b; }

/* Capitals are paired beforehand, and so may serve as anchors. */
static words pair_words(const char *a, const char *b) {
    fd_arena arena = {0};
    words both = {.text = {a, b}};
    fd_sequences sequences = {&both, strlen(a), {{0}, {0}}, partner_of, same_letter, join_letters};
    for (size_t i = 0; a[i]; i++) {
        both.partners[i] = a[i] < 'a' ? (size_t)(strchr(b, a[i]) - b) : FD_UNPAIRED;
    }
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; both.text[side][i]; i++) {
            if (both.text[side][i] >= 'a') {
                FD_PUSH(&arena, sequences.waiting[side], i);
            }
        }
    }
    fd_pair_in_order(&arena, &sequences);
    fd_arena_free(&arena);
    return both;
}

static size_t longest_common_subsequence(const char *a, const char *b) {
    size_t best[LONGEST + 1][LONGEST + 1] = {{0}};
    for (size_t i = 0; a[i]; i++) {
        for (size_t k = 0; b[k]; k++) {
            const size_t skipping =
                best[i][k + 1] > best[i + 1][k] ? best[i][k + 1] : best[i + 1][k];
            best[i + 1][k + 1] = a[i] == b[k] ? best[i][k] + 1 : skipping;
        }
    }
    return best[strlen(a)][strlen(b)];
}

static void a_short_gap_gets_a_longest_common_subsequence(void) {
    uint64_t seed = 1;
    for (int round = 0; round < ROUNDS; round++) {
        char text[2][LONGEST] = {{0}};
        for (int side = 0; side < 2; side++) {
            for (size_t i = next_random(&seed) % LONGEST; i-- > 0;) {
                text[side][i] = (char)('a' + next_random(&seed) % 4);
            }
        }
        const words both = pair_words(text[0], text[1]);
        size_t pairs = 0;
        for (size_t i = 0, least = 0; text[0][i]; i++) {
            if (both.partners[i] != FD_UNPAIRED) {
                CHECK(both.partners[i] >= least && text[0][i] == text[1][both.partners[i]]);
                least = both.partners[i] + 1;
                pairs++;
            }
        }
        CHECK(pairs == longest_common_subsequence(text[0], text[1]));
    }
}

static void no_pair_crosses_an_anchor(void) {
    const words both = pair_words("xAy", "yAxy");
    CHECK(both.partners[0] == FD_UNPAIRED && both.partners[2] == 3);
}

static void a_pair_that_is_out_of_order_is_no_anchor(void) {
    const words both = pair_words("CAxB", "AxBC");
    CHECK(both.partners[2] == 1);
}

/* Two recorded runs of one rank each. */
typedef struct runs {
    scratch_run scratch[2];
    fd_arena arena;
    fd_run opened[2];
    fd_run_view views[2];
    fd_rank_trace *traces[2];
} runs;

static const int64_t one_element = 1;

static void start_runs(runs *both) {
    *both = (runs){.scratch = {start_run(NULL), start_run(NULL)}};
}

static void open_runs(runs *both) {
    for (int side = 0; side < 2; side++) {
        reopen(&both->scratch[side], &both->opened[side]);
        both->views[side] = (fd_run_view){.arena = &both->arena, .side = side};
        fd_run_view_open(&both->views[side], &both->opened[side], 0);
        both->traces[side] = both->views[side].traces.items[0];
    }
    CHECK(fd_pair_ranks(both->traces[0], both->traces[1]));
}

static void close_runs(runs *both) {
    for (int side = 0; side < 2; side++) {
        fd_run_view_close(&both->views[side]);
        fd_run_close(&both->opened[side]);
        remove_run(&both->scratch[side]);
    }
    fd_arena_free(&both->arena);
}

static void add_op(const scratch_run *run, const char *name, float input, float output) {
    const fd_operand operands[] = {floats(&input, NULL, 0, &one_element),
                                   floats(&output, NULL, 0, &one_element)};
    begin_op(run, FD_COMPUTE, name);
    fd_call_read(run->call, &operands[0]);
    fd_call_write(run->call, &operands[1]);
    fd_call_end(run->call, false);
}

static void add_mark(const scratch_run *run, fd_role role, const char *name, float value) {
    const fd_operand operand = floats(&value, NULL, 0, &one_element);
    const fd_place place = {
        .kind = FD_MARK, .role = role, .name = fd_recorder_string(run->recorder, name)};
    fd_call_begin(run->call, run->recorder, &place);
    fd_call_read(run->call, &operand);
    fd_call_end(run->call, false);
}

/* The position of the op's partner, or -1. */
static int partner_at(const runs *both, int side, size_t position) {
    const fd_node *partner = fd_partner(&fd_load_step(both->traces[side], 0)->nodes[position]);
    return partner ? (int)fd_index_of(partner) : -1;
}

static void ops_with_equal_values_pair_in_any_order(void) {
    uint64_t seed = 2;
    size_t order[LONGEST] = {0};
    for (size_t i = 1; i < LONGEST; i++) {
        const size_t other = next_random(&seed) % (i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    runs both;
    start_runs(&both);
    for (size_t i = 0; i < LONGEST; i++) {
        add_op(&both.scratch[0], "mm", (float)i, (float)i + 1);
        add_op(&both.scratch[1], "mm", (float)order[i], (float)order[i] + 1);
    }
    open_runs(&both);
    for (size_t i = 0; i < LONGEST; i++) {
        CHECK(partner_at(&both, 1, i) == (int)order[i] && partner_at(&both, 0, order[i]) == (int)i);
    }
    close_runs(&both);
}

static void an_extra_op_is_one_sided_though_all_later_values_differ(void) {
    runs both;
    start_runs(&both);
    add_op(&both.scratch[0], "mm", 1, 2);
    add_op(&both.scratch[0], "relu", 2, 3);
    add_op(&both.scratch[0], "mm", 3, 4);
    add_op(&both.scratch[1], "mm", 1, 2);
    add_op(&both.scratch[1], "mul", 2, 5);
    add_op(&both.scratch[1], "relu", 5, 6);
    add_op(&both.scratch[1], "mm", 6, 7);
    open_runs(&both);
    CHECK(partner_at(&both, 0, 0) == 0 && partner_at(&both, 1, 1) == -1);
    CHECK(partner_at(&both, 0, 1) == 2 && partner_at(&both, 0, 2) == 3);
    const fd_node *relu = &fd_load_step(both.traces[0], 0)->nodes[1];
    CHECK(fd_counterpart(&relu->values[1]) == &relu->partner->values[1]);
    close_runs(&both);
}

static void an_extra_call_of_one_line_is_the_one_with_other_inputs(void) {
    runs both;
    start_runs(&both);
    add_op(&both.scratch[0], "mm", 1, 2);
    add_op(&both.scratch[1], "mm", 8, 9);
    add_op(&both.scratch[1], "mm", 1, 3);
    open_runs(&both);
    CHECK(partner_at(&both, 0, 0) == 1 && partner_at(&both, 1, 0) == -1);
    close_runs(&both);
}

static void state_pairs_by_name_and_a_renamed_tensor_by_value(void) {
    runs both;
    start_runs(&both);
    add_mark(&both.scratch[0], FD_PARAMETER, "up.weight", 1);
    add_mark(&both.scratch[0], FD_PARAMETER, "down.weight", 2);
    add_mark(&both.scratch[1], FD_PARAMETER, "extra.weight", 7);
    add_mark(&both.scratch[1], FD_PARAMETER, "renamed.weight", 2);
    add_mark(&both.scratch[1], FD_PARAMETER, "up.weight", 3);
    fd_recorder_step(both.scratch[0].recorder);
    fd_recorder_step(both.scratch[1].recorder);
    open_runs(&both);
    fd_step_graph *const graphs[] = {fd_load_step(both.traces[0], 0),
                                     fd_load_step(both.traces[1], 0)};
    const fd_state state = fd_pair_state(&both.arena, graphs, 1U << FD_PARAMETER);
    CHECK(state.pairs.count == 2 && state.alone.count == 1);
    CHECK(fd_equal(fd_name_of(state.pairs.items[0].sides[1]->node), "up.weight"));
    CHECK(fd_equal(fd_name_of(state.pairs.items[1].sides[1]->node), "renamed.weight"));
    CHECK(fd_equal(fd_name_of(state.alone.items[0]->node), "extra.weight"));
    close_runs(&both);
}

static void add_steps(const scratch_run *run, int first, int end) {
    add_mark(run, FD_INITIAL_PARAMETER, "weight", (float)first);
    for (int step = first; step < end; step++) {
        add_mark(run, FD_PARAMETER, "weight", (float)step + 1);
        fd_recorder_step(run->recorder);
    }
}

static int64_t offset_of_run_from(int first) {
    runs both;
    start_runs(&both);
    add_steps(&both.scratch[0], 0, 5);
    add_steps(&both.scratch[1], first, first + 2);
    open_runs(&both);
    const int64_t offset = fd_find_offset(&both.arena, both.traces[0], both.traces[1]).steps;
    close_runs(&both);
    return offset;
}

static void a_resumed_run_starts_after_the_step_that_left_its_parameters(void) {
    CHECK(offset_of_run_from(0) == 0 && offset_of_run_from(3) == 3);
    CHECK(offset_of_run_from(100) == 0);
}

int main(void) {
    RUN(a_short_gap_gets_a_longest_common_subsequence);
    RUN(no_pair_crosses_an_anchor);
    RUN(a_pair_that_is_out_of_order_is_no_anchor);
    RUN(ops_with_equal_values_pair_in_any_order);
    RUN(an_extra_op_is_one_sided_though_all_later_values_differ);
    RUN(an_extra_call_of_one_line_is_the_one_with_other_inputs);
    RUN(state_pairs_by_name_and_a_renamed_tensor_by_value);
    RUN(a_resumed_run_starts_after_the_step_that_left_its_parameters);
    return finish();
}
