#ifndef FD_DRIVER_EXPLAIN_H
#define FD_DRIVER_EXPLAIN_H

#include "base/input_stream.h"
#include "firstdiff/explain.h"

/* fd_explain, for an input that is open. It closes the input. */
fd_status fd_explain_input_stream(fd_input_stream *input, const fd_options *options,
                                  fd_report **out, fd_error *error);

#endif
