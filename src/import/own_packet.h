/* Reads back a packet that firstdiff wrote. Call it under fd_catch_oom. */
#ifndef FD_IMPORT_OWN_PACKET_H
#define FD_IMPORT_OWN_PACKET_H

#include "import/packet.h"

/* Fills the report with the findings as they were, and sets its verdict. */
fd_status fd_read_own_packet(fd_packet *packet, fd_error *error);
/* Reads one finding of a JSON report. */
fd_status fd_read_finding(const fd_packet *packet, const fd_json_node *node, fd_finding *out,
                          fd_error *error);
/* The string under a key, or "", copied into the report. */
const char *fd_kept_text(fd_report *report, const fd_json_node *object, const char *key);
/* Appends the strings of the list under a key. */
void fd_keep_strings(fd_report *report, const fd_json_node *object, const char *key,
                     fd_strings *out);
fd_size fd_size_at(const fd_json_node *object);

#endif
