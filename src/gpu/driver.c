#include "gpu/driver.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

/* A copy that the process already has comes first: for NVRTC, that is the one that torch brought.
 */
static void *open_library(const char *variable, const char *const *names) {
    const char *chosen = getenv(variable);
    if (chosen && *chosen) {
        /* NOLINTNEXTLINE(clang-analyzer-optin.taint.GenericTaint): the user's own choice */
        return dlopen(chosen, RTLD_LAZY);
    }
    void *library = NULL;
    for (const char *const *name = names; *name && !library; name++) {
        library = dlopen(*name, RTLD_LAZY | RTLD_NOLOAD);
    }
    for (const char *const *name = names; *name && !library; name++) {
        library = dlopen(*name, RTLD_LAZY);
    }
    return library;
}

static void find_function(void *library, const char *name, void *pointer, const char **missing) {
    void *address = dlsym(library, name);
    memcpy(pointer, (const void *)&address, sizeof address);
    *missing = address ? *missing : name;
}

#define FIND(name, ...) find_function(library, #name, (void *)&functions->name, &missing);

fd_status fd_load_driver(fd_driver *functions, fd_error *error) {
    void *library = open_library("FIRSTDIFF_CUDA_DRIVER", (const char *[]){"libcuda.so.1", NULL});
    if (!library) {
        return FD_FAIL(error, FD_MISSING,
                       "NVIDIA's driver cannot be loaded (%s); install it, or set "
                       "FIRSTDIFF_CUDA_DRIVER to the path of libcuda.so.1",
                       dlerror());
    }
    const char *missing = NULL;
    FD_DRIVER_FUNCTIONS(FIND)
    if (missing) {
        return FD_FAIL(error, FD_INCOMPATIBLE, "NVIDIA's driver lacks %s; upgrade it", missing);
    }
    FD_CU(functions, cuInit, 0);
    return FD_OK;
}

/* NVRTC opens its second library by name alone, which fails in a wheel's folder. */
static void load_builtins(void *library, const fd_nvrtc *nvrtc) {
    Dl_info found;
    int major = 0;
    int minor = 0;
    if (dladdr(dlsym(library, "nvrtcVersion"), &found) && !nvrtc->nvrtcVersion(&major, &minor)) {
        char path[PATH_MAX];
        const int folder = (int)(fd_base_name(found.dli_fname) - found.dli_fname);
        snprintf(path, sizeof path, "%.*slibnvrtc-builtins.so.%d.%d", folder, found.dli_fname,
                 major, minor);
        (void)dlopen(path, RTLD_LAZY);
    }
}

fd_status fd_load_nvrtc(fd_nvrtc *functions, fd_error *error) {
    void *library =
        open_library("FIRSTDIFF_NVRTC",
                     (const char *[]){"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so", NULL});
    if (!library) {
        return FD_FAIL(error, FD_MISSING,
                       "NVRTC, which compiles the GPU's kernel, cannot be loaded (%s); install a "
                       "CUDA build of torch, or set FIRSTDIFF_NVRTC to the path of libnvrtc.so",
                       dlerror());
    }
    const char *missing = NULL;
    FD_NVRTC_FUNCTIONS(FIND)
    if (missing) {
        return FD_FAIL(error, FD_INCOMPATIBLE, "NVRTC lacks %s; use that of CUDA 12 or later",
                       missing);
    }
    load_builtins(library, functions);
    return FD_OK;
}

fd_status fd_driver_failure(const fd_driver *driver, const char *function, fd_cu_result result,
                            fd_error *error) {
    const char *text = NULL;
    const bool is_known = driver->cuGetErrorString(result, &text) == FD_CU_SUCCESS;
    return FD_FAIL(error, FD_IO, "the GPU's driver failed in %s with error %u (%s)", function,
                   result, is_known ? text : "unknown");
}
