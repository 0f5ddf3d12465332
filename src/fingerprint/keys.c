#include "fingerprint/keys.h"

fd_key_tables fd_tables;

void fd_fill_key_tables(void) {
    for (uint32_t place = 0; place < FD_KEYS; place++) {
        fd_tables.keys[place] = (uint32_t)fd_random(place) | 1;
    }
    for (uint32_t place = 0; place < FD_BLOCK; place++) {
        const uint32_t slot = place ^ fd_lane_shuffle(fd_random(place / FD_GROUP));
        fd_tables.sources[slot] = place % FD_GROUP * 0x10001;
        fd_tables.signs[slot] = fd_random(place) >> 63 ? -1.0F : 1.0F;
    }
}

void fd_cut_key(uint32_t key, int16_t limbs[FD_LIMBS]) {
    enum { HALF_LIMB = 1 << (FD_LIMB_BITS - 1) };
    int64_t rest = key;
    for (int i = 0; i < FD_LIMBS - 1; i++) {
        const int64_t limb = (rest + HALF_LIMB) % (1 << FD_LIMB_BITS) - HALF_LIMB;
        limbs[i] = (int16_t)limb;
        rest = (rest - limb) >> FD_LIMB_BITS;
    }
    limbs[FD_LIMBS - 1] = (int16_t)rest;
}
