/* A process's trace, through the reader and every analysis. An input that starts with a 0 is the
 * file itself. Any other is its chunks, unpacked, and they get right checksums: else the fuzzer
 * would never reach what lies behind those.
 *
 * `fuzz_trace --seeds FOLDER TRACE...` writes both forms of each trace into a folder. */
#include <fcntl.h>
#include <unistd.h>

#include "base/files.h"
#include "firstdiff/outputs.h"
#include "firstdiff/replicas.h"
#include "support/trace_support.h"
#include "trace/chunk.h"

static scratch_run runs[2];
static FILE *sink;

static void put_chunk(fd_arena *arena, fd_bytes *flat, const fd_chunk *chunk,
                      const fd_cursor parts[2]) {
    const uint64_t fields[] = {chunk->kind, chunk->step, chunk->first_serial, chunk->op_count};
    fd_bytes_reserve(arena, flat, parts[0].left + parts[1].left + (size_t)6 * FD_VARINT_BYTES);
    for (size_t i = 0; i < FD_COUNT(fields); i++) {
        fd_put_varint(flat, fields[i]);
    }
    for (int i = 0; i < 2; i++) {
        fd_put_varint(flat, parts[i].left);
        fd_put(flat, parts[i].at, parts[i].left);
    }
}

static void write_seeds(const char *folder, const char *trace) {
    fd_arena arena = {0};
    fd_bytes flat = {0};
    fd_input input;
    fd_chunk chunk;
    CHECK(fd_input_open(&input, trace, NULL) == FD_OK);
    for (uint64_t at = FD_FILE_HEADER_BYTES; at < input.size; at += fd_chunk_bytes(&chunk)) {
        fd_cursor parts[2];
        CHECK(fd_input_chunk(&input, at, &chunk, NULL) == FD_OK);
        CHECK(fd_input_payload(&input, at, &chunk, NULL, &parts[0], &parts[1], NULL) == FD_OK);
        put_chunk(&arena, &flat, &chunk, parts);
    }
    fd_input_close(&input);
    const char *path = fd_format(&arena, "%s/%s", folder, fd_base_name(trace));
    CHECK(fd_write_file(path, O_CREAT | O_TRUNC, flat.items, flat.count, NULL) == FD_OK);
    size_t size = 0;
    const char *bytes = fd_read_file(&arena, trace, 1 << 20, &size);
    path = fd_format(&arena, "%s.whole", path);
    CHECK(bytes && fd_write_file(path, O_CREAT | O_TRUNC, "", 1, NULL) == FD_OK);
    CHECK(fd_write_file(path, O_APPEND, bytes, size, NULL) == FD_OK);
    fd_arena_free(&arena);
}

static void remove_runs(void) {
    remove_run(&runs[0]);
    remove_run(&runs[1]);
}

/* The folders stay without a launch file, which would disown any trace. */
// NOLINTNEXTLINE(readability-non-const-parameter): libFuzzer fixes the signature.
int LLVMFuzzerInitialize(int *count, char ***words) {
    if (*count > 2 && fd_equal((*words)[1], "--seeds")) {
        for (int i = 3; i < *count; i++) {
            write_seeds((*words)[2], (*words)[i]);
        }
        exit(0);
    }
    for (int side = 0; side < 2; side++) {
        runs[side] = start_empty_run();
    }
    sink = fopen("/dev/null", "w");
    return atexit(remove_runs);
}

/* The second run's values are all a little different, so that there is something to search. */
static void write_trace(fd_arena *arena, const char *path, fd_cursor flat, bool is_second) {
    fd_output output = {.arena = arena, .path = path, .identity = 1};
    fd_bytes_reserve(arena, &output.pending, 1);
    while (flat.left && !flat.failed) {
        fd_chunk chunk = {.kind = fd_take_varint(&flat)};
        chunk.step = fd_take_varint(&flat);
        chunk.first_serial = fd_take_varint(&flat);
        chunk.op_count = fd_take_varint(&flat);
        fd_bytes parts[2];
        for (int i = 0; i < 2; i++) {
            const fd_cursor part = fd_take_record(&flat);
            parts[i] = (fd_bytes){fd_copy(arena, part.at, part.left), part.left, part.left};
        }
        for (size_t i = 0; is_second && i < parts[1].count; i++) {
            parts[1].items[i] ^= parts[1].items[i] >> 7 << 1;
        }
        if (is_second && chunk.kind == FD_CHUNK_SUMMARY) {
            for (size_t i = parts[0].count / 4; i + 1 < parts[0].count; i++) {
                parts[0].items[i] ^= 1;
            }
        }
        CHECK(fd_output_add(&output, chunk, &parts[0], &parts[1], NULL) == FD_OK);
    }
    CHECK(fd_output_commit(&output, NULL) == FD_OK);
    fd_output_close(&output);
}

static void check_report(fd_status status, fd_report **report) {
    CHECK(status == FD_OK || status == FD_INCOMPATIBLE);
    if (status == FD_OK) {
        CHECK(fd_report_write_text(*report, sink, false, NULL) == FD_OK);
        CHECK(fd_report_write_json(*report, sink, NULL) == FD_OK);
        fd_report_free(*report);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    fd_arena arena = {0};
    for (int side = 0; side < 2; side++) {
        const char *path = fd_format(&arena, "%s/process-0.fdt", runs[side].folder);
        unlink(path);
        if (size && !bytes[0]) {
            CHECK(fd_write_file(path, O_CREAT, bytes + 1, size - 1, NULL) == FD_OK);
        } else {
            write_trace(&arena, path, (fd_cursor){bytes, size, false}, side);
        }
    }
    fd_arena_free(&arena);
    fd_report *report = NULL;
    check_report(fd_diff(runs[0].folder, runs[1].folder, NULL, &report, NULL), &report);
    check_report(fd_races(runs[0].folder, NULL, &report, NULL), &report);
    check_report(fd_rollouts(runs[0].folder, NULL, &report, NULL), &report);
    check_report(fd_first_nan(runs[0].folder, NULL, &report, NULL), &report);
    check_report(fd_replicas(runs[0].folder, NULL, &report, NULL), &report);
    return 0;
}
