/* Puts tensors into the kernel's terms, and its results into ours. None of it needs a GPU. */
#ifndef FD_GPU_LIST_H
#define FD_GPU_LIST_H

#include "base/arena.h"
#include "firstdiff/fingerprint.h"
#include "gpu/job.h"

enum {
    FD_GPU_SLOTS = 1 << 15, /* results that one GPU may have under way */
    FD_GPU_SLOT_WORDS = 20, /* of a long list, for each slot: a tensor with three axes */
    FD_GPU_LONGEST_LIST = FD_GPU_SLOTS / 2
};

/* The tensors of one launch. All zeros is an empty list. */
typedef struct fd_gpu_list {
    FD_VECTOR(uint64_t) starts;
    FD_VECTOR(uint64_t) jobs;
    uint32_t blocks;
} fd_gpu_list;

/* `most_blocks` is how many thread blocks fill the GPU. Call it under fd_catch_oom. */
fd_status fd_gpu_list_add(fd_arena *arena, fd_gpu_list *list, const fd_tensor *tensor,
                          fd_detail detail, uint32_t most_blocks, fd_error *error);
/* Writes it as fd_gpu_launch_args describes. */
void fd_gpu_list_write(const fd_gpu_list *list, uint64_t *words);

static inline size_t fd_gpu_list_words(const fd_gpu_list *list) {
    return list->starts.count + 1 + list->jobs.count;
}

/* One for each result, or more if the list needs their words. */
static inline size_t fd_gpu_list_slots(const fd_gpu_list *list) {
    const size_t by_words = (fd_gpu_list_words(list) - 1) / FD_GPU_SLOT_WORDS + 1;
    return by_words > list->starts.count ? by_words : list->starts.count;
}

static inline bool fd_gpu_list_is_full(const fd_gpu_list *list) {
    return fd_gpu_list_slots(list) >= FD_GPU_LONGEST_LIST;
}

static inline void fd_gpu_list_clear(fd_gpu_list *list) {
    list->starts.count = list->jobs.count = list->blocks = 0;
}

/* Fills zeroed constants. */
void fd_gpu_fill_constants(fd_gpu_constants *constants);
void fd_gpu_read_result(const fd_gpu_result *result, fd_fingerprint *out);

#endif
