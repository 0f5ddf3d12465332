/* Copies ops and tensors into a report, which outlives the traces. */
#ifndef FD_MODEL_LOCATION_H
#define FD_MODEL_LOCATION_H

#include "graph/graph.h"
#include "model/report.h"

/* A finding at `node`, with its cause, step, rank, phase and module. */
fd_finding fd_new_finding(fd_report *report, fd_finding_type type, const fd_node *node);
void fd_add_note(fd_report *report, fd_finding *finding, fd_remark note);
void fd_add_related(fd_report *report, fd_finding *finding, fd_remark label, const fd_node *node);
fd_tensor_summary fd_summarize_tensor(fd_report *report, const fd_value *value);
/* Whether a NaN or an Inf is among what fd_both_values_text gives of these two. */
bool fd_shows_not_finite(const fd_tensor_summary tensors[2]);

/* NULL for NULL. */
const fd_location *fd_location_of(fd_report *report, const fd_node *node);

/* Adds a link. Call fd_shorten_chain after the last. */
void fd_add_chain_link(fd_report *report, fd_finding *finding, const fd_node *node, double error);
void fd_shorten_chain(fd_finding *finding);

static inline const char *fd_run_name(int side) { return side ? "B" : "A"; }
/* "aten::mm", or for a mark "parameter up.weight". */
const char *fd_op_title(fd_report *report, const fd_node *node);

/* "the saved up.weight", "the value that is read out at train.py:48" */
const char *fd_result_title(fd_report *report, const fd_node *node);

/* "train.py:48", or "". */
const char *fd_place_text(fd_report *report, const fd_node *node);

#endif
