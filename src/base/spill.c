/* All arenas share a few large files, and a part that is given back is used again. That spares the
 * kernel from supplying new pages, and lets it map each window with one huge page. */
#include "base/spill.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/paging.h"

enum { DISK_LEFT_FREE = 1 << 30, SMALLEST_HEAP = 1 << 20, FILE_UNIT = 2 << 20 };

typedef struct fd_extent {
    char *start;
    size_t size;
} fd_extent;

static size_t at_least(size_t size, size_t least) { return size > least ? size : least; }

/* What the heap may grow to once there are files. The rest of the budget is for their windows. */
static size_t heap_share(const fd_spill *spill) {
    return at_least(spill->budget / 4, SMALLEST_HEAP);
}

/* The heap may have filled the budget before the first file. The windows still get half. */
static size_t window_share(const fd_spill *spill) {
    const size_t heap = at_least(spill->heap_bytes, heap_share(spill));
    return at_least(heap < spill->budget ? spill->budget - heap : 0, spill->budget / 2);
}

bool fd_belongs_in_files(const fd_spill *spill, size_t size) {
    return size > at_least(spill->budget / 2, SMALLEST_HEAP);
}

bool fd_fits_in_heap(const fd_spill *spill, size_t size) {
    const size_t total = spill->heap_bytes + size;
    return total <= heap_share(spill) || (!spill->mapped_bytes && total <= spill->budget) ||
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

/* How many extents start before the address. */
static size_t count_before(const fd_extents *extents, const void *address) {
    size_t low = 0;
    for (size_t high = extents->count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if ((uintptr_t)extents->items[middle].start < (uintptr_t)address) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

static bool insert_extent(fd_extents *extents, fd_extent added) {
    fd_extent *items = realloc(extents->items, (extents->count + 1) * sizeof *items);
    if (!items) {
        return false;
    }
    extents->items = items;
    const size_t place = count_before(extents, added.start);
    memmove(items + place + 1, items + place, (extents->count++ - place) * sizeof *items);
    // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): the place is at most the old count
    items[place] = added;
    return true;
}

static void remove_extent(fd_extents *extents, size_t place) {
    memmove(extents->items + place, extents->items + place + 1,
            (--extents->count - place) * sizeof *extents->items);
}

/* Joins it with its neighbours. If memory runs out, it is just not used again. */
static void add_unused(fd_extents *unused, fd_extent added) {
    const size_t place = count_before(unused, added.start);
    if (place < unused->count && unused->items[place].start == added.start + added.size) {
        added.size += unused->items[place].size;
        remove_extent(unused, place);
    }
    if (place && (uintptr_t)unused->items[place - 1].start + unused->items[place - 1].size ==
                     (uintptr_t)added.start) {
        unused->items[place - 1].size += added.size;
    } else {
        insert_extent(unused, added);
    }
}

/* From the smallest extent that will do, which keeps new files untouched for as long as may be. */
static void *take_unused(fd_extents *unused, size_t size) {
    fd_extent *best = NULL;
    for (size_t i = 0; i < unused->count; i++) {
        if (unused->items[i].size >= size && (!best || unused->items[i].size < best->size)) {
            best = &unused->items[i];
        }
    }
    if (!best) {
        return NULL;
    }
    char *start = best->start;
    *best = (fd_extent){start + size, best->size - size};
    if (!best->size) {
        remove_extent(unused, (size_t)(best - unused->items));
    }
    return start;
}

/* Each adds at least a quarter, so that there are few. */
static bool add_file(fd_spill *spill, size_t needed) {
    const size_t wanted = needed > spill->mapped_bytes / 4 ? needed : spill->mapped_bytes / 4;
    const size_t size = (wanted / FILE_UNIT + 1) * FILE_UNIT;
    const fd_extent file = {map_anywhere(size), size};
    if (!file.start) {
        return false;
    }
    if (!insert_extent(&spill->files, file)) {
        munmap(file.start, size);
        return false;
    }
    spill->mapped_bytes += size;
    fd_start_paging(file.start, size);
    add_unused(&spill->unused, file);
    return true;
}

void *fd_spill_take(fd_spill *spill, size_t size) {
    pthread_mutex_lock(&spill->lock);
    void *bytes = take_unused(&spill->unused, size);
    if (!bytes && !spill->has_failed) {
        spill->has_failed = !add_file(spill, size);
        bytes = take_unused(&spill->unused, size);
    }
    pthread_mutex_unlock(&spill->lock);
    if (bytes) {
        spill->file_bytes += size;
        fd_note_paged_use(size, window_share(spill));
    }
    return bytes;
}

void fd_spill_give_back(fd_spill *spill, void *bytes, size_t size) {
    pthread_mutex_lock(&spill->lock);
    add_unused(&spill->unused, (fd_extent){bytes, size});
    pthread_mutex_unlock(&spill->lock);
    spill->file_bytes -= size;
}

void fd_spill_close(fd_spill *spill) {
    for (size_t i = 0; i < spill->files.count; i++) {
        fd_stop_paging(spill->files.items[i].start);
        munmap(spill->files.items[i].start, spill->files.items[i].size);
    }
    free(spill->files.items);
    free(spill->unused.items);
    pthread_mutex_destroy(&spill->lock);
}
