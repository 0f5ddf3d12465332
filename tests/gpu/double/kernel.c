/* The GPU's kernel on the host. A load that a GPU would fault on for its alignment ends the
 * program, and AddressSanitizer sees any that is outside a tensor. */
#include <math.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "double.h"

/* NOLINTBEGIN(performance-no-int-to-ptr): a GPU's addresses are numbers */

#define INLINE static inline
#define UNROLL
#define ROLLED
#define STAGE(function, ...)                                 \
    for (uint32_t turn = 0; turn < FD_GPU_THREADS; turn++) { \
        function(turn ^ scramble, __VA_ARGS__);              \
    }

static uint32_t scramble;

INLINE float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t bits_of_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE double double_from_bits(uint64_t bits) {
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE float float_from_half(uint32_t bits) {
    const uint32_t magnitude = (bits & 0x7fff) << 13;
    const float value = (bits & 0x7c00) == 0x7c00 ? float_from_bits(magnitude | 0x7f800000)
                                                  : float_from_bits(magnitude) * 0x1p112F;
    return bits & 0x8000 ? -value : value;
}

INLINE uint64_t multiply_high(uint64_t a, uint64_t b) { return (unsigned __int128)a * b >> 64; }
INLINE uint64_t multiply_add(uint32_t a, uint32_t b, uint64_t sum) { return (uint64_t)a * b + sum; }

INLINE void load_aligned(void *to, uint64_t address, uint32_t size) {
    if (address % size) {
        abort();
    }
    memcpy(to, (const void *)address, size);
}

INLINE uint64_t load_number(uint64_t address, uint32_t size) {
    uint64_t number = 0;
    load_aligned(&number, address, size);
    return number;
}

INLINE void load_quad(uint32_t *words, uint64_t address) { load_aligned(words, address, 16); }
INLINE void atomic_add_real(double *sum, double value) { *sum += value; }
INLINE uint64_t atomic_add(uint64_t *sum, uint64_t value) { return (*sum += value) - value; }
INLINE void atomic_max(uint32_t *most, uint32_t value) { *most = value > *most ? value : *most; }
INLINE void atomic_or(uint32_t *flags, uint32_t value) { *flags |= value; }
INLINE void fence(void) {}
INLINE void fence_for_host(void) {}
/* NOLINTNEXTLINE(readability-non-const-parameter): it does not see that the builtin writes */
INLINE void store_for_host(uint64_t *word, uint64_t value) {
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

INLINE uint64_t atomic_take(uint64_t *word) {
    const uint64_t value = load_number((uint64_t)word, sizeof *word);
    memset(word, 0, sizeof *word);
    return value;
}

/* NOLINTEND(performance-no-int-to-ptr) */

#include "gpu/kernel.cu" /* NOLINT(bugprone-suspicious-include) */

/* NOLINTBEGIN(performance-no-int-to-ptr) */
uint64_t double_skip_kernel(const fd_gpu_launch_args *order) {
    uint64_t bytes = 0;
    for (uint64_t slot = 0; slot < order->count; slot++) {
        const uint64_t *list =
            order->long_list ? (const uint64_t *)order->long_list : order->short_list;
        const fd_gpu_job *job =
            (const fd_gpu_job *)(list + order->count + 1 + (uint32_t)list[slot]);
        uint64_t numbers = job->row_length;
        for (uint8_t axis = 0; axis < job->axis_count; axis++) {
            numbers *=
                axis == job->row_axis || !job->axes[axis].stride ? 1 : job->axes[axis].length;
        }
        bytes += job->step ? numbers * job->size : 0;
        fd_gpu_result *result = (fd_gpu_result *)order->results + slot;
        memset(result, 0, offsetof(fd_gpu_result, launch));
        result->form = job->form;
        store_for_host(&result->launch, order->number);
    }
    return bytes;
}
/* NOLINTEND(performance-no-int-to-ptr) */

void double_run_kernel(const fd_gpu_launch_args *order, uint32_t blocks, uint64_t seed) {
    static block_state state;
    for (uint32_t turn = 0; turn < blocks; turn++) {
        const uint32_t block = (turn + (uint32_t)(seed >> 40)) % blocks;
        /* Shared memory starts with whatever was left in it. */
        memset(&state, 0xa5, sizeof state);
        scramble = (uint32_t)(seed + turn) % FD_GPU_THREADS;
        run_block(&state, order, seed >> 63 ? block : blocks - 1 - block);
    }
}
