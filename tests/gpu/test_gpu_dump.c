/* Saving tensors from a driver that does no work until it is waited for. */
#include "base/files.h"
#include "gpu_support.h"
#include "record/dump.h"
#include "trace/safetensors.h"

enum { WIDTH = 12 };

static fd_arena arena;

static fd_safetensors_file open_only_file(const scratch_run *run) {
    const char *folder = fd_format(&arena, "%s/" FD_DUMP_FOLDER, run->folder);
    fd_strings names = {0};
    fd_safetensors_file saved = {0};
    /* The first is the count of bytes. */
    CHECK(fd_list_folder(&arena, folder, &names) == 0 && names.count == 2);
    CHECK(fd_safetensors_open(&arena, fd_format(&arena, "%s/%s", folder, names.items[1]), &saved,
                              NULL) == FD_OK);
    return saved;
}

static void an_op_in_place_is_saved_before_and_after_on_its_own_stream(void) {
    const scratch_run run = start_gpu_run();
    float data[WIDTH] = {0};
    const view all = whole(data, &(fd_storage){0}, WIDTH);
    const view backwards = part(all, 9, 4, -3);
    switch_to(new_stream(0));
    fill(&run, 1, all, 1);
    fill(&run, 2, part(all, 6, 6, 1), 5);
    CHECK(data[0] == 0);
    add(&run, 3, backwards, backwards, 2);
    fill(&run, 4, all, 0);
    double_finish_all();
    CHECK(fd_recorder_close(run.recorder, true, NULL) == FD_OK);
    fd_safetensors_file saved = open_only_file(&run);
    const float *before = fd_safetensors_find(&saved, "input.argument 0")->data;
    const float *after = fd_safetensors_find(&saved, "output.result")->data;
    for (int i = 0; i < backwards.count; i++) {
        CHECK(before[i] == (i < 2 ? 5 : 1) && after[i] == before[i] + 2);
    }
    fd_safetensors_close(&saved);
    remove_run(&run);
}

static void a_capture_is_not_waited_for(void) {
    const scratch_run run = start_gpu_run();
    float data[WIDTH] = {0};
    const view all = whole(data, &(fd_storage){0}, WIDTH);
    switch_to(new_stream(0));
    fill(&run, 1, all, 1);
    const uint64_t waits = double_count().waits;
    double_set_capturing(current_stream(0), true);
    begin_at(&run, (fd_place){0}, "add", 2);
    read_view(&run, all);
    write_view(&run, all);
    CHECK(fd_call_end(run.call, false) && double_count().waits == waits);
    double_set_capturing(current_stream(0), false);
    double_finish_all();
    CHECK(fd_recorder_close(run.recorder, true, NULL) == FD_OK);
    CHECK(fd_list_folder(&arena, fd_format(&arena, "%s/" FD_DUMP_FOLDER, run.folder),
                         &(fd_strings){0}) != 0);
    remove_run(&run);
}

int main(void) {
    double_install();
    double_set_pace(DOUBLE_HELD);
    setenv(FD_DUMP_VARIABLE, "add", 1);
    RUN(an_op_in_place_is_saved_before_and_after_on_its_own_stream);
    RUN(a_capture_is_not_waited_for);
    fd_arena_free(&arena);
    return finish();
}
