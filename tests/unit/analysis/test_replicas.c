/* On any mesh, the ranks that must agree are those that a DTensor's placements give the same part,
 * and a fault on one of them is found there. */
#include "firstdiff/replicas.h"
#include "model/report.h"
#include "support/trace_support.h"

enum { TRIALS = 60, DIMS = 3, STEPS = 4, ELEMENTS = 32 };

typedef enum placement { REPLICATE, SHARD, LEFT_OUT } placement;

typedef struct job {
    int sizes[DIMS];
    placement placements[DIMS];
    int ranks;
    int faulty_rank;
    int faulty_step;
} job;

static int stride_of(const job *plan, int dim) {
    int stride = 1;
    for (int later = dim + 1; later < DIMS; later++) {
        stride *= plan->sizes[later];
    }
    return stride;
}

/* The lowest rank that has the same coordinates along the dimensions of this placement. */
static int first_alike(const job *plan, int rank, placement kind) {
    int first = 0;
    for (int dim = 0; dim < DIMS; dim++) {
        const int stride = stride_of(plan, dim);
        first += plan->placements[dim] == kind ? rank / stride % plan->sizes[dim] * stride : 0;
    }
    return first;
}

static void declare(fd_recorder *recorder, const job *plan, int rank) {
    fd_arena arena = {0};
    fd_text placements = {.arena = &arena};
    fd_text mesh = {.arena = &arena};
    for (int dim = 0; dim < DIMS; dim++) {
        const char *comma = mesh.chars.count ? "," : "";
        if (plan->placements[dim] != LEFT_OUT) {
            fd_append(&placements, "%s%s", comma,
                      plan->placements[dim] == SHARD ? "_S(dim=0,sf=2)" : "R");
            fd_append(&mesh, "%s%c:%d", comma, 'a' + dim, plan->sizes[dim]);
        }
    }
    for (int other = 0, listed = 0; other < plan->ranks; other++) {
        if (first_alike(plan, other, LEFT_OUT) == first_alike(plan, rank, LEFT_OUT)) {
            fd_append(&mesh, "%c%d", listed++ ? ',' : '@', other);
        }
    }
    const char *root =
        fd_format(&arena, "a:%d,b:%d,c:%d@all", plan->sizes[0], plan->sizes[1], plan->sizes[2]);
    fd_recorder_fact(recorder, "sharding..weight",
                     fd_format(&arena, "placements=%s mesh=%s root_mesh=%s",
                               fd_text_string(&placements), fd_text_string(&mesh), root));
    fd_recorder_fact(
        recorder, "sharding..other",
        fd_format(&arena, "placements=S(0),S(0),S(0) mesh=%s root_mesh=%s", root, root));
    fd_recorder_fact(recorder, "process.rank", fd_format(&arena, "%d", rank));
    fd_recorder_fact(recorder, "process.world_size", fd_format(&arena, "%d", plan->ranks));
    fd_arena_free(&arena);
}

static void mark(const scratch_run *run, fd_role role, const fd_operand *weight) {
    const fd_place place = {
        .kind = FD_MARK, .role = role, .name = fd_recorder_string(run->recorder, "weight")};
    fd_call_begin(run->call, run->recorder, &place);
    fd_call_read(run->call, weight);
    fd_call_end(run->call, false);
}

static void train(const scratch_run *run, const job *plan, int rank) {
    static const int64_t count = ELEMENTS;
    float data[ELEMENTS];
    fd_storage storage = {0};
    const fd_operand weight = floats(data, &storage, 0, &count);
    /* Every rank starts alike, so that only the declaration can tell the shards apart. */
    for (int i = 0; i < ELEMENTS; i++) {
        data[i] = 1;
    }
    declare(run->recorder, plan, rank);
    mark(run, FD_INITIAL_PARAMETER, &weight);
    for (int step = 0; step < STEPS; step++) {
        begin_op(run, FD_COMPUTE, "update");
        fd_call_read(run->call, &weight);
        data[step] += (float)(1 + first_alike(plan, rank, SHARD));
        data[ELEMENTS - 1] += rank == plan->faulty_rank && step == plan->faulty_step ? 0.5F : 0;
        fd_call_write(run->call, &weight);
        fd_call_end(run->call, false);
        mark(run, FD_PARAMETER, &weight);
        fd_recorder_step(run->recorder);
    }
    CHECK(fd_recorder_close(run->recorder, true, NULL) == FD_OK);
}

static job random_job(uint64_t *seed) {
    job plan = {.ranks = 1};
    for (int dim = 0; dim < DIMS; dim++) {
        plan.sizes[dim] = (dim ? 1 : 2) + (int)(next_random(seed) % 2);
        plan.placements[dim] = (placement)(next_random(seed) % (dim ? 3 : 2));
        plan.ranks *= plan.sizes[dim];
    }
    plan.faulty_rank = (int)(next_random(seed) % (uint64_t)plan.ranks);
    plan.faulty_step = (int)(next_random(seed) % STEPS);
    return plan;
}

/* Returns how many ranks hold the faulty rank's part. */
static size_t check_groups(const job *plan, const fd_replicated *row) {
    size_t ranks = 0;
    for (size_t i = 0; i < row->groups.count; i++) {
        const fd_ranks *group = &row->groups.items[i];
        for (size_t k = 0; k < group->count; k++, ranks++) {
            CHECK(first_alike(plan, (int)group->items[k], SHARD) == group->items[0]);
        }
    }
    CHECK(ranks == (size_t)plan->ranks);
    return row->groups.items[0].count;
}

static void a_fault_is_found_on_any_mesh(void) {
    uint64_t seed = 1;
    size_t majorities = 0;
    for (int trial = 0; trial < TRIALS; trial++) {
        const job plan = random_job(&seed);
        scratch_run run = start_run(NULL);
        for (int rank = 0; rank < plan.ranks; rank++) {
            CHECK(!rank || fd_recorder_open(run.folder, NULL, &run.recorder, NULL) == FD_OK);
            train(&run, &plan, rank);
        }
        fd_report *report = NULL;
        CHECK(fd_replicas(run.folder, NULL, &report, NULL) == FD_OK);
        const bool has_replicas = first_alike(&plan, plan.ranks - 1, SHARD) != plan.ranks - 1;
        CHECK(report->verdict == (has_replicas ? FD_DIVERGED : FD_IDENTICAL));
        if (has_replicas) {
            const bool has_majority = check_groups(&plan, report->replicated.items) > 2;
            const fd_finding *finding = report->findings.items;
            CHECK(report->findings.count == 1 && finding->cause == FD_CAUSE_OPERATOR);
            CHECK(finding->step == plan.faulty_step &&
                  report->replicated.items->since == finding->step);
            CHECK(finding->rank ==
                  (has_majority ? plan.faulty_rank : first_alike(&plan, plan.faulty_rank, SHARD)));
            majorities += has_majority;
        }
        fd_report_free(report);
        remove_run(&run);
    }
    CHECK(majorities > TRIALS / 6);
}

static void a_majority_is_noted_in_an_earlier_attempt(void) {
    job plan = {.sizes = {3, 1, 1}, .ranks = 3, .faulty_rank = 2, .faulty_step = 1};
    scratch_run run = start_run(NULL);
    for (int process = 0; process < 2 * plan.ranks; process++) {
        CHECK(!process || fd_recorder_open(run.folder, NULL, &run.recorder, NULL) == FD_OK);
        const bool is_restarted = process >= plan.ranks;
        fd_recorder_fact(run.recorder, "process.restart", is_restarted ? "1" : "0");
        plan.faulty_rank = is_restarted ? -1 : plan.faulty_rank;
        train(&run, &plan, process % plan.ranks);
    }
    fd_report *report = NULL;
    CHECK(fd_replicas(run.folder, NULL, &report, NULL) == FD_OK && report->findings.count == 1);
    size_t majorities = 0;
    for (size_t i = 0; i < report->findings.items->notes.count; i++) {
        majorities += report->findings.items->notes.items[i].type == FD_NOTE_MAJORITY_AGREES;
    }
    CHECK(majorities == 1);
    fd_report_free(report);
    remove_run(&run);
}

int main(void) {
    RUN(a_majority_is_noted_in_an_earlier_attempt);
    RUN(a_fault_is_found_on_any_mesh);
    return finish();
}
