/* Reads and writes safetensors files: the length of a JSON header, the header, then the tensors'
 * bytes. */
#ifndef FD_TRACE_SAFETENSORS_H
#define FD_TRACE_SAFETENSORS_H

#include "base/map.h"
#include "trace/model.h"

/* Row-major, with no gaps. */
typedef struct fd_named_tensor {
    const char *name;
    fd_tensor tensor;
    size_t bytes;
} fd_named_tensor;

typedef struct fd_safetensors {
    FD_VECTOR(fd_named_tensor) tensors;
    fd_facts metadata;
} fd_safetensors;

/* The format has no complex32 or complex128. They are stored as pairs of reals, along one more
 * dimension, and the metadata has their dtype under this key and their name. */
#define FD_DTYPE_KEY "dtype."

static inline bool fd_is_stored_in_pairs(fd_dtype dtype) {
    return dtype == FD_COMPLEX32 || dtype == FD_COMPLEX128;
}

/* The size of a row-major copy, or SIZE_MAX if that is beyond any memory. */
size_t fd_dense_bytes(const fd_tensor *tensor);
/* Adds such a copy. */
void fd_safetensors_add(fd_arena *arena, fd_safetensors *contents, const char *name,
                        const fd_tensor *tensor);

/* All that precedes the tensors' bytes in the file. */
const char *fd_safetensors_header(fd_arena *arena, const fd_safetensors *contents, size_t *size);
/* The file appears whole or not at all. */
fd_status fd_safetensors_write(fd_arena *arena, const fd_safetensors *contents, const char *path,
                               fd_error *error);

/* The tensors lie in the mapped file. */
typedef struct fd_safetensors_file {
    fd_safetensors contents;
    fd_map by_name;
    void *mapping;
    size_t size;
} fd_safetensors_file;

/* Fills a zeroed `saved`. Close it even after a failure. */
fd_status fd_safetensors_open(fd_arena *arena, const char *path, fd_safetensors_file *saved,
                              fd_error *error);
void fd_safetensors_close(fd_safetensors_file *saved);
/* NULL if there is none of that name. */
const fd_tensor *fd_safetensors_find(const fd_safetensors_file *saved, const char *name);

#endif
