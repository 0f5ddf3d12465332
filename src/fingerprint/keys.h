/* The pseudo-random constants of docs/internals/fingerprint.md. Traces depend on them: never change
 * one. */
#ifndef FD_FINGERPRINT_KEYS_H
#define FD_FINGERPRINT_KEYS_H

#include <stdalign.h>

#include "firstdiff/fingerprint.h"

enum {
    FD_BLOCK = 1024,            /* numbers that share one multiplier */
    FD_GROUP = FD_SKETCH_LANES, /* numbers that fill the sketch's lanes once */
    FD_KEYS = 2 * FD_BLOCK      /* a 64-bit number takes two */
};

/* Output n of SplitMix64 from seed 0. */
static inline uint64_t fd_random(uint64_t n) {
    uint64_t value = (n + 1) * 0x9e3779b97f4a7c15U;
    value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9U;
    value = (value ^ (value >> 27)) * 0x94d049bb133111ebU;
    return value ^ (value >> 31);
}

static inline uint64_t fd_block_bits(uint64_t block) { return fd_random(FD_KEYS + block); }
static inline uint64_t fd_block_multiplier(uint64_t block_bits) { return block_bits | 1; }
/* Bit l is set if the block enters lane l negated. */
static inline uint32_t fd_block_signs(uint64_t block_bits) { return (uint32_t)(block_bits >> 48); }
/* What a group or a block XORs into its lane numbers. */
static inline uint32_t fd_lane_shuffle(uint64_t bits) { return (bits >> 32) % FD_SKETCH_LANES; }

/* A key in parts so small that a block's products with 16-bit words can be summed in 32 bits. */
enum { FD_LIMBS = 3, FD_LIMB_BITS = 11 };
void fd_cut_key(uint32_t key, int16_t limbs[FD_LIMBS]);

/* Slot s of `sources` and `signs` describes the number that its group sends to lane s % 16. */
typedef struct fd_key_tables {
    alignas(64) uint32_t keys[FD_KEYS];
    uint32_t sources[FD_BLOCK]; /* its place in the group, in both halves for 16-bit shuffles */
    float signs[FD_BLOCK];      /* 1 or -1 */
} fd_key_tables;

/* The dispatcher fills these once, before it hands out a kernel. */
extern __attribute__((visibility("hidden"))) fd_key_tables fd_tables;
void fd_fill_key_tables(void);

#endif
