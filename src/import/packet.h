/* An evidence packet: prose, environments, numbered source windows, and one JSON document of
 * observations. It is meant to be pasted, so its line breaks may all be lost. Call these under
 * fd_catch_oom. */
#ifndef FD_IMPORT_PACKET_H
#define FD_IMPORT_PACKET_H

#include "base/json_reader.h"
#include "import/call.h"
#include "model/excerpts.h"

/* A packet is read whole. These bound the time and memory that it can make us take. */
enum {
    FD_LONGEST_PACKET = 16 << 20,
    FD_LONGEST_LINE = 2000,
    FD_MOST_WINDOWS = 4096,
    FD_MOST_PACKET_RANKS = 16384
};

typedef struct fd_packet {
    const char *name;  /* of the input, for messages */
    fd_arena *scratch; /* holds the text, `observations` and `caveats` */
    fd_report *report; /* gets the environments and windows, as its excerpts */
    const fd_json_node *observations;
    fd_strings caveats; /* sentences of the prose that say what the packet does not show */
} fd_packet;

/* Undoes what a mail, a spreadsheet, a word processor or a string literal has done to the text. */
const char *fd_unwrap_packet(fd_arena *arena, char *text);
fd_status fd_split_packet(fd_packet *packet, const char *text, fd_error *error);

/* The window that holds this line, or NULL. */
const fd_window *fd_window_at(const fd_excerpts *excerpts, const char *label, uint32_t line);
/* With each run of white space as one space, so that text reads the same however it was pasted. */
const char *fd_single_spaced(fd_arena *arena, const char *text, size_t length);

/* One rank of OpGuard's packet: the first of its calls that differs, or else the last. */
typedef struct fd_packet_rank {
    fd_imported_call calls[2];
    int64_t unpaired[2];       /* earlier events that the other run lacks */
    int64_t original_lines[2]; /* before the source was instrumented; 0 if unknown */
    const char *devices[2];    /* of the call's first tensor, or "" */
    bool differs;
    fd_observation observation;
    const char *collective; /* "dist.all_reduce" if the value has just been through it, or NULL */
    const char *collective_place; /* "run1/file.py:12" */
} fd_packet_rank;

typedef FD_VECTOR(fd_packet_rank) fd_packet_ranks;

/* A rank that lacks a run is left out, and the report says so. */
fd_status fd_read_packet_ranks(fd_packet *packet, fd_packet_ranks *out, fd_error *error);
/* Makes the report's findings, and what it observes and infers of each rank. */
void fd_diagnose_packet_ranks(fd_packet *packet, const fd_packet_ranks *packet_ranks);
/* Says what else differs between the runs, and returns whether anything does. */
bool fd_compare_setups(fd_report *report, const fd_packet_ranks *packet_ranks);

/* Fills the report from a packet that firstdiff wrote, and sets its verdict. */
fd_status fd_read_own_packet(fd_packet *packet, fd_error *error);
/* Appends the strings of the list under a key, copied into the report. */
void fd_keep_strings(fd_report *report, const fd_json_node *object, const char *key,
                     fd_strings *out);

#endif
