/* Accesses to memory that streams share, and whether two of them clash. */
#ifndef FD_ANALYSIS_RACES_MEM_ACCESS_H
#define FD_ANALYSIS_RACES_MEM_ACCESS_H

#include "graph/graph.h"
#include "trace/extent.h"

typedef struct fd_touch {
    fd_node *node;
    const fd_access *access; /* a wait has its launch's inputs too, which are in use until then */
    const fd_memory *memory;
    uint64_t start; /* an address, or a stand-in for one if the trace has none */
    uint64_t end;
} fd_touch;

typedef FD_VECTOR(fd_touch) fd_touches;

typedef enum fd_clash {
    FD_NO_CLASH,
    FD_SAME_MEMORY,
    FD_REUSED_MEMORY /* the earlier tensor was freed, and its bytes were given to the later one */
} fd_clash;

/* Room for fd_clash_of to work in. Start it with its arena. */
typedef struct fd_clash_room {
    fd_arena *arena;
    fd_spans spans[2];
} fd_clash_room;

void fd_add_touches(fd_arena *arena, fd_node *node, fd_touches *touches);
/* Whether they share a byte that one of them writes, whatever orders them. */
fd_clash fd_clash_of(fd_clash_room *room, const fd_touch *earlier, const fd_touch *later);
/* Finds two accesses of these ops that clash, if it can in the same memory. */
fd_clash fd_find_clash(fd_arena *arena, fd_node *earlier, fd_node *later, fd_touch found[2]);

/* The time up to which the ops of `stream` are over before this op, which has an order, starts. */
uint64_t fd_waited_until(const fd_node *node, uint32_t stream);

static inline uint32_t fd_stream_of(const fd_node *node) { return node->op->site->stream; }
static inline bool fd_touch_writes(const fd_touch *touch) { return touch->access->use != FD_READS; }

/* The host's ops are over when they return. */
static inline bool fd_comes_before(const fd_node *earlier, const fd_node *later) {
    const uint32_t stream = fd_stream_of(earlier);
    return !stream || stream == fd_stream_of(later) ||
           fd_waited_until(later, stream) >= earlier->op->order->time;
}

#endif
