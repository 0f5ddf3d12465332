/* What the output formats need to know about bytes that claim to be UTF-8. */
#ifndef FD_BASE_UNICODE_H
#define FD_BASE_UNICODE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The length of the character that starts a string that is not empty; 0 if it is not valid. */
size_t fd_decode_utf8(const char *text, uint32_t *character);

/* True for what a terminal obeys or hides: controls, direction overrides, zero-width marks. */
bool fd_is_unprintable(uint32_t character);

#endif
