/* The smallest job that trains, for the tests of what a run keeps. */
#ifndef FD_TESTS_TRAINING_SUPPORT_H
#define FD_TESTS_TRAINING_SUPPORT_H

#include <glob.h>
#include <limits.h>

#include "support/trace_support.h"
#include "trace/format.h"

enum { WEIGHTS = 8 };

static const int64_t weight_count = WEIGHTS;

/* Writes the step's number into a parameter, and marks that. */
static inline void train_step(const scratch_run *run, int step) {
    const float weights[WEIGHTS] = {(float)step};
    const fd_operand operand = floats(weights, NULL, 0, &weight_count);
    begin_op(run, FD_COMPUTE, "update");
    fd_call_write(run->call, &operand);
    fd_call_end(run->call, false);
    fd_call_begin(run->call, run->recorder, &(fd_place){.kind = FD_MARK, .role = FD_PARAMETER});
    fd_call_read(run->call, &operand);
    fd_call_end(run->call, false);
    fd_recorder_step(run->recorder);
}

static inline void check_step(const fd_process *process, int64_t number) {
    const float weights[WEIGHTS] = {(float)number};
    const fd_operand operand = floats(weights, NULL, 0, &weight_count);
    fd_step step = load_step(process, number);
    CHECK(step.ops[step.op_count - 1].accesses[0].digest == digest_of(&operand));
    fd_arena_free(&step.arena);
}

/* Of the files whose names start so. `last` gets the path of the last, unless it is NULL. */
static inline size_t find_files(const scratch_run *run, const char *prefix, char last[PATH_MAX]) {
    char pattern[PATH_MAX];
    snprintf(pattern, sizeof pattern, "%s/%s*", run->folder, prefix);
    glob_t found = {0};
    const size_t count = glob(pattern, 0, NULL, &found) ? 0 : found.gl_pathc;
    if (count && last) {
        snprintf(last, PATH_MAX, "%s", found.gl_pathv[count - 1]);
    }
    globfree(&found);
    return count;
}

#endif
