/* How each kind of output begins. That is how an earlier one is told from a file of the user's, so
 * these never change. */
#ifndef FD_REPORT_OPENINGS_H
#define FD_REPORT_OPENINGS_H

#define FD_PAGE_OPENING "<!DOCTYPE html>\n<!-- A firstdiff report. -->\n"
#define FD_TIMELINE_OPENING "{\"otherData\": {\"generator\": \"firstdiff\""
#define FD_PACKET_OPENING "This evidence packet was written by firstdiff."

#endif
