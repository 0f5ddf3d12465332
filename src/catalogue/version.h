/* Python packages' versions, read and ordered as PEP 440 says, and ranges of them. */
#ifndef FD_CATALOGUE_VERSION_H
#define FD_CATALOGUE_VERSION_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { FD_RELEASE_PARTS = 8, FD_VERSION_FIELDS = 1 + FD_RELEASE_PARTS + 4 };

/* A local part, such as "+cu130", is checked and left out: a range never depends on it. */
typedef struct fd_version {
    int64_t fields[FD_VERSION_FIELDS]; /* in the order in which they decide */
    size_t parts;                      /* how many numbers the release was written with */
} fd_version;

bool fd_parse_version(const char *text, fd_version *version);

/* A range is comparisons that must all hold, such as ">=0.8, <0.14.3, !=0.9.*". They go by order
 * alone, so 0.14.3rc1 is below 0.14.3: a build from before a release may lack its fixes. */
bool fd_is_range(const char *range);
bool fd_range_holds(const char *range, const fd_version *version);

#endif
