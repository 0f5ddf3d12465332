#include "gpu/list.h"

#include <stdlib.h>
#include <string.h>

#include "fingerprint/kernel.h"
#include "fingerprint/keys.h"
#include "fingerprint/layout.h"

_Static_assert((int)FD_GPU_GROUP == FD_GROUP && FD_GPU_GROUP * FD_GPU_GROUPS == FD_BLOCK &&
                   FD_GPU_MOST_AXES == FD_MAX_DIMS + 1 && (int)FD_GPU_HAS_NAN == FD_HAS_NAN &&
                   (int)FD_GPU_HAS_INF == FD_HAS_INF && (int)FD_UINT8 < FD_GPU_BYTE_DTYPES,
               "the kernel has its own copies of these");

_Static_assert(offsetof(fd_gpu_result, launch) + sizeof(uint64_t) == sizeof(fd_gpu_result),
               "the kernel writes the last word last");

/* With less to read, a thread block spends most of its time on gathering its sums. */
enum { FEWEST_RUNS_IN_BLOCK = 2 * FD_GPU_THREADS, VECTOR_BYTES = 16 };

static uint8_t format_of(fd_dtype dtype) {
    if (fd_dtype_is_float(dtype)) {
        return dtype == FD_BFLOAT16 ? FD_GPU_BFLOAT : FD_GPU_FLOAT;
    }
    const bool is_signed = dtype == FD_INT16 || dtype == FD_INT32 || dtype == FD_INT64;
    return is_signed ? FD_GPU_SIGNED : FD_GPU_UNSIGNED;
}

/* A stride of 0 counts as the largest, which spreads an expanded tensor over the threads. */
static uint64_t distance_of(uint64_t stride) { return (uint64_t)llabs((int64_t)stride) - 1; }

/* Keeps the axes in order of their strides, so that neighbouring threads read neighbouring bytes.
 * Returns its place. */
static uint8_t insert_axis(fd_gpu_job *job, uint64_t length, uint64_t stride,
                           uint64_t index_stride) {
    uint8_t place = job->axis_count++;
    for (; place && distance_of(job->axes[place - 1].stride) > distance_of(stride); place--) {
        job->axes[place] = job->axes[place - 1];
    }
    job->axes[place] = (fd_gpu_axis){length, UINT64_MAX / length + 1, stride, index_stride};
    job->runs *= length;
    return place;
}

static void describe_runs(const fd_element_order *layout, fd_gpu_job *job) {
    const fd_axis *row = &layout->axes[0];
    bool rows_start_alike = true;
    job->runs = 1;
    for (int i = 1; i < layout->axis_count; i++) {
        const fd_axis *axis = &layout->axes[i];
        rows_start_alike &= axis->index_stride % FD_GPU_GROUP == 0;
        insert_axis(job, axis->length, (uint64_t)axis->stride, axis->index_stride);
    }
    const uint64_t latest_start = rows_start_alike ? job->index % FD_GPU_GROUP : FD_GPU_GROUP - 1;
    const uint64_t runs_in_row = (latest_start + row->length - 1) / FD_GPU_GROUP + 1;
    job->row_length = row->length;
    job->step = (uint64_t)row->stride;
    job->row_axis = runs_in_row > 1
                        ? insert_axis(job, runs_in_row, job->step * FD_GPU_GROUP, FD_GPU_GROUP)
                        : job->axis_count;
    const bool is_dense = layout->axis_count == 1 && job->step == job->size && !latest_start &&
                          job->data % VECTOR_BYTES == 0;
    job->dense_runs = is_dense ? row->length / FD_GPU_GROUP : 0;
}

static fd_status describe(const fd_tensor *tensor, fd_detail detail, fd_gpu_job *job,
                          fd_error *error) {
    fd_element_order layout;
    FD_TRY(fd_element_order_of(tensor, &layout, error));
    memset(job, 0, offsetof(fd_gpu_job, axes));
    job->data = (uintptr_t)layout.data;
    job->index = layout.index;
    job->dtype = layout.dtype;
    job->size = (uint8_t)layout.size;
    job->format = format_of(layout.dtype);
    job->form.has_statistics = detail == FD_FULL;
    job->form.has_bytes = layout.is_whole && layout.bytes <= FD_EXACT_BYTES;
    job->form.byte_count = job->form.has_bytes ? (uint8_t)layout.bytes : 0;
    if (!layout.bytes) {
        return FD_OK;
    }
    /* Such a load would be a fault, which ends the job's use of the GPU. */
    if (job->data % layout.size) {
        return FD_FAIL(error, FD_INVALID,
                       "a tensor on a GPU must start at a multiple of its element's size; copy it");
    }
    describe_runs(&layout, job);
    return FD_OK;
}

fd_status fd_gpu_list_add(fd_arena *arena, fd_gpu_list *list, const fd_tensor *tensor,
                          fd_detail detail, uint32_t most_blocks, fd_error *error) {
    fd_gpu_job job;
    FD_TRY(describe(tensor, detail, &job, error));
    const size_t bytes = offsetof(fd_gpu_job, axes) + job.axis_count * sizeof(fd_gpu_axis);
    FD_RESERVE(arena, list->jobs, list->jobs.count + bytes / sizeof(uint64_t));
    FD_PUSH(arena, list->starts, (uint64_t)list->blocks << 32 | list->jobs.count);
    memcpy(list->jobs.items + list->jobs.count, &job, bytes);
    list->jobs.count += bytes / sizeof(uint64_t);
    const uint64_t blocks = job.runs ? (job.runs - 1) / FEWEST_RUNS_IN_BLOCK + 1 : 1;
    list->blocks += blocks < most_blocks ? (uint32_t)blocks : most_blocks;
    return FD_OK;
}

void fd_gpu_list_write(const fd_gpu_list *list, uint64_t *words) {
    const size_t count = list->starts.count;
    memcpy(words, list->starts.items, count * sizeof *words);
    words[count] = (uint64_t)list->blocks << 32 | list->jobs.count;
    memcpy(words + count + 1, list->jobs.items, list->jobs.count * sizeof *words);
}

void fd_gpu_fill_constants(fd_gpu_constants *constants) {
    for (uint32_t n = 0; n < FD_KEYS; n++) {
        const uint64_t bits = fd_random(n);
        constants->wide_keys[n / 4 % 8][n / (2 * FD_GROUP)][n % 4] = (uint32_t)bits | 1;
        if (n < FD_BLOCK) {
            constants->keys[n / 4 % 4][n / FD_GROUP][n % 4] = (uint32_t)bits | 1;
            constants->groups[n / FD_GROUP] |= (uint32_t)(bits >> 63) << n % FD_GROUP;
        }
        if (n < FD_GPU_GROUPS) {
            constants->groups[n] |= fd_lane_shuffle(bits) << FD_GROUP;
        }
    }
    for (int dtype = 0; dtype < FD_GPU_BYTE_DTYPES; dtype++) {
        for (int code = 0; code <= UINT8_MAX && fd_dtype_size(dtype) == 1; code++) {
            constants->byte_values[dtype][code] = (float)fd_dtype_value(dtype, &(uint8_t){code});
        }
    }
}

void fd_gpu_read_result(const fd_gpu_result *result, fd_fingerprint *out) {
    memset(out, 0, sizeof *out);
    out->digest = result->sums.digest;
    if (result->form.has_statistics) {
        fd_sums sums = {.squares = result->sums.reals[FD_GPU_GROUP],
                        .flags = (uint8_t)result->sums.flags};
        memcpy(sums.sketch, result->sums.reals, sizeof sums.sketch);
        memcpy(&sums.max_abs, &result->sums.largest, sizeof sums.max_abs);
        fd_store_statistics(&sums, out);
    }
    if (result->form.has_bytes) {
        out->flags |= FD_HAS_BYTES;
        out->byte_count = result->form.byte_count;
        memcpy(out->bytes, result->bytes, sizeof out->bytes);
    }
}
