#include "trace/safetensors.h"
#include "base/files.h"
#include "base/hash.h"
#include "base/json_reader.h"
#include "base/json_writer.h"
#include "base/text.h"
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* The widest elements come first in the file, so that all are aligned without padding. */
enum { WIDEST_ELEMENT = 16 };

/* "F32"; for those two, the name of their halves. */
static const char *safetensors_dtype(fd_dtype dtype) {
    static const char *const names[FD_DTYPE_COUNT] = {
        [FD_DTYPE_UNKNOWN] = "",
        [FD_FLOAT32] = "F32",
        [FD_FLOAT64] = "F64",
        [FD_FLOAT16] = "F16",
        [FD_BFLOAT16] = "BF16",
        [FD_FLOAT8_E4M3FN] = "F8_E4M3",
        [FD_FLOAT8_E4M3FNUZ] = "F8_E4M3FNUZ",
        [FD_FLOAT8_E5M2] = "F8_E5M2",
        [FD_FLOAT8_E5M2FNUZ] = "F8_E5M2FNUZ",
        [FD_FLOAT8_E8M0FNU] = "F8_E8M0",
        [FD_BOOL] = "BOOL",
        [FD_INT8] = "I8",
        [FD_INT16] = "I16",
        [FD_INT32] = "I32",
        [FD_INT64] = "I64",
        [FD_UINT8] = "U8",
        [FD_UINT16] = "U16",
        [FD_UINT32] = "U32",
        [FD_UINT64] = "U64",
        [FD_COMPLEX32] = "F16",
        [FD_COMPLEX64] = "C64",
        [FD_COMPLEX128] = "F64",
    };
    return names[dtype];
}

size_t fd_dense_bytes(const fd_tensor *tensor) {
    size_t bytes = fd_dtype_size(tensor->dtype);
    bool overflows = false;
    for (int dim = 0; dim < tensor->ndim; dim++) {
        if (!tensor->shape[dim]) {
            return 0;
        }
        overflows |= __builtin_mul_overflow(bytes, tensor->shape[dim], &bytes);
    }
    return overflows || bytes > PTRDIFF_MAX ? SIZE_MAX : bytes;
}

static void gather(const fd_tensor *tensor, char *out, size_t bytes) {
    const int64_t width = (int64_t)fd_dtype_size(tensor->dtype);
    int outer = tensor->ndim;
    int64_t run = 1;
    while (outer > 0 && (!tensor->strides || tensor->strides[outer - 1] == run ||
                         tensor->shape[outer - 1] == 1)) {
        run *= tensor->shape[--outer];
    }
    int64_t index[FD_MAX_DIMS] = {0};
    int64_t offset = 0;
    for (size_t done = 0; done < bytes; done += (size_t)(run * width)) {
        memcpy(out + done, (const char *)tensor->data + offset * width, (size_t)(run * width));
        for (int dim = outer; dim-- > 0;) {
            offset += tensor->strides[dim];
            if (++index[dim] < tensor->shape[dim]) {
                break;
            }
            offset -= tensor->strides[dim] * index[dim];
            index[dim] = 0;
        }
    }
}

void fd_safetensors_add(fd_arena *arena, fd_safetensors *contents, const char *name,
                        const fd_tensor *tensor) {
    const size_t bytes = fd_dense_bytes(tensor);
    char *data = FD_NEW(arena, char, bytes);
    if (bytes) {
        gather(tensor, data, bytes);
    }
    const fd_tensor copy = {
        .data = data,
        .dtype = tensor->dtype,
        .ndim = tensor->ndim,
        .shape = fd_copy(arena, tensor->shape, (size_t)tensor->ndim * sizeof(int64_t))};
    FD_PUSH(arena, contents->tensors, (fd_named_tensor){name, copy, bytes});
    if (fd_is_stored_in_pairs(tensor->dtype)) {
        FD_PUSH(arena, contents->metadata,
                (fd_fact){.key = fd_format(arena, FD_DTYPE_KEY "%s", name),
                          .value = fd_dtype_name(tensor->dtype)});
    }
}

static void describe_tensor(fd_json *json, const fd_named_tensor *named, uint64_t start) {
    fd_json_object(json, named->name, FD_JSON_ONE_LINE);
    fd_json_string(json, "dtype", safetensors_dtype(named->tensor.dtype));
    fd_json_array(json, "shape", FD_JSON_ONE_LINE);
    for (int dim = 0; dim < named->tensor.ndim; dim++) {
        fd_json_integer(json, NULL, named->tensor.shape[dim]);
    }
    if (fd_is_stored_in_pairs(named->tensor.dtype)) {
        fd_json_integer(json, NULL, 2);
    }
    fd_json_close(json);
    fd_json_array(json, "data_offsets", FD_JSON_ONE_LINE);
    fd_json_count(json, NULL, start);
    fd_json_count(json, NULL, start + named->bytes);
    fd_json_close(json);
    fd_json_close(json);
}

static void describe_contents(FILE *out, const fd_safetensors *contents) {
    uint64_t starts[WIDEST_ELEMENT + 1] = {0}; /* of the next tensor of each width */
    for (size_t i = 0; i < contents->tensors.count; i++) {
        const fd_named_tensor *named = &contents->tensors.items[i];
        for (size_t width = 1; width < fd_dtype_size(named->tensor.dtype); width *= 2) {
            starts[width] += named->bytes;
        }
    }
    fd_json json = {.out = out};
    fd_json_object(&json, NULL, FD_JSON_ONE_LINE);
    fd_json_object(&json, "__metadata__", FD_JSON_ONE_LINE);
    for (size_t i = 0; i < contents->metadata.count; i++) {
        fd_json_string(&json, contents->metadata.items[i].key, contents->metadata.items[i].value);
    }
    fd_json_close(&json);
    for (size_t i = 0; i < contents->tensors.count; i++) {
        const fd_named_tensor *named = &contents->tensors.items[i];
        uint64_t *start = &starts[fd_dtype_size(named->tensor.dtype)];
        describe_tensor(&json, named, *start);
        *start += named->bytes;
    }
    fd_json_close(&json);
}

typedef struct piece {
    fd_text *text;
    const char *bytes;
    size_t size;
} piece;

static fd_status append_piece(void *context, fd_error *error) {
    (void)error;
    const piece *added = context;
    fd_append_bytes(added->text, added->bytes, added->size);
    return FD_OK;
}

/* Under an fd_catch_oom of its own, since a failed allocation must not jump out of stdio. */
static ssize_t append_to_text(void *text, const char *bytes, size_t size) {
    return fd_catch_oom(append_piece, &(piece){text, bytes, size}, NULL) == FD_OK ? (ssize_t)size
                                                                                  : 0;
}

const char *fd_safetensors_header(fd_arena *arena, const fd_safetensors *contents, size_t *size) {
    uint64_t length = 0;
    fd_text text = {.arena = arena};
    fd_append_bytes(&text, (const char *)&length, sizeof length);
    FILE *out = fopencookie(&text, "w", (cookie_io_functions_t){.write = append_to_text});
    if (!out) {
        fd_throw_oom();
    }
    describe_contents(out, contents);
    const bool has_failed = ferror(out);
    if (fclose(out) != 0 || has_failed) {
        fd_throw_oom();
    }
    while (text.chars.count % WIDEST_ELEMENT) {
        fd_append_bytes(&text, " ", 1);
    }
    *size = text.chars.count;
    length = *size - sizeof length;
    memcpy(text.chars.items, &length, sizeof length);
    return text.chars.items;
}

static fd_status write_draft(const fd_safetensors *contents, const char *header, size_t size,
                             const char *draft, fd_error *error) {
    FD_TRY(fd_write_file(draft, O_CREAT | O_EXCL, header, size, error));
    for (size_t width = WIDEST_ELEMENT; width > 0; width /= 2) {
        for (size_t i = 0; i < contents->tensors.count; i++) {
            const fd_named_tensor *named = &contents->tensors.items[i];
            if (fd_dtype_size(named->tensor.dtype) == width) {
                FD_TRY(fd_write_file(draft, O_APPEND, named->tensor.data, named->bytes, error));
            }
        }
    }
    return FD_OK;
}

fd_status fd_safetensors_write(fd_arena *arena, const fd_safetensors *contents, const char *path,
                               fd_error *error) {
    size_t size = 0;
    const char *header = fd_safetensors_header(arena, contents, &size);
    const char *draft = fd_format(arena, "%s.%016" PRIx64, path, fd_unique_number());
    fd_status status = write_draft(contents, header, size, draft, error);
    if (status == FD_OK && rename(draft, path) != 0) {
        status = FD_FAIL(error, FD_IO, "cannot write %s: %s; use a folder that you may write to",
                         path, strerror(errno));
    }
    if (status != FD_OK) {
        unlink(draft);
    }
    return status;
}

static fd_status map_file(const char *path, fd_safetensors_file *saved, fd_error *error) {
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat status;
    void *mapping = descriptor >= 0 && fstat(descriptor, &status) == 0
                        ? mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0)
                        : MAP_FAILED;
    const int cause = errno;
    if (descriptor >= 0) {
        close(descriptor);
    }
    if (mapping == MAP_FAILED) {
        return FD_FAIL(error, FD_IO, "cannot read %s: %s; confirm again, into a new folder", path,
                       strerror(cause));
    }
    saved->mapping = mapping;
    saved->size = (size_t)status.st_size;
    return FD_OK;
}

static fd_dtype dtype_named(const char *stored, const char *true_name) {
    for (fd_dtype dtype = FD_FLOAT32; dtype < FD_DTYPE_COUNT; dtype++) {
        if (fd_equal(stored, safetensors_dtype(dtype)) &&
            fd_equal(true_name, fd_is_stored_in_pairs(dtype) ? fd_dtype_name(dtype) : "")) {
            return dtype;
        }
    }
    return FD_DTYPE_UNKNOWN;
}

/* Returns how many there are, or -1 unless `list` is an array of at most `most` sizes. */
static int read_sizes(const fd_json_node *list, int64_t *sizes, int most) {
    if (!list || list->type != FD_JSON_ARRAY) {
        return -1;
    }
    int count = 0;
    FD_JSON_EACH(size, list) {
        if (count == most || size->type != FD_JSON_NUMBER || !size->is_integer ||
            size->integer < 0) {
            return -1;
        }
        sizes[count++] = size->integer;
    }
    return count;
}

static bool add_tensor(fd_arena *arena, fd_safetensors_file *saved, const fd_json_node *entry,
                       const fd_json_node *metadata, size_t body) {
    const char *true_name =
        fd_json_text_at(metadata, fd_format(arena, FD_DTYPE_KEY "%s", entry->key), "");
    int64_t shape[FD_MAX_DIMS + 1];
    int64_t span[2];
    fd_tensor tensor = {.dtype = dtype_named(fd_json_text_at(entry, "dtype", ""), true_name),
                        .ndim = read_sizes(fd_json_member(entry, "shape"), shape, FD_COUNT(shape)),
                        .shape = shape};
    if (fd_is_stored_in_pairs(tensor.dtype)) {
        tensor.ndim = tensor.ndim > 0 && shape[tensor.ndim - 1] == 2 ? tensor.ndim - 1 : -1;
    }
    if (!tensor.dtype || tensor.ndim < 0 || tensor.ndim > FD_MAX_DIMS ||
        read_sizes(fd_json_member(entry, "data_offsets"), span, 2) != 2 || span[0] > span[1] ||
        (size_t)span[1] > saved->size - body ||
        (size_t)(span[1] - span[0]) != fd_dense_bytes(&tensor)) {
        return false;
    }
    tensor.data = (const char *)saved->mapping + body + span[0];
    tensor.shape = fd_copy(arena, shape, (size_t)tensor.ndim * sizeof *shape);
    FD_PUSH(arena, saved->contents.tensors,
            (fd_named_tensor){entry->key, tensor, (size_t)(span[1] - span[0])});
    fd_map_put(arena, &saved->by_name, fd_hash_string(entry->key), saved->contents.tensors.count);
    return true;
}

fd_status fd_safetensors_open(fd_arena *arena, const char *path, fd_safetensors_file *saved,
                              fd_error *error) {
    FD_TRY(map_file(path, saved, error));
    uint64_t length = UINT64_MAX;
    if (saved->size >= sizeof length) {
        memcpy(&length, saved->mapping, sizeof length);
    }
    if (saved->size < sizeof length || length > saved->size - sizeof length) {
        return FD_FAIL(error, FD_DAMAGED, "%s is cut short; confirm again, into a new folder",
                       path);
    }
    fd_input_stream input =
        fd_input_stream_of_text(path, (const char *)saved->mapping + sizeof length, length);
    fd_json_reader reader = {.input = &input, .scratch.arena = arena};
    const fd_json_node *header = NULL;
    FD_TRY(fd_json_read(&reader, arena, &header, error));
    FD_TRY(fd_json_end(&reader, error));
    const fd_json_node *metadata = fd_json_member(header, "__metadata__");
    FD_JSON_EACH(entry, header) {
        if (entry != metadata &&
            !add_tensor(arena, saved, entry, metadata, sizeof length + length)) {
            return fd_json_reject(
                path, entry, error,
                "this is no tensor of the file; confirm again, into a new folder");
        }
    }
    return FD_OK;
}

void fd_safetensors_close(fd_safetensors_file *saved) {
    if (saved->mapping) {
        munmap(saved->mapping, saved->size);
    }
    *saved = (fd_safetensors_file){0};
}

const fd_tensor *fd_safetensors_find(const fd_safetensors_file *saved, const char *name) {
    const uint64_t number = fd_map_get(&saved->by_name, fd_hash_string(name));
    return number ? &saved->contents.tensors.items[number - 1].tensor : NULL;
}
