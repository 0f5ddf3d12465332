#include "base/input_stream.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "base/assert.h"
#include "base/text.h"

/* Two bytes of UTF-16 become at most three of UTF-8. */
enum { CHUNK = 32 << 10, CHUNK_ROOM = 2 * CHUNK };

static fd_status too_long(const fd_input_stream *input, fd_error *error) {
    return FD_FAIL(error, FD_INVALID, "%s is over the limit of %d GB; export fewer steps or ranks",
                   input->name, (int)(FD_LONGEST_INPUT >> 30));
}

static fd_status read_chunk(fd_input_stream *input, unsigned char chunk[CHUNK], size_t *size,
                            fd_error *error) {
    const int count = gzread(input->file, chunk, CHUNK);
    const int reason = errno;
    int code = Z_OK;
    gzerror(input->file, &code);
    if (code == Z_ERRNO) {
        return FD_FAIL(error, FD_IO, "cannot read %s: %s", input->name, strerror(reason));
    }
    if (code == Z_MEM_ERROR) {
        return FD_OUT_OF_MEMORY(error);
    }
    if (code != Z_OK || count < 0) {
        return FD_FAIL(error, FD_DAMAGED,
                       "%s: the gzip data %s near byte %lld; copy the file again", input->name,
                       code == Z_BUF_ERROR ? "is cut short" : "is damaged",
                       (long long)gzoffset(input->file));
    }
    *size = (size_t)count;
    input->has_ended = count < CHUNK;
    return FD_OK;
}

/* Returns the size of what it wrote. A lone surrogate becomes U+FFFD. */
static size_t convert_utf16(fd_input_stream *input, const unsigned char *bytes, size_t size,
                            char *out) {
    char joined[sizeof input->unconverted + CHUNK];
    memcpy(joined, input->unconverted, input->unconverted_size);
    memcpy(joined + input->unconverted_size, bytes, size);
    char *rest = joined;
    size_t left = input->unconverted_size + size;
    size_t room = CHUNK_ROOM;
    while (iconv(input->converter, &rest, &left, &out, &room) == (size_t)-1 && errno == EILSEQ) {
        out = mempcpy(out, "\xef\xbf\xbd", 3);
        room -= 3;
        rest += 2;
        left -= 2;
    }
    FD_ASSERT(left <= sizeof input->unconverted);
    memcpy(input->unconverted, rest, left);
    input->unconverted_size = left;
    return CHUNK_ROOM - room;
}

static void append(fd_input_stream *input, const unsigned char *bytes, size_t size) {
    const size_t kept = fd_input_stream_size(input);
    if (kept > 0 && input->at != input->buffer.items) {
        memmove(input->buffer.items, input->at, kept);
    }
    FD_RESERVE(input->arena, input->buffer, kept + CHUNK_ROOM);
    char *out = input->buffer.items + kept;
    if (input->is_utf16) {
        size = convert_utf16(input, bytes, size, out);
    } else {
        memcpy(out, bytes, size);
    }
    input->at = input->buffer.items;
    input->end = out + size;
    input->end_offset += size;
}

static bool has_mark(const unsigned char *bytes, size_t size, const char *mark) {
    return size >= strlen(mark) && memcmp(bytes, mark, strlen(mark)) == 0;
}

static fd_status open_file(fd_input_stream *input, const char *path, fd_error *error) {
    const int descriptor = fd_equal(path, "-") ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                                               : open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) {
        const int reason = errno;
        return FD_FAIL(error, reason == ENOENT ? FD_MISSING : FD_IO,
                       "cannot open %s: %s; check the path", input->name, strerror(reason));
    }
    input->file = gzdopen(descriptor, "rb");
    if (!input->file) {
        close(descriptor);
        return FD_OUT_OF_MEMORY(error);
    }
    struct stat facts = {0};
    fstat(descriptor, &facts);
    if (S_ISDIR(facts.st_mode)) {
        return FD_FAIL(error, FD_INVALID, "%s is a folder; name a file", input->name);
    }
    return (uint64_t)facts.st_size > FD_LONGEST_INPUT ? too_long(input, error) : FD_OK;
}

fd_status fd_input_stream_open(fd_input_stream *input, fd_arena *arena, const char *path,
                               fd_error *error) {
    *input = fd_input_stream_of_text(fd_equal(path, "-") ? "standard input" : path, "", 0);
    input->arena = arena;
    FD_TRY(open_file(input, path, error));
    unsigned char chunk[CHUNK];
    size_t size = 0;
    FD_TRY(read_chunk(input, chunk, &size, error));
    /* iconv reads the mark of UTF-16 itself. */
    if (has_mark(chunk, size, "\xff\xfe") || has_mark(chunk, size, "\xfe\xff")) {
        input->converter = iconv_open("UTF-8", "UTF-16");
        input->is_utf16 = (intptr_t)input->converter != -1;
        if (!input->is_utf16) {
            return FD_FAIL(error, FD_IO, "cannot convert %s from UTF-16: %s; save it as UTF-8",
                           input->name, strerror(errno));
        }
    }
    const size_t mark = has_mark(chunk, size, "\xef\xbb\xbf") ? 3 : 0;
    append(input, chunk + mark, size - mark);
    return FD_OK;
}

void fd_input_stream_close(fd_input_stream *input) {
    if (input->file) {
        gzclose(input->file);
        input->file = NULL;
    }
    if (input->is_utf16) {
        iconv_close(input->converter);
        input->is_utf16 = false;
    }
}

fd_input_stream fd_input_stream_of_text(const char *name, const char *text, size_t size) {
    return (fd_input_stream){.name = name,
                             .at = text,
                             .end = text + size,
                             .end_offset = size,
                             .line = 1,
                             .has_ended = true};
}

fd_status fd_input_stream_fill(fd_input_stream *input, size_t wanted, fd_error *error) {
    while (fd_input_stream_size(input) < wanted && !input->has_ended) {
        unsigned char chunk[CHUNK];
        size_t size = 0;
        FD_TRY(read_chunk(input, chunk, &size, error));
        append(input, chunk, size);
        if (input->end_offset > FD_LONGEST_INPUT) {
            return too_long(input, error);
        }
    }
    return FD_OK;
}

void fd_input_stream_advance(fd_input_stream *input, size_t bytes) {
    FD_ASSERT(bytes <= fd_input_stream_size(input));
    const char *stop = input->at + bytes;
    for (const char *next = input->at; (next = memchr(next, '\n', (size_t)(stop - next)));) {
        next++;
        input->line++;
        input->line_offset = input->end_offset - (uint64_t)(input->end - next);
    }
    input->at = stop;
}
