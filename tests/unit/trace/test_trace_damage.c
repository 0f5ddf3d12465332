/* Whatever happens to a trace's bytes, the reader survives and does not take it for a sound one. */
#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include "base/files.h"
#include "support/trace_support.h"
#include "trace/chunk.h"
#include "trace/extent.h"

enum { SAMPLE_OPS = 33, LARGEST_FILE = 1 << 14 };

static fd_arena arena;
static scratch_run scratch;
static const char *sample_path;
static const char *copy_path;
static const uint8_t *sample;
static size_t sample_size;

typedef struct outcome {
    fd_status status;
    bool is_sound; /* finished, with no problem, and every step loads */
    size_t ops;
} outcome;

static void use_step(fd_step *step) {
    fd_spans spans = {0};
    for (const fd_op *op = step->ops; op < step->ops + step->op_count; op++) {
        CHECK(op->link < op->serial && strlen(op->site->name) < LARGEST_FILE);
        for (uint32_t i = 0; i < op->access_count; i++) {
            fd_access_spans(&step->arena, &op->accesses[i], &spans);
        }
    }
}

static outcome read_copy(void) {
    fd_run run = {0};
    outcome found = {.status = fd_run_open(scratch.folder, &run, NULL)};
    if (found.status == FD_OK && run.processes.count) {
        const fd_process *process = run.processes.items[0];
        found.is_sound = process->fate == FD_FINISHED && !run.problems.count;
        for (size_t i = 0; i < process->steps.count; i++) {
            fd_step step = {0};
            if (fd_step_load(process, &process->steps.items[i], &step, NULL) == FD_OK) {
                use_step(&step);
                found.ops += step.op_count;
            } else {
                found.is_sound = false;
            }
            fd_arena_free(&step.arena);
        }
    }
    fd_run_close(&run);
    return found;
}

static outcome read_bytes(const uint8_t *bytes, size_t size) {
    unlink(copy_path);
    CHECK(fd_write_file(copy_path, O_CREAT, bytes, size, NULL) == FD_OK);
    return read_copy();
}

static void a_cut_at_any_byte_keeps_the_chunks_before_it(void) {
    size_t ops = 0;
    for (size_t size = 0; size <= sample_size; size++) {
        const outcome found = read_bytes(sample, size);
        CHECK(found.status == FD_OK && found.is_sound == (size == sample_size) && found.ops >= ops);
        ops = found.ops;
        CHECK(size + 1 < sample_size || ops == SAMPLE_OPS);
    }
}

static void a_flip_of_any_bit_is_noticed(void) {
    uint8_t *bytes = fd_copy(&arena, sample, sample_size);
    for (size_t bit = 0; bit < 8 * sample_size; bit++) {
        bytes[bit / 8] ^= 1U << bit % 8;
        const outcome found = read_bytes(bytes, sample_size);
        CHECK(found.status == FD_OK && !found.is_sound);
        bytes[bit / 8] ^= 1U << bit % 8;
    }
}

static void a_newer_format_is_refused(void) {
    uint8_t *bytes = fd_copy(&arena, sample, sample_size);
    bytes[8] = FD_FORMAT_VERSION + 1;
    memcpy(bytes + 12, &(uint32_t){crc32(0, bytes, 12)}, 4);
    CHECK(read_bytes(bytes, sample_size).status == FD_INCOMPATIBLE);
}

/* Changes a chunk before it is written again, with right checksums. False drops it. */
typedef bool editor(fd_output *output, fd_chunk *chunk, fd_bytes parts[2], uint64_t choice);

static outcome read_edited(editor *edit, uint64_t choice) {
    fd_arena scratch_arena = {0};
    fd_output output = {.arena = &scratch_arena, .path = copy_path};
    fd_input input;
    CHECK(fd_input_open(&input, sample_path, NULL) == FD_OK);
    fd_chunk chunk;
    for (uint64_t at = FD_FILE_HEADER_BYTES; at < input.size; at += fd_chunk_bytes(&chunk)) {
        fd_cursor read[2];
        CHECK(fd_input_chunk(&input, at, &chunk, NULL) == FD_OK);
        CHECK(!fd_input_payload(&input, at, &chunk, NULL, &read[0], &read[1], NULL));
        fd_bytes parts[2] = {0};
        for (size_t i = 0; i < 2; i++) {
            fd_bytes_reserve(&scratch_arena, &parts[i], read[i].left + 8);
            fd_put(&parts[i], read[i].at, read[i].left);
        }
        fd_chunk edited = chunk;
        if (edit(&output, &edited, parts, choice)) {
            CHECK(fd_output_add(&output, edited, &parts[0], &parts[1], NULL) == FD_OK);
        }
    }
    unlink(copy_path);
    CHECK(fd_output_commit(&output, NULL) == FD_OK);
    fd_output_close(&output);
    fd_input_close(&input);
    fd_arena_free(&scratch_arena);
    return read_copy();
}

static bool garble(fd_output *output, fd_chunk *chunk, fd_bytes parts[2], uint64_t trial) {
    (void)output;
    uint64_t seed = trial << 8 | chunk->sequence;
    fd_bytes *part = &parts[next_random(&seed) % 4 == 0];
    if (part->count && next_random(&seed) % 4 == 0) {
        const uint64_t choice = next_random(&seed);
        const size_t at = (choice >> 16) % part->count;
        const size_t length = choice & 1 ? 1 : 1 + (choice >> 8) % 9;
        const int value = choice & 2 ? 0xff : (int)(next_random(&seed) % 256);
        memset(part->items + at, value, length < part->count - at ? length : part->count - at);
    }
    return true;
}

static void nonsense_with_right_checksums_crashes_nothing(void) {
    size_t refused = 0;
    for (uint64_t seed = 0; seed < 4000; seed++) {
        refused += !read_edited(garble, seed).is_sound;
    }
    CHECK(refused > 1000 && refused < 4000);
}

static bool lose_chunk(fd_output *output, fd_chunk *chunk, fd_bytes parts[2], uint64_t number) {
    (void)parts;
    output->sequence += chunk->sequence == number;
    return chunk->sequence != number;
}

static bool mix_files(fd_output *output, fd_chunk *chunk, fd_bytes parts[2], uint64_t number) {
    (void)parts;
    output->identity = chunk->sequence == number;
    return true;
}

static void a_lost_or_foreign_chunk_is_noticed(void) {
    CHECK(read_edited(lose_chunk, 7).is_sound);
    for (uint64_t number = 0; number < 7; number++) {
        CHECK(!read_edited(lose_chunk, number).is_sound &&
              !read_edited(mix_files, number).is_sound);
    }
}

static bool extend(fd_output *output, fd_chunk *chunk, fd_bytes parts[2], uint64_t kind) {
    const fd_chunk unknown = {.kind = kind};
    CHECK(fd_output_add(output, unknown, &parts[0], NULL, NULL) == FD_OK);
    if (chunk->kind != FD_CHUNK_OPS) {
        /* An unknown table, or further fields. */
        fd_put(&parts[0], "\x63\x01x", 3);
    }
    return true;
}

static void what_a_later_writer_may_add_is_skipped(void) {
    const outcome found = read_edited(extend, 99);
    CHECK(found.is_sound && found.ops == SAMPLE_OPS);
}

int main(void) {
    fd_strings names = {0};
    CHECK(fd_list_folder(&arena, FD_TEST_DATA "/format-1", &names) == 0);
    CHECK(fd_starts_with(names.items[2], FD_PROCESS_PREFIX));
    sample_path = fd_format(&arena, FD_TEST_DATA "/format-1/%s", names.items[2]);
    sample = (const uint8_t *)fd_read_file(&arena, sample_path, LARGEST_FILE, &sample_size);
    CHECK(sample);
    scratch = start_empty_run();
    copy_path = fd_format(&arena, "%s/%s", scratch.folder, names.items[2]);
    RUN(a_cut_at_any_byte_keeps_the_chunks_before_it);
    RUN(a_flip_of_any_bit_is_noticed);
    RUN(a_newer_format_is_refused);
    RUN(nonsense_with_right_checksums_crashes_nothing);
    RUN(a_lost_or_foreign_chunk_is_noticed);
    RUN(what_a_later_writer_may_add_is_skipped);
    remove_run(&scratch);
    fd_arena_free(&arena);
    return finish();
}
