#include <fcntl.h>
#include <unistd.h>

#include "base/files.h"
#include "confirm/rerun_command.h"
#include "support/trace_support.h"
#include "trace/safetensors.h"

enum { MOST_DIMS = 4, MEMORY = 16 << 10 };

static fd_arena arena;
static uint8_t memory[MEMORY];

static uint64_t digest_of_tensor(const fd_tensor *tensor) {
    return digest_of(&(fd_operand){.tensor = *tensor});
}

/* Its strides may be 0, overlap or run backwards. */
static fd_tensor random_view(uint64_t *seed) {
    int64_t *shape = FD_NEW(&arena, int64_t, MOST_DIMS);
    int64_t *strides = FD_NEW(&arena, int64_t, MOST_DIMS);
    for (int dim = 0; dim < MOST_DIMS; dim++) {
        shape[dim] = (int64_t)(next_random(seed) % 5);
        strides[dim] = (int64_t)(next_random(seed) % 7) - 2;
    }
    return (fd_tensor){.data = memory + MEMORY / 2,
                       .dtype = (fd_dtype)(1 + next_random(seed) % (FD_DTYPE_COUNT - 1)),
                       .ndim = (int)(next_random(seed) % (MOST_DIMS + 1)),
                       .shape = shape,
                       .strides = next_random(seed) % 4 ? strides : NULL};
}

static const char *write_views(const scratch_run *run, uint64_t *seed, fd_tensor *views,
                               size_t count) {
    for (size_t i = 0; i < MEMORY; i++) {
        memory[i] = (uint8_t)next_random(seed);
    }
    fd_safetensors contents = {0};
    for (size_t i = 0; i < count; i++) {
        views[i] = random_view(seed);
        fd_safetensors_add(&arena, &contents, fd_format(&arena, "\"view\"\n%zu", i), &views[i]);
    }
    const char *path = fd_format(&arena, "%s/views.safetensors", run->folder);
    CHECK(fd_safetensors_write(&arena, &contents, path, NULL) == FD_OK);
    return path;
}

static void end_run(const scratch_run *run) {
    fd_recorder_discard(run->recorder);
    remove_run(run);
}

static void any_view_comes_back_with_its_fingerprint(void) {
    const scratch_run run = start_run(NULL);
    uint64_t seed = 1;
    fd_tensor views[500];
    fd_safetensors_file saved = {0};
    CHECK(fd_safetensors_open(&arena, write_views(&run, &seed, views, FD_COUNT(views)), &saved,
                              NULL) == FD_OK);
    for (size_t i = 0; i < FD_COUNT(views); i++) {
        const fd_tensor *read = fd_safetensors_find(&saved, fd_format(&arena, "\"view\"\n%zu", i));
        CHECK(read && read->dtype == views[i].dtype && read->ndim == views[i].ndim);
        CHECK(!memcmp(read->shape, views[i].shape, (size_t)read->ndim * sizeof(int64_t)));
        CHECK(digest_of_tensor(read) == digest_of_tensor(&views[i]));
    }
    CHECK(!fd_safetensors_find(&saved, "another"));
    fd_safetensors_close(&saved);
    end_run(&run);
}

static void a_damaged_file_is_refused_or_stays_within_itself(void) {
    const scratch_run run = start_run(NULL);
    uint64_t seed = 2;
    fd_tensor views[4];
    const char *path = write_views(&run, &seed, views, FD_COUNT(views));
    size_t size = 0;
    const char *whole = fd_read_file(&arena, path, SIZE_MAX, &size);
    size_t refused = 0;
    for (int round = 0; round < 1000; round++) {
        char *bytes = fd_copy(&arena, whole, size);
        const size_t kept = round % 4 ? size : next_random(&seed) % size;
        bytes[next_random(&seed) % (size < 400 ? size : 400)] =
            "0129-[\"F,"[next_random(&seed) % 9];
        CHECK(fd_write_file(path, O_TRUNC, bytes, kept, NULL) == FD_OK);
        fd_safetensors_file saved = {0};
        refused += fd_safetensors_open(&arena, path, &saved, NULL) != FD_OK;
        for (size_t i = 0; i < saved.contents.tensors.count; i++) {
            const fd_named_tensor *named = &saved.contents.tensors.items[i];
            CHECK(named->bytes == fd_dense_bytes(&named->tensor));
            CHECK((const char *)named->tensor.data + named->bytes <= (char *)saved.mapping + kept);
        }
        fd_safetensors_close(&saved);
    }
    CHECK(refused > 250);
    end_run(&run);
}

static void any_command_comes_back_word_for_word(void) {
    static const char alphabet[] = "a1 '\"\\$;\n*-";
    uint64_t seed = 3;
    for (int round = 0; round < 100; round++) {
        char words[4][8] = {{0}};
        for (size_t i = 0; i < FD_COUNT(words); i++) {
            for (size_t at = next_random(&seed) % sizeof words[i]; at-- > 0;) {
                words[i][at] = alphabet[next_random(&seed) % strlen(alphabet)];
            }
        }
        const scratch_run run = start_run(NULL);
        const char *folder = fd_format(&arena, "%s/inner", run.folder);
        const char *const command[] = {words[0], words[1], words[2], words[3], NULL};
        fd_run opened = {0};
        fd_strings split = {0};
        CHECK(fd_run_create(folder, command, NULL) == FD_OK);
        CHECK(fd_run_open(folder, &opened, NULL) == FD_OK);
        CHECK(fd_split_command(&arena, fd_fact_at(&opened.facts, "launch.command", 0), &split));
        CHECK(split.count == FD_COUNT(words));
        for (size_t i = 0; i < split.count; i++) {
            CHECK(fd_equal(split.items[i], words[i]));
        }
        fd_run_close(&opened);
        end_run(&run);
    }
    CHECK(!fd_split_command(&arena, "python 'open", &(fd_strings){0}));
    CHECK(!fd_split_command(&arena, "python \\", &(fd_strings){0}));
}

int main(void) {
    RUN(any_view_comes_back_with_its_fingerprint);
    RUN(a_damaged_file_is_refused_or_stays_within_itself);
    RUN(any_command_comes_back_word_for_word);
    fd_arena_free(&arena);
    return finish();
}
