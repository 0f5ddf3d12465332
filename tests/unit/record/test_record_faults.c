/* The recorder on a disk that fails: this program's open, write, close and unlink stand in
 * for libc's, and go wrong at the n-th call, for every n. */
#include <errno.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/files.h"
#include "firstdiff/diff.h"
#include "support/training_support.h"
#include "trace/rank_status.h"

enum { STEPS = 5, KEPT = 2, SHORT_WRITE = -1, DEATH = -2 };

static struct {
    int fault; /* an errno, SHORT_WRITE or DEATH */
    long first;
    bool lasts;
    long calls;
    bool is_armed;
} disk;

static bool is_due(void) {
    const long call = disk.is_armed ? disk.calls++ : -1;
    return disk.is_armed && (call == disk.first || (disk.lasts && call > disk.first));
}

static int fail(void) {
    errno = disk.fault == DEATH ? EIO : disk.fault;
    return -1;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved.
int open(const char *path, int flags, ...) {
    if (is_due() && disk.fault != SHORT_WRITE) {
        return fail();
    }
    return (int)syscall(SYS_openat, AT_FDCWD, path, flags, 0666);
}

/* As on a real disk, the write that meets the trouble is a short one, and the next fails. */
ssize_t write(int descriptor, const void *bytes, size_t size) {
    if (is_due()) {
        if (disk.fault != SHORT_WRITE && (!disk.lasts || disk.calls - 1 > disk.first)) {
            return fail();
        }
        size = (size + 1) / 2;
    }
    return syscall(SYS_write, descriptor, bytes, size);
}

/* A network's disk reports here what it could not write. */
int close(int descriptor) {
    const int result = (int)syscall(SYS_close, descriptor);
    return is_due() && disk.fault != SHORT_WRITE ? fail() : result;
}

int unlink(const char *path) {
    return is_due() && disk.fault == DEATH ? fail() : (int)syscall(SYS_unlinkat, AT_FDCWD, path, 0);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

typedef struct outcome {
    fd_status status;
    size_t sure_steps; /* that had ended before the recording stopped */
    bool had_position;
} outcome;

static outcome record_on_disk(const scratch_run *run, uint64_t kept) {
    outcome result = {0};
    fd_recorder_keep_last(run->recorder, kept);
    disk.calls = 0;
    disk.is_armed = true;
    for (int step = 0; step < STEPS; step++) {
        train_step(run, step);
        result.sure_steps += fd_recorder_status(run->recorder, NULL) == FD_OK;
    }
    result.had_position = find_files(run, FD_POSITION_PREFIX, NULL) > 0;
    result.status = fd_recorder_close(run->recorder, true, NULL);
    disk.is_armed = false;
    return result;
}

static fd_verdict verdict_of(const scratch_run *a, const scratch_run *b) {
    fd_report *report = NULL;
    CHECK(fd_diff(a->folder, b->folder, NULL, &report, NULL) == FD_OK);
    const fd_verdict verdict = fd_report_verdict(report);
    fd_report_free(report);
    return verdict;
}

static void check_steps(const fd_process *process, size_t sure_steps, uint64_t kept) {
    size_t ended = 0;
    size_t whole = 0;
    for (size_t i = 0; i < process->steps.count; i++) {
        const fd_step_entry *entry = &process->steps.items[i];
        ended += entry->summary.ending == FD_STEPPED;
        if (!entry->is_dropped) {
            check_step(process, entry->number);
            whole++;
        }
    }
    CHECK(ended >= sure_steps && whole >= (kept && kept < ended ? kept : ended));
}

static void check_remains(const scratch_run *run, const scratch_run *sound, outcome result,
                          uint64_t kept) {
    fd_run opened = {0};
    fd_arena scratch = {0};
    CHECK(fd_run_open(run->folder, &opened, NULL) == FD_OK);
    const fd_rank_statuses statuses = fd_read_rank_statuses(&opened, &scratch);
    const fd_process *process = opened.processes.count ? opened.processes.items[0] : NULL;
    const bool is_whole = process && process->fate == FD_FINISHED;
    CHECK(is_whole || result.status == FD_IO);
    CHECK(process ? process->fate != FD_CORRUPT : !result.sure_steps);
    if (process) {
        check_steps(process, is_whole ? STEPS : result.sure_steps, kept);
    }
    CHECK(verdict_of(run, sound) == (is_whole ? FD_IDENTICAL : FD_INCONCLUSIVE));
    if (!is_whole && result.had_position && disk.fault != DEATH) {
        CHECK(statuses.count == 1 && statuses.items[0].position);
        CHECK(strstr(statuses.items[0].position->stopped_because, strerror(disk.fault)));
    }
    fd_run_close(&opened);
}

static void fail_at_every_call(int fault, bool lasts, bool is_harmless) {
    const scratch_run sound = start_run(NULL);
    disk.first = -1;
    disk.lasts = false;
    CHECK(record_on_disk(&sound, 0).status == FD_OK);
    for (uint64_t kept = 0; kept <= KEPT; kept += KEPT) {
        long stops = 0;
        for (long first = 0; first == 0 || first <= disk.calls; first++) {
            const scratch_run run = start_run(NULL);
            disk.fault = fault;
            disk.first = first;
            disk.lasts = lasts;
            const outcome result = record_on_disk(&run, kept);
            stops += result.status != FD_OK;
            check_remains(&run, &sound, result, kept);
            remove_run(&run);
        }
        CHECK(is_harmless ? !stops : stops > 2L * STEPS);
    }
    remove_run(&sound);
}

static void a_full_disk_stops_the_recording(void) { fail_at_every_call(ENOSPC, true, false); }
static void a_vanished_folder_stops_it(void) { fail_at_every_call(ENOENT, true, false); }
static void one_failed_call_leaves_no_hole(void) { fail_at_every_call(EIO, false, false); }
static void the_process_may_die_at_any_call(void) { fail_at_every_call(DEATH, true, false); }
static void short_writes_do_no_harm(void) { fail_at_every_call(SHORT_WRITE, true, true); }
static void a_signal_does_no_harm(void) { fail_at_every_call(EINTR, false, true); }

int main(void) {
    RUN(a_full_disk_stops_the_recording);
    RUN(a_vanished_folder_stops_it);
    RUN(one_failed_call_leaves_no_hole);
    RUN(the_process_may_die_at_any_call);
    RUN(short_writes_do_no_harm);
    RUN(a_signal_does_no_harm);
    return finish();
}
