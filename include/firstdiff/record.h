/* Writes one process's trace. It knows nothing of PyTorch: examples/c_api.c uses it alone.
 *
 * A recorder may be shared by threads; an fd_call belongs to one. Calls that return no status
 * cannot take the job down: the first failure stops the recording, later calls do nothing, and
 * fd_recorder_status and fd_recorder_close report it. Pointers are borrowed for the call. */
#ifndef FIRSTDIFF_RECORD_H
#define FIRSTDIFF_RECORD_H

#include "firstdiff/fingerprint.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Traces store the numbers of the enums below: add to the end, never renumber. */

typedef enum fd_kind {
    FD_COMPUTE = 0,
    FD_VIEW = 1,       /* another look at the same bytes */
    FD_ALLOCATE = 2,   /* memory that holds nothing yet */
    FD_ENTRY = 3,      /* data that comes from outside */
    FD_FIRST_SEEN = 4, /* an entry that the recorder adds for a storage that no op made */
    FD_ESCAPE = 5,     /* values that leave for the host language */
    FD_RESEED = 6,
    FD_LAUNCH = 7, /* of a collective, a send or a receive */
    FD_WAIT = 8,   /* the recorder adds it, with the results of a launch */
    FD_MARK = 9,   /* no op: a named value, such as a parameter at the end of a step */
    FD_REGION = 10 /* the start of code that we cannot see into, such as a compiled graph */
} fd_kind;

typedef enum fd_role {
    FD_NO_ROLE = 0,
    FD_LOSS = 1,
    FD_GRADIENT = 2,
    FD_PARAMETER = 3,
    FD_BUFFER = 4,
    FD_OPTIMIZER_STATE = 5,
    FD_MODULE_OUTPUT = 6,
    FD_MODEL_OUTPUT = 7,  /* of the outermost module; counts where there is no backward */
    FD_LEAF_GRADIENT = 8, /* as autograd delivers it; counts where no optimizer steps */
    FD_INITIAL_PARAMETER = 9,
    FD_INITIAL_OPTIMIZER_STATE = 10,
    FD_MODEL_INPUT = 11,
    FD_HYPERPARAMETERS = 12, /* of one parameter group: arguments, and no tensor */
    FD_FINAL_STATE = 13,     /* a parameter or a buffer, as its model was last left */
    FD_SAVED = 14,
    FD_READ_OUT = 15, /* no mark's: the recorder gives it to an escape of what weights computed */
    FD_WATCHED = 16
} fd_role;

typedef enum fd_phase {
    FD_SETUP = 0,
    FD_DATA = 1,
    FD_FORWARD = 2,
    FD_BACKWARD = 3,
    FD_OPTIMIZER = 4,
    FD_OTHER = 5
} fd_phase;

typedef enum fd_pattern {
    FD_EXCHANGE = 0,    /* any result may depend on any member's input */
    FD_ELEMENTWISE = 1, /* a result's byte depends on the same byte of each member's input */
    FD_BROADCAST = 2,   /* the same, from the root alone */
    FD_SEND = 3,
    FD_RECEIVE = 4,
    FD_BARRIER = 5
} fd_pattern;

typedef enum fd_device { FD_CPU = 0, FD_CUDA = 1, FD_OTHER_DEVICE = 2 } fd_device;

typedef struct fd_recorder fd_recorder;
typedef struct fd_call fd_call;

/* Names a string or a stack frame within one recorder. 0 is the empty string, and no stack. */
typedef uint32_t fd_id;

/* The host keeps one of these, zeroed at first, for as long as each allocation lives and
 * `launches` is not 0. The recorder owns its fields, but for the last three. */
typedef struct fd_storage {
    uint64_t serial;
    uint64_t written_step;  /* from 1; 0 if nothing has written it */
    uint64_t previous_step; /* the same, before written_step */
    uint64_t epoch;         /* these two are for reusing its fingerprints */
    uint64_t last_kept;
    uint32_t launches; /* in flight */
    bool has_data;     /* an op or an entry has filled some of it */
    bool expects_data; /* code that runs no op may fill it, so its first read is an entry */
    bool is_pinned;    /* page-locked memory of the host's that a queued copy uses */
    uint8_t lineage;   /* the host may add FD_FROM_WEIGHTS; both sides change it atomically */
} fd_storage;

enum {                           /* fd_storage.lineage */
       FD_FROM_WEIGHTS = 1 << 0, /* it has held weights, or something computed from them */
       FD_UPDATED = 1 << 1       /* it holds a parameter of an optimizer's */
};

/* Optional help from the host. Without `pin`, memory must outlive the launches that use it. */
typedef struct fd_host {
    /* Keeps a storage alive until `unpin`, and gives its start and size. NULL if it is gone. */
    const void *(*pin)(fd_storage *storage, size_t *bytes);
    void (*unpin)(fd_storage *storage);
    const fd_parallel *parallel;
} fd_host;

/* A tensor as an op sees it. With `tensor.data` NULL it is counted, and not fingerprinted. */
typedef struct fd_operand {
    fd_tensor tensor;
    fd_storage *storage; /* NULL if it has none that we understand */
    int64_t offset;      /* of `tensor.data` in the storage, in bytes */
    uint32_t slot;       /* which of the op's parameters it is, or FD_RESULT_SLOT */
    fd_device device;
    uint32_t device_index;
    uint32_t signs;          /* FD_CONJUGATED and FD_NEGATED; with either, a GPU cannot read it */
    const fd_sparse *sparse; /* for one on the CPU that is as fd_fingerprint_sparse takes it */
} fd_operand;

enum {
    FD_RESULT_SLOT = 126,
    FD_HIDDEN_SLOT = 127 /* made inside the op and kept, though not returned */
};

enum { /* fd_place.traits */
       FD_GRAD_ENABLED = 1 << 0,
       FD_NONDETERMINISTIC = 1 << 1, /* its makers say that it may not repeat itself */
       FD_COPIES = 1 << 2,           /* it only moves values */
       FD_PARTIAL = 1 << 3,          /* the marked shard is yet to be reduced with other ranks' */
       FD_HOLDS = 1 << 4,  /* its tensors' memory is not reused until its stream is done with it */
       FD_KERNEL = 1 << 5, /* no op of PyTorch's: it may leave alone what it is said to write */
       FD_SEEN_THROUGH = 1 << 6, /* the region's work is recorded after it */
       FD_TRAINED = 1 << 7 /* the recorder sets it, on final state that an optimizer has updated */
};

/* What is the same each time that an op runs at one place in a program. Zero what is unknown. */
typedef struct fd_place {
    fd_kind kind;
    fd_role role; /* of a mark */
    fd_phase phase;
    fd_id name; /* of the op, or of the marked value */
    fd_id overload;
    fd_id parameters; /* the slots' names, joined by commas */
    fd_id stack;
    fd_id forward_stack;
    fd_id node; /* the backward function that is running */
    fd_id module;
    fd_id module_class; /* for marked state, the class of the model that owns it */
    fd_dtype autocast;
    uint32_t traits;
    uint32_t thread;
    uint32_t stream; /* the recorder sets it, if it follows streams */
} fd_place;

/* A random generator's part in an op. The states are hashes. */
typedef struct fd_draw {
    uint64_t generator; /* 0 for the CPU's default one */
    uint64_t seed;
    uint64_t state_before;
    uint64_t state_after;
} fd_draw;

typedef struct fd_launch {
    fd_pattern pattern;
    fd_id group; /* a name that all its members use */
    uint32_t group_size;
    uint32_t group_rank;
    int32_t peer; /* the root or the other end, as a rank in the group; -1 if there is none */
    int32_t tag;
    bool visible_wait; /* else the first use of a buffer counts as the wait */
} fd_launch;

/* Makes `folder` a run, or fails with FD_EXISTS if it holds anything. `command` ends with NULL. */
FD_API fd_status fd_run_create(const char *folder, const char *const *command, fd_error *error);

/* Adds a process to a run. Its files appear with its first op, and so does a handler for SIGBUS
 * that passes on what is not ours: src/record/mapping.c says why. `host` may be NULL. */
FD_API fd_status fd_recorder_open(const char *folder, const fd_host *host, fd_recorder **out,
                                  fd_error *error);
/* `finished` says that the job came to its own end. It waits for the fingerprints that
 * GPUs still owe. Frees the recorder, even on failure. */
FD_API fd_status fd_recorder_close(fd_recorder *recorder, bool finished, fd_error *error);
/* Frees the recorder and removes its file: the process turned out to be no part of training. */
FD_API void fd_recorder_discard(fd_recorder *recorder);
/* Makes it a flight recorder: of all but the last `steps` steps, only summaries stay on disk. Above
 * 16 steps, up to a sixteenth more may be kept. Call it before the first op; 0 keeps all. */
FD_API void fd_recorder_keep_last(fd_recorder *recorder, uint64_t steps);
/* Says that only marks and collectives will be reported. Call it before the first op. */
FD_API void fd_recorder_make_light(fd_recorder *recorder);
FD_API fd_status fd_recorder_status(fd_recorder *recorder, fd_error *error);
/* Stops the recording for a reason of the host's. */
FD_API void fd_recorder_fail(fd_recorder *recorder, const char *reason);

FD_API fd_id fd_recorder_string(fd_recorder *recorder, const char *text);
/* For the text of an argument, which may hold a secret: that is masked. */
FD_API fd_id fd_recorder_text(fd_recorder *recorder, const char *text);
/* Also keeps a copy of `file` in the run, if it can be read. */
FD_API fd_id fd_recorder_frame(fd_recorder *recorder, fd_id caller, const char *file,
                               const char *function, uint32_t line);
/* Keeps source that is not on disk, such as a notebook's cell. */
FD_API void fd_recorder_source(fd_recorder *recorder, const char *file, const char *text);
/* docs/internals/trace-format.md lists the keys. Secrets are left out, or masked. */
FD_API void fd_recorder_fact(fd_recorder *recorder, const char *key, const char *value);
/* Adds the variables of this process's environment that bear on numerics. */
FD_API void fd_recorder_environment(fd_recorder *recorder);
/* Ends the current step, and puts it on disk. */
FD_API void fd_recorder_step(fd_recorder *recorder);

/* Code that is not recorded may have got the address of any tensor that exists, or written it. So
 * they are all read at each use from now on. Any thread may call it, and it takes no lock. */
FD_API void fd_recorder_expose(fd_recorder *recorder);
/* An optimizer begins whose code writes by ops alone. A mark of state that is trusted says that
 * nothing else has run since, and so takes the fingerprint of that optimizer's last write. */
FD_API void fd_recorder_begin_update(fd_recorder *recorder);

/* A launch is over: fingerprints its results. Only the first wait for it counts. */
FD_API void fd_recorder_wait(fd_recorder *recorder, uint64_t launch, const fd_place *place);
/* The same, for each launch whose results go to `storage`. */
FD_API void fd_recorder_wait_storage(fd_recorder *recorder, const fd_storage *storage,
                                     const fd_place *place);
/* Before either, if the thread may block: should it never return, the run says where it waits. */
FD_API void fd_recorder_will_wait(fd_recorder *recorder, uint64_t launch, const fd_place *place);
FD_API void fd_recorder_will_wait_storage(fd_recorder *recorder, const fd_storage *storage,
                                          const fd_place *place);
/* The launch may now be waited for out of our sight. */
FD_API void fd_recorder_lose_wait(fd_recorder *recorder, uint64_t launch);

/* From now on, tensors on an NVIDIA GPU are fingerprinted there, and the calls below count. Call it
 * before the first op. `current` gives the handle of the stream on which the calling thread queues
 * that GPU's ops, and must not call the recorder. docs/internals/recorder.md has the rest. */
FD_API void fd_recorder_follow_streams(fd_recorder *recorder,
                                       void *(*current)(uint32_t device_index));
/* The host has recorded an event on a stream. */
FD_API void fd_recorder_event(fd_recorder *recorder, const fd_stream *stream, const void *event);
/* The stream waits for an event. With `stream` NULL, the host does. */
FD_API void fd_recorder_wait_event(fd_recorder *recorder, const fd_stream *stream,
                                   const void *event);
/* The host waits for a stream or, with `stream` NULL, for all of them. */
FD_API void fd_recorder_synchronize(fd_recorder *recorder, const fd_stream *stream);
/* An allocator with a pool for each stream has handed out memory. What lay there has been freed. */
FD_API void fd_recorder_allocation(fd_recorder *recorder, const fd_stream *stream,
                                   const void *start);
/* How many fingerprints the GPUs have not given so far, and why the first was lost. */
FD_API uint64_t fd_recorder_lost(fd_recorder *recorder, fd_error *why);

/* A reusable description of one op: begin, its arguments and reads, then its writes, then end.
 * NULL if memory has run out. */
FD_API fd_call *fd_call_new(void);
FD_API void fd_call_free(fd_call *call);
FD_API void fd_call_begin(fd_call *call, fd_recorder *recorder, const fd_place *place);
/* Before its tensors, for an op that writes only what it reports and hands no address on. What such
 * ops have only just computed is not read again: src/record/reuse.h has the rules. A host that
 * calls this must call fd_recorder_expose too. Returns false if FIRSTDIFF_REREAD forbids it. */
FD_API bool fd_call_trust(fd_call *call);
/* A list is several arguments in one slot. None is no argument. */
FD_API void fd_call_integer(fd_call *call, uint32_t slot, int64_t value);
FD_API void fd_call_real(fd_call *call, uint32_t slot, double value);
FD_API void fd_call_flag(fd_call *call, uint32_t slot, bool value);
FD_API void fd_call_text(fd_call *call, uint32_t slot, fd_id value);
/* Before the op runs. For a view it notes the base, and reads nothing. */
FD_API void fd_call_read(fd_call *call, const fd_operand *operand);
/* The same, for an op that takes only these rows of the table. If that is huge, only they are read.
 */
FD_API void fd_call_read_rows(fd_call *call, const fd_operand *table, const fd_operand *indices);
/* For a mark, in place of fd_call_read. Each becomes a mark of its own, whose place is the call's
 * but for these three fields. A GPU reads them all in one launch. */
FD_API void fd_call_mark(fd_call *call, fd_id name, fd_id module_class, uint32_t traits,
                         const fd_operand *operand);
/* For a tensor of which the op takes only the shape and dtype. */
FD_API void fd_call_refer(fd_call *call, const fd_operand *operand);
/* Before the op runs, for a destination that it does not read. */
FD_API void fd_call_will_write(fd_call *call, const fd_operand *operand);
/* Before its tensors, for an op that is queued on this stream and not waited for, such as a
 * non-blocking copy. The GPU then reads its pinned tensors too, at their turn in the stream. */
FD_API void fd_call_stream(fd_call *call, const fd_stream *stream);
/* Between its reads and the op itself, where streams are followed: launches their fingerprints.
 * If the op leaves its inputs alone and they outlive the call, omitting this saves a launch. */
FD_API void fd_call_start(fd_call *call);
/* After the op has run. A view, an allocation and a launch have nothing to fingerprint yet. */
FD_API void fd_call_write(fd_call *call, const fd_operand *operand);
FD_API void fd_call_draw(fd_call *call, const fd_draw *draw);
FD_API void fd_call_launch(fd_call *call, const fd_launch *launch);
/* Which call of a module and which data loader the op belongs to, and for a backward op the serial
 * number of its forward op. Each is 0 if there is none. */
FD_API void fd_call_belongs(fd_call *call, uint64_t module_call, uint64_t loader, uint64_t forward);
/* Returns the op's serial number, from 1; 0 if it was not recorded. */
FD_API uint64_t fd_call_end(fd_call *call, bool threw);

#ifdef __cplusplus
}
#endif
#endif
