#include "analysis/races/mem_access.h"

#include "analysis/ops/kernels.h"
#include "graph/dataflow.h"

static void add_accesses(fd_arena *arena, fd_node *node, const fd_op *op, bool reads_only,
                         fd_touches *touches) {
    for (uint32_t i = 0; op->order && i < op->access_count; i++) {
        const fd_access *access = &op->accesses[i];
        const fd_memory *memory = &op->order->memory[i];
        const fd_span hull = fd_access_hull(access);
        const uint64_t base =
            memory->address ? memory->address : access->storage << 40 | 1ULL << 63;
        const fd_touch touch = {node, access, memory, base + (uint64_t)hull.start,
                                base + (uint64_t)hull.end};
        if (memory->is_followed && touch.start < touch.end &&
            (access->use == FD_READS || (!reads_only && fd_changes_memory(op, access)))) {
            FD_PUSH(arena, *touches, touch);
        }
    }
}

void fd_add_touches(fd_arena *arena, fd_node *node, fd_touches *touches) {
    const fd_node *launch = node->op->order && fd_kind_of(node) == FD_WAIT ? fd_linked(node) : NULL;
    if (launch) {
        add_accesses(arena, node, launch->op, true, touches);
    }
    add_accesses(arena, node, node->op, false, touches);
}

/* Memory that changes pools has been back with the driver, which waits for every stream. */
static fd_clash kinship(const fd_touch *earlier, const fd_touch *later) {
    const fd_memory *a = earlier->memory;
    const fd_memory *b = later->memory;
    if (a->born == b->born) {
        const bool is_same = a->born || earlier->access->storage == later->access->storage;
        return is_same ? FD_SAME_MEMORY : FD_NO_CLASH;
    }
    return a->born && a->born < b->born && a->pool == b->pool ? FD_REUSED_MEMORY : FD_NO_CLASH;
}

static bool share_bytes(fd_clash_room *room, const fd_touch *a, const fd_touch *b) {
    const bool is_exact[] = {fd_access_spans(room->arena, a->access, &room->spans[0]),
                             fd_access_spans(room->arena, b->access, &room->spans[1])};
    /* Two views with very many gaps may well lie in each other's. */
    if (!is_exact[0] && !is_exact[1]) {
        return a->start == b->start;
    }
    const uint64_t shift = b->memory->address - a->memory->address;
    for (size_t i = 0; i < room->spans[1].count; i++) {
        fd_span *span = &room->spans[1].items[i];
        *span = (fd_span){(int64_t)((uint64_t)span->start + shift),
                          (int64_t)((uint64_t)span->end + shift)};
    }
    return fd_spans_overlap(&room->spans[0], &room->spans[1]);
}

fd_clash fd_clash_of(fd_clash_room *room, const fd_touch *earlier, const fd_touch *later) {
    if (earlier->start >= later->end || later->start >= earlier->end ||
        !(fd_touch_writes(earlier) || fd_touch_writes(later))) {
        return FD_NO_CLASH;
    }
    const fd_clash clash = kinship(earlier, later);
    return clash && share_bytes(room, earlier, later) ? clash : FD_NO_CLASH;
}

fd_clash fd_find_clash(fd_arena *arena, fd_node *earlier, fd_node *later, fd_touch found[2]) {
    fd_touches touches[2] = {{0}, {0}};
    fd_add_touches(arena, earlier, &touches[0]);
    fd_add_touches(arena, later, &touches[1]);
    fd_clash_room room = {.arena = arena};
    fd_clash best = FD_NO_CLASH;
    /* From the end, where the writes are, since they say more than the reads of the same bytes. */
    for (size_t k = touches[1].count; k-- > 0 && best != FD_SAME_MEMORY;) {
        for (size_t i = touches[0].count; i-- > 0 && best != FD_SAME_MEMORY;) {
            const fd_clash clash = fd_clash_of(&room, &touches[0].items[i], &touches[1].items[k]);
            if (clash == FD_SAME_MEMORY || (clash && !best)) {
                best = clash;
                found[0] = touches[0].items[i];
                found[1] = touches[1].items[k];
            }
        }
    }
    return best;
}

uint64_t fd_waited_until(const fd_node *node, uint32_t stream) {
    const fd_stream_order *order = node->op->order;
    for (uint32_t i = 0; i < order->after_count; i++) {
        if (order->after[i].stream == stream) {
            return order->after[i].time;
        }
    }
    return 0;
}
