/* The stand-alone script that runs an `operator` finding's op on its saved inputs. */
#ifndef FD_CONFIRM_SCRIPT_H
#define FD_CONFIRM_SCRIPT_H

#include "confirm/confirmation.h"

/* Copies `template` into the folder with the op's name filled in, if a rerun has described its
 * call, and sets `script`. */
fd_status fd_write_script(fd_confirmation *confirmation, const char *template, fd_error *error);

#endif
