/* Made tests/data/format-2, which stays as it is so that every release is tested against it. Build
 * it as make_format_1.c says.
 *
 * It is a flight recorder's run that keeps two of four steps, and was killed in a wait. */
#include <stdio.h>
#include <unistd.h>

#include "firstdiff/record.h"

/* These stand in for libc's, so that the sample says nothing about the machine that made it. */
int gethostname(char *name, size_t len) { return snprintf(name, len, "sample-host") < 0; }
char *getcwd(char *buf, size_t size) { return snprintf(buf, size, "/sample") < 0 ? NULL : buf; }

static fd_recorder *recorder;
static fd_call *call;

static fd_place begin(fd_kind kind, fd_role role, const char *name) {
    const fd_place place = {.kind = kind,
                            .role = role,
                            .phase = FD_OPTIMIZER,
                            .name = fd_recorder_string(recorder, name),
                            .stack = fd_recorder_frame(recorder, 0, "/sample/train.py", "main", 2)};
    fd_call_begin(call, recorder, &place);
    return place;
}

static void train_step(int step) {
    static const int64_t shape[] = {6};
    static fd_storage storage;
    const float weights[6] = {(float)step};
    const fd_operand operand = {
        .tensor = {.data = weights, .dtype = FD_FLOAT32, .ndim = 1, .shape = shape},
        .storage = &storage,
        .slot = FD_RESULT_SLOT};
    begin(FD_COMPUTE, FD_NO_ROLE, "sample::update");
    fd_call_write(call, &operand);
    fd_call_end(call, false);
    begin(FD_MARK, FD_PARAMETER, "weight");
    fd_call_read(call, &operand);
    fd_call_end(call, false);
    fd_recorder_step(recorder);
}

int main(int count, char **words) {
    call = fd_call_new();
    if (count != 2 || !call ||
        fd_run_create(words[1], (const char *[]){"python", "train.py", NULL}, NULL) ||
        fd_recorder_open(words[1], NULL, &recorder, NULL)) {
        return 1;
    }
    fd_recorder_keep_last(recorder, 2);
    for (int step = 0; step < 4; step++) {
        train_step(step);
    }
    const fd_place place = begin(FD_LAUNCH, FD_NO_ROLE, "sample::barrier");
    fd_call_launch(call, &(fd_launch){FD_BARRIER, fd_recorder_string(recorder, "0"), 2, .peer = -1,
                                      .visible_wait = true});
    fd_recorder_will_wait(recorder, fd_call_end(call, false), &place);
    _exit(fd_recorder_status(recorder, NULL) != FD_OK);
}
