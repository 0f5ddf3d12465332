/* Copies strided numbers into a dense buffer. */
#ifndef FD_FINGERPRINT_PACK_H
#define FD_FINGERPRINT_PACK_H

#include <string.h>

#include "fingerprint/kernel.h"
#include "fingerprint/layout.h"

/* Covers `bytes`, at least `step`, with moves of that size; the last may overlap. */
FD_SPECIALISED void fd_copy_in_steps(uint8_t *to, const uint8_t *from, size_t bytes, size_t step) {
    for (size_t done = 0; done + step < bytes; done += step) {
        memcpy(to + done, from + done, step);
    }
    memcpy(to + bytes - step, from + bytes - step, step);
}

/* For 1 to a few hundred bytes, where calling memcpy would cost more than the copy. */
FD_SPECIALISED void fd_copy_short(uint8_t *to, const uint8_t *from, size_t bytes) {
    if (bytes >= 16) {
        fd_copy_in_steps(to, from, bytes, 16);
    } else if (bytes >= 8) {
        fd_copy_in_steps(to, from, bytes, 8);
    } else if (bytes >= 4) {
        fd_copy_in_steps(to, from, bytes, 4);
    } else {
        to[0] = from[0];
        to[bytes / 2] = from[bytes / 2];
        to[bytes - 1] = from[bytes - 1];
    }
}

/* fd_pack may write this many bytes past the numbers. */
enum { FD_PACK_SLACK = 64 };

/* Writes `outer.length` runs of `inner.length` numbers of `size` bytes, one after another. */
void fd_pack(uint8_t *to, const uint8_t *from, const fd_axis *inner, const fd_axis *outer,
             size_t size);

#endif
