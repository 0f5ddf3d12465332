/* Memory that is freed all at once, and growable arrays inside it.
 *
 * An allocation never returns NULL. When memory runs out, it jumps back to the innermost
 * fd_catch_oom of its thread, which returns FD_NO_MEMORY. So every entry point runs under a guard,
 * and keeps its arenas and open files where the guard's caller can release them. */
#ifndef FD_BASE_ARENA_H
#define FD_BASE_ARENA_H

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>

#include "base/error.h"

/* A request of FD_OWN_BLOCK bytes or more gets a block to itself, so that a vector can be resized.
 */
enum { FD_ALIGNMENT = 16, FD_OWN_BLOCK = 8 << 10 };

/* All zeros is an empty arena. It may be copied to move it. */
typedef struct fd_arena {
    struct fd_block *blocks;
    char *next;
    size_t room;
    size_t bytes;
    /* If this is set before its first use, the arena keeps to that budget, also after it is freed.
     */
    struct fd_spill *spill;
    bool is_in_files; /* once it has gone there, it stays until it is freed */
} fd_arena;

fd_status fd_catch_oom(fd_status (*body)(void *context, fd_error *error), void *context,
                       fd_error *error);

/* The same, and until it returns this thread uses the blocks of freed arenas again. Memory that
 * goes back to the system and comes anew costs more than what is then written to it. */
fd_status fd_catch_oom_recycling(fd_status (*body)(void *context, fd_error *error), void *context,
                                 fd_error *error);

/* A guard for a helper thread, which recycles with the thread that gave it its spares. Helpers are
 * numbered from 1. */
typedef struct fd_spares fd_spares;
fd_spares *fd_own_spares(void);
fd_status fd_catch_oom_sharing(fd_spares *spares, unsigned helper,
                               fd_status (*body)(void *context, fd_error *error), void *context);

/* Leaves as a failed allocation does, for a function that has cleaned up after an inner guard. */
_Noreturn void fd_throw_oom(void);

/* Zeroed, and aligned for any type. */
void *fd_allocate(fd_arena *arena, size_t count, size_t size) __attribute__((returns_nonnull));
/* The slow path of fd_take_room. */
void *fd_take_new_room(fd_arena *arena, size_t count, size_t size) __attribute__((returns_nonnull));
void *fd_copy(fd_arena *arena, const void *bytes, size_t size) __attribute__((returns_nonnull));
char *fd_copy_string(fd_arena *arena, const char *text, size_t length)
    __attribute__((returns_nonnull));
char *fd_format(fd_arena *arena, const char *format, ...) FD_PRINTF(2);
char *fd_vformat(fd_arena *arena, const char *format, va_list arguments);
void fd_arena_free(fd_arena *arena);
/* Says that an arena will grow by about so much. It may then go to files from the start. */
void fd_arena_expect(fd_arena *arena, size_t size);

/* As fd_allocate, but not zeroed. */
static inline void *fd_take_room(fd_arena *arena, size_t count, size_t size) {
    const size_t total = (count * size + FD_ALIGNMENT - 1) & ~(size_t)(FD_ALIGNMENT - 1);
    if ((count | size | total) >= FD_OWN_BLOCK || total >= arena->room) {
        return fd_take_new_room(arena, count, size);
    }
    arena->room -= total;
    arena->next += total;
    return arena->next - total;
}

/* Returns `items` with room for `needed` of them. The added room is not zeroed. */
void *fd_grow(fd_arena *arena, void *items, size_t *capacity, size_t needed, size_t size)
    __attribute__((returns_nonnull));

#define FD_NEW(arena, type, count) ((type *)fd_allocate(arena, count, sizeof(type)))
#define FD_COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* All zeros is an empty vector. */
#define FD_VECTOR(type)  \
    struct {             \
        type *items;     \
        size_t count;    \
        size_t capacity; \
    }

#define FD_RESERVE(arena, vector, needed)                                                     \
    ((vector).items && (vector).capacity >= (needed)                                          \
         ? (void)0                                                                            \
         : (void)((vector).items = fd_grow(arena, (void *)(vector).items, &(vector).capacity, \
                                           needed, sizeof(__typeof__(*(vector).items)))))

#define FD_PUSH(arena, vector, ...)                     \
    do {                                                \
        FD_RESERVE(arena, vector, (vector).count + 1);  \
        (vector).items[(vector).count] = (__VA_ARGS__); \
        (vector).count++;                               \
    } while (0)

/* Gives a vector items of its own, which can then be changed. */
#define FD_DETACH(arena, vector)                           \
    ((vector).capacity = (vector).count,                   \
     (vector).items = (__typeof__((vector).items))fd_copy( \
         arena, (const void *)(vector).items,              \
         (vector).count * sizeof(__typeof__(*(vector).items))))

typedef FD_VECTOR(const char *) fd_strings;

#endif
