/* Reads the tables of a trace into a pool, which keeps one copy of what ranks repeat. */
#include "base/text.h"
#include "trace/extent.h"
#include "trace/format.h"
#include "trace/op_classes.h"
#include "trace/scan.h"
#include <string.h>

/* Several times as fast as fd_hash_bytes, and weaker: a collision only costs a copy. */
static uint64_t quick_hash(const uint8_t *bytes, size_t size) {
    uint64_t hash = size;
    for (; size >= sizeof hash; bytes += sizeof hash, size -= sizeof hash) {
        uint64_t word = 0;
        memcpy(&word, bytes, sizeof word);
        hash = (hash << 23 | hash >> 41) + word * 0x9e3779b97f4a7c15U;
    }
    while (size--) {
        hash = hash * 257 + *bytes++;
    }
    return hash;
}

/* A copy of the bytes with a NUL after them, which others may have been given too. */
static const void *pool_share(fd_pool *pool, const void *bytes, size_t size) {
    const uint64_t hash = quick_hash(bytes, size);
    const uint64_t number = fd_map_get(&pool->by_hash, hash);
    const fd_pool_item *known = number ? &pool->items.items[number - 1] : NULL;
    if (known && known->size == size && (!size || memcmp(known->bytes, bytes, size) == 0)) {
        return known->bytes;
    }
    const fd_pool_item item = {fd_copy_string(pool->arena, bytes, size), size};
    FD_PUSH(&pool->index, pool->items, item);
    fd_map_put(&pool->index, &pool->by_hash, hash, pool->items.count);
    return item.bytes;
}

/* The pool compares bytes, so each structure is zeroed first, padding and all. */

#define TAKE_FROM(cursor, table) ((table).items[fd_take_below(cursor, (table).count)])

static void read_frame(const fd_definitions *tables, fd_cursor *record) {
    fd_process *process = tables->process;
    fd_frame frame;
    memset(&frame, 0, sizeof frame);
    frame.caller = TAKE_FROM(record, process->frames);
    frame.file = TAKE_FROM(record, process->strings);
    frame.function = TAKE_FROM(record, process->strings);
    frame.line = fd_take_varint(record);
    FD_PUSH(tables->drafts, process->frames, pool_share(tables->pool, &frame, sizeof frame));
}

static const int64_t *read_dims(fd_pool *pool, fd_cursor *record, int ndim, bool is_signed) {
    int64_t dims[FD_MAX_DIMS];
    for (int dim = 0; dim < ndim; dim++) {
        const uint64_t value = fd_take_varint(record);
        dims[dim] = is_signed ? fd_unzigzag(value) : (int64_t)(value & INT64_MAX);
    }
    return pool_share(pool, ndim ? (const void *)dims : "", (size_t)ndim * sizeof *dims);
}

static void read_layout(const fd_definitions *tables, fd_cursor *record) {
    fd_pool *pool = tables->pool;
    fd_layout layout;
    memset(&layout, 0, sizeof layout);
    layout.dtype = fd_take_below(record, FD_DTYPE_COUNT);
    layout.device = fd_take_below(record, FD_OTHER_DEVICE + 1);
    layout.device_index = fd_take_varint(record);
    layout.ndim = (int)fd_take_below(record, FD_MAX_DIMS + 1);
    const bool is_shard = fd_take_varint(record);
    layout.shape = read_dims(pool, record, layout.ndim, false);
    layout.strides = read_dims(pool, record, layout.ndim, true);
    if (is_shard) {
        layout.global_shape = read_dims(pool, record, layout.ndim, false);
        layout.global_offset = read_dims(pool, record, layout.ndim, false);
    }
    layout.signs = record->left ? fd_take_varint(record) & (FD_CONJUGATED | FD_NEGATED) : 0;
    const fd_tensor tensor = {.dtype = layout.dtype,
                              .ndim = layout.ndim,
                              .shape = layout.shape,
                              .strides = layout.strides,
                              .global_shape = layout.global_shape,
                              .global_offset = layout.global_offset};
    record->failed |= !fd_is_countable(&tensor);
    uint64_t elements = 1;
    for (int dim = 0; dim < layout.ndim; dim++) {
        elements *= (uint64_t)layout.shape[dim];
    }
    layout.elements = (int64_t)elements;
    layout.type_key = fd_type_key(&tensor);
    if (!record->failed) {
        fd_measure_layout(&layout);
        FD_PUSH(tables->drafts, tables->process->layouts, pool_share(pool, &layout, sizeof layout));
    }
}

static fd_op_classes classes_of(fd_pool *pool, const char *name) {
    uint64_t number = fd_map_get(&pool->op_names, (uintptr_t)name);
    if (!number) {
        FD_PUSH(&pool->index, pool->op_classes, fd_classes_of(name));
        number = pool->op_classes.count;
        fd_map_put(&pool->index, &pool->op_names, (uintptr_t)name, number);
    }
    return pool->op_classes.items[number - 1];
}

static void read_site(const fd_definitions *tables, fd_cursor *record) {
    fd_process *process = tables->process;
    fd_site site;
    memset(&site, 0, sizeof site);
    site.index = process->sites.count;
    site.kind = fd_take_below(record, FD_REGION + 1);
    site.role = fd_take_below(record, FD_ROLE_COUNT);
    site.phase = fd_take_below(record, FD_OTHER + 1);
    site.name = TAKE_FROM(record, process->strings);
    site.overload = TAKE_FROM(record, process->strings);
    site.parameters = TAKE_FROM(record, process->strings);
    site.stack = TAKE_FROM(record, process->frames);
    site.forward_stack = TAKE_FROM(record, process->frames);
    site.node = TAKE_FROM(record, process->strings);
    site.module = TAKE_FROM(record, process->strings);
    site.module_class = TAKE_FROM(record, process->strings);
    site.autocast = fd_take_below(record, FD_DTYPE_COUNT);
    site.traits = fd_take_varint(record);
    site.thread = fd_take_varint(record);
    site.stream = fd_take_varint(record);
    site.name_hash = fd_hash_string(site.name);
    site.class_hash = fd_hash_string(site.module_class);
    if (site.kind != FD_MARK) {
        site.classes = classes_of(tables->pool, site.name);
    }
    FD_PUSH(tables->drafts, process->sites, pool_share(tables->pool, &site, sizeof site));
}

static void read_fact(const fd_definitions *tables, fd_cursor *record) {
    fd_process *process = tables->process;
    fd_fact fact = {.key = TAKE_FROM(record, process->strings)};
    fact.value = TAKE_FROM(record, process->strings);
    fact.step = (int64_t)fd_take_below(record, FD_NUMBER_LIMIT);
    FD_PUSH(tables->drafts, process->facts, fact);
}

void fd_definitions_start(const fd_definitions *tables) {
    fd_process *process = tables->process;
    FD_PUSH(tables->drafts, process->strings, "");
    FD_PUSH(tables->drafts, process->frames, NULL);
    FD_PUSH(tables->drafts, process->layouts, NULL);
    FD_PUSH(tables->drafts, process->sites, NULL);
}

bool fd_definitions_read(const fd_definitions *tables, fd_cursor *payload) {
    while (payload->left) {
        const uint64_t table = fd_take_varint(payload);
        fd_cursor record = fd_take_record(payload);
        if (table == FD_TABLE_STRING) {
            FD_PUSH(tables->drafts, tables->process->strings,
                    pool_share(tables->pool, record.at, record.left));
        } else if (table == FD_TABLE_FRAME) {
            read_frame(tables, &record);
        } else if (table == FD_TABLE_LAYOUT) {
            read_layout(tables, &record);
        } else if (table == FD_TABLE_SITE) {
            read_site(tables, &record);
        } else if (table == FD_TABLE_FACT) {
            read_fact(tables, &record);
        }
        if (record.failed) {
            return false;
        }
    }
    return true;
}

#define SHARE(pool, table)                                                         \
    ((table).items = (__typeof__((table).items))pool_share(                        \
         pool, (table).items, (table).count * sizeof(__typeof__(*(table).items))), \
     (table).capacity = (table).count)

void fd_definitions_finish(const fd_definitions *tables) {
    fd_process *process = tables->process;
    SHARE(tables->pool, process->strings);
    SHARE(tables->pool, process->frames);
    SHARE(tables->pool, process->layouts);
    SHARE(tables->pool, process->sites);
    SHARE(tables->pool, process->facts);
}
