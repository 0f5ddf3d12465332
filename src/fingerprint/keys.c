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
