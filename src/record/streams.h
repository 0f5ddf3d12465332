/* Which work on a GPU is sure to be over before which, from the events and waits that the host
 * reports. Time is a count of the ops begun and the allocations made. Each stream has a clock: for
 * every other stream, the time up to which that one's ops come before its own next op. */
#ifndef FD_RECORD_STREAMS_H
#define FD_RECORD_STREAMS_H

#include "trace/writer.h"

enum { FD_REMEMBERED_EVENTS = 4096 };

/* A stream, or the host. */
typedef struct fd_stream_state {
    uint32_t number; /* in the trace, from its first op on; the host's is 0 */
    fd_stream stream;
    uint64_t written;                /* the time of its last op that wrote */
    uint64_t clock[FD_MOST_STREAMS]; /* by lane */
} fd_stream_state;

typedef struct fd_event {
    uintptr_t key;
    uint32_t device_index;
    FD_VECTOR(uint64_t) clock;
} fd_event;

/* The latest allocation at an address. */
typedef struct fd_allocation {
    uint64_t born; /* 0 if it was not reported */
    uint64_t held; /* a bit for each lane, modulo 64, that the allocator waits for before reuse */
    uint64_t written;
    uint8_t home; /* these two are lanes */
    uint8_t writer;
} fd_allocation;

typedef struct fd_streams {
    void *(*current)(uint32_t device_index);
    uint64_t now;
    uint32_t lane_count;
    uint32_t numbered;
    fd_map lane_indices;
    fd_map allocation_indices;
    FD_VECTOR(fd_allocation) allocations;
    fd_stream_state lanes[FD_MOST_STREAMS];
    fd_event events[FD_REMEMBERED_EVENTS]; /* by a hash of the key; a later one takes the place */
} fd_streams;

/* These need the recorder's lock, and a recorder that follows streams. */
void fd_streams_note_access(fd_call *call, const fd_operand *operand, fd_new_access *access);
/* Whether all that other streams have been given to write is over before the call starts. */
bool fd_streams_are_quiet(const fd_call *call);
/* Gives the op, which is to have this serial number, its stream and its order. */
void fd_streams_note_op(fd_call *call, uint64_t serial);

/* Whether the last write to a GPU's tensor comes before the next op on the current stream. */
bool fd_streams_have_written(fd_recorder *recorder, const fd_operand *operand);
/* The current stream has waited for a launch that another stream waited for first. */
void fd_streams_wait_again(fd_recorder *recorder, uint64_t launch);

#endif
