/* The layout of a position file, which says what a process is in the middle of. The process stores
 * into it through a shared mapping, so it may be read or left at any moment: a cell counts only if
 * its seal fits. docs/internals/trace-format.md is the specification. */
#ifndef FD_TRACE_CELLS_H
#define FD_TRACE_CELLS_H

#include "trace/format.h"

enum {
    FD_CELL_COUNT = 512,
    FD_CELL_WORDS = 7,
    FD_REASON_BYTES = 1 << 10,
    FD_DEFINITION_BYTES = 63 << 10
};

typedef enum fd_cell_type {
    FD_CELL_OP = 1,        /* a thread's last */
    FD_CELL_IN_FLIGHT = 2, /* a launch that is not known to be over */
    FD_CELL_LATEST = 3,    /* a group's last collective */
    FD_CELL_DEFINITIONS = 4,
    FD_CELL_REASON = 5
} fd_cell_type;

typedef union fd_cell_content {
    uint64_t words[FD_CELL_WORDS];
    struct {
        uint8_t type;
        uint8_t kind;
        uint8_t role;
        uint8_t phase;
        uint32_t name;
        uint32_t stack;
        uint32_t module;
        uint64_t step;
        uint64_t order;
        uint64_t sequence;
        uint32_t group;
        uint32_t group_size; /* 0 if it is about no collective */
        int32_t peer;
        uint32_t pattern;
    } op;
    /* Has the checksum of the first `size` bytes of the definitions, or of the reason. */
    struct {
        uint64_t type;
        uint64_t size;
        uint64_t checksum;
        uint64_t step;
        uint64_t strings_before;
        uint64_t frames_before;
    } text;
} fd_cell_content;

typedef struct fd_cell {
    fd_cell_content content;
    uint64_t seal; /* inverted while an op has begun and not ended */
} fd_cell;

typedef struct fd_position_file {
    fd_cell cells[FD_CELL_COUNT];
    char reason[FD_REASON_BYTES];
    uint8_t definitions[FD_DEFINITION_BYTES];
} fd_position_file;

_Static_assert(sizeof(fd_position_file) == 96 << 10, "the format fixes this size");

static inline uint64_t fd_seal(uint64_t identity, const fd_cell_content *content) {
    uint64_t sum = 0;
    for (int i = 0; i < FD_CELL_WORDS; i++) {
        sum = sum * 0x9e3779b97f4a7c15U + content->words[i];
    }
    return fd_mix(identity, sum);
}

#endif
