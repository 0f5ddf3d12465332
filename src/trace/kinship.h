/* Tells the files of one run from those of other runs that were copied in among them. */
#ifndef FD_TRACE_KINSHIP_H
#define FD_TRACE_KINSHIP_H

#include "trace/gather.h"

/* Leaves out what is not of the folder's run, or all if it has several with an equal claim. That
 * is said in `run->problems`. */
void fd_leave_out_strangers(fd_run *run, fd_found_files *files);

#endif
