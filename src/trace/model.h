/* A run as the reader gives it. Strings are never NULL, and are untrusted bytes. */
#ifndef FD_TRACE_MODEL_H
#define FD_TRACE_MODEL_H

#include "base/arena.h"
#include "firstdiff/record.h"
#include "trace/op_classes.h"

enum { FD_ROLE_COUNT = FD_WATCHED + 1 };

/* How long the recorder follows a launch that nothing waits for, and so how far a wait can be. */
enum { FD_LONGEST_FLIGHT_STEPS = 3 };

typedef struct fd_frame {
    const struct fd_frame *caller;
    const char *file;
    const char *function;
    uint32_t line;
} fd_frame;

/* An fd_place with its ids looked up. */
typedef struct fd_site {
    uint32_t index; /* among its process's sites */
    fd_kind kind;
    fd_role role;
    fd_phase phase;
    const char *name;
    const char *overload;
    const char *parameters;
    const fd_frame *stack; /* the innermost frame, or NULL */
    const fd_frame *forward_stack;
    const char *node;
    const char *module;
    const char *module_class;
    uint64_t name_hash;
    uint64_t class_hash;
    fd_op_classes classes; /* of its name; a mark has none */
    fd_dtype autocast;
    uint32_t traits;
    uint32_t thread;
    uint32_t stream;
} fd_site;

typedef struct fd_layout {
    fd_dtype dtype;
    fd_device device;
    uint32_t device_index;
    int ndim;
    const int64_t *shape;
    const int64_t *strides;
    const int64_t *global_shape; /* NULL unless it was fingerprinted as a shard */
    const int64_t *global_offset;
    uint32_t signs; /* FD_CONJUGATED and FD_NEGATED */
    int64_t elements;
    int64_t low; /* the bytes from `low` up to `high` hold them, counted from the first element */
    int64_t high;
    bool is_dense;     /* they fill those bytes */
    uint64_t type_key; /* a hash of dtype and shape, and of the shard's place */
} fd_layout;

typedef enum fd_use {
    FD_READS = 0,
    FD_WRITES = 1,
    FD_VIEW_BASE = 2, /* or a tensor of which only the shape is taken */
    FD_VIEW_RESULT = 3,
    FD_WILL_RECEIVE = 4 /* a launch's destination; its wait has the write */
} fd_use;

typedef enum fd_evidence {
    FD_NOT_READ = 0, /* on purpose: a view, an allocation, a huge entry */
    FD_UNREADABLE = 1,
    FD_DIGEST = 2,
    FD_STATISTICS = 3,
    FD_BYTES = 4
} fd_evidence;

typedef struct fd_access {
    const fd_layout *layout;
    uint64_t storage; /* 0 if it has none */
    int64_t offset;
    uint64_t digest;
    const uint8_t *values; /* read with fd_access_fingerprint */
    uint32_t steps_back;   /* to the last earlier step that wrote the storage; 0 if none did */
    uint8_t slot;
    uint8_t use;             /* fd_use */
    uint8_t evidence;        /* fd_evidence */
    bool is_reused : 1;      /* the fingerprint was taken a few ops earlier, and not read again */
    bool has_table_rows : 1; /* only those were read, and the evidence is FD_NOT_READ */
} fd_access;

/* What the `values` of such an access point to: hashes of the rows that an op took from a table. */
typedef struct __attribute__((packed, may_alias)) fd_table_rows {
    uint64_t indices;
    uint64_t digest;
} fd_table_rows;

/* What the `values` of an access with FD_STATISTICS point to. */
typedef struct __attribute__((packed, may_alias)) fd_statistics {
    uint64_t digest;
    uint8_t flags;
    float norm;
    float max_abs;
    float sketch[FD_SKETCH_LANES];
} fd_statistics;

static inline const fd_statistics *fd_statistics_of(const fd_access *access) {
    return (const fd_statistics *)access->values;
}

typedef enum fd_value_type { FD_INTEGER = 0, FD_REAL = 1, FD_FLAG = 2, FD_TEXT = 3 } fd_value_type;

typedef struct fd_argument {
    uint32_t slot;
    fd_value_type type;
    union {
        int64_t integer; /* and flags */
        double real;
        const char *text;
    };
} fd_argument;

typedef struct fd_collective {
    fd_pattern pattern;
    const char *group;
    uint32_t group_size;
    uint32_t group_rank;
    int32_t peer;
    int32_t tag;
    uint64_t sequence; /* among the group's collectives, or the messages with this peer and tag */
    bool visible_wait;
} fd_collective;

enum { FD_MOST_STREAMS = 128 }; /* stream 0 is the host */

/* The ops of a stream that began at this time or earlier. */
typedef struct fd_stream_time {
    uint32_t stream;
    uint64_t time;
} fd_stream_time;

/* Where an access lies, in memory that streams share. */
typedef struct fd_memory {
    uint64_t address; /* of its storage on a GPU; 0 if unknown */
    uint64_t born;    /* the time of that allocation, which tells it from others; 0 if unknown */
    uint8_t pool;     /* the allocator gives freed memory only to the same pool */
    bool is_held;     /* it will not do so until the op's stream is done with it */
    bool is_followed; /* else the access is in no race between streams */
} fd_memory;

/* An op's place among the work of a process's streams. */
typedef struct fd_stream_order {
    uint64_t time;               /* when it began, counted in ops and allocations */
    const fd_stream_time *after; /* what is sure to be over before it starts, by stream */
    uint32_t after_count;
    const fd_memory *memory; /* one for each access */
} fd_stream_order;

/* What few ops have. The others share one that is all zeros. */
typedef struct fd_op_extras {
    uint64_t loader;
    const fd_draw *draw;             /* or NULL */
    const fd_collective *collective; /* of a launch, else NULL */
    const fd_stream_order *order;    /* if it uses a GPU's memory or pinned memory, else NULL */
    const uint8_t *rows;             /* read with fd_rows_of */
    uint32_t row_bytes;
} fd_op_extras;

/* A step may have millions of ops and accesses, so each byte of these two counts. */
typedef struct fd_op {
    const fd_site *site;
    uint64_t serial;
    uint64_t link; /* the serial of a backward op's forward op, or of a wait's launch; or 0 */
    uint64_t module_call;
    uint64_t microseconds; /* when it ended, since the recording began */
    const fd_argument *arguments;
    const fd_access *accesses;
    const fd_op_extras *extras;
    uint32_t access_count;
    uint32_t argument_count : 29; /* a chunk has fewer bytes than that */
    bool threw : 1;
    bool inferred : 1;      /* a wait that we did not see */
    bool reads_weights : 1; /* or something computed from them; false in formats 1 and 2 */
} fd_op;

typedef struct fd_step {
    fd_arena arena;
    int64_t number;
    fd_op *ops; /* serials are consecutive */
    size_t op_count;
    size_t access_count;
    size_t write_count;
    uint64_t highest_storage; /* of those that are written */
} fd_step;

/* What a step holds, in figures that can be read without its ops. */
typedef struct fd_summary {
    /* For each role, of its marks' names and values, in any order. FD_NO_ROLE has all writes. */
    uint64_t digests[FD_ROLE_COUNT];
    uint64_t roles;            /* a bit for each fd_role that is marked */
    uint64_t kinds;            /* a bit for each fd_kind that occurs */
    uint64_t computed;         /* ops that are not views, allocations or marks */
    uint64_t unreadable;       /* tensors that could not be fingerprinted */
    uint64_t unreadable_roles; /* a bit for each role that has such a tensor */
    uint64_t not_finite;       /* tensors with NaN or Inf */
    uint64_t visible_launches; /* collectives whose wait we can see */
    uint64_t ending;           /* fd_ending */
    uint64_t streams;          /* a bit for each that has an op with an order; 63 for those above */
} fd_summary;

typedef enum fd_ending {
    FD_CUT = 0,     /* the step has no summary: its figures are 0 */
    FD_STEPPED = 1, /* by an optimizer step */
    FD_CLOSED = 2   /* by the end of the recording */
} fd_ending;

typedef struct fd_step_entry {
    int64_t number;
    uint64_t first_serial;
    uint64_t op_count;
    uint64_t segment; /* the file that has its ops: 0 for the trace itself */
    uint64_t start;   /* in that file */
    uint64_t end;
    fd_summary summary;
    bool is_dropped; /* the flight recorder kept only its summary, so its ops cannot be loaded */
} fd_step_entry;

typedef struct fd_fact {
    const char *key;
    const char *value;
    int64_t step; /* from which it holds */
} fd_fact;

typedef FD_VECTOR(fd_fact) fd_facts;

typedef enum fd_fate {
    FD_KILLED =
        0, /* the trace just stops: the process was killed or still runs, or a disk filled */
    FD_FINISHED = 1,
    FD_RAISED = 2, /* it closed its trace, after an uncaught error */
    FD_CORRUPT = 3 /* what follows `steps` in the file cannot be used */
} fd_fate;

enum { FD_HELPER_ATTEMPT = -1 };

typedef struct fd_process {
    struct fd_run *run;
    const char *path;
    uint64_t identity;
    int64_t rank;
    int64_t world_size;
    int64_t attempt; /* from 0; the ranks that were started together have the same */
    fd_fate fate;
    fd_facts facts;
    const fd_facts *launch;         /* the facts of the launch that it came from, or NULL */
    FD_VECTOR(fd_step_entry) steps; /* by rising number; those with no op are left out */
    FD_VECTOR(const fd_site *) sites;
    FD_VECTOR(const fd_layout *) layouts;
    FD_VECTOR(const fd_frame *) frames;
    fd_strings strings;
    uint64_t roles; /* the union over its steps */
} fd_process;

typedef struct fd_run {
    fd_arena arena;
    const char *folder;
    FD_VECTOR(fd_arena) tables; /* of its processes: one for each thread that read them */
    fd_strings folders;         /* those that its files lie in; one may be listed many times */
    fd_facts facts;             /* of the last attempt's first launch, or of one that failed */
    FD_VECTOR(fd_process *) processes;     /* by attempt, then rank */
    FD_VECTOR(fd_process *) model_helpers; /* those left out that ran a model, as a sampler does */
    size_t helper_processes; /* processes left out because they ran ops and did not train */
    fd_strings problems;     /* sentences: damaged files, and why a process could not be recorded */
    struct fd_source_cache *sources;
    struct fd_spill *spill; /* the budget that its loaded steps keep to, or NULL */
} fd_run;

#endif
