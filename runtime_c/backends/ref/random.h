/* Philox4x32-10 (Salmon et al., SC 2011), a counter-based random number generator. */
#ifndef NB_REF_RANDOM_H
#define NB_REF_RANDOM_H

#include <stddef.h>
#include <stdint.h>

/* Writes elements [4 * block_index, 4 * block_index + 4) of a stream of floats that are uniform in
 * [0, 1), or those of them that are below `count`. */
static inline void nb_generate_uniform(uint64_t key, uint64_t stream, ptrdiff_t block_index,
                                       float *out, ptrdiff_t stride, ptrdiff_t count) {
    uint32_t words[4] = {(uint32_t)block_index, 0, (uint32_t)stream, (uint32_t)(stream >> 32)};
    uint32_t low_key = (uint32_t)key, high_key = (uint32_t)(key >> 32);
    for (int round = 0; round < 10; ++round, low_key += 0x9e3779b9u, high_key += 0xbb67ae85u) {
        const uint64_t p = (uint64_t)words[0] * 0xd2511f53u, q = (uint64_t)words[2] * 0xcd9e8d57u;
        words[0] = (uint32_t)(q >> 32) ^ words[1] ^ low_key;
        words[1] = (uint32_t)q;
        words[2] = (uint32_t)(p >> 32) ^ words[3] ^ high_key;
        words[3] = (uint32_t)p;
    }
    for (ptrdiff_t lane = 0; lane < 4 && 4 * block_index + lane < count; ++lane)
        out[(4 * block_index + lane) * stride] = (float)(words[lane] >> 8) * 0x1p-24f;
}

#endif
