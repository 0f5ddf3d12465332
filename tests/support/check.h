/* The C tests' harness: each file is a program whose main runs its tests and returns finish(). */
#ifndef FD_TESTS_CHECK_H
#define FD_TESTS_CHECK_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static int tests_run;

/* A failed check ends the program, since what follows it would only add noise. */
#define CHECK(condition)                                                    \
    do {                                                                    \
        if (!(condition)) {                                                 \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
            exit(1);                                                        \
        }                                                                   \
    } while (0)

#define RUN(test)                   \
    do {                            \
        test();                     \
        tests_run++;                \
        printf("ok   %s\n", #test); \
    } while (0)

static inline int finish(void) { return tests_run > 0 ? 0 : 1; }

/* SplitMix64, so that property tests repeat from their seed. */
static inline uint64_t next_random(uint64_t *state) {
    uint64_t value = *state += 0x9e3779b97f4a7c15U;
    value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9U;
    value = (value ^ (value >> 27)) * 0x94d049bb133111ebU;
    return value ^ (value >> 31);
}

#endif
