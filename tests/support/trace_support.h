/* What the tests of the recorder and of traces share: a scratch run, and short ways to fill it. */
#ifndef FD_TESTS_TRACE_SUPPORT_H
#define FD_TESTS_TRACE_SUPPORT_H

#include <ftw.h>
#include <string.h>

#include "base/text.h"
#include "firstdiff/record.h"
#include "support/check.h"
#include "trace/reader.h"

typedef struct scratch_run {
    char folder[256];
    fd_recorder *recorder;
    fd_call *call;
} scratch_run;

/* Arenas need a guard only when memory runs out, which here may as well end the test. */
static inline scratch_run start_empty_run(void) {
    scratch_run run = {.call = fd_call_new()};
    const char *temporary = getenv("TMPDIR");
    snprintf(run.folder, sizeof run.folder, "%s/firstdiff-XXXXXX", temporary ? temporary : "/tmp");
    CHECK(run.call && mkdtemp(run.folder));
    return run;
}

static inline scratch_run start_run(const fd_host *host) {
    scratch_run run = start_empty_run();
    CHECK(fd_run_create(run.folder, (const char *[]){"test", NULL}, NULL) == FD_OK);
    CHECK(fd_recorder_open(run.folder, host, &run.recorder, NULL) == FD_OK);
    return run;
}

static inline int remove_entry(const char *path, const struct stat *status, int kind,
                               struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static inline void remove_run(const scratch_run *run) {
    fd_call_free(run->call);
    nftw(run->folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

static inline void begin_op(const scratch_run *run, fd_kind kind, const char *name) {
    const fd_place place = {.kind = kind, .name = fd_recorder_string(run->recorder, name)};
    fd_call_begin(run->call, run->recorder, &place);
}

/* `count` floats from `data[first]`. */
static inline fd_operand floats(const float *data, fd_storage *storage, int64_t first,
                                const int64_t *count) {
    return (fd_operand){
        .tensor = {.data = data + first, .dtype = FD_FLOAT32, .ndim = 1, .shape = count},
        .storage = storage,
        .offset = first * (int64_t)sizeof *data};
}

static inline uint64_t digest_of(const fd_operand *operand) {
    fd_fingerprint print;
    CHECK(fd_fingerprint_tensor(&operand->tensor, FD_DIGEST_ONLY, NULL, &print, NULL) == FD_OK);
    return print.digest;
}

/* Closes the recorder and opens what it wrote. */
static inline const fd_process *reopen(const scratch_run *run, fd_run *opened) {
    CHECK(fd_recorder_close(run->recorder, true, NULL) == FD_OK);
    CHECK(fd_run_open(run->folder, opened, NULL) == FD_OK);
    CHECK(opened->processes.count == 1 && opened->problems.count == 0);
    return opened->processes.items[0];
}

static inline fd_step load_step(const fd_process *process, int64_t number) {
    fd_step step = {0};
    const fd_step_entry *entry = fd_find_step(process, number);
    CHECK(entry && fd_step_load(process, entry, &step, NULL) == FD_OK);
    return step;
}

#endif
