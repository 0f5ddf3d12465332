/* UTF-16 into UTF-8, for files saved that way and for JSON's escapes. */
#ifndef FD_BASE_UTF16_H
#define FD_BASE_UTF16_H

#include <stddef.h>
#include <stdint.h>

enum { FD_UNIT_ROOM = 6 };

/* Writes at most FD_UNIT_ROOM bytes, and returns how many. The first half of a pair waits in
 * `*high` for the second. A lone half, and NUL, become U+FFFD. */
size_t fd_encode_utf16_unit(uint32_t unit, uint32_t *high, char *out);
/* Writes the U+FFFD that a waiting half becomes, if there is one. */
size_t fd_flush_utf16(uint32_t *high, char *out);

#endif
