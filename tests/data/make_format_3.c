/* Made tests/data/format-3, which stays as it is so that every release is tested against it. Build
 * it as make_format_1.c says.
 *
 * It has one step, and then a result of each role that format 3 adds. */
#include <stdio.h>
#include <unistd.h>

#include "firstdiff/record.h"

/* These stand in for libc's, so that the sample says nothing about the machine that made it. */
int gethostname(char *name, size_t len) { return snprintf(name, len, "sample-host") < 0; }
char *getcwd(char *buf, size_t size) { return snprintf(buf, size, "/sample") < 0 ? NULL : buf; }

static fd_recorder *recorder;
static fd_call *call;

static void read_weight(fd_kind kind, fd_role role, const char *name) {
    static const int64_t shape[] = {6};
    static const float weights[] = {1, 2, 3, 4, 5, 6};
    static fd_storage storage;
    const fd_id stack = fd_recorder_frame(recorder, 0, "/sample/train.py", "main", 2);
    const fd_id id = fd_recorder_string(recorder, name);
    const fd_tensor tensor = {.data = weights, .dtype = FD_FLOAT32, .ndim = 1, .shape = shape};
    fd_call_begin(call, recorder, &(fd_place){kind, role, FD_OTHER, id, .stack = stack});
    fd_call_read(call, &(fd_operand){.tensor = tensor, .storage = &storage});
    fd_call_end(call, false);
}

int main(int count, char **words) {
    call = fd_call_new();
    if (count != 2 || !call ||
        fd_run_create(words[1], (const char *[]){"python", "export.py", NULL}, NULL) ||
        fd_recorder_open(words[1], NULL, &recorder, NULL)) {
        return 1;
    }
    read_weight(FD_MARK, FD_INITIAL_PARAMETER, "weight");
    read_weight(FD_MARK, FD_PARAMETER, "weight");
    fd_recorder_step(recorder);
    read_weight(FD_MARK, FD_SAVED, "model.weight");
    read_weight(FD_ESCAPE, FD_NO_ROLE, "sample::tolist");
    read_weight(FD_MARK, FD_WATCHED, "weights");
    read_weight(FD_MARK, FD_FINAL_STATE, "weight");
    fd_call_free(call);
    return fd_recorder_close(recorder, true, NULL) != FD_OK;
}
