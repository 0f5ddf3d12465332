/* An NVRTC that is older than the GPU, and so can only write PTX. */
#include <string.h>

#include "double.h"

enum { INVALID_OPTION = 5 };

static const char text[] = "no such architecture, or PTX";

static fd_cu_result measure(fd_nvrtc_program program, size_t *size) {
    *size = sizeof text;
    return !program;
}

static fd_cu_result copy(fd_nvrtc_program program, char *bytes) {
    memcpy(bytes, text, sizeof text);
    return !program;
}

fd_cu_result nvrtcVersion(int *major, int *minor) {
    *major = *minor = 0;
    return 0;
}

fd_cu_result nvrtcCreateProgram(fd_nvrtc_program *program, const char *source, const char *name,
                                int count, const char *const *headers, const char *const *names) {
    *program = (fd_nvrtc_program)source;
    return !name || !headers[count - 1] || !strstr(source, names[count - 1]);
}

fd_cu_result nvrtcCompileProgram(fd_nvrtc_program program, int count, const char *const *options) {
    return program && count && strstr(options[0], "=compute_") ? 0 : INVALID_OPTION;
}

fd_cu_result nvrtcDestroyProgram(fd_nvrtc_program *program) {
    *program = NULL;
    return 0;
}

fd_cu_result nvrtcGetProgramLogSize(fd_nvrtc_program, size_t *) __attribute__((alias("measure")));
fd_cu_result nvrtcGetCUBINSize(fd_nvrtc_program, size_t *) __attribute__((alias("measure")));
fd_cu_result nvrtcGetPTXSize(fd_nvrtc_program, size_t *) __attribute__((alias("measure")));
fd_cu_result nvrtcGetProgramLog(fd_nvrtc_program, char *) __attribute__((alias("copy")));
fd_cu_result nvrtcGetCUBIN(fd_nvrtc_program, char *) __attribute__((alias("copy")));
fd_cu_result nvrtcGetPTX(fd_nvrtc_program, char *) __attribute__((alias("copy")));
