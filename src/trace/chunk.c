/* Writes and reads the framing of trace files. The two directions share the headers below, which
 * docs/internals/trace-format.md specifies byte by byte. */
#include "trace/chunk.h"
#include "base/files.h"
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

enum { CODEC_DEFLATE = 1 };

static const uint8_t file_magic[8] = {0x89, 'F', 'D', 'T', '\r', '\n', 0x1a, '\n'};
static const uint8_t chunk_magic[4] = {'F', 'D', 'C', 'K'};

typedef struct __attribute__((packed)) file_header {
    uint8_t magic[8];
    uint32_t version;
    uint32_t checksum;
} file_header;

typedef struct __attribute__((packed)) chunk_header {
    uint8_t magic[4];
    uint16_t kind;
    uint16_t codec;
    uint32_t sequence;
    uint32_t op_count;
    uint64_t identity;
    uint64_t step;
    uint64_t first_serial;
    uint32_t packed_size;
    uint32_t unpacked_size;
    uint32_t plain_size;
    uint32_t payload_checksum;
    uint32_t checksum;
} chunk_header;

_Static_assert(sizeof(file_header) == FD_FILE_HEADER_BYTES, "the format fixes this size");
_Static_assert(sizeof(chunk_header) == FD_CHUNK_HEADER_BYTES, "the format fixes this size");

static fd_status pack(fd_output *output, const fd_bytes *source, uint32_t *size, fd_error *error) {
    if (!output->deflater) {
        z_stream *fresh = FD_NEW(output->arena, z_stream, 1);
        if (deflateInit(fresh, Z_BEST_SPEED) != Z_OK) {
            return FD_OUT_OF_MEMORY(error);
        }
        output->deflater = fresh;
    }
    z_stream *stream = output->deflater;
    deflateReset(stream);
    const size_t bound = deflateBound(stream, source->count);
    fd_bytes_reserve(output->arena, &output->pending, bound);
    stream->next_in = source->items;
    stream->avail_in = source->count;
    stream->next_out = output->pending.items + output->pending.count;
    stream->avail_out = bound;
    if (deflate(stream, Z_FINISH) != Z_STREAM_END) {
        return FD_FAIL(error, FD_IO, "zlib could not compress a chunk of %s", output->path);
    }
    *size = stream->total_out;
    output->pending.count += *size;
    return FD_OK;
}

fd_status fd_output_add(fd_output *output, fd_chunk chunk, const fd_bytes *packed,
                        const fd_bytes *plain, fd_error *error) {
    const size_t plain_size = plain ? plain->count : 0;
    if (packed->count > FD_CHUNK_LIMIT / 2 || plain_size > FD_CHUNK_LIMIT) {
        return FD_FAIL(error, FD_INVALID, "one op has too many tensors or arguments to record");
    }
    fd_bytes *pending = &output->pending;
    fd_bytes_reserve(output->arena, pending, FD_FILE_HEADER_BYTES + FD_CHUNK_HEADER_BYTES);
    if (!output->exists && !pending->count) {
        file_header first = {.version = FD_FORMAT_VERSION};
        memcpy(first.magic, file_magic, sizeof file_magic);
        first.checksum = fd_checksum(&first, offsetof(file_header, checksum));
        fd_put(pending, &first, sizeof first);
    }
    const size_t start = pending->count;
    pending->count += FD_CHUNK_HEADER_BYTES;
    FD_TRY(pack(output, packed, &chunk.packed_size, error));
    if (plain) {
        fd_bytes_reserve(output->arena, pending, plain_size);
        fd_put(pending, plain->items, plain_size);
    }
    uint8_t *payload = pending->items + start + FD_CHUNK_HEADER_BYTES;
    chunk_header header = {.kind = chunk.kind,
                           .codec = CODEC_DEFLATE,
                           .sequence = output->sequence++,
                           .op_count = chunk.op_count,
                           .identity = output->identity,
                           .step = chunk.step,
                           .first_serial = chunk.first_serial,
                           .packed_size = chunk.packed_size,
                           .unpacked_size = packed->count,
                           .plain_size = plain_size,
                           .payload_checksum =
                               fd_checksum(payload, chunk.packed_size + plain_size)};
    memcpy(header.magic, chunk_magic, sizeof chunk_magic);
    header.checksum = fd_checksum(&header, offsetof(chunk_header, checksum));
    memcpy(pending->items + start, &header, sizeof header);
    return FD_OK;
}

fd_status fd_output_commit(fd_output *output, fd_error *error) {
    const size_t size = output->pending.count;
    output->pending.count = 0;
    FD_TRY(fd_write_file(output->path, output->exists ? O_APPEND : O_CREAT | O_EXCL,
                         output->pending.items, size, error));
    output->exists = true;
    output->size += size;
    return FD_OK;
}

void fd_output_close(fd_output *output) {
    if (output->deflater) {
        deflateEnd(output->deflater);
        output->deflater = NULL;
    }
}

enum { DEFLATE_BEST_RATIO = 1032, ZLIB_HEADER_BYTES = 2, MOST_BYTES_KEPT = 8 << 20 };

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
    if (header.checksum != fd_checksum(&header, offsetof(file_header, checksum))) {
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
        header.checksum != fd_checksum(&header, offsetof(chunk_header, checksum)) ||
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

/* Leaves the bytes in `stored`. */
fd_status fd_input_check(fd_input *input, uint64_t position, const fd_chunk *chunk,
                         fd_error *error) {
    const size_t size = (size_t)chunk->packed_size + chunk->plain_size;
    fd_bytes_reserve(&input->arena, &input->stored, size);
    FD_TRY(read_at(input, position + FD_CHUNK_HEADER_BYTES, input->stored.items, size, error));
    return fd_checksum(input->stored.items, size) == chunk->checksum
               ? FD_OK
               : FD_DAMAGE(error, input->path, position);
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

typedef struct fd_unpacked_part {
    const uint8_t *packed;
    const uint8_t *unpacked;
    uint32_t packed_size;
    uint32_t unpacked_size;
} fd_unpacked_part;

/* NULL if it is damaged. */
static const uint8_t *unpack_once(fd_input *input, const fd_chunk *chunk, uint8_t *stored) {
    fd_unpacked_parts *known = input->known;
    for (size_t i = 0; known && known->is_filled && i < known->parts.count; i++) {
        const fd_unpacked_part *part = &known->parts.items[i];
        if (part->packed_size == chunk->packed_size &&
            part->unpacked_size == chunk->unpacked_size &&
            memcmp(part->packed, stored, chunk->packed_size) == 0) {
            return part->unpacked;
        }
    }
    if (chunk->packed_size < ZLIB_HEADER_BYTES || !unpack(input, chunk, stored)) {
        return NULL;
    }
    if (known && !known->is_filled && known->arena.bytes < MOST_BYTES_KEPT) {
        const fd_unpacked_part part = {
            fd_copy(&known->arena, stored, chunk->packed_size),
            fd_copy(&known->arena, input->unpacked.items, chunk->unpacked_size), chunk->packed_size,
            chunk->unpacked_size};
        FD_PUSH(&known->arena, known->parts, part);
    }
    return input->unpacked.items;
}

fd_status fd_input_payload(fd_input *input, uint64_t position, const fd_chunk *chunk,
                           fd_arena *arena, fd_cursor *unpacked, fd_cursor *plain,
                           fd_error *error) {
    FD_TRY(fd_input_check(input, position, chunk, error));
    uint8_t *stored = input->stored.items;
    *unpacked = (fd_cursor){.at = unpack_once(input, chunk, stored), .left = chunk->unpacked_size};
    if (!unpacked->at) {
        return FD_DAMAGE(error, input->path, position);
    }
    *plain = (fd_cursor){.at = stored + chunk->packed_size, .left = chunk->plain_size};
    plain->at = arena ? fd_copy(arena, plain->at, plain->left) : plain->at;
    return FD_OK;
}
