/* Compiles the kernel as a job would, for each compute capability given, and says what came of it.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpu/compile.h"

int main(int count, char **words) {
    for (int i = 1; i < count; i++) {
        fd_arena arena = {0};
        fd_error error;
        const char *image = NULL;
        if (fd_gpu_compile(&arena, (int)strtol(words[i], NULL, 10), &image, &error) != FD_OK) {
            puts(error.message);
        } else if (strncmp(image, "\177ELF", 4) == 0) {
            puts("machine code");
        } else {
            puts(strstr(image, ".entry " FD_GPU_KERNEL_NAME) ? "PTX" : "something else");
        }
        fd_arena_free(&arena);
    }
    return 0;
}
