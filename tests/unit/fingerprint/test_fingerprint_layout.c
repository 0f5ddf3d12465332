/* A fingerprint depends on a tensor's values, and not on strides, shards or threads. */
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "support/fingerprint_support.h"

static size_t count_of(const fd_tensor *view) {
    size_t count = 1;
    for (int dim = 0; dim < view->ndim; dim++) {
        count *= (size_t)view->shape[dim];
    }
    return count;
}

static uint8_t *contiguous_copy(const fd_tensor *view) {
    const size_t size = fd_dtype_size(view->dtype);
    const size_t count = count_of(view);
    uint8_t *copy = allocate(count * size);
    for (size_t i = 0; i < count; i++) {
        int64_t rest = (int64_t)i;
        int64_t offset = 0;
        for (int dim = view->ndim - 1; dim >= 0; dim--) {
            offset += rest % view->shape[dim] * view->strides[dim];
            rest /= view->shape[dim];
        }
        memcpy(copy + i * size, (const uint8_t *)view->data + offset * (int64_t)size, size);
    }
    return copy;
}

/* Gives the view unaligned storage that ends with its last element, and returns that storage. */
static uint8_t *give_storage(fd_tensor *view) {
    const size_t size = fd_dtype_size(view->dtype);
    size_t before = 0;
    size_t span = size;
    for (int dim = 0; dim < view->ndim; dim++) {
        const size_t reach = (size_t)((view->shape[dim] - 1) * labs(view->strides[dim])) * size;
        span += reach;
        before += view->strides[dim] < 0 ? reach : 0;
    }
    const size_t misalignment = random_below(2);
    uint8_t *storage = random_finite(misalignment + span, view->dtype);
    view->data = storage + misalignment + before;
    return storage;
}

static void check_view(fd_dtype dtype, int ndim, const int64_t *shape, const int64_t *strides) {
    fd_tensor view = {NULL, dtype, ndim, shape, strides, NULL, NULL};
    uint8_t *storage = give_storage(&view);
    uint8_t *copy = contiguous_copy(&view);
    fd_fingerprint_force_path(0);
    const fd_fingerprint expected = of_array(copy, dtype, count_of(&view));
    for (size_t path = 0; fd_fingerprint_force_path(path); path++) {
        const fd_fingerprint found = fingerprint_of(view, FD_FULL);
        check_agree(&found, &expected);
        CHECK(found.byte_count == expected.byte_count);
        CHECK(memcmp(found.bytes, copy, found.byte_count) == 0);
        CHECK(fingerprint_of(view, FD_DIGEST_ONLY).digest == expected.digest);
    }
    free(storage);
    free(copy);
}

static const fd_dtype ONE_OF_EACH_SIZE[] = {FD_INT8, FD_BFLOAT16, FD_FLOAT32, FD_INT64};

static void test_every_dtype_and_length(void) {
    for (fd_dtype dtype = FD_FLOAT32; dtype < FD_DTYPE_COUNT; dtype++) {
        for (int64_t length = 1; length < 20000; length += length < 40 ? 1 : 2 * length + 1) {
            check_view(dtype, 1, &length, DIMS(1));
        }
    }
}

static void test_transposed_matrices(void) {
    static const int64_t shapes[][2] = {{8, 8},     {33, 17},   {70, 64},  {65, 300},
                                        {128, 128}, {150, 144}, {130, 544}};
    for (size_t d = 0; d < COUNT_OF(ONE_OF_EACH_SIZE); d++) {
        for (size_t i = 0; i < COUNT_OF(shapes); i++) {
            check_view(ONE_OF_EACH_SIZE[d], 2, shapes[i], DIMS(1, shapes[i][0]));
        }
    }
    check_view(FD_FLOAT32, 2, DIMS(1100, 128), DIMS(1, -1100));
    /* Each column starts a block. */
    check_view(FD_FLOAT32, 2, DIMS(1050, 1024), DIMS(1, 1050));
    check_view(FD_BFLOAT16, 2, DIMS(170, 2048), DIMS(1, -173));
    check_view(FD_FLOAT16, 3, DIMS(2, 128, 1024), DIMS(1 << 17, 1, 128));
    check_view(FD_FLOAT16, 2, DIMS(128, 1040), DIMS(1, 131));
    check_view(FD_BFLOAT16, 3, DIMS(128, 2, 128), DIMS(1, 128, 256));
}

static void test_views_of_real_models(void) {
    for (size_t d = 0; d < COUNT_OF(ONE_OF_EACH_SIZE); d++) {
        const fd_dtype dtype = ONE_OF_EACH_SIZE[d];
        for (int64_t head = 8; head <= 128; head += head < 64 ? 8 : 32) {
            check_view(dtype, 4, DIMS(2, 3, 11, head), DIMS(33 * head, head, 3 * head, 1));
        }
        check_view(dtype, 4, DIMS(2, 70, 7, 7), DIMS(3430, 1, 490, 70)); /* channels_last */
        check_view(dtype, 4, DIMS(2, 3, 30, 30), DIMS(2700, 1, 90, 3));
        check_view(dtype, 2, DIMS(5, 511), DIMS(512, 1));
        check_view(dtype, 2, DIMS(100, 200), DIMS(0, 0));
        check_view(dtype, 2, DIMS(100, 50), DIMS(1, 0));
        check_view(dtype, 2, DIMS(20, 96), DIMS(0, 1));
        check_view(dtype, 2, DIMS(2, 20000), DIMS(1, 2));
        check_view(dtype, 2, DIMS(3, 5500), DIMS(5600, 1));
    }
}

static void test_random_strides(void) {
    for (int trial = 0; trial < 1500; trial++) {
        const int ndim = (int)random_below(5);
        int64_t shape[4];
        int64_t strides[4];
        int64_t next_stride = 1;
        const int first = (int)random_below(4);
        for (int i = 0; i < ndim; i++) {
            const int dim = (first + (trial % 2 ? i : ndim - i)) % ndim;
            shape[dim] = 1 + (int64_t)random_below(ndim <= 2 ? 40 : 24 / (size_t)ndim + 2);
            strides[dim] = random_below(4) ? next_stride : (int64_t)random_below(9) - 4;
            strides[dim] *= random_below(8) ? 1 : -1;
            next_stride *= shape[dim] + (random_below(4) == 0);
        }
        check_view((fd_dtype)(1 + random_below(FD_DTYPE_COUNT - 1)), ndim, shape, strides);
    }
}

static void test_most_dimensions(void) {
    int64_t shape[FD_MAX_DIMS];
    int64_t strides[FD_MAX_DIMS];
    for (int dim = 0; dim < FD_MAX_DIMS; dim++) {
        shape[dim] = dim % 6 == 0 ? 2 : 1;
        strides[dim] = dim + 1;
    }
    check_view(FD_COMPLEX64, FD_MAX_DIMS, shape, strides);
}

/* Cuts each dimension in two at a random multiple of `step`, which may leave empty shards. */
static void check_shards(fd_dtype dtype, const int64_t *shape, const int64_t *strides,
                         size_t step) {
    fd_tensor whole = {NULL, dtype, 3, shape, strides, NULL, NULL};
    uint8_t *storage = give_storage(&whole);
    int64_t cuts[3];
    for (int dim = 0; dim < 3; dim++) {
        cuts[dim] = (int64_t)(random_below((size_t)shape[dim] / step + 1) * step);
    }
    fd_fingerprint sum;
    uint64_t digest = 0;
    for (int corner = 0; corner < 8; corner++) {
        int64_t sizes[3];
        int64_t offsets[3];
        int64_t first = 0;
        for (int dim = 0; dim < 3; dim++) {
            offsets[dim] = corner >> dim & 1 ? cuts[dim] : 0;
            sizes[dim] = corner >> dim & 1 ? shape[dim] - cuts[dim] : cuts[dim];
            first += offsets[dim] * strides[dim] * (int64_t)fd_dtype_size(dtype);
        }
        fd_tensor shard = {NULL, dtype, 3, sizes, strides, shape, offsets};
        shard.data = count_of(&shard) > 0 ? (const uint8_t *)whole.data + first : NULL;
        const fd_fingerprint part = fingerprint_of(shard, FD_FULL);
        CHECK(!(part.flags & FD_HAS_BYTES) || count_of(&shard) == count_of(&whole));
        digest += fingerprint_of(shard, FD_DIGEST_ONLY).digest;
        if (corner == 0) {
            sum = part;
        } else {
            fd_fingerprint_add(&sum, &part);
        }
    }
    const fd_fingerprint expected = fingerprint_of(whole, FD_FULL);
    check_agree(&sum, &expected);
    CHECK(digest == expected.digest);
    free(storage);
}

static void test_shards_add_up(void) {
    for (int trial = 0; trial < 126; trial++) {
        const fd_dtype dtype = (fd_dtype)(1 + trial % (FD_DTYPE_COUNT - 1));
        const int64_t rows = 1 + (int64_t)random_below(24);
        const int64_t width = 1 + (int64_t)random_below(trial % 5 ? 150 : 3);
        check_shards(dtype, DIMS(2, rows, width),
                     trial % 2 ? DIMS(rows * width, width, 1) : DIMS(rows * width, 1, rows), 1);
    }
    check_shards(FD_BFLOAT16, DIMS(1, 40, 512), DIMS(0, 512, 1), 32);
    check_shards(FD_FLOAT32, DIMS(1, 272, 304), DIMS(0, 1, 272), 16);
}

/* AddressSanitizer does not check masked loads, but a closed page does. */
static void test_reads_stay_inside_the_tensor(void) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    uint8_t *pages = mmap(NULL, 3 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED && mprotect(pages + page, page, PROT_READ | PROT_WRITE) == 0);
    memset(pages + page, 0x3c, page);
    for (fd_dtype dtype = FD_FLOAT32; dtype < FD_DTYPE_COUNT; dtype++) {
        for (int64_t count = 1; count < 40; count++) {
            fd_tensor shard = {pages + page, dtype, 1, &count, NULL, DIMS(99), DIMS(count % 7)};
            const uint64_t at_start = fingerprint_of(shard, FD_FULL).digest;
            shard.data = pages + 2 * page - (size_t)count * fd_dtype_size(dtype);
            CHECK(fingerprint_of(shard, FD_FULL).digest == at_start);
        }
    }
    CHECK(munmap(pages, 3 * page) == 0);
}

typedef struct tasks {
    size_t count;
    void (*task)(void *context, size_t index);
    void *context;
} tasks;

static size_t lent_tasks;

static void *run_odd_tasks(void *argument) {
    const tasks *all = argument;
    for (size_t i = 1; i < all->count; i += 2) {
        all->task(all->context, i);
    }
    return NULL;
}

static void run_on_two_threads(size_t count, void (*task)(void *, size_t), void *context) {
    tasks all = {count, task, context};
    pthread_t other;
    CHECK(pthread_create(&other, NULL, run_odd_tasks, &all) == 0);
    for (size_t i = (count + 1) / 2; i-- > 0;) {
        task(context, 2 * i);
    }
    CHECK(pthread_join(other, NULL) == 0);
    lent_tasks = count;
}

static void check_threads(const int64_t *shape, const int64_t *strides, bool is_large) {
    const fd_parallel parallel = {run_on_two_threads};
    fd_tensor view = {NULL, FD_FLOAT32, 2, shape, strides, NULL, NULL};
    uint8_t *storage = give_storage(&view);
    fd_fingerprint results[2];
    for (fd_detail detail = FD_DIGEST_ONLY; detail <= FD_FULL; detail++) {
        const fd_fingerprint alone = fingerprint_of(view, detail);
        lent_tasks = 0;
        CHECK(fd_fingerprint_tensor(&view, detail, &parallel, &results[detail], NULL) == FD_OK);
        CHECK((lent_tasks > 1) == is_large);
        check_agree(&alone, &results[detail]);
        CHECK(alone.norm == results[detail].norm);
        for (int lane = 0; lane < FD_SKETCH_LANES; lane++) {
            CHECK(alone.sketch[lane] == results[detail].sketch[lane]);
        }
    }
    uint8_t *copy = contiguous_copy(&view);
    const fd_fingerprint expected = of_array(copy, FD_FLOAT32, count_of(&view));
    check_agree(&results[FD_FULL], &expected);
    CHECK(results[FD_DIGEST_ONLY].digest == expected.digest);
    free(copy);
    free(storage);
}

static void test_threads_change_nothing(void) {
    check_threads(DIMS(100, 100), DIMS(100, 1), false);
    check_threads(DIMS(1031, 1021), DIMS(1021, 1), true);
    check_threads(DIMS(1030, 1040), DIMS(1, 1030), true);
    check_threads(DIMS(1031, 1021), DIMS(0, 1), true);
    check_threads(DIMS(22000, 48), DIMS(1, 22000), true);
}

int main(void) {
    RUN(test_every_dtype_and_length);
    RUN(test_transposed_matrices);
    RUN(test_views_of_real_models);
    RUN(test_random_strides);
    RUN(test_most_dimensions);
    RUN_ON_EVERY_PATH(test_shards_add_up);
    RUN_ON_EVERY_PATH(test_reads_stay_inside_the_tensor);
    RUN(test_threads_change_nothing); /* on the fastest path, where the loop above left it */
    return finish();
}
