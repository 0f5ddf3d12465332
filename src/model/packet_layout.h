/* The words by which a packet's parts are found. OpGuard's packets and ours share the headings. */
#ifndef FD_MODEL_PACKET_LAYOUT_H
#define FD_MODEL_PACKET_LAYOUT_H

#define FD_ENVIRONMENT_HEADING "--- Recorded environment"
#define FD_OBSERVATIONS_HEADING "--- Runtime observations ---"

/* The key that marks observations as ours, and its value. */
#define FD_PACKET_FORMAT_KEY "firstdiff_packet"
enum { FD_PACKET_FORMAT = 1 };

#endif
