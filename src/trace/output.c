#include "trace/output.h"

#include <fcntl.h>

#include "base/files.h"
#include "trace/framing.h"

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
        file_header first = {.version = output->has_segments ? FD_FORMAT_VERSION : FD_FIRST_FORMAT};
        memcpy(first.magic, file_magic, sizeof file_magic);
        first.checksum = checksum(&first, offsetof(file_header, checksum));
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
                           .payload_checksum = checksum(payload, chunk.packed_size + plain_size)};
    memcpy(header.magic, chunk_magic, sizeof chunk_magic);
    header.checksum = checksum(&header, offsetof(chunk_header, checksum));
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
