/* One thread's part of the kernel: it finds a run of up to 16 numbers, and adds it to its sums.
 * docs/internals/fingerprint.md has the arithmetic. */

typedef struct run_place {
    uint64_t address; /* of the first place of the run's group, which may be outside the tensor */
    uint64_t index;   /* of the same */
    uint32_t present; /* a bit for each place that holds a number of this row */
} run_place;

/* The bits of a run's numbers. Absent ones are 0, which adds nothing to a digest. */
typedef struct run_bits {
    uint32_t low[FD_GPU_GROUP];
    uint32_t high[FD_GPU_GROUP];
} run_bits;

typedef struct group_constants {
    uint32_t keys[2 * FD_GPU_GROUP];
    uint32_t bits;
} group_constants;

typedef struct thread_sums {
    uint64_t digest;
    double squares;
    float largest;
    uint32_t flags;
    /* Lanes are picked at run time, so they are in shared memory: by lane, and then by thread. */
    char *sketches;
    uint32_t first_lane; /* this thread's, in bytes */
} thread_sums;

INLINE run_place locate(const fd_gpu_job *job, uint64_t run) {
    run_place place = {job->data, job->index, 0};
    uint64_t along = 0;
    ROLLED for (uint32_t i = 0; i < job->axis_count; i++) {
        const fd_gpu_axis *axis = &job->axes[i];
        uint64_t coordinate = run;
        if (i + 1 < job->axis_count) {
            /* The reciprocal is exact while both numbers have 32 bits. */
            run = job->runs >> 32 ? run / axis->length : multiply_high(run, axis->reciprocal);
            coordinate -= run * axis->length;
        }
        place.address += coordinate * axis->stride;
        place.index += coordinate * axis->index_stride;
        along = i == job->row_axis ? coordinate * FD_GPU_GROUP : along;
    }
    const uint32_t phase = (uint32_t)place.index % FD_GPU_GROUP;
    const uint64_t end = job->row_length + phase;
    const uint64_t left = end > along ? end - along : 0;
    place.present = left < FD_GPU_GROUP ? (1U << left) - 1 : 0xffff;
    place.present &= along ? 0xffff : 0xffff << phase;
    place.address -= phase * job->step;
    place.index -= phase;
    return place;
}

INLINE void load_dense(run_bits *bits, uint64_t address, uint32_t size) {
    uint32_t words[2 * FD_GPU_GROUP];
    UNROLL for (uint32_t i = 0; i < size; i++) { load_quad(&words[4 * i], address + 16 * i); }
    UNROLL for (uint32_t i = 0; i < FD_GPU_GROUP; i++) {
        const uint32_t word = words[i * size / 4];
        bits->low[i] = size < 4 ? word >> (i * size % 4 * 8) & (size == 1 ? 0xff : 0xffff) : word;
        bits->high[i] = size == 8 ? words[2 * i + 1] : 0;
    }
}

INLINE void load_run(run_bits *bits, const run_place *place, uint64_t step, uint32_t size) {
    if (place->present == 0xffff && step == size && place->address % 16 == 0) {
        load_dense(bits, place->address, size);
        return;
    }
    uint64_t address = place->address;
    UNROLL for (uint32_t i = 0; i < FD_GPU_GROUP; i++) {
        const uint64_t number = place->present >> i & 1 ? load_number(address, size) : 0;
        bits->low[i] = (uint32_t)number;
        bits->high[i] = (uint32_t)(number >> 32);
        address += step;
    }
}

INLINE uint64_t bits_of_block(uint64_t block) {
    uint64_t value = (2048 + block + 1) * 0x9e3779b97f4a7c15U;
    value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9U;
    value = (value ^ (value >> 27)) * 0x94d049bb133111ebU;
    return value ^ (value >> 31);
}

INLINE void load_group(group_constants *group, const fd_gpu_constants *constants, uint64_t index,
                       uint32_t size) {
    const uint32_t number = (uint32_t)(index / FD_GPU_GROUP) % FD_GPU_GROUPS;
    UNROLL for (uint32_t quad = 0; quad < (size == 8 ? 8U : 4U); quad++) {
        load_quad(&group->keys[4 * quad],
                  (uint64_t)(size == 8 ? constants->wide_keys : constants->keys)[quad][number]);
    }
    group->bits = (uint32_t)load_number((uint64_t)&constants->groups[number], 4);
}

INLINE uint64_t keyed_sum(const run_bits *bits, const uint32_t *keys, uint32_t size) {
    uint64_t sum = 0;
    UNROLL for (uint32_t i = 0; i < FD_GPU_GROUP; i++) {
        sum = multiply_add(bits->low[i], keys[size == 8 ? 2 * i : i], sum);
        sum = size == 8 ? multiply_add(bits->high[i], keys[2 * i + 1], sum) : sum;
    }
    return sum;
}

/* For numbers of 2, 4 and 8 bytes. */
INLINE float rounded_value(uint64_t number, uint32_t format, uint32_t size) {
    const uint32_t low = (uint32_t)number;
    if (format == FD_GPU_BFLOAT) {
        return float_from_bits(low << 16);
    }
    if (format == FD_GPU_FLOAT && size == 8) {
        return (float)double_from_bits(number);
    }
    if (format == FD_GPU_FLOAT) {
        return size == 4 ? float_from_bits(low) : float_from_half(low);
    }
    if (size == 8) {
        return (float)(format == FD_GPU_SIGNED ? (double)(long long)number : (double)number);
    }
    if (format == FD_GPU_SIGNED) {
        return size == 4 ? (float)(int)low : (float)(short)low;
    }
    return (float)low;
}

INLINE float byte_value(const fd_gpu_constants *constants, const fd_gpu_job *job, uint32_t byte) {
    return float_from_bits(
        (uint32_t)load_number((uint64_t)&constants->byte_values[job->dtype][byte], 4));
}

INLINE void convert(float *values, const run_bits *bits, uint32_t format, uint32_t size) {
    UNROLL for (uint32_t i = 0; i < FD_GPU_GROUP; i++) {
        values[i] = rounded_value((uint64_t)bits->high[i] << 32 | bits->low[i], format, size);
    }
}

/* Each branch has a constant format, so that no number is converted in several ways. */
INLINE void values_of(float *values, const run_bits *bits, uint32_t present,
                      const fd_gpu_constants *constants, const fd_gpu_job *job, uint32_t size) {
    if (size == 1) {
        UNROLL for (uint32_t i = 0; i < FD_GPU_GROUP; i++) {
            values[i] = present >> i & 1 ? byte_value(constants, job, bits->low[i]) : 0;
        }
    } else if (size == 2 && job->format == FD_GPU_BFLOAT) {
        convert(values, bits, FD_GPU_BFLOAT, size);
    } else if (job->format == FD_GPU_FLOAT) {
        convert(values, bits, FD_GPU_FLOAT, size);
    } else if (job->format == FD_GPU_SIGNED) {
        convert(values, bits, FD_GPU_SIGNED, size);
    } else {
        convert(values, bits, FD_GPU_UNSIGNED, size);
    }
}

/* Bit i of the result is bit i ^ shuffle of `bits`. */
INLINE uint32_t shuffle_bits(uint32_t bits, uint32_t shuffle) {
    UNROLL for (uint32_t width = 1; width < FD_GPU_GROUP; width *= 2) {
        const uint32_t lower = 0xffff / ((1U << width) + 1);
        bits = shuffle & width ? (bits & lower) << width | (bits >> width & lower) : bits;
    }
    return bits;
}

INLINE void add_to_sketch(const thread_sums *sums, const float *values, uint32_t group_bits,
                          uint64_t block_bits) {
    const uint32_t shuffle = ((group_bits >> 16) ^ (uint32_t)(block_bits >> 32)) % FD_GPU_GROUP;
    const uint32_t signs = group_bits ^ shuffle_bits((uint32_t)(block_bits >> 48), shuffle);
    const uint32_t lane_bytes = FD_GPU_THREADS * sizeof(float);
    const uint32_t start = sums->first_lane + shuffle * lane_bytes;
    /* Several loads go before their stores, since the compiler cannot know that lanes differ. */
    UNROLL for (uint32_t first = 0; first < FD_GPU_GROUP; first += 4) {
        float lanes[4];
        UNROLL for (uint32_t i = first; i < first + 4; i++) {
            const uint32_t sign = signs << (31 - i) & 0x80000000U;
            lanes[i - first] = *(float *)(sums->sketches + (start ^ i * lane_bytes)) +
                               float_from_bits(bits_of_float(values[i]) ^ sign);
        }
        UNROLL for (uint32_t i = first; i < first + 4; i++) {
            *(float *)(sums->sketches + (start ^ i * lane_bytes)) = lanes[i - first];
        }
    }
}

/* Returns false, and adds nothing, if a value is not finite or its square does not fit a float. */
INLINE bool add_ordinary_magnitudes(thread_sums *sums, const float *values) {
    float squares = 0;
    float largest = 0;
    UNROLL for (uint32_t i = 0; i < FD_GPU_GROUP; i++) {
        squares += values[i] * values[i];
        largest = fmaxf(largest, fabsf(values[i]));
    }
    if (!(squares < 1e32F) || (largest < 1e-12F && largest != 0)) {
        return false;
    }
    sums->squares += squares;
    sums->largest = fmaxf(sums->largest, largest);
    return true;
}

/* It reads the run again, from the cache, to keep this rare path out of the registers. */
INLINE void add_extreme_magnitudes(thread_sums *sums, const run_place *place,
                                   const fd_gpu_constants *constants, const fd_gpu_job *job,
                                   uint32_t size) {
    ROLLED for (uint32_t i = 0; i < FD_GPU_GROUP; i++) {
        if (!(place->present >> i & 1)) {
            continue;
        }
        const uint64_t number = load_number(place->address + i * job->step, size);
        double value = size == 1 ? byte_value(constants, job, (uint32_t)number)
                                 : rounded_value(number, job->format, size);
        value = size == 8 && job->format == FD_GPU_FLOAT ? double_from_bits(number) : value;
        if (isfinite(value)) {
            sums->squares += value * value;
            sums->largest = fmaxf(sums->largest, fabsf((float)value));
        } else {
            sums->flags |= isnan(value) ? FD_GPU_HAS_NAN : FD_GPU_HAS_INF;
        }
    }
}

INLINE void add_run(thread_sums *sums, const fd_gpu_constants *constants, const fd_gpu_job *job,
                    const run_place *place, const run_bits *bits, const group_constants *group,
                    uint32_t size) {
    const uint64_t block_bits = bits_of_block(place->index / FD_GPU_GROUP / FD_GPU_GROUPS);
    sums->digest += keyed_sum(bits, group->keys, size) * (block_bits | 1);
    if (job->form.has_statistics) {
        float values[FD_GPU_GROUP];
        values_of(values, bits, place->present, constants, job, size);
        add_to_sketch(sums, values, group->bits, block_bits);
        if (!add_ordinary_magnitudes(sums, values)) {
            add_extreme_magnitudes(sums, place, constants, job, size);
        }
    }
}

/* Adds every `threads`th run from `run` on. In a dense tensor they have the same group, and so the
 * same keys, which is what lets 16-bit numbers be summed as fast as memory gives them. */
INLINE void add_runs(thread_sums *sums, const fd_gpu_constants *constants, const fd_gpu_job *job,
                     uint64_t run, uint32_t threads, uint32_t size) {
    run_bits bits;
    group_constants group;
    const uint64_t dense_runs = size < 8 ? job->dense_runs : 0;
    if (run < dense_runs) {
        run_place place = {job->data + run * FD_GPU_GROUP * size, job->index + run * FD_GPU_GROUP,
                           0xffff};
        load_group(&group, constants, place.index, size);
        ROLLED for (; run < dense_runs; run += threads) {
            load_dense(&bits, place.address, size);
            add_run(sums, constants, job, &place, &bits, &group, size);
            place.address += (uint64_t)threads * FD_GPU_GROUP * size;
            place.index += (uint64_t)threads * FD_GPU_GROUP;
        }
    }
    ROLLED for (; run < job->runs; run += threads) {
        const run_place place = locate(job, run);
        load_run(&bits, &place, job->step, size);
        load_group(&group, constants, place.index, size);
        add_run(sums, constants, job, &place, &bits, &group, size);
    }
}
