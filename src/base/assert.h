/* States an invariant of our own code. It is checked only in the sanitizer builds, which define
 * FD_ASSERTS, because the library must never abort a job. Never assert what a trace or a user could
 * make false. */
#ifndef FD_BASE_ASSERT_H
#define FD_BASE_ASSERT_H

/* The static analyzer takes an invariant as given only where it sees the check. */
#if defined(FD_ASSERTS) || defined(__clang_analyzer__)
#include <stdio.h>
#include <stdlib.h>

#define FD_ASSERT(condition) \
    ((condition)             \
         ? (void)0           \
         : (fprintf(stderr, "%s:%d: FD_ASSERT(%s)\n", __FILE__, __LINE__, #condition), abort()))
#else
#define FD_ASSERT(condition) ((void)sizeof(!(condition)))
#endif

#endif
