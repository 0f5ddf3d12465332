/* Whole files and folders. */
#ifndef FD_BASE_FILES_H
#define FD_BASE_FILES_H

#include <stdint.h>

#include "base/arena.h"

/* As open(2), but a signal does not interrupt it, and exec closes the file. */
int fd_open(const char *path, int flags);
/* `flags` are open(2)'s, beyond O_WRONLY. */
fd_status fd_write_file(const char *path, int flags, const void *bytes, size_t size,
                        fd_error *error);
/* With a NUL added. NULL if it is no regular file, cannot be read, or is longer than `limit`. */
char *fd_read_file(fd_arena *arena, const char *path, size_t limit, size_t *size);
/* Sorted names, without "." and "..". Returns 0, or an errno. */
int fd_list_folder(fd_arena *arena, const char *folder, fd_strings *names);
/* A number for naming a file, which no other process on any host is likely to choose. */
uint64_t fd_unique_number(void);

#endif
