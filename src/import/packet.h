/* An evidence packet, taken apart: prose, environments, numbered source windows, and one JSON
 * document of observations. Its line breaks may all be lost. Call these under fd_catch_oom. */
#ifndef FD_IMPORT_PACKET_H
#define FD_IMPORT_PACKET_H

#include "base/json_reader.h"
#include "model/excerpts.h"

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

/* Adds the windows between two points of the text to the report's excerpts. `*first` is where the
 * first one's heading starts, or `end`. */
fd_status fd_read_windows(fd_packet *packet, const char *start, const char *end, const char **first,
                          fd_error *error);
/* The window that holds this line, or NULL. */
const fd_window *fd_window_at(const fd_excerpts *excerpts, const char *label, uint32_t line);
/* With each run of white space as one space, so that text reads the same however it was pasted. */
const char *fd_single_spaced(fd_arena *arena, const char *text, size_t length);

#endif
