/* Reads the safetensors files that a rerun has saved. */
#ifndef FD_CONFIRM_SAVED_H
#define FD_CONFIRM_SAVED_H

#include "base/map.h"
#include "trace/safetensors.h"

/* The tensors lie in the mapped file. */
typedef struct fd_saved {
    fd_bundle bundle;
    fd_map by_name;
    void *mapping;
    size_t size;
} fd_saved;

/* Fills a zeroed `saved`. Close it even after a failure. */
fd_status fd_saved_open(fd_arena *arena, const char *path, fd_saved *saved, fd_error *error);
void fd_saved_close(fd_saved *saved);
/* NULL if there is none of that name. */
const fd_tensor *fd_saved_tensor(const fd_saved *saved, const char *name);

#endif
