#include "base/spill.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/paging.h"

enum { DISK_LEFT_FREE = 1 << 30, SMALLEST_HEAP = 1 << 20 };

size_t fd_shared_heap_bytes(const fd_spill *spill) {
    return spill->budget / 2 > SMALLEST_HEAP ? spill->budget / 2 : SMALLEST_HEAP;
}

bool fd_fits_in_heap(const fd_spill *spill, size_t size) {
    const size_t total = spill->heap_bytes + size;
    return total <= fd_shared_heap_bytes(spill) || (!spill->file_bytes && total <= spill->budget) ||
           spill->has_failed;
}

/* A file in a tmpfs would be memory all the same. */
static bool has_room_on_disk(const char *folder, size_t size) {
    struct statfs disk;
    return statfs(folder, &disk) == 0 && disk.f_type != TMPFS_MAGIC &&
           (uint64_t)disk.f_bavail * (uint64_t)disk.f_bsize >= (uint64_t)size + DISK_LEFT_FREE;
}

/* Its blocks are reserved at once, since a write to a mapping has no way to fail but a signal. */
static void *map_new_file(const char *folder, size_t size) {
    char path[4096];
    const int length = snprintf(path, sizeof path, "%s/firstdiff-XXXXXX", folder);
    const int descriptor = length < (int)sizeof path && has_room_on_disk(folder, size)
                               ? mkostemp(path, O_CLOEXEC)
                               : -1;
    if (descriptor < 0) {
        return NULL;
    }
    unlink(path);
    void *bytes = fallocate(descriptor, 0, 0, (off_t)size) == 0
                      ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0)
                      : MAP_FAILED;
    close(descriptor);
    if (bytes == MAP_FAILED) {
        return NULL;
    }
    madvise(bytes, size, MADV_HUGEPAGE);
    return bytes;
}

static void *map_anywhere(size_t size) {
    /* To exceed this limit is a signal too. */
    struct rlimit largest;
    if (getrlimit(RLIMIT_FSIZE, &largest) != 0 || size > largest.rlim_cur) {
        return NULL;
    }
    const char *chosen = getenv("TMPDIR");
    if (chosen && *chosen) {
        return map_new_file(chosen, size);
    }
    void *bytes = map_new_file("/tmp", size);
    return bytes ? bytes : map_new_file("/var/tmp", size);
}

void *fd_spill_map(fd_spill *spill, size_t size) {
    void *bytes = spill->has_failed ? NULL : map_anywhere(size);
    if (!bytes) {
        spill->has_failed = true;
        return NULL;
    }
    spill->file_bytes += size;
    fd_start_paging(bytes, size, spill->budget / 2);
    return bytes;
}

void fd_spill_unmap(fd_spill *spill, void *bytes, size_t size) {
    fd_stop_paging(bytes);
    munmap(bytes, size);
    spill->file_bytes -= size;
}
