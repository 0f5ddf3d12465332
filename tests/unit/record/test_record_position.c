/* What a run says of processes that die or hang, and that saying it never harms them. */
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/files.h"
#include "support/training_support.h"
#include "trace/cells.h"
#include "trace/rank_status.h"

enum { RANKS = 5 };

typedef struct view {
    fd_run run;
    fd_rank_statuses statuses;
    fd_hangs hangs;
} view;

static void look(const scratch_run *run, view *seen) {
    fd_run_close(&seen->run);
    fd_arena scratch = {0};
    CHECK(fd_run_open(run->folder, &seen->run, NULL) == FD_OK);
    seen->statuses = fd_read_rank_statuses(&seen->run, &scratch);
    seen->hangs = fd_find_hangs(&seen->run.arena, &seen->statuses);
}

static void begin_on_line(const scratch_run *run, const char *name, uint32_t line) {
    const fd_place place = {.phase = FD_FORWARD,
                            .name = fd_recorder_string(run->recorder, name),
                            .module = fd_recorder_string(run->recorder, "block"),
                            .stack = fd_recorder_frame(run->recorder, 0, "job", "main", line)};
    fd_call_begin(run->call, run->recorder, &place);
}

/* The child records into the run with a recorder of its own. Returns its status. */
static int in_child(scratch_run run, void (*job)(const scratch_run *run, int way), int way) {
    fflush(stdout);
    const pid_t child = fork();
    if (!child) {
        CHECK(fd_recorder_open(run.folder, NULL, &run.recorder, NULL) == FD_OK);
        job(&run, way);
        _exit(0);
    }
    int status = 0;
    CHECK(waitpid(child, &status, 0) == child);
    return status;
}

static void be_killed(const scratch_run *run, int way) {
    for (int step = 0; step < way / 2; step++) {
        train_step(run, step);
    }
    begin_on_line(run, "fatal", 7);
    if (way % 2) {
        fd_call_end(run->call, false);
    }
    raise(SIGKILL);
}

static void a_killed_process_leaves_its_last_op(void) {
    for (int way = 0; way < 6; way++) {
        const scratch_run run = start_run(NULL);
        CHECK(in_child(run, be_killed, way) == SIGKILL);
        view seen = {0};
        look(&run, &seen);
        CHECK(seen.statuses.count == 1 &&
              (int)seen.statuses.items[0].process->steps.count == way / 2);
        const fd_position_op *op = seen.statuses.items[0].position->op;
        CHECK(fd_equal(op->site.name, "fatal") && fd_equal(op->site.module, "block"));
        CHECK(op->step == way / 2 && op->is_running == !(way % 2) && op->site.phase == FD_FORWARD);
        CHECK(op->site.stack->line == 7 && fd_equal(op->site.stack->file, "job"));
        fd_run_close(&seen.run);
        fd_recorder_discard(run.recorder);
        remove_run(&run);
    }
}

static void names_beyond_its_room_go_to_the_trace(void) {
    const scratch_run run = start_run(NULL);
    view seen = {0};
    for (uint32_t i = 1; i <= 200; i++) {
        char name[1000];
        snprintf(name, sizeof name, "%0999u", i);
        begin_on_line(&run, name, i);
        if (i > 60 && i < 70) {
            look(&run, &seen);
            const fd_position_op *op = seen.statuses.items[0].position->op;
            CHECK(fd_equal(op->site.name, name) && op->site.stack->line == i);
        }
        fd_call_end(run.call, false);
    }
    fd_run_close(&seen.run);
    CHECK(reopen(&run, &seen.run)->steps.items[0].op_count == 200);
    CHECK(!find_files(&run, FD_POSITION_PREFIX, NULL));
    fd_run_close(&seen.run);
    remove_run(&run);
}

static void a_flipped_bit_never_gives_another_op(void) {
    const scratch_run run = start_run(NULL);
    begin_on_line(&run, "earlier", 6);
    fd_call_end(run.call, false);
    begin_on_line(&run, "fatal", 7);
    char path[PATH_MAX];
    CHECK(find_files(&run, FD_POSITION_PREFIX, path) == 1);
    const int descriptor = open(path, O_RDWR);
    uint8_t *bytes =
        mmap(NULL, sizeof(fd_position_file), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    view seen = {0};
    size_t losses = 0;
    for (size_t at = 0; at < sizeof(fd_position_file); at++) {
        if (bytes[at]) {
            bytes[at] ^= 1U << at % 8;
            look(&run, &seen);
            const fd_position_op *op =
                seen.statuses.count ? seen.statuses.items[0].position->op : NULL;
            CHECK(!op || (fd_equal(op->site.name, "fatal") && op->is_running));
            losses += !op;
            bytes[at] ^= 1U << at % 8;
        }
    }
    CHECK(losses > 0);
    munmap(bytes, sizeof(fd_position_file));
    close(descriptor);
    fd_run_close(&seen.run);
    fd_recorder_discard(run.recorder);
    remove_run(&run);
}

static struct sigaction under_relay;

/* As Python's faulthandler does. */
static void relay(int number) {
    sigaction(number, &under_relay, NULL);
    raise(number);
}

static void lose_the_file(const scratch_run *run, int is_relayed) {
    train_step(run, 0);
    if (is_relayed) {
        sigaction(SIGBUS, &(struct sigaction){.sa_handler = relay, .sa_flags = SA_NODEFER},
                  &under_relay);
    }
    char path[PATH_MAX];
    CHECK(find_files(run, FD_POSITION_PREFIX, path) == 1 && truncate(path, 0) == 0);
    train_step(run, 1);
    CHECK(fd_recorder_close(run->recorder, true, NULL) == FD_OK);
}

static void leave(int number) { _exit(number); }

static void meet_a_bus_error(const scratch_run *run, int way) {
    if (way & 1) {
        signal(SIGBUS, leave);
    } else {
        signal(SIGBUS, SIG_DFL);
    }
    train_step(run, 0);
    if (way & 2) {
        raise(SIGBUS);
    } else {
        *(volatile char *)mmap(NULL, 1, PROT_WRITE, MAP_SHARED, memfd_create("empty", 0), 0) = 1;
    }
}

/* It must come first: a process installs its handler once. */
static void a_bus_error_of_the_job_goes_where_it_would_have(void) {
    for (int way = 0; way < 4; way++) {
        const scratch_run run = start_run(NULL);
        const int status = in_child(run, meet_a_bus_error, way);
        CHECK(way & 1 ? WEXITSTATUS(status) == SIGBUS : WTERMSIG(status) == SIGBUS);
        fd_recorder_discard(run.recorder);
        remove_run(&run);
    }
}

static void a_truncated_position_does_not_end_the_job(void) {
    for (int is_relayed = 0; is_relayed < 2; is_relayed++) {
        const scratch_run run = start_run(NULL);
        CHECK(in_child(run, lose_the_file, is_relayed) == 0);
        fd_run opened = {0};
        check_step(reopen(&run, &opened), 1);
        fd_run_close(&opened);
        remove_run(&run);
    }
}

static uint64_t launch(const scratch_run *run, const char *name, uint32_t size) {
    begin_op(run, FD_LAUNCH, name);
    const fd_id group = fd_recorder_string(run->recorder, size == RANKS ? "all" : "pair");
    fd_call_launch(run->call,
                   &(fd_launch){FD_BARRIER, group, size, .peer = -1, .visible_wait = true});
    return fd_call_end(run->call, false);
}

static void block_in(const scratch_run *run, const char *name, uint32_t size) {
    fd_recorder_will_wait(run->recorder, launch(run, name, size), NULL);
}

static void start_ranks(const scratch_run *run, scratch_run ranks[RANKS], int steps) {
    for (int rank = 0; rank < RANKS; rank++) {
        ranks[rank] = *run;
        CHECK(fd_recorder_open(run->folder, NULL, &ranks[rank].recorder, NULL) == FD_OK);
        fd_recorder_fact(ranks[rank].recorder, "process.rank", (char[]){(char)('0' + rank), 0});
        fd_recorder_fact(ranks[rank].recorder, "process.world_size", "5");
        fd_recorder_fact(ranks[rank].recorder, "group.pair", "1,3");
        for (int step = 0; step < steps; step++) {
            train_step(&ranks[rank], step);
        }
        launch(&ranks[rank], "never waited for", RANKS);
        fd_recorder_wait(ranks[rank].recorder, launch(&ranks[rank], "sum", RANKS), NULL);
    }
}

static bool are(const fd_rank_list *ranks, const char *digits) {
    bool is_same = ranks->count == strlen(digits);
    for (size_t i = 0; is_same && i < ranks->count; i++) {
        is_same = ranks->items[i] == digits[i] - '0';
    }
    return is_same;
}

static void check_standoffs(int steps) {
    const scratch_run run = start_run(NULL);
    scratch_run ranks[RANKS];
    start_ranks(&run, ranks, steps);
    /* A launcher, which is no rank. */
    begin_on_line(&run, "idle", 1);
    view seen = {0};
    look(&run, &seen);
    CHECK(seen.statuses.count == RANKS && !seen.hangs.count);
    CHECK(!seen.statuses.items[0].position->in_flight.count);

    block_in(&ranks[0], "sum", RANKS);
    block_in(&ranks[2], "sum", RANKS);
    block_in(&ranks[3], "sum", 2);
    fd_recorder_fail(ranks[4].recorder, "trouble");
    look(&run, &seen);
    const fd_position_op *wait = seen.statuses.items[0].position->op;
    CHECK(wait->is_running && wait->site.kind == FD_WAIT && wait->collective.sequence == 2);
    CHECK(seen.hangs.count == 2);
    const fd_hang *all = &seen.hangs.items[0];
    CHECK(are(&all->launched, "02") && are(&all->absent, "13") && are(&all->unknown, "4"));
    CHECK(are(&all[1].launched, "3") && are(&all[1].absent, "1"));

    block_in(&ranks[3], "broadcast", RANKS);
    CHECK(fd_recorder_close(ranks[1].recorder, true, NULL) == FD_OK);
    look(&run, &seen);
    all = &seen.hangs.items[0];
    CHECK(are(&all->launched, "02") && are(&all->absent, "1") && are(&all->otherwise, "3"));
    CHECK(fd_equal(all->launch->site.name, "sum") &&
          fd_equal(all->other_launch->site.name, "broadcast"));
    fd_run_close(&seen.run);
    ranks[1] = run;
    for (int rank = 0; rank < RANKS; rank++) {
        fd_recorder_discard(ranks[rank].recorder);
    }
    remove_run(&run);
}

static void the_odd_rank_is_found(void) { check_standoffs(2); }
static void it_is_found_before_there_is_any_trace(void) { check_standoffs(0); }

int main(void) {
    RUN(a_bus_error_of_the_job_goes_where_it_would_have);
    RUN(a_truncated_position_does_not_end_the_job);
    RUN(a_killed_process_leaves_its_last_op);
    RUN(names_beyond_its_room_go_to_the_trace);
    RUN(a_flipped_bit_never_gives_another_op);
    RUN(the_odd_rank_is_found);
    RUN(it_is_found_before_there_is_any_trace);
    return finish();
}
