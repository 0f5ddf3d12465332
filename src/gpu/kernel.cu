/* The fingerprints of a list of tensors, in one launch and one pass.
 *
 * Each tensor has some thread blocks. A block adds up its threads' sums, and then adds those to the
 * tensor's; the last block to arrive writes the result to the host, and leaves zeros behind. It
 * then adds the launch's number, by which the host knows that the result is whole.
 *
 * This is CUDA C++ and also C11. It is written as stages that all of a block's threads pass through
 * together, so the tests run it on the host by giving the primitives below other definitions. */
#include "job.h"

#ifdef __CUDACC__
#define INLINE static __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define STAGE(function, ...) (function(threadIdx.x, __VA_ARGS__), __syncthreads())

INLINE float float_from_bits(uint32_t bits) { return __uint_as_float(bits); }
INLINE uint32_t bits_of_float(float value) { return __float_as_uint(value); }
INLINE double double_from_bits(uint64_t bits) { return __longlong_as_double((long long)bits); }
INLINE uint64_t multiply_high(uint64_t a, uint64_t b) { return __umul64hi(a, b); }

/* The compiler would widen the keys once, outside the loop, and then multiply in 64 bits. */
INLINE uint64_t multiply_add(uint32_t a, uint32_t b, uint64_t sum) {
    asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(sum) : "r"(a), "r"(b));
    return sum;
}

INLINE float float_from_half(uint32_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
    return value;
}

INLINE uint64_t load_number(uint64_t address, uint32_t size) {
    if (size <= 2) {
        return size == 1 ? __ldg((const unsigned char *)address)
                         : __ldg((const unsigned short *)address);
    }
    return size == 4 ? __ldg((const unsigned int *)address)
                     : __ldg((const unsigned long long *)address);
}

INLINE void load_quad(uint32_t *words, uint64_t address) {
    const uint4 quad = __ldg((const uint4 *)address);
    words[0] = quad.x;
    words[1] = quad.y;
    words[2] = quad.z;
    words[3] = quad.w;
}

INLINE void atomic_add_real(double *sum, double value) { atomicAdd(sum, value); }
INLINE uint64_t atomic_add(uint64_t *sum, uint64_t value) {
    return atomicAdd((unsigned long long *)sum, value);
}
INLINE void atomic_max(uint32_t *most, uint32_t value) { atomicMax(most, value); }
INLINE void atomic_or(uint32_t *flags, uint32_t value) { atomicOr(flags, value); }
INLINE uint64_t atomic_take(uint64_t *word) { return atomicExch((unsigned long long *)word, 0); }
INLINE void fence(void) { __threadfence(); }
INLINE void fence_for_host(void) { __threadfence_system(); }
INLINE void store_for_host(uint64_t *word, uint64_t value) { *(volatile uint64_t *)word = value; }
#endif

#include "numbers.cuh"

/* Sums are gathered in two rounds of this many. */
enum { FAN = 16, SUMS_WORDS = sizeof(fd_gpu_sums) / 8, RESULT_WORDS = sizeof(fd_gpu_result) / 8 };

/* A thread block's shared memory. */
typedef struct block_state {
    union {
        fd_gpu_job job;
        uint64_t job_words[sizeof(fd_gpu_job) / 8];
    };
    union {
        fd_gpu_result result;
        uint64_t result_words[RESULT_WORDS];
    };
    uint32_t slot;        /* the job's place in the list */
    uint32_t block;       /* among the job's */
    uint32_t block_count; /* the job's */
    bool is_last;
    float sketches[FD_GPU_GROUP][FD_GPU_THREADS];
    double parts[FD_GPU_GROUP][FAN + 1]; /* padded, so that a column lies in different banks */
    uint64_t digests[FD_GPU_THREADS];
    double squares[FD_GPU_THREADS];
    float largest[FD_GPU_THREADS];
    uint32_t flags[FD_GPU_THREADS];
} block_state;

INLINE uint64_t list_word(const fd_gpu_launch_args *args, uint64_t place) {
    return args->long_list ? load_number(args->long_list + 8 * place, 8) : args->short_list[place];
}

INLINE void find_job(uint32_t thread, block_state *state, const fd_gpu_launch_args *args,
                     uint32_t block) {
    uint32_t slot = 0;
    for (uint32_t end = (uint32_t)args->count; end - slot > 1;) {
        const uint32_t middle = (slot + end) / 2;
        if (list_word(args, middle) >> 32 <= block) {
            slot = middle;
        } else {
            end = middle;
        }
    }
    const uint64_t start = list_word(args, slot);
    const uint64_t extent = list_word(args, slot + 1) - start;
    for (uint32_t i = thread; i < (uint32_t)extent; i += FD_GPU_THREADS) {
        state->job_words[i] = list_word(args, args->count + 1 + (uint32_t)start + i);
    }
    if (thread < RESULT_WORDS) {
        state->result_words[thread] = 0;
    }
    if (thread == 0) {
        state->slot = slot;
        state->block = block - (uint32_t)(start >> 32);
        state->block_count = (uint32_t)(extent >> 32);
        state->is_last = state->block_count == 1;
    }
}

/* A tensor of up to 16 bytes has one block, fewer runs than threads, and only the first group. */
INLINE void keep_bytes(uint32_t thread, block_state *state) {
    const fd_gpu_job *job = &state->job;
    const run_place place = locate(job, thread);
    ROLLED for (uint32_t byte = 0; byte < job->form.byte_count; byte++) {
        const uint32_t i = byte / job->size;
        if (place.present >> i & 1) {
            state->result.bytes[byte] =
                (uint8_t)load_number(place.address + i * job->step + byte % job->size, 1);
        }
    }
}

INLINE void read_tensor(uint32_t thread, block_state *state, const fd_gpu_constants *constants) {
    thread_sums sums = {0, 0, 0, 0, (char *)state->sketches, thread * 4};
    const uint64_t run = state->block * FD_GPU_THREADS + thread;
    const uint32_t threads = state->block_count * FD_GPU_THREADS;
    UNROLL for (uint32_t lane = 0; lane < FD_GPU_GROUP; lane++) {
        state->sketches[lane][thread] = 0;
    }
    /* Each size is compiled apart. */
    if (state->job.size == 1) {
        add_runs(&sums, constants, &state->job, run, threads, 1);
    } else if (state->job.size == 2) {
        add_runs(&sums, constants, &state->job, run, threads, 2);
    } else if (state->job.size == 4) {
        add_runs(&sums, constants, &state->job, run, threads, 4);
    } else {
        add_runs(&sums, constants, &state->job, run, threads, 8);
    }
    if (state->job.form.has_bytes && thread < state->job.runs) {
        keep_bytes(thread, state);
    }
    state->digests[thread] = sums.digest;
    state->squares[thread] = sums.squares;
    state->largest[thread] = sums.largest;
    state->flags[thread] = sums.flags;
}

/* Adds to place `first` the FAN - 1 places that follow it at intervals of `stride`. */
INLINE void gather_scalars(block_state *state, uint32_t first, uint32_t stride) {
    UNROLL for (uint32_t i = 1; i < FAN; i++) {
        const uint32_t other = first + i * stride;
        state->digests[first] += state->digests[other];
        state->squares[first] += state->squares[other];
        state->largest[first] = fmaxf(state->largest[first], state->largest[other]);
        state->flags[first] |= state->flags[other];
    }
}

INLINE void gather_parts(uint32_t thread, block_state *state) {
    if (state->job.form.has_statistics) {
        float sum = 0;
        UNROLL for (uint32_t i = 0; i < FAN; i++) {
            sum += state->sketches[thread / FAN][thread % FAN + i * FAN];
        }
        state->parts[thread / FAN][thread % FAN] = sum;
    }
    if (thread < FAN) {
        gather_scalars(state, thread, FAN);
    }
}

INLINE void gather_block(uint32_t thread, block_state *state) {
    fd_gpu_sums *sums = &state->result.sums;
    if (thread < FD_GPU_GROUP && state->job.form.has_statistics) {
        UNROLL for (uint32_t i = 0; i < FAN; i++) {
            sums->reals[thread] += state->parts[thread][i];
        }
    }
    if (thread == FD_GPU_THREADS - 1) {
        gather_scalars(state, 0, 1);
        sums->reals[FD_GPU_GROUP] = state->squares[0];
        sums->digest = state->digests[0];
        sums->largest = bits_of_float(state->largest[0]);
        sums->flags = state->flags[0];
        state->result.form = state->job.form;
    }
}

INLINE void contribute(uint32_t thread, const block_state *state, fd_gpu_sums *total) {
    const fd_gpu_sums *sums = &state->result.sums;
    if (thread <= FD_GPU_GROUP && state->job.form.has_statistics) {
        atomic_add_real(&total->reals[thread], sums->reals[thread]);
        fence();
    }
    if (thread == FD_GPU_THREADS - 1) {
        atomic_add(&total->digest, sums->digest);
        atomic_max(&total->largest, sums->largest);
        atomic_or(&total->flags, sums->flags);
        fence();
    }
}

INLINE void arrive(uint32_t thread, block_state *state, fd_gpu_sums *total) {
    if (thread == 0) {
        state->is_last = atomic_add(&total->arrivals, 1) + 1 == state->block_count;
        fence();
    }
}

INLINE void deliver(uint32_t thread, const block_state *state, fd_gpu_sums *total,
                    fd_gpu_result *result) {
    if (state->is_last && thread < RESULT_WORDS - 1) {
        const bool is_shared = state->block_count > 1 && thread < SUMS_WORDS;
        ((uint64_t *)result)[thread] =
            is_shared ? atomic_take((uint64_t *)total + thread) : state->result_words[thread];
        fence_for_host();
    }
}

INLINE void announce(uint32_t thread, const block_state *state, fd_gpu_result *result,
                     uint64_t launch) {
    if (state->is_last && thread == 0) {
        fence_for_host();
        store_for_host(&result->launch, launch);
    }
}

/* NOLINTBEGIN(performance-no-int-to-ptr): the host knows the GPU's addresses as numbers */
INLINE void run_block(block_state *state, const fd_gpu_launch_args *args, uint32_t block) {
    STAGE(find_job, state, args, block);
    STAGE(read_tensor, state, (const fd_gpu_constants *)args->constants);
    STAGE(gather_parts, state);
    STAGE(gather_block, state);
    fd_gpu_sums *total = (fd_gpu_sums *)args->sums + state->slot;
    if (state->block_count > 1) {
        STAGE(contribute, state, total);
        STAGE(arrive, state, total);
    }
    fd_gpu_result *result = (fd_gpu_result *)args->results + state->slot;
    STAGE(deliver, state, total, result);
    STAGE(announce, state, result, args->number);
}
/* NOLINTEND(performance-no-int-to-ptr) */

#ifdef __CUDACC__
extern "C" __global__ void __launch_bounds__(FD_GPU_THREADS, 3)
    firstdiff_fingerprint(const __grid_constant__ fd_gpu_launch_args args) {
    __shared__ block_state state;
    run_block(&state, &args, blockIdx.x);
}
#endif
