/* Gives each string, frame, layout and site a number, and queues its definition once. */
#ifndef FD_TRACE_TABLES_H
#define FD_TRACE_TABLES_H

#include "base/map.h"
#include "firstdiff/record.h"
#include "trace/bytes.h"
#include "trace/format.h"

typedef struct fd_tables {
    fd_arena *arena;
    fd_bytes pending;              /* definitions that are not on disk yet */
    fd_map numbers[FD_TABLE_FACT]; /* apart, so that the few layouts stay in the cache */
    uint32_t counts[FD_TABLE_FACT + 1];
    FD_VECTOR(uint64_t) string_hashes;
    fd_strings texts; /* of the same strings */
    fd_map fact_values;
} fd_tables;

fd_id fd_tables_string(fd_tables *tables, const char *text);
fd_id fd_tables_frame(fd_tables *tables, fd_id caller, fd_id file, fd_id function, uint32_t line);
fd_id fd_tables_layout(fd_tables *tables, const fd_operand *operand);
fd_id fd_tables_site(fd_tables *tables, const fd_place *place);
/* Queues nothing if the key already has this value. */
void fd_tables_fact(fd_tables *tables, const char *key, const char *value, uint64_t step);

/* Whether all the ids in `place` came from these tables, and its enums are in range. */
bool fd_tables_know(const fd_tables *tables, const fd_place *place);
uint64_t fd_tables_string_hash(const fd_tables *tables, fd_id string);

#endif
