/* The kernel's own arithmetic and indexing, run on the host, against the CPU's fingerprint. */
#include "double/double.h"
#include "support/fingerprint_support.h"

static const fd_stream default_stream;

static fd_fingerprint on_gpu(fd_tensor tensor, fd_detail detail) {
    fd_fingerprint result;
    CHECK(fd_fingerprint_on_gpu(&tensor, 1, detail, &default_stream, &result, NULL) == FD_OK);
    return result;
}

static void check_same(const fd_tensor *tensor, fd_detail detail, const fd_fingerprint *found) {
    const fd_fingerprint expected = fingerprint_of(*tensor, detail);
    check_agree(&expected, found);
    CHECK(expected.flags == found->flags && expected.byte_count == found->byte_count);
    CHECK(!memcmp(expected.bytes, found->bytes, sizeof found->bytes));
}

static void check_tensor(fd_tensor tensor) {
    for (fd_detail detail = FD_DIGEST_ONLY; detail <= FD_FULL; detail++) {
        const fd_fingerprint found = on_gpu(tensor, detail);
        check_same(&tensor, detail, &found);
    }
}

static void it_gives_the_vectors_of_the_specification(void) {
    static const struct {
        fd_dtype dtype;
        int64_t count;
        uint64_t digest;
    } vectors[] = {
        {FD_FLOAT32, 1, 0x1090e93c9ef13300},    {FD_FLOAT32, 3000, 0x51acb1bc74de9e36},
        {FD_UINT8, 3000, 0x8be69c231100e372},   {FD_BFLOAT16, 3000, 0x3a5dd143b48c1f84},
        {FD_FLOAT64, 3000, 0x5536ea4f2634d9b6}, {FD_COMPLEX64, 3000, 0x407467817c68efca}};
    static const float sketch[] = {-2592, -984,  3265,  -2701, 1471, -874,  1152, -1094,
                                   -694,  -1504, -3734, 225,   807,  -1522, -562, 653};
    uint8_t *data = allocate(3000 * 8);
    for (size_t i = 0; i < 3000 * 8; i++) {
        data[i] = i % 251;
    }
    for (size_t i = 0; i < COUNT_OF(vectors); i++) {
        const fd_fingerprint found =
            on_gpu(dense(data, vectors[i].dtype, 1, &vectors[i].count), FD_FULL);
        CHECK(found.digest == vectors[i].digest);
        for (int lane = 0; vectors[i].dtype == FD_UINT8 && lane < FD_SKETCH_LANES; lane++) {
            CHECK(found.sketch[lane] == sketch[lane]);
        }
    }
    free(data);
}

static void dense_tensors_of_every_dtype_and_awkward_length(void) {
    static const int64_t lengths[] = {0, 1, 2, 15, 16, 17, 1025, 4096, 8193, 30011};
    for (fd_dtype dtype = FD_FLOAT32; dtype < FD_DTYPE_COUNT; dtype++) {
        for (size_t i = 0; i < COUNT_OF(lengths); i++) {
            const size_t bytes = (size_t)lengths[i] * fd_dtype_size(dtype);
            uint8_t *data = bytes ? random_finite(bytes, dtype) : NULL;
            check_tensor(dense(data, dtype, 1, &lengths[i]));
            free(data);
        }
    }
}

static void every_code_of_the_small_dtypes(void) {
    uint16_t *codes = allocate(sizeof *codes << 16);
    for (size_t i = 0; i < 1 << 16; i++) {
        codes[i] = (uint16_t)i;
    }
    for (fd_dtype dtype = FD_FLOAT32; dtype < FD_DTYPE_COUNT; dtype++) {
        const size_t size = fd_dtype_size(dtype);
        /* In pieces, so that a NaN hides the sketch of few others. */
        const int64_t count = size == 1 ? 8 : 1024;
        for (int64_t first = 0; size <= 2 && first < (size == 1 ? 256 : 65536); first += count) {
            fd_tensor tensor = dense(codes + first, dtype, 1, &count);
            tensor.strides = DIMS(2 / (int64_t)size);
            check_tensor(tensor);
        }
    }
    free(codes);
}

static void extreme_values(void) {
    static const double extremes[] = {NAN,  INFINITY, -INFINITY, 1e300, -3e38, 1e34,
                                      1e17, 1e-13,    1e-30,     1e-42, 1e-300};
    for (size_t i = 0; i < 2 * COUNT_OF(extremes); i++) {
        double doubles[100];
        float floats[COUNT_OF(doubles)];
        for (size_t k = 0; k < COUNT_OF(doubles); k++) {
            doubles[k] = k % 37 == 20 ? extremes[i / 2] : (double)(i % 2) * random_value();
            floats[k] = (float)doubles[k];
        }
        check_tensor(dense(doubles, FD_FLOAT64, 1, DIMS(COUNT_OF(doubles))));
        check_tensor(dense(floats, FD_FLOAT32, 1, DIMS(COUNT_OF(doubles))));
    }
}

/* Axes are permuted, spaced, reversed and repeated, in memory that ends where the tensor does. */
static void random_layouts_and_shards(void) {
    static const int64_t lengths[] = {1, 2, 3, 5, 16, 17, 32, 48};
    for (int trial = 0; trial < 600; trial++) {
        int64_t shape[6], strides[6], whole[6], offset[6];
        const fd_dtype dtype = 1 + random_below(FD_DTYPE_COUNT - 1);
        const int ndim = (int)random_below(7);
        const size_t turn = random_below(6);
        int64_t extent = 1, first = 0, elements = 1;
        for (int i = 0; i < ndim; i++) {
            const size_t dim = (turn + (size_t)(ndim - 1 - i)) % (size_t)ndim;
            const size_t kind = random_below(8);
            shape[dim] = lengths[random_below(elements > 400 ? 2 : COUNT_OF(lengths))];
            strides[dim] = kind ? extent + (kind == 1) : 0;
            extent += (shape[dim] - 1) * strides[dim];
            first += kind == 2 ? (shape[dim] - 1) * strides[dim] : 0;
            strides[dim] *= kind == 2 ? -1 : 1;
            elements *= shape[dim];
            offset[dim] = (int64_t)(random_below(2) * random_below(300));
            whole[dim] = offset[dim] + shape[dim] + (int64_t)random_below(2) * 16;
        }
        const size_t size = fd_dtype_size(dtype);
        const size_t skipped = random_below(2) * size;
        uint8_t *data = random_finite(skipped + (size_t)extent * size, dtype);
        const bool is_shard = trial % 3 == 0;
        check_tensor((fd_tensor){data + skipped + (size_t)first * size, dtype, ndim, shape, strides,
                                 is_shard ? whole : NULL, is_shard ? offset : NULL});
        free(data);
    }
}

static void many_axes_and_huge_indices(void) {
    int64_t shape[14];
    int64_t strides[COUNT_OF(shape)];
    for (size_t dim = 0; dim < COUNT_OF(shape); dim++) {
        shape[dim] = 2;
        strides[dim] = (int64_t)1 << dim;
    }
    float *data = random_floats((size_t)1 << COUNT_OF(shape));
    check_tensor((fd_tensor){data, FD_FLOAT32, COUNT_OF(shape), shape, strides, NULL, NULL});
    check_tensor((fd_tensor){data, FD_FLOAT32, 1, DIMS(9000), NULL, DIMS((int64_t)1 << 60),
                             DIMS(((int64_t)1 << 42) - 4096)});
    free(data);
}

static void a_list_takes_one_launch(void) {
    enum { COUNT = 300 };
    static fd_tensor tensors[COUNT];
    static fd_fingerprint found[COUNT];
    static int64_t lengths[COUNT];
    float *data = random_floats(20000 + COUNT);
    for (size_t count = 1; count <= COUNT; count += count < 12 ? 1 : 96) {
        for (size_t i = 0; i < count; i++) {
            lengths[i] = (int64_t)random_below(i % 16 ? 40 : 20000);
            tensors[i] = dense(data + i, FD_FLOAT32, 1, &lengths[i]);
        }
        const uint64_t before = double_count().launches;
        CHECK(fd_fingerprint_on_gpu(tensors, count, FD_FULL, &default_stream, found, NULL) ==
              FD_OK);
        CHECK(double_count().launches == before + 1);
        for (size_t i = 0; i < count; i++) {
            check_same(&tensors[i], FD_FULL, &found[i]);
        }
    }
    free(data);
}

static void bad_requests_are_refused(void) {
    const float data[2] = {0};
    const fd_tensor tensor = dense(data, FD_FLOAT32, 0, NULL);
    const fd_tensor askew = dense((const char *)data + 1, FD_FLOAT32, 0, NULL);
    fd_fingerprint out;
    fd_error error;
    CHECK(fd_fingerprint_on_gpu(&askew, 1, FD_FULL, &default_stream, &out, &error) == FD_INVALID);
    CHECK(strstr(error.message, "multiple of its element's size"));
    CHECK(fd_fingerprint_on_gpu(&tensor, 1, FD_FULL, NULL, &out, NULL) == FD_INVALID);
    CHECK(fd_fingerprint_on_gpu(&tensor, 1, FD_FULL, &(fd_stream){5, NULL}, &out, &error) == FD_IO);
    CHECK(strstr(error.message, "GPU 5") && strstr(error.message, "invalid device ordinal"));
    setenv("FIRSTDIFF_NVRTC", "/no/such/libnvrtc.so", 1);
    CHECK(fd_fingerprint_on_gpu(&tensor, 1, FD_FULL, &(fd_stream){1, NULL}, &out, &error) ==
          FD_MISSING);
    CHECK(strstr(error.message, "/no/such/libnvrtc.so") && strstr(error.message, "CUDA build"));
}

int main(void) {
    double_install();
    double_set_pace(DOUBLE_HELD);
    RUN(it_gives_the_vectors_of_the_specification);
    RUN(dense_tensors_of_every_dtype_and_awkward_length);
    RUN(every_code_of_the_small_dtypes);
    RUN(extreme_values);
    RUN(random_layouts_and_shards);
    RUN(many_axes_and_huge_indices);
    RUN(a_list_takes_one_launch);
    RUN(bad_requests_are_refused);
    return finish();
}
