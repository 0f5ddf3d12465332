#include "confirm/saved.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/json_reader.h"

static fd_status map_file(const char *path, fd_saved *saved, fd_error *error) {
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
        if (fd_equal(stored, fd_safetensors_dtype(dtype)) &&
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

static bool add_tensor(fd_arena *arena, fd_saved *saved, const fd_json_node *entry,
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
    FD_PUSH(arena, saved->bundle.tensors,
            (fd_named_tensor){entry->key, tensor, (size_t)(span[1] - span[0])});
    fd_map_put(arena, &saved->by_name, fd_hash_string(entry->key), saved->bundle.tensors.count);
    return true;
}

fd_status fd_saved_open(fd_arena *arena, const char *path, fd_saved *saved, fd_error *error) {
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

void fd_saved_close(fd_saved *saved) {
    if (saved->mapping) {
        munmap(saved->mapping, saved->size);
    }
    *saved = (fd_saved){0};
}

const fd_tensor *fd_saved_tensor(const fd_saved *saved, const char *name) {
    const uint64_t number = fd_map_get(&saved->by_name, fd_hash_string(name));
    return number ? &saved->bundle.tensors.items[number - 1].tensor : NULL;
}
