#include "base/arena.h"

#include <pthread.h>
#include <setjmp.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/spill.h"

enum {
    SHARED_BLOCK = 32 << 10,
    FIRST_VECTOR_BYTES = 48,
    SIZE_CLASSES = 48,
    LANES = 4,
    MOST_SPARE_BYTES = 128 << 20,
    HUGE_PAGE = 2 << 20
};

typedef struct fd_block {
    _Alignas(FD_ALIGNMENT) struct fd_block *previous;
    struct fd_block *next;
    size_t capacity;
    bool is_in_file;
    uint8_t lane; /* of the thread that took it */
} fd_block;

/* A thread gets back the blocks that it had, if it can, since its core's cache may still hold them.
 */
struct fd_spares {
    pthread_mutex_t lock;
    fd_block *by_class[SIZE_CLASSES][LANES];
    size_t bytes;
};

static _Thread_local jmp_buf *innermost_guard;
static _Thread_local fd_spares *recycled;
static _Thread_local uint8_t own_lane;

_Noreturn void fd_throw_oom(void) { longjmp(*innermost_guard, 1); }

fd_status fd_catch_oom(fd_status (*body)(void *context, fd_error *error), void *context,
                       fd_error *error) {
    jmp_buf *const volatile outer = innermost_guard;
    jmp_buf guard;
    if (setjmp(guard)) {
        innermost_guard = outer;
        return FD_OUT_OF_MEMORY(error);
    }
    innermost_guard = &guard;
    const fd_status status = body(context, error);
    innermost_guard = outer;
    return status;
}

static void free_blocks(fd_block *block) {
    while (block) {
        fd_block *next = block->next;
        free(block);
        block = next;
    }
}

static void free_spares(fd_spares *spares) {
    pthread_mutex_lock(&spares->lock);
    for (int i = 0; i < SIZE_CLASSES; i++) {
        for (int lane = 0; lane < LANES; lane++) {
            free_blocks(spares->by_class[i][lane]);
            spares->by_class[i][lane] = NULL;
        }
    }
    spares->bytes = 0;
    pthread_mutex_unlock(&spares->lock);
}

fd_status fd_catch_oom_recycling(fd_status (*body)(void *context, fd_error *error), void *context,
                                 fd_error *error) {
    fd_spares own = {.lock = PTHREAD_MUTEX_INITIALIZER};
    fd_spares *outer = recycled;
    /* AddressSanitizer must see each block freed. */
#ifndef __SANITIZE_ADDRESS__
    recycled = outer ? outer : &own;
#endif
    const fd_status status = fd_catch_oom(body, context, error);
    recycled = outer;
    free_spares(&own);
    return status;
}

fd_spares *fd_own_spares(void) { return recycled; }

fd_status fd_catch_oom_sharing(fd_spares *spares, unsigned helper,
                               fd_status (*body)(void *context, fd_error *error), void *context) {
    recycled = spares;
    own_lane = helper % LANES;
    return fd_catch_oom(body, context, NULL);
}

/* Four sizes to each doubling. */
static size_t class_size(int number) {
    return (size_t)(4 + number % 4) * (FD_OWN_BLOCK / 4) << number / 4;
}

/* The first class that holds `size`, or SIZE_CLASSES. */
static int class_of(size_t size) {
    if (size <= FD_OWN_BLOCK) {
        return 0;
    }
    const size_t quarters = (size - 1) / (FD_OWN_BLOCK / 4);
    const int doublings = 61 - __builtin_clzll(quarters);
    const int number = 4 * doublings + (int)(quarters >> doublings) - 3;
    return number < SIZE_CLASSES ? number : SIZE_CLASSES;
}

static size_t total_size(size_t count, size_t size) {
    size_t total = 0;
    if (__builtin_mul_overflow(count, size, &total) || total > SIZE_MAX / 4) {
        fd_throw_oom();
    }
    return total;
}

static fd_block *take_spare(int number) {
    pthread_mutex_lock(&recycled->lock);
    fd_block *block = NULL;
    for (int i = 0; !block && i < LANES; i++) {
        block = recycled->by_class[number][(own_lane + i) % LANES];
    }
    if (block) {
        recycled->by_class[number][block->lane] = block->next;
        recycled->bytes -= block->capacity;
    }
    pthread_mutex_unlock(&recycled->lock);
    return block;
}

/* In an analysis a large block is filled at once, and its page faults would cost more than that. */
static fd_block *allocate_block(size_t capacity) {
    fd_block *block = malloc(sizeof *block + capacity);
    if (block && recycled && capacity >= (size_t)2 * HUGE_PAGE) {
        const size_t skipped = -(uintptr_t)block % HUGE_PAGE;
        madvise((char *)block + skipped, (capacity - skipped) / HUGE_PAGE * HUGE_PAGE,
                MADV_HUGEPAGE);
    }
    return block;
}

/* NULL if memory has run out. */
static fd_block *heap_block(fd_spill *spill, size_t size) {
    const int number = recycled ? class_of(size) : SIZE_CLASSES;
    const size_t capacity = number < SIZE_CLASSES ? class_size(number) : size;
    fd_block *block = number < SIZE_CLASSES ? take_spare(number) : NULL;
    block = block ? block : allocate_block(capacity);
    if (block) {
        *block = (fd_block){.capacity = capacity, .lane = own_lane};
    }
    if (block && spill) {
        spill->heap_bytes += capacity;
    }
    return block;
}

static size_t aligned(size_t size) {
    return (size + FD_ALIGNMENT - 1) & ~(size_t)(FD_ALIGNMENT - 1);
}

/* NULL if there can be none. */
static fd_block *file_block(fd_spill *spill, size_t size) {
    fd_block *block = fd_spill_take(spill, sizeof *block + aligned(size));
    if (block) {
        *block = (fd_block){.capacity = aligned(size), .is_in_file = true};
    }
    if (block && recycled) {
        free_spares(recycled);
    }
    return block;
}

void fd_arena_expect(fd_arena *arena, size_t size) {
    arena->is_in_files |= arena->spill && fd_belongs_in_files(arena->spill, size);
}

static bool needs_file(const fd_arena *arena, size_t size) {
    return arena->spill && (arena->is_in_files || !fd_fits_in_heap(arena->spill, size));
}

static void *take_block(fd_arena *arena, size_t size) {
    fd_block *block = needs_file(arena, size) ? file_block(arena->spill, size) : NULL;
    arena->is_in_files = block;
    block = block ? block : heap_block(arena->spill, size);
    if (!block) {
        fd_throw_oom();
    }
    block->next = arena->blocks;
    if (block->next) {
        block->next->previous = block;
    }
    arena->blocks = block;
    arena->bytes += size;
    return block + 1;
}

static bool recycle(fd_block *block) {
    const int number = recycled ? class_of(block->capacity) : SIZE_CLASSES;
    if (number == SIZE_CLASSES || class_size(number) != block->capacity) {
        return false;
    }
    pthread_mutex_lock(&recycled->lock);
    const bool has_room = recycled->bytes + block->capacity <= MOST_SPARE_BYTES;
    if (has_room) {
        block->next = recycled->by_class[number][block->lane];
        recycled->by_class[number][block->lane] = block;
        recycled->bytes += block->capacity;
    }
    pthread_mutex_unlock(&recycled->lock);
    return has_room;
}

static void release_block(fd_spill *spill, fd_block *block) {
    if (block->is_in_file) {
        fd_spill_give_back(spill, block, sizeof *block + block->capacity);
        return;
    }
    if (spill) {
        spill->heap_bytes -= block->capacity;
    }
    if (!recycle(block)) {
        free(block);
    }
}

static void remove_block(fd_arena *arena, fd_block *block, size_t size) {
    *(block->previous ? &block->previous->next : &arena->blocks) = block->next;
    if (block->next) {
        block->next->previous = block->previous;
    }
    arena->bytes -= size;
    release_block(arena->spill, block);
}

static void *resize_block(fd_arena *arena, void *items, size_t old_size, size_t size) {
    fd_block *block = realloc((fd_block *)items - 1, sizeof *block + size);
    if (!block) {
        fd_throw_oom();
    }
    if (arena->spill) {
        arena->spill->heap_bytes += size - block->capacity;
    }
    block->capacity = size;
    *(block->previous ? &block->previous->next : &arena->blocks) = block;
    if (block->next) {
        block->next->previous = block;
    }
    arena->bytes += size - old_size;
    return block + 1;
}

static void *take(fd_arena *arena, size_t size) {
    if (size >= FD_OWN_BLOCK) {
        return take_block(arena, size);
    }
    size = aligned(size);
    if (!arena->next || size > arena->room) {
        /* The search for a free part of a file takes longer the more blocks there are. */
        const size_t room =
            arena->is_in_files ? SHARED_BLOCK + aligned(arena->bytes / 64) : SHARED_BLOCK;
        arena->next = take_block(arena, room);
        arena->room = room;
    }
    char *start = arena->next;
    arena->next += size;
    arena->room -= size;
    return start;
}

void *fd_take_new_room(fd_arena *arena, size_t count, size_t size) {
    return take(arena, total_size(count, size));
}

void *fd_allocate(fd_arena *arena, size_t count, size_t size) {
    const size_t total = total_size(count, size);
    return memset(take(arena, total), 0, total);
}

void *fd_copy(fd_arena *arena, const void *bytes, size_t size) {
    void *copy = take(arena, size);
    return size ? memcpy(copy, bytes, size) : copy;
}

char *fd_copy_string(fd_arena *arena, const char *text, size_t length) {
    char *copy = take(arena, length + 1);
    if (length) {
        memcpy(copy, text, length);
    }
    copy[length] = '\0';
    return copy;
}

char *fd_vformat(fd_arena *arena, const char *format, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    const int length = vsnprintf(NULL, 0, format, again);
    va_end(again);
    const size_t size = length > 0 ? (size_t)length + 1 : 1;
    char *text = fd_allocate(arena, size, 1);
    vsnprintf(text, size, format, arguments);
    return text;
}

char *fd_format(fd_arena *arena, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = fd_vformat(arena, format, arguments);
    va_end(arguments);
    return text;
}

void *fd_grow(fd_arena *arena, void *items, size_t *capacity, size_t needed, size_t size) {
    size_t grown = *capacity ? *capacity * 2 : (FIRST_VECTOR_BYTES + size - 1) / size;
    grown = grown < needed ? needed : grown;
    const size_t old_size = *capacity * size;
    const size_t new_size = total_size(grown, size);
    fd_block *own = items && old_size >= FD_OWN_BLOCK ? (fd_block *)items - 1 : NULL;
    void *moved = NULL;
    if (own && !own->is_in_file && !needs_file(arena, new_size - old_size)) {
        moved = resize_block(arena, items, old_size, new_size);
    } else {
        moved = take(arena, new_size);
        if (items) {
            memcpy(moved, items, old_size);
        }
        if (own) {
            remove_block(arena, own, old_size);
        }
    }
    *capacity = grown;
    return moved;
}

void fd_arena_free(fd_arena *arena) {
    fd_block *block = arena->blocks;
    *arena = (fd_arena){.spill = arena->spill};
    while (block) {
        fd_block *next = block->next;
        release_block(arena->spill, block);
        block = next;
    }
}
