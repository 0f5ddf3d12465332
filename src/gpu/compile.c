#include "gpu/compile.h"

#include <stdbool.h>

#include "gpu/driver.h"

extern const unsigned char fd_gpu_kernel_source[], fd_gpu_job_source[], fd_gpu_numbers_source[];

/* Every NVRTC from 12 on can write PTX for this, which a later GPU's driver compiles further. */
enum { PORTABLE_CAPABILITY = 75 };

typedef struct compilation {
    fd_arena *arena;
    fd_nvrtc nvrtc;
    fd_nvrtc_program program;
} compilation;

/* "" if there is none. */
static const char *fetch(const compilation *job,
                         fd_cu_result (*measure)(fd_nvrtc_program, size_t *),
                         fd_cu_result (*copy)(fd_nvrtc_program, char *)) {
    size_t size = 0;
    if (measure(job->program, &size)) {
        return "";
    }
    char *bytes = FD_NEW(job->arena, char, size + 1);
    return copy(job->program, bytes) ? "" : bytes;
}

static fd_status compile_for(compilation *job, int capability, bool as_ptx, const char **image,
                             fd_error *error) {
    const fd_nvrtc *nvrtc = &job->nvrtc;
    const char *const headers[] = {(const char *)fd_gpu_job_source,
                                   (const char *)fd_gpu_numbers_source};
    const char *const names[] = {"job.h", "numbers.cuh"};
    const char *const options[] = {
        fd_format(job->arena, "--gpu-architecture=%s_%d", as_ptx ? "compute" : "sm", capability)};
    if (nvrtc->nvrtcCreateProgram(&job->program, (const char *)fd_gpu_kernel_source, "kernel.cu",
                                  FD_COUNT(headers), headers, names)) {
        return FD_OUT_OF_MEMORY(error);
    }
    if (nvrtc->nvrtcCompileProgram(job->program, FD_COUNT(options), options)) {
        *image = "";
    } else if (as_ptx) {
        *image = fetch(job, nvrtc->nvrtcGetPTXSize, nvrtc->nvrtcGetPTX);
    } else {
        *image = fetch(job, nvrtc->nvrtcGetCUBINSize, nvrtc->nvrtcGetCUBIN);
    }
    const char *log = fetch(job, nvrtc->nvrtcGetProgramLogSize, nvrtc->nvrtcGetProgramLog);
    nvrtc->nvrtcDestroyProgram(&job->program);
    if (**image) {
        return FD_OK;
    }
    return FD_FAIL(error, FD_INCOMPATIBLE,
                   "NVRTC cannot compile the kernel for this GPU; it needs CUDA 12 or later and "
                   "compute capability 7.0 or more. With %s it says: %.600s",
                   options[0], log);
}

fd_status fd_gpu_compile(fd_arena *arena, int capability, const char **image, fd_error *error) {
    compilation job = {.arena = arena};
    FD_TRY(fd_load_nvrtc(&job.nvrtc, error));
    const fd_status status = compile_for(&job, capability, false, image, error);
    /* The GPU may be newer than this NVRTC. */
    const bool has_fallback = status != FD_OK && capability > PORTABLE_CAPABILITY &&
                              compile_for(&job, PORTABLE_CAPABILITY, true, image, NULL) == FD_OK;
    return has_fallback ? FD_OK : status;
}
