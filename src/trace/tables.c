#include "trace/writer.h"

enum { LONGEST_DEFINITION = 6 + 4 * FD_MAX_DIMS, LONGEST_STRING = 1 << 20 };

static void define(fd_tables *tables, fd_table table, const void *bytes, size_t size) {
    fd_bytes_reserve(tables->arena, &tables->pending, size + (size_t)2 * FD_VARINT_BYTES);
    fd_put_varint(&tables->pending, table);
    fd_put_varint(&tables->pending, size);
    fd_put(&tables->pending, bytes, size);
}

static void define_fields(fd_tables *tables, fd_table table, const uint64_t *fields, size_t count) {
    uint8_t buffer[LONGEST_DEFINITION * FD_VARINT_BYTES];
    fd_bytes encoded = {buffer, 0, sizeof buffer};
    for (size_t i = 0; i < count; i++) {
        fd_put_varint(&encoded, fields[i]);
    }
    define(tables, table, buffer, encoded.count);
}

/* Every op and tensor comes here, and fd_mix for each field takes three times as long. */
static uint64_t key_of(const uint64_t *fields, size_t count) {
    uint64_t key = count;
    for (size_t i = 0; i < count; i++) {
        key = key * 0x9e3779b97f4a7c15U + (fields[i] ^ fields[i] >> 29);
    }
    return key;
}

static fd_id number_fields(fd_tables *tables, fd_table table, const uint64_t *fields,
                           size_t count) {
    const uint64_t key = key_of(fields, count);
    fd_id id = fd_map_get(&tables->numbers[table], key);
    if (!id) {
        define_fields(tables, table, fields, count);
        id = ++tables->counts[table];
        fd_map_put(tables->arena, &tables->numbers[table], key, id);
    }
    return id;
}

fd_id fd_tables_string(fd_tables *tables, const char *text) {
    const size_t length = strnlen(text, LONGEST_STRING);
    if (!length) {
        return 0;
    }
    const uint64_t hash = fd_hash_bytes(text, length);
    fd_id id = fd_map_get(&tables->numbers[FD_TABLE_STRING], hash);
    if (!id) {
        define(tables, FD_TABLE_STRING, text, length);
        FD_PUSH(tables->arena, tables->string_hashes, hash);
        FD_PUSH(tables->arena, tables->texts, fd_copy_string(tables->arena, text, length));
        id = ++tables->counts[FD_TABLE_STRING];
        fd_map_put(tables->arena, &tables->numbers[FD_TABLE_STRING], hash, id);
    }
    return id;
}

uint64_t fd_tables_string_hash(const fd_tables *tables, fd_id string) {
    return string ? tables->string_hashes.items[string - 1] : fd_hash_string("");
}

fd_id fd_tables_frame(fd_tables *tables, fd_id caller, fd_id file, fd_id function, uint32_t line) {
    const uint64_t fields[] = {caller, file, function, line};
    return number_fields(tables, FD_TABLE_FRAME, fields, FD_COUNT(fields));
}

fd_id fd_tables_layout(fd_tables *tables, const fd_operand *operand) {
    const fd_tensor *tensor = &operand->tensor;
    const size_t ndim = (size_t)tensor->ndim;
    uint64_t fields[LONGEST_DEFINITION];
    fields[0] = tensor->dtype;
    fields[1] = operand->device;
    fields[2] = operand->device_index;
    fields[3] = ndim;
    fields[4] = tensor->global_shape != NULL;
    uint64_t *dims = fields + 5;
    uint64_t row_major = 1;
    for (size_t dim = ndim; dim-- > 0;) {
        dims[dim] = (uint64_t)tensor->shape[dim];
        dims[ndim + dim] = fd_zigzag(tensor->strides ? tensor->strides[dim] : (int64_t)row_major);
        row_major *= dims[dim];
        if (tensor->global_shape) {
            dims[2 * ndim + dim] = (uint64_t)tensor->global_shape[dim];
            dims[3 * ndim + dim] = (uint64_t)tensor->global_offset[dim];
        }
    }
    size_t count = 5 + ndim * (tensor->global_shape ? 4 : 2);
    if (operand->signs) {
        fields[count++] = operand->signs;
    }
    return number_fields(tables, FD_TABLE_LAYOUT, fields, count);
}

fd_id fd_tables_site(fd_tables *tables, const fd_place *place) {
    const uint64_t fields[FD_SITE_FIELDS] = {
        place->kind,         place->role,     place->phase,         place->name,   place->overload,
        place->parameters,   place->stack,    place->forward_stack, place->node,   place->module,
        place->module_class, place->autocast, place->traits,        place->thread, place->stream};
    /* Sites mostly come in the order in which they first did, and the map is out of the cache. */
    const uint64_t key = key_of(fields, FD_SITE_FIELDS);
    if (tables->last_site < tables->site_keys.count &&
        tables->site_keys.items[tables->last_site] == key) {
        return ++tables->last_site;
    }
    tables->last_site = number_fields(tables, FD_TABLE_SITE, fields, FD_SITE_FIELDS);
    if (tables->last_site > tables->site_keys.count) {
        FD_PUSH(tables->arena, tables->site_keys, key);
    }
    return tables->last_site;
}

bool fd_tables_know(const fd_tables *tables, const fd_place *place) {
    const fd_id strings = tables->counts[FD_TABLE_STRING];
    const fd_id frames = tables->counts[FD_TABLE_FRAME];
    return place->name <= strings && place->overload <= strings && place->parameters <= strings &&
           place->node <= strings && place->module <= strings && place->module_class <= strings &&
           place->stack <= frames && place->forward_stack <= frames &&
           (unsigned)place->kind <= FD_REGION && (unsigned)place->role < FD_ROLE_COUNT &&
           (unsigned)place->phase <= FD_OTHER && (unsigned)place->autocast < FD_DTYPE_COUNT;
}

void fd_tables_fact(fd_tables *tables, const char *key, const char *value, uint64_t step) {
    const uint64_t fields[] = {fd_tables_string(tables, key), fd_tables_string(tables, value),
                               step};
    if (fd_map_put(tables->arena, &tables->fact_values, fields[0], fields[1] + 1) !=
        fields[1] + 1) {
        define_fields(tables, FD_TABLE_FACT, fields, FD_COUNT(fields));
    }
}
