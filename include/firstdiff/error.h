/* How library calls fail: they return a status and fill a message that the caller owns.
 * The library never exits, aborts or prints, because it runs inside someone's training job. */
#ifndef FIRSTDIFF_ERROR_H
#define FIRSTDIFF_ERROR_H

#ifdef __cplusplus
extern "C" {
#endif

#define FD_API __attribute__((visibility("default")))

typedef enum fd_status {
    FD_OK = 0,
    FD_INVALID = 1, /* the caller's arguments */
    FD_NO_MEMORY = 2,
    FD_IO = 3,
    FD_MISSING = 4,      /* no such run */
    FD_FOREIGN = 5,      /* it exists, but firstdiff did not write it */
    FD_INCOMPATIBLE = 6, /* a newer firstdiff wrote it */
    FD_DAMAGED = 7,
    FD_EXISTS = 8 /* going on would overwrite something */
} fd_status;

/* Every `fd_error *` parameter may be NULL. The message names the cause and the remedy. */
typedef struct fd_error {
    char message[1024];
} fd_error;

#ifdef __cplusplus
}
#endif
#endif
