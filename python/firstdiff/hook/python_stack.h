/* The Python frames of the calling thread, which may or may not hold the GIL. */
#ifndef FD_HOOK_PYTHON_STACK_H
#define FD_HOOK_PYTHON_STACK_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Valid while the frame is running. Equal keys mean the same place in the same code. */
typedef struct fd_python_frame {
    void *code;
    int position;
    uint64_t key;
} fd_python_frame;

typedef struct fd_python_place {
    char file[4096];
    char function[256];
    uint32_t line;
} fd_python_place;

/* Innermost first. Returns 0 on a thread that runs no Python. */
int fd_python_frames(fd_python_frame *frames, int capacity);
void fd_python_describe(const fd_python_frame *frame, fd_python_place *place);

#ifdef __cplusplus
}
#endif
#endif
