/* Encodes one process's ops into chunks. One thread at a time, under fd_catch_oom. */
#ifndef FD_TRACE_WRITER_H
#define FD_TRACE_WRITER_H

#include "base/map.h"
#include "firstdiff/record.h"
#include "trace/bytes.h"
#include "trace/format.h"
#include "trace/model.h"
#include "trace/segments.h"

/* Gives each string, frame, layout and site a number, and queues its definition once. */

typedef struct fd_tables {
    fd_arena *arena;
    fd_bytes pending;              /* definitions that are not on disk yet */
    fd_map numbers[FD_TABLE_FACT]; /* apart, so that the few layouts stay in the cache */
    uint32_t counts[FD_TABLE_FACT + 1];
    FD_VECTOR(uint64_t) site_keys;
    fd_id last_site;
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

typedef struct fd_new_access {
    fd_id layout;
    uint64_t type_key;
    uint64_t storage;
    int64_t offset;
    uint64_t earlier_step; /* from 1, as in fd_storage */
    uint32_t slot;
    fd_use use;
    fd_evidence evidence;
    bool is_reused;
    bool has_table_rows;
    union {
        fd_fingerprint fingerprint;
        fd_table_rows table_rows;
    };
    fd_memory memory;
    /* The rest is the recorder's. */
    uint64_t kept;        /* the number under which a GPU's fingerprint is kept, or found; or 0 */
    uint32_t state_place; /* where, from 1, if that is among the writes of an update */
    struct {
        fd_id name;
        fd_id module_class;
        uint32_t traits;
    } mark;
    bool is_pending; /* a GPU is to give its fingerprint */
    bool is_shard;
    bool is_on_host;
} fd_new_access;

typedef struct fd_new_argument {
    uint32_t slot;
    fd_value_type type;
    uint64_t bits; /* of the integer, the double or the string's id */
} fd_new_argument;

typedef struct fd_new_op {
    fd_place place;
    uint32_t flags; /* FD_OP_DRAW and above */
    uint64_t link;
    uint64_t module_call;
    uint64_t loader;
    fd_draw draw;
    fd_launch launch;
    uint64_t sequence;
    uint64_t ended; /* by fd_microseconds; 0 for now */
    struct {
        uint64_t time;
        FD_VECTOR(fd_stream_time) after;
    } order;
    FD_VECTOR(fd_new_argument) arguments;
    FD_VECTOR(fd_new_access) accesses;
    fd_bytes rows;     /* with FD_OP_ROWS */
    bool is_mark_list; /* the recorder writes an op for each access */
} fd_new_op;

/* It must not move after fd_writer_start. */
typedef struct fd_writer {
    fd_arena arena;
    fd_output output;
    fd_rotation rotation;
    fd_tables tables;
    struct {
        uint64_t chunks;
        uint32_t strings;
        uint32_t frames;
    } written; /* of the tables, without what is pending */
    uint64_t step;
    uint64_t op_count;
    uint64_t storage_count;
    uint64_t start_time;
    fd_summary summary;
    uint64_t step_op_count;
    /* The chunk being filled. Its numbers are differences, so that equal layers compress. */
    fd_bytes structure;
    fd_bytes values;
    fd_bytes record;
    uint32_t chunk_op_count;
    uint64_t first_new_storage;
    uint64_t last_storage;
    uint64_t last_module_call;
    uint64_t last_time;
    bool has_new_rows; /* of a pass without gradients, since tokens were last read out */
} fd_writer;

uint64_t fd_microseconds(void);

void fd_writer_start(fd_writer *writer, const char *folder, const char *prefix);
/* The op's serial number is `op_count` afterwards. */
fd_status fd_writer_op(fd_writer *writer, const fd_new_op *op, fd_error *error);
fd_status fd_writer_step(fd_writer *writer, fd_error *error);
/* Writes the ops, definitions and facts so far, even if there has been no op. */
fd_status fd_writer_flush_tables(fd_writer *writer, fd_error *error);
/* Leaves no file if there has been no op. */
fd_status fd_writer_finish(fd_writer *writer, fd_fate fate, fd_error *error);
/* Removes all that has been written. */
void fd_writer_erase(fd_writer *writer);
void fd_writer_free(fd_writer *writer);

/* The copies of source files that a run keeps, named by a hash so that ranks share them. */

enum { FD_LONGEST_SOURCE = 4 << 20 };

/* Stores `original`, with its secrets masked, as the source of `file`, and a fact that says so. A
 * copy that cannot be written only costs the report its quoted lines, so it is no failure. */
void fd_source_store(fd_writer *writer, fd_arena *scratch, const char *folder, const char *file,
                     const char *original);
/* Whether the file on disk is still the one that was stored under `hash`, but for its secrets. */
bool fd_source_has_hash(fd_arena *scratch, const char *file, const char *hash);

#endif
