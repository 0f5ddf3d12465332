/* What the findings made from OpGuard's packets and timelines hold. */
#ifndef FD_MODEL_PARTS_DETAILS_IMPORTED_H
#define FD_MODEL_PARTS_DETAILS_IMPORTED_H

#include "model/imported_evidence.h"

typedef struct fd_imported_details {
    fd_observation observation; /* the first thing that differs at the call */
    bool has_equal_inputs;      /* byte for byte, and not only by their signatures */
    bool has_scalars;           /* the evidence holds the call's scalar arguments */
    const char *scalars[2];     /* of FD_IMPORTED_OTHER_SCALARS, as the timeline spells them */
    fd_numbered_op reader;      /* of FD_IMPORTED_UNPAIRED_PRODUCER */
    fd_numbered_op producer;    /* of FD_NOTE_VALUE_REPLACED */
} fd_imported_details;

#endif
