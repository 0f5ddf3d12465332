/* A child of ours, the subreaper, takes on the run's directory and environment and records the job
 * as `record` would. torchrun gives each rank a session of its own, so no signal to a group reaches
 * them all. But the subreaper adopts orphans, which makes the job exactly its descendants. They
 * are killed outright: a job that is asked to stop may first write a checkpoint over a real one. */
#include "cli/recording.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "base/files.h"
#include "cli/cli.h"
#include "cli/job.h"

enum {
    TICKS_PER_SECOND = 50,
    /* _record/replay.py starts no replay after half of this, so only one that hangs is cut off. */
    LONGEST_REPLAYS_TICKS = 120 * TICKS_PER_SECOND,
    /* A process that is stuck in the kernel cannot be waited for. */
    LONGEST_DYING_TICKS = 30 * TICKS_PER_SECOND
};

typedef struct process_link {
    pid_t pid;
    pid_t parent;
} process_link;

typedef FD_VECTOR(process_link) relatives;

typedef struct subreaper_job {
    fd_cli *cli;
    const fd_rerun *rerun;
    fd_outcome outcome;
} subreaper_job;

static void tick(void) {
    nanosleep(&(struct timespec){.tv_nsec = 1000000000 / TICKS_PER_SECOND}, NULL);
}

/* False if it is gone. A zombie counts until it is reaped, since its other threads may live on. */
static bool read_parent(fd_arena *arena, const char *name, pid_t *parent) {
    char line[512] = "";
    const int descriptor = open(fd_format(arena, "/proc/%s/stat", name), O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) {
        return false;
    }
    const bool is_read = read(descriptor, line, sizeof line - 1) > 0;
    close(descriptor);
    /* "pid (name) state parent", where the name may hold anything. */
    const char *after = is_read ? strrchr(line, ')') : NULL;
    if (!after || strlen(after) < sizeof ") S") {
        return false;
    }
    *parent = (pid_t)strtol(after + strlen(") S"), NULL, 10);
    return true;
}

/* `root` first, and parents before their children. */
static relatives descendants_of(fd_arena *arena, pid_t root) {
    fd_strings names = {0};
    fd_list_folder(arena, "/proc", &names);
    relatives all = {0};
    for (size_t i = 0; i < names.count; i++) {
        process_link found = {.pid = (pid_t)strtol(names.items[i], NULL, 10)};
        if (found.pid > 0 && read_parent(arena, names.items[i], &found.parent)) {
            FD_PUSH(arena, all, found);
        }
    }
    relatives descendants = {0};
    FD_PUSH(arena, descendants, (process_link){.pid = root});
    for (size_t at = 0; at < descendants.count; at++) {
        for (size_t i = 0; i < all.count; i++) {
            if (all.items[i].parent == descendants.items[at].pid) {
                FD_PUSH(arena, descendants, all.items[i]);
                all.items[i].parent = -1;
            }
        }
    }
    return descendants;
}

/* All are stopped first, so that none sees another die and acts on it. False if there was none. */
static bool kill_descendants(fd_arena *arena, pid_t root) {
    static const int signals[] = {SIGSTOP, SIGKILL};
    const relatives descendants = descendants_of(arena, root);
    for (size_t turn = 0; turn < FD_COUNT(signals); turn++) {
        for (size_t i = 1; i < descendants.count; i++) {
            kill(descendants.items[i].pid, signals[turn]);
        }
    }
    return descendants.count > 1;
}

static bool adopt_environment(fd_arena *arena, const fd_rerun *rerun) {
    for (size_t i = 0; i < rerun->launch.changes.count; i++) {
        const fd_fact *change = &rerun->launch.changes.items[i];
        if (change->value ? setenv(change->key, change->value, 1) : unsetenv(change->key)) {
            return false;
        }
    }
    char directory[PATH_MAX];
    return chdir(rerun->launch.directory) == 0 && getcwd(directory, sizeof directory) &&
           setenv("PWD", directory, 1) == 0 &&
           setenv(FD_CONFIRM_VARIABLE, fd_dump_request_text(arena, &rerun->dump_request), 1) == 0 &&
           freopen("/dev/null", "r", stdin);
}

static fd_status record_in_subreaper(void *context, fd_error *error) {
    subreaper_job *state = context;
    fd_cli *cli = state->cli;
    const fd_rerun_command *command = &state->rerun->launch;
    if (!adopt_environment(&cli->arena, state->rerun)) {
        return FD_FAIL(error, FD_IO, "cannot set up the rerun in '%s': %s", command->directory,
                       strerror(errno));
    }
    const fd_recording recording = {.folder = state->rerun->folder,
                                    .command = command->words.items,
                                    .deterministic = command->deterministic,
                                    .steps = command->steps,
                                    .output = FD_TO_STDERR};
    const fd_status status = fd_record_job(cli, &recording, &state->outcome, error);
    for (int ticks = 0; ticks < LONGEST_DYING_TICKS && kill_descendants(&cli->arena, getpid());
         ticks++) {
        tick();
        while (waitpid(-1, NULL, WNOHANG) > 0) {
        }
    }
    return status;
}

static _Noreturn void become_subreaper(fd_cli *cli, const fd_rerun *rerun) {
    /* It passes that on to the job, and then kills what is left. */
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    subreaper_job state = {.cli = cli, .rerun = rerun};
    fd_error error;
    if (fd_catch_oom(record_in_subreaper, &state, &error) != FD_OK) {
        fd_print_message(cli, FD_ERROR, "%s", error.message);
        state.outcome.status = FD_EXIT_TROUBLE;
    }
    fflush(NULL);
    _exit(state.outcome.status);
}

/* Returns a signal by which the user has asked us to stop, or 0. */
static int watch(fd_cli *cli, fd_rerun *rerun, pid_t subreaper) {
    const char *done = fd_format(&cli->arena, "%s/" FD_DONE_FILE, rerun->folder);
    const char *replays = fd_format(&cli->arena, "%s/" FD_REPLAYS_FILE, rerun->folder);
    int stop_signal = 0;
    int replay_ticks = 0;
    int status = 0;
    bool is_over = false;
    while (waitpid(subreaper, &status, WNOHANG) == 0) {
        stop_signal = stop_signal ? stop_signal : fd_take_signal(cli);
        replay_ticks += access(replays, F_OK) == 0;
        is_over = is_over || stop_signal || access(done, F_OK) == 0 ||
                  replay_ticks > LONGEST_REPLAYS_TICKS;
        if (is_over) {
            kill_descendants(&cli->arena, subreaper);
        }
        tick();
    }
    const fd_outcome outcome = {.status = WEXITSTATUS(status),
                                .signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0};
    rerun->ending = is_over ? NULL : fd_outcome_text(&cli->arena, &outcome);
    return stop_signal ? stop_signal : fd_take_signal(cli);
}

fd_status fd_rerun_job(fd_cli *cli, fd_rerun *rerun, fd_error *error) {
    rerun->dump_request.supervisor = (uint64_t)getpid();
    fd_hold_signals(cli);
    fflush(NULL);
    const pid_t subreaper = fork();
    if (subreaper == 0) {
        become_subreaper(cli, rerun);
    }
    const int cause = errno;
    const fd_outcome outcome = {.stop_signal = subreaper > 0 ? watch(cli, rerun, subreaper) : 0};
    fd_release_signals(cli);
    if (subreaper < 0) {
        return FD_FAIL(error, FD_IO,
                       "cannot start the rerun: %s; free memory, or raise `ulimit -u`",
                       strerror(cause));
    }
    return fd_check_not_stopped(cli, &outcome, error);
}
