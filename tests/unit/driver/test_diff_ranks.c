/* Ranks that take turns, on threads, give the findings that they give all at once. */
#include <pthread.h>
#include <sched.h>

#include "model/report.h"
#include "support/trace_support.h"

enum { RANKS = 12, PAIR = 2, STEPS = 3, OPS = 120, WIDTH = 8, TRIALS = 12 };

typedef enum fault { NO_FAULT, WRONG_RESULT, WRONG_SUM, WRONG_RATE } fault;

typedef struct job {
    fault fault;
    int step;
    int rank;
    int op;
    int more_steps;
    int late_step; /* in which the rate is wrong too, or 0 */
} job;

typedef struct tensor {
    float values[WIDTH];
    fd_storage storage;
} tensor;

typedef struct worker {
    scratch_run run;
    tensor weight;
    tensor work;
} worker;

static const int64_t width = WIDTH;

static void begin(const worker *on, fd_place place, const char *name, int line) {
    place.name = fd_recorder_string(on->run.recorder, name);
    place.stack = fd_recorder_frame(on->run.recorder, 0, "job", "main", (uint32_t)line);
    fd_call_begin(on->run.call, on->run.recorder, &place);
}

static void use(const worker *on, tensor *used, void (*how)(fd_call *, const fd_operand *)) {
    const fd_operand operand = floats(used->values, &used->storage, 0, &width);
    how(on->run.call, &operand);
}

/* to = from * factor + shift, where only the factor is an argument. */
static void scale(const worker *on, fd_phase phase, int line, tensor *from, tensor *to,
                  float factor, float shift) {
    begin(on, (fd_place){.phase = phase}, "aten::mul", line);
    use(on, from, fd_call_read);
    fd_call_real(on->run.call, 1, factor);
    for (int i = 0; i < WIDTH; i++) {
        to->values[i] = from->values[i] * factor + shift;
    }
    use(on, to, fd_call_write);
    fd_call_end(on->run.call, false);
}

static void all_reduce(worker *members, int size, const char *group, float error) {
    float sum[WIDTH] = {error};
    for (int rank = 0; rank < size; rank++) {
        for (int i = 0; i < WIDTH; i++) {
            sum[i] += members[rank].work.values[i] / (float)size;
        }
    }
    for (int rank = 0; rank < size; rank++) {
        worker *on = &members[rank];
        begin(on, (fd_place){.kind = FD_LAUNCH, .phase = FD_BACKWARD}, "all_reduce", 1000 + size);
        fd_call_launch(on->run.call,
                       &(fd_launch){FD_ELEMENTWISE, fd_recorder_string(on->run.recorder, group),
                                    (uint32_t)size, (uint32_t)rank, -1, .visible_wait = true});
        use(on, &on->work, fd_call_read);
        use(on, &on->work, fd_call_write);
        const uint64_t launch = fd_call_end(on->run.call, false);
        memcpy(on->work.values, sum, sizeof sum);
        fd_recorder_wait(on->run.recorder, launch, NULL);
    }
}

static void train(worker *workers, const job *asked, int step, fd_arena *arena) {
    const fault now = step == asked->step ? asked->fault : NO_FAULT;
    for (int rank = 0; rank < RANKS; rank++) {
        worker *on = &workers[rank];
        for (int op = 0; op < OPS; op++) {
            const bool is_wrong = now == WRONG_RESULT && rank == asked->rank && op == asked->op;
            scale(on, FD_FORWARD, op + 1, op ? &on->work : &on->weight, &on->work,
                  1 + (float)rank / 8192, is_wrong ? 0.5F : 0);
        }
    }
    for (int first = 0; first < RANKS; first += PAIR) {
        all_reduce(workers + first, PAIR, fd_format(arena, "pair%d", first), 0);
    }
    all_reduce(workers, RANKS, "all", now == WRONG_SUM ? 0.5F : 0);
    for (int rank = 0; rank < RANKS; rank++) {
        worker *on = &workers[rank];
        const bool is_wrong =
            (now == WRONG_RATE || (step && step == asked->late_step)) && rank == asked->rank;
        scale(on, FD_OPTIMIZER, 2000, &on->work, &on->weight, is_wrong ? 0.5F : 0.75F, 0);
        begin(on, (fd_place){.kind = FD_MARK, .role = FD_PARAMETER}, "weight", 2001);
        use(on, &on->weight, fd_call_read);
        fd_call_end(on->run.call, false);
        fd_recorder_step(on->run.recorder);
    }
}

static scratch_run record(const job *asked) {
    const scratch_run run = start_run(NULL);
    fd_recorder_discard(run.recorder);
    fd_arena arena = {0};
    worker *workers = FD_NEW(&arena, worker, RANKS);
    for (int rank = 0; rank < RANKS; rank++) {
        workers[rank] = (worker){run, .weight.values = {1, 2, 3, 4, 5, 6, 7, 8}};
        CHECK(fd_recorder_open(run.folder, NULL, &workers[rank].run.recorder, NULL) == FD_OK);
        fd_recorder *recorder = workers[rank].run.recorder;
        const int first = rank - rank % PAIR;
        fd_recorder_fact(recorder, "process.rank", fd_format(&arena, "%d", rank));
        fd_recorder_fact(recorder, "process.world_size", fd_format(&arena, "%d", RANKS));
        fd_recorder_fact(recorder, fd_format(&arena, "group.pair%d", first),
                         fd_format(&arena, "%d,%d", first, first + 1));
    }
    for (int step = 0; step < STEPS + asked->more_steps; step++) {
        train(workers, asked, step, &arena);
    }
    for (int rank = 0; rank < RANKS; rank++) {
        CHECK(fd_recorder_close(workers[rank].run.recorder, true, NULL) == FD_OK);
    }
    fd_arena_free(&arena);
    return run;
}

static void check_finding(const fd_report *report, const job *asked) {
    static const fd_cause causes[] = {0, FD_CAUSE_OPERATOR, FD_CAUSE_COLLECTIVE, FD_CAUSE_ARGUMENT};
    const int lines[] = {0, asked->op + 1, 1000 + RANKS, 2000};
    CHECK(report->findings.count == 1 && !report->lacking.count);
    const fd_finding *finding = report->findings.items;
    CHECK(finding->cause == causes[asked->fault] && finding->step == asked->step);
    CHECK(finding->rank == (asked->fault == WRONG_SUM ? 0 : asked->rank));
    CHECK(finding->confidence == FD_HIGH);
    CHECK((int)finding->locations[0]->user->line == lines[asked->fault]);
}

static void any_budget_gives_the_same_finding(void) {
    /* One rank at a time; a few, with only the pairs crossed at once; and all. */
    static const char *const budgets[] = {"0", "2", ""};
    const scratch_run sound = record(&(job){NO_FAULT});
    uint64_t chance = 3;
    for (int trial = 0; trial < TRIALS; trial++) {
        job asked = {.fault = 1 + trial % 3};
        asked.step = (int)(next_random(&chance) % STEPS);
        asked.rank = (int)(next_random(&chance) % RANKS);
        asked.op = (int)(next_random(&chance) % OPS);
        const scratch_run faulty = record(&asked);
        for (size_t i = 0; i < FD_COUNT(budgets); i++) {
            CHECK(setenv("FIRSTDIFF_MEMORY_MB", budgets[i], 1) == 0);
            fd_report *report = NULL;
            CHECK(fd_diff(sound.folder, faulty.folder, NULL, &report, NULL) == FD_OK);
            check_finding(report, &asked);
            fd_report_free(report);
        }
        remove_run(&faulty);
    }
    remove_run(&sound);
}

typedef struct progress {
    pthread_t caller;
    uint64_t done;
    bool is_wrong;
} progress;

static void note_progress(void *context, uint64_t done, uint64_t total) {
    progress *seen = context;
    seen->is_wrong |= done > total || !pthread_equal(seen->caller, pthread_self());
    seen->done = done > seen->done ? done : seen->done;
}

/* The caller frees it. */
static char *report_on(const cpu_set_t *cores, const scratch_run runs[2], uint64_t steps) {
    CHECK(sched_setaffinity(0, sizeof *cores, cores) == 0);
    progress seen = {.caller = pthread_self()};
    fd_options *options = fd_options_new();
    fd_options_progress(options, note_progress, &seen);
    fd_report *report = NULL;
    CHECK(fd_diff(runs[0].folder, runs[1].folder, options, &report, NULL) == FD_OK);
    CHECK(report->findings.count == 2 && report->steps == steps && seen.done == steps &&
          !seen.is_wrong);
    char *text = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&text, &size);
    CHECK(fd_report_write_json(report, stream, NULL) == FD_OK && fclose(stream) == 0);
    fd_report_free(report);
    fd_options_free(options);
    return text;
}

static void steps_that_threads_walk_in_turn_give_the_report_of_one_core(void) {
    enum { MORE_STEPS = 20 };
    const scratch_run runs[] = {record(&(job){.more_steps = MORE_STEPS}),
                                record(&(job){WRONG_RESULT, 1, 5, 7, MORE_STEPS, .late_step = 17})};
    cpu_set_t all;
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    CHECK(sched_getaffinity(0, sizeof all, &all) == 0 && setenv("FIRSTDIFF_MEMORY_MB", "", 1) == 0);
    char *const reports[] = {report_on(&one, runs, STEPS + MORE_STEPS),
                             report_on(&all, runs, STEPS + MORE_STEPS)};
    CHECK(strcmp(reports[0], reports[1]) == 0);
    for (int side = 0; side < 2; side++) {
        free(reports[side]);
        remove_run(&runs[side]);
    }
}

static void a_budget_that_is_no_number_is_refused(void) {
    CHECK(setenv("FIRSTDIFF_MEMORY_MB", "2 GB", 1) == 0);
    fd_report *report = NULL;
    fd_error error;
    CHECK(fd_diff("a", "b", NULL, &report, &error) == FD_INVALID);
    CHECK(strstr(error.message, "FIRSTDIFF_MEMORY_MB is '2 GB'"));
}

int main(void) {
    RUN(any_budget_gives_the_same_finding);
    RUN(steps_that_threads_walk_in_turn_give_the_report_of_one_core);
    RUN(a_budget_that_is_no_number_is_refused);
    return finish();
}
