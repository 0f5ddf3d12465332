#include "base/files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/text.h"

int fd_open(const char *path, int flags) {
    int descriptor = -1;
    do {
        descriptor = open(path, flags | O_CLOEXEC, 0666);
    } while (descriptor < 0 && errno == EINTR);
    return descriptor;
}

fd_status fd_write_file(const char *path, int flags, const void *bytes, size_t size,
                        fd_error *error) {
    const int descriptor = fd_open(path, O_WRONLY | flags);
    int failure = descriptor < 0 ? errno : 0;
    for (size_t done = 0; !failure && done < size;) {
        const ssize_t count = write(descriptor, (const char *)bytes + done, size - done);
        if (count >= 0) {
            done += (size_t)count;
        } else if (errno != EINTR) {
            failure = errno;
        }
    }
    if (descriptor >= 0 && close(descriptor) != 0 && !failure && errno != EINTR) {
        failure = errno;
    }
    if (failure) {
        return FD_FAIL(error, failure == EEXIST ? FD_EXISTS : FD_IO,
                       "cannot write %s: %s; use a folder that you may write to and that has room",
                       path, strerror(failure));
    }
    return FD_OK;
}

char *fd_read_file(fd_arena *arena, const char *path, size_t limit, size_t *size) {
    struct stat status;
    if (stat(path, &status) != 0 || !S_ISREG(status.st_mode) || (size_t)status.st_size > limit) {
        return NULL;
    }
    const size_t expected = (size_t)status.st_size;
    char *text = FD_NEW(arena, char, expected + 1);
    const int descriptor = fd_open(path, O_RDONLY | O_NONBLOCK);
    if (descriptor < 0) {
        return NULL;
    }
    size_t done = 0;
    ssize_t count = 1;
    while (done < expected && (count > 0 || (count < 0 && errno == EINTR))) {
        count = read(descriptor, text + done, expected - done);
        done += count > 0 ? (size_t)count : 0;
    }
    close(descriptor);
    *size = done;
    return done == expected ? text : NULL;
}

typedef struct listing {
    fd_arena *arena;
    DIR *folder;
    fd_strings *names;
} listing;

static fd_status collect_names(void *context, fd_error *error) {
    (void)error;
    const listing *list = context;
    for (const struct dirent *entry; (entry = readdir(list->folder));) {
        if (!fd_equal(entry->d_name, ".") && !fd_equal(entry->d_name, "..")) {
            FD_PUSH(list->arena, *list->names, fd_format(list->arena, "%s", entry->d_name));
        }
    }
    return FD_OK;
}

static int by_name(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

int fd_list_folder(fd_arena *arena, const char *folder, fd_strings *names) {
    listing list = {arena, opendir(folder), names};
    if (!list.folder) {
        return errno;
    }
    const fd_status status = fd_catch_oom(collect_names, &list, NULL);
    closedir(list.folder);
    if (names->count) {
        qsort((void *)names->items, names->count, sizeof *names->items, by_name);
    }
    return status == FD_OK ? 0 : ENOMEM;
}

uint64_t fd_unique_number(void) {
    uint64_t number = 0;
    if (getrandom(&number, sizeof number, GRND_NONBLOCK) != sizeof number) {
        struct timespec now;
        clock_gettime(CLOCK_REALTIME, &now);
        number = fd_mix(fd_mix((uint64_t)getpid(), (uint64_t)now.tv_sec), (uint64_t)now.tv_nsec);
    }
    return number;
}
