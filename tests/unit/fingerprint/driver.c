/* Lets the Python tests call the library in a process of its own, which may be an emulated one.
 *
 *   driver path            the path chosen at start-up
 *   driver dtypes          a line for each dtype: number, name, size, is float, epsilon
 *   driver values DTYPE    the elements on standard input, as doubles
 *   driver tensors         for each tensor on standard input, a line for each path
 *
 * A tensor is a row of int64 (dtype, ndim, storage bytes, first element's byte; then shape,
 * strides, global shape and global offset) followed by its storage. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fingerprint/dispatch.h"

static void print_dtypes(void) {
    for (fd_dtype dtype = FD_FLOAT32; dtype < FD_DTYPE_COUNT; dtype++) {
        printf("%d %s %zu %d %a\n", (int)dtype, fd_dtype_name(dtype), fd_dtype_size(dtype),
               fd_dtype_is_float(dtype), fd_dtype_epsilon(dtype));
    }
}

static void print_values(fd_dtype dtype) {
    uint8_t element[16];
    while (fread(element, fd_dtype_size(dtype), 1, stdin) == 1) {
        printf("%a\n", fd_dtype_value(dtype, element));
    }
}

static bool print_on_every_path(const fd_tensor *tensor) {
    for (size_t path = 0; fd_fingerprint_force_path(path); path++) {
        fd_fingerprint bare;
        fd_fingerprint full;
        if (fd_fingerprint_tensor(tensor, FD_DIGEST_ONLY, NULL, &bare, NULL) != FD_OK ||
            fd_fingerprint_tensor(tensor, FD_FULL, NULL, &full, NULL) != FD_OK) {
            return false;
        }
        printf("%s %" PRIu64 " %" PRIu64 " %d %a %a", fd_fingerprint_path(), bare.digest,
               full.digest, full.flags, full.norm, full.max_abs);
        for (int lane = 0; lane < FD_SKETCH_LANES; lane++) {
            printf(" %a", full.sketch[lane]);
        }
        printf("\n");
    }
    printf("\n");
    return true;
}

static bool print_tensors(void) {
    int64_t header[4];
    int64_t dims[4 * FD_MAX_DIMS];
    bool ok = true;
    while (ok && fread(header, sizeof header, 1, stdin) == 1) {
        const size_t ndim = (size_t)header[1];
        const size_t bytes = (size_t)header[2];
        uint8_t *storage = malloc(bytes);
        ok = storage != NULL && ndim <= FD_MAX_DIMS &&
             fread(dims, 4 * sizeof dims[0], ndim, stdin) == ndim &&
             fread(storage, 1, bytes, stdin) == bytes &&
             print_on_every_path(&(fd_tensor){storage + header[3], (fd_dtype)header[0], (int)ndim,
                                              dims, dims + ndim, dims + 2 * ndim, dims + 3 * ndim});
        free(storage);
    }
    return ok;
}

int main(int argc, char **argv) {
    const char *command = argc > 1 ? argv[1] : "";
    if (strcmp(command, "path") == 0) {
        puts(fd_fingerprint_path());
    } else if (strcmp(command, "dtypes") == 0) {
        print_dtypes();
    } else if (strcmp(command, "values") == 0 && argc > 2) {
        print_values((fd_dtype)strtol(argv[2], NULL, 10));
    } else if (strcmp(command, "tensors") != 0 || !print_tensors()) {
        return 1;
    }
    return 0;
}
