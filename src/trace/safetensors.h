/* Writes safetensors files: the length of a JSON header, the header, then the tensors' bytes. */
#ifndef FD_TRACE_SAFETENSORS_H
#define FD_TRACE_SAFETENSORS_H

#include "trace/model.h"

/* Row-major, with no gaps. */
typedef struct fd_named_tensor {
    const char *name;
    fd_tensor tensor;
    size_t bytes;
} fd_named_tensor;

typedef struct fd_bundle {
    FD_VECTOR(fd_named_tensor) tensors;
    fd_facts metadata;
} fd_bundle;

/* The format has no complex32 or complex128. They are stored as pairs of reals, along one more
 * dimension, and the metadata has their dtype under this key and their name. */
#define FD_DTYPE_KEY "dtype."

/* "F32"; for those two, the name of their halves. */
const char *fd_safetensors_dtype(fd_dtype dtype);
static inline bool fd_is_stored_in_pairs(fd_dtype dtype) {
    return dtype == FD_COMPLEX32 || dtype == FD_COMPLEX128;
}

/* The size of a row-major copy, or SIZE_MAX if that is beyond any memory. */
size_t fd_dense_bytes(const fd_tensor *tensor);
/* Adds such a copy. */
void fd_bundle_add(fd_arena *arena, fd_bundle *bundle, const char *name, const fd_tensor *tensor);

/* All that precedes the tensors' bytes in the file. */
const char *fd_bundle_header(fd_arena *arena, const fd_bundle *bundle, size_t *size);
/* The file appears whole or not at all. */
fd_status fd_bundle_write(fd_arena *arena, const fd_bundle *bundle, const char *path,
                          fd_error *error);

#endif
