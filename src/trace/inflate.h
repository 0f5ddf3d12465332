/* Unpacks a raw deflate stream (RFC 1951) whose size is known. */
#ifndef FD_TRACE_INFLATE_H
#define FD_TRACE_INFLATE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* It may write so many bytes beyond the end. */
enum { FD_INFLATE_SLACK = 32 };

/* False unless the stream is sound and gives just `size` bytes. Bytes may follow it. */
bool fd_inflate(const uint8_t *packed, size_t packed_size, uint8_t *out, size_t size);

#endif
