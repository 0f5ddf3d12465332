#include "trace/input.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"
#include "trace/framing.h"

enum { DEFLATE_BEST_RATIO = 1032, ZLIB_HEADER_BYTES = 2 };

static fd_status read_exactly(const fd_input *input, uint64_t position, void *buffer, size_t size,
                              fd_error *error) {
    for (size_t done = 0; done < size;) {
        const ssize_t count =
            pread(input->descriptor, (char *)buffer + done, size - done, (off_t)(position + done));
        if (count == 0) {
            return FD_FAIL(error, FD_MISSING, "%s is cut short", input->path);
        }
        if (count < 0 && errno != EINTR) {
            return FD_FAIL(error, FD_IO,
                           "cannot read %s: %s; check its disk, or copy the run again", input->path,
                           strerror(errno));
        }
        done += count > 0 ? (size_t)count : 0;
    }
    return FD_OK;
}

static fd_status read_at(fd_input *input, uint64_t position, void *buffer, size_t size,
                         fd_error *error) {
    if (size > FD_WINDOW_BYTES || position + size > input->size) {
        return read_exactly(input, position, buffer, size, error);
    }
    if (position < input->window_start ||
        position + size > input->window_start + input->window_size) {
        const uint64_t left = input->size - position;
        const size_t wanted = left < FD_WINDOW_BYTES ? left : FD_WINDOW_BYTES;
        input->window_size = 0;
        FD_TRY(read_exactly(input, position, input->window, wanted, error));
        input->window_start = position;
        input->window_size = wanted;
    }
    memcpy(buffer, input->window + (position - input->window_start), size);
    return FD_OK;
}

fd_status fd_input_open(fd_input *input, const char *path, fd_error *error) {
    *input = (fd_input){.path = path, .descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    struct stat status;
    if (input->descriptor < 0 || fstat(input->descriptor, &status) != 0) {
        return FD_FAIL(error, FD_IO, "cannot open %s: %s; check that you may read the run", path,
                       strerror(errno));
    }
    if (!S_ISREG(status.st_mode)) {
        return FD_FAIL(error, FD_FOREIGN, "%s is not a file; move it out of the run", path);
    }
    input->size = (uint64_t)status.st_size;
    file_header header;
    FD_TRY(read_at(input, 0, &header, sizeof header, error));
    if (memcmp(header.magic, file_magic, sizeof file_magic) != 0) {
        return FD_FAIL(error, FD_FOREIGN,
                       "%s does not start as a trace does; copy the run again, as binary files",
                       path);
    }
    if (header.checksum != checksum(&header, offsetof(file_header, checksum))) {
        return FD_DAMAGE(error, path, 0);
    }
    if (header.version > FD_FORMAT_VERSION) {
        return FD_FAIL(error, FD_INCOMPATIBLE,
                       "%s has trace format %u, and this firstdiff reads formats up to %d; "
                       "upgrade firstdiff",
                       path, header.version, FD_FORMAT_VERSION);
    }
    return FD_OK;
}

void fd_input_close(fd_input *input) {
    if (input->path && input->descriptor >= 0) {
        close(input->descriptor);
    }
    if (input->inflater) {
        inflateEnd(input->inflater);
    }
    fd_arena_free(&input->arena);
    *input = (fd_input){0};
}

fd_status fd_input_chunk(fd_input *input, uint64_t position, fd_chunk *chunk, fd_error *error) {
    chunk_header header;
    FD_TRY(read_at(input, position, &header, sizeof header, error));
    if (memcmp(header.magic, chunk_magic, sizeof chunk_magic) != 0 ||
        header.checksum != checksum(&header, offsetof(chunk_header, checksum)) ||
        header.codec != CODEC_DEFLATE || header.packed_size > FD_CHUNK_LIMIT ||
        header.plain_size > FD_CHUNK_LIMIT || header.unpacked_size > FD_CHUNK_LIMIT ||
        header.unpacked_size / DEFLATE_BEST_RATIO > header.packed_size ||
        header.op_count > header.plain_size || header.step >= FD_NUMBER_LIMIT ||
        header.first_serial >= FD_NUMBER_LIMIT) {
        return FD_DAMAGE(error, input->path, position);
    }
    *chunk = (fd_chunk){.kind = header.kind,
                        .sequence = header.sequence,
                        .op_count = header.op_count,
                        .identity = header.identity,
                        .step = header.step,
                        .first_serial = header.first_serial,
                        .packed_size = header.packed_size,
                        .unpacked_size = header.unpacked_size,
                        .plain_size = header.plain_size,
                        .checksum = header.payload_checksum};
    if (position + fd_chunk_bytes(chunk) > input->size) {
        return FD_FAIL(error, FD_MISSING, "%s is cut short", input->path);
    }
    return FD_OK;
}

static fd_status read_stored(fd_input *input, uint64_t position, const fd_chunk *chunk,
                             fd_arena *arena, uint8_t **stored, fd_error *error) {
    const size_t size = (size_t)chunk->packed_size + chunk->plain_size;
    if (!arena) {
        fd_bytes_reserve(&input->arena, &input->stored, size);
    }
    *stored = arena ? fd_take_room(arena, size, 1) : input->stored.items;
    FD_TRY(read_at(input, position + FD_CHUNK_HEADER_BYTES, *stored, size, error));
    return checksum(*stored, size) == chunk->checksum ? FD_OK
                                                      : FD_DAMAGE(error, input->path, position);
}

fd_status fd_input_check(fd_input *input, uint64_t position, const fd_chunk *chunk,
                         fd_error *error) {
    uint8_t *stored = NULL;
    return read_stored(input, position, chunk, NULL, &stored, error);
}

/* zlib's own header and checksum are passed over, since ours covers them. */
static bool unpack(fd_input *input, const fd_chunk *chunk, uint8_t *stored) {
    if (!input->inflater) {
        z_stream *fresh = FD_NEW(&input->arena, z_stream, 1);
        if (inflateInit2(fresh, -MAX_WBITS) != Z_OK) {
            fd_throw_oom();
        }
        input->inflater = fresh;
    }
    fd_bytes_reserve(&input->arena, &input->unpacked, chunk->unpacked_size);
    z_stream *stream = input->inflater;
    inflateReset(stream);
    stream->next_in = stored + ZLIB_HEADER_BYTES;
    stream->avail_in = chunk->packed_size - ZLIB_HEADER_BYTES;
    stream->next_out = input->unpacked.items;
    stream->avail_out = chunk->unpacked_size;
    const int outcome = inflate(stream, Z_FINISH);
    if (outcome == Z_MEM_ERROR) {
        fd_throw_oom();
    }
    return outcome == Z_STREAM_END && !stream->avail_out;
}

fd_status fd_input_payload(fd_input *input, uint64_t position, const fd_chunk *chunk,
                           fd_arena *arena, fd_cursor *unpacked, fd_cursor *plain,
                           fd_error *error) {
    uint8_t *stored = NULL;
    FD_TRY(read_stored(input, position, chunk, arena, &stored, error));
    if (chunk->packed_size < ZLIB_HEADER_BYTES || !unpack(input, chunk, stored)) {
        return FD_DAMAGE(error, input->path, position);
    }
    *unpacked = (fd_cursor){.at = input->unpacked.items, .left = chunk->unpacked_size};
    *plain = (fd_cursor){.at = stored + chunk->packed_size, .left = chunk->plain_size};
    return FD_OK;
}
