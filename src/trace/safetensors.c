#include "trace/safetensors.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/files.h"
#include "base/json_writer.h"
#include "base/text.h"

/* The widest elements come first in the file, so that all are aligned without padding. */
enum { WIDEST_ELEMENT = 16 };

const char *fd_safetensors_dtype(fd_dtype dtype) {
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

void fd_bundle_add(fd_arena *arena, fd_bundle *bundle, const char *name, const fd_tensor *tensor) {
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
    FD_PUSH(arena, bundle->tensors, (fd_named_tensor){name, copy, bytes});
    if (fd_is_stored_in_pairs(tensor->dtype)) {
        FD_PUSH(arena, bundle->metadata,
                (fd_fact){.key = fd_format(arena, FD_DTYPE_KEY "%s", name),
                          .value = fd_dtype_name(tensor->dtype)});
    }
}

static void describe_tensor(fd_json *json, const fd_named_tensor *named, uint64_t start) {
    fd_json_object(json, named->name, FD_JSON_ONE_LINE);
    fd_json_string(json, "dtype", fd_safetensors_dtype(named->tensor.dtype));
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

static void describe_bundle(FILE *out, const fd_bundle *bundle) {
    uint64_t starts[WIDEST_ELEMENT + 1] = {0}; /* of the next tensor of each width */
    for (size_t i = 0; i < bundle->tensors.count; i++) {
        const fd_named_tensor *named = &bundle->tensors.items[i];
        for (size_t width = 1; width < fd_dtype_size(named->tensor.dtype); width *= 2) {
            starts[width] += named->bytes;
        }
    }
    fd_json json = {.out = out};
    fd_json_object(&json, NULL, FD_JSON_ONE_LINE);
    fd_json_object(&json, "__metadata__", FD_JSON_ONE_LINE);
    for (size_t i = 0; i < bundle->metadata.count; i++) {
        fd_json_string(&json, bundle->metadata.items[i].key, bundle->metadata.items[i].value);
    }
    fd_json_close(&json);
    for (size_t i = 0; i < bundle->tensors.count; i++) {
        const fd_named_tensor *named = &bundle->tensors.items[i];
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

/* Under a guard of its own, since a failed allocation must not jump out of stdio. */
static ssize_t append_to_text(void *text, const char *bytes, size_t size) {
    return fd_catch_oom(append_piece, &(piece){text, bytes, size}, NULL) == FD_OK ? (ssize_t)size
                                                                                  : 0;
}

const char *fd_bundle_header(fd_arena *arena, const fd_bundle *bundle, size_t *size) {
    uint64_t length = 0;
    fd_text text = {.arena = arena};
    fd_append_bytes(&text, (const char *)&length, sizeof length);
    FILE *out = fopencookie(&text, "w", (cookie_io_functions_t){.write = append_to_text});
    if (!out) {
        fd_throw_oom();
    }
    describe_bundle(out, bundle);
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

static fd_status write_draft(const fd_bundle *bundle, const char *header, size_t size,
                             const char *draft, fd_error *error) {
    FD_TRY(fd_write_file(draft, O_CREAT | O_EXCL, header, size, error));
    for (size_t width = WIDEST_ELEMENT; width > 0; width /= 2) {
        for (size_t i = 0; i < bundle->tensors.count; i++) {
            const fd_named_tensor *named = &bundle->tensors.items[i];
            if (fd_dtype_size(named->tensor.dtype) == width) {
                FD_TRY(fd_write_file(draft, O_APPEND, named->tensor.data, named->bytes, error));
            }
        }
    }
    return FD_OK;
}

fd_status fd_bundle_write(fd_arena *arena, const fd_bundle *bundle, const char *path,
                          fd_error *error) {
    size_t size = 0;
    const char *header = fd_bundle_header(arena, bundle, &size);
    const char *draft = fd_format(arena, "%s.%016" PRIx64, path, fd_unique_number());
    fd_status status = write_draft(bundle, header, size, draft, error);
    if (status == FD_OK && rename(draft, path) != 0) {
        status = FD_FAIL(error, FD_IO, "cannot write %s: %s; use a folder that you may write to",
                         path, strerror(errno));
    }
    if (status != FD_OK) {
        unlink(draft);
    }
    return status;
}
