/* Arithmetic on 8-bit quantized values.
 *
 * Between its load and its store, a value q is the magic-bias float 0x1.8p23 + q, whose low 16 bits
 * are q; epilogue/magic_bias.py explains the arithmetic. A `half` parameter selects the low (0) or
 * the high (1) half of a vector. */
#ifndef NB_NEON_QUANTIZED_H
#define NB_NEON_QUANTIZED_H

#include "neon/load_store.h"

#define NB_MAGIC_BIAS_BITS 0x4b400000

/* Keeps the compiler from combining the definition of `value` with its uses into slower code. */
#define NB_VALUE_BARRIER(value) __asm__("" : "+w"(value))

NB_INLINE int16x8_t nb_vwiden_half_s8(int8x16_t values, int half) {
    int16x8_t wide = half ? vmovl_high_s8(values) : vmovl_s8(vget_low_s8(values));
    NB_VALUE_BARRIER(wide);
    return wide;
}

NB_INLINE int16x8_t nb_vwiden_half_u8(uint8x16_t values, int half) {
    uint16x8_t wide = half ? vmovl_high_u8(values) : vmovl_u8(vget_low_u8(values));
    NB_VALUE_BARRIER(wide);
    return (int16x8_t)wide;
}

NB_INLINE int32x4_t nb_vaddw_half(int32x4_t acc, int16x8_t values, int half) {
    return half ? vaddw_high_s16(acc, values) : vaddw_s16(acc, vget_low_s16(values));
}

NB_INLINE int32x4_t nb_vwiden_add(int16x8_t values, int half, int32_t addend) {
    return nb_vaddw_half(vdupq_n_s32(addend), values, half);
}

NB_INLINE float32x4_t nb_vadd_magic_bias(int16x8_t values, int half) {
    return (float32x4_t)nb_vwiden_add(values, half, NB_MAGIC_BIAS_BITS);
}

/* Extracts the low 16 bits of each lane, from magic-bias floats or masks. */
#define nb_vnarrow(low, high) vuzp1q_s16((int16x8_t)(low), (int16x8_t)(high))

NB_INLINE int8x16_t nb_vsaturate_s8(int16x8_t low, int16x8_t high) {
    return vqmovn_high_s16(vqmovn_s16(low), high);
}

NB_INLINE uint8x16_t nb_vsaturate_u8(int16x8_t low, int16x8_t high) {
    return vqmovun_high_s16(vqmovun_s16(low), high);
}

/* Returns `table[value]` for each lane, from a table of 256 bytes. */
NB_INLINE uint8x16_t nb_vlookup(const uint8_t *table, uint8x16_t values) {
    uint8x16_t result = vqtbl4q_u8(vld1q_u8_x4(table), values);
    NB_UNROLL for (int first = 64; first < 256; first += 64) {
        const uint8x16_t index = vsubq_u8(values, vdupq_n_u8((uint8_t)first));
        result = vorrq_u8(result, vqtbl4q_u8(vld1q_u8_x4(table + first), index));
    }
    return result;
}

NB_INLINE int16x8_t nb_vmull_half(int8x16_t a, int8x16_t b, int half) {
    return half ? vmull_high_s8(a, b) : vmull_s8(vget_low_s8(a), vget_low_s8(b));
}

NB_INLINE int16x8_t nb_vmull_pair_half(int8x16_t a, int8x16_t b, int8x16_t c, int8x16_t d,
                                       int half) {
    const int16x8_t first = nb_vmull_half(a, b, half);
    return half ? vmlal_high_s8(first, c, d) : vmlal_s8(first, vget_low_s8(c), vget_low_s8(d));
}

NB_INLINE int32x4_t nb_vmaterialize(int32x4_t acc) {
    NB_MATERIALIZE(acc);
    return acc;
}

/* Emulates SDOT by lane. `weights` holds the first pair of each channel's four weights, then the
 * second pairs. Two products are summed in 16 bits, so their weights must not both be -128. */
NB_INLINE int32x4_t nb_vdot_paired(int32x4_t acc, int8x16_t weights, int8x16_t first,
                                   int8x16_t second) {
    const int16x8_t products = vmlal_high_s8(nb_vmull_half(weights, first, 0), weights, second);
    return nb_vmaterialize(vpadalq_s16(acc, products));
}

/* Emulates SDOT by lane for any weights. */
NB_INLINE int32x4_t nb_vdot_unpaired(int32x4_t acc, int8x16_t weights, int8x16_t first,
                                int8x16_t second) {
    acc = nb_vmaterialize(vpadalq_s16(acc, nb_vmull_half(weights, first, 0)));
    return nb_vmaterialize(vpadalq_s16(acc, nb_vmull_half(weights, second, 1)));
}

NB_INLINE int8x16_t nb_vopaque_bytes(int16x8_t value) {
    NB_VALUE_BARRIER(value);
    return (int8x16_t)value;
}

#define NB_BROADCAST_PAIRS(values, lane)                                                           \
    nb_vopaque_bytes(vdupq_laneq_s16((int16x8_t)(values), 2 * (lane))),                            \
        nb_vopaque_bytes(vdupq_laneq_s16((int16x8_t)(values), 2 * (lane) + 1))
#define nb_vdot_paired_laneq(acc, weights, values, lane)                                           \
    nb_vdot_paired(acc, weights, NB_BROADCAST_PAIRS(values, lane))
#define nb_vdot_unpaired_laneq(acc, weights, values, lane)                                         \
    nb_vdot_unpaired(acc, weights, NB_BROADCAST_PAIRS(values, lane))

/* Returns `accumulator + values * factor`, with wraparound. */
NB_INLINE int16x8_t nb_vmla_wrapping_s16(int16x8_t accumulator, int16x8_t values, int16_t factor) {
    return (int16x8_t)vmlaq_n_u16((uint16x8_t)accumulator, (uint16x8_t)values, (uint16_t)factor);
}

NB_INLINE int32x4_t nb_vmla_wrapping_s32(int32x4_t accumulator, int32x4_t values, int32_t factor) {
    return (int32x4_t)vmlaq_n_u32((uint32x4_t)accumulator, (uint32x4_t)values, (uint32_t)factor);
}

/* Accumulates four 16-bit weights times one lane of `values`, with wraparound. */
#define nb_vmlal_laneq_s16(acc, weights, values, lane)                                             \
    nb_vmaterialize(vmlal_laneq_s16(acc, vget_low_s16(weights), values, lane))

/* Interleaves four rows of 16 channels for SDOT: lane `i` of the result holds channel
 * `4 * quarter + i` of each row. */
NB_INLINE int8x16_t nb_vinterleave_rows(int8x16_t a, int8x16_t b, int8x16_t c, int8x16_t d,
                                        int quarter) {
    const int16x8_t ab = (int16x8_t)(quarter < 2 ? vzip1q_s8(a, b) : vzip2q_s8(a, b));
    const int16x8_t cd = (int16x8_t)(quarter < 2 ? vzip1q_s8(c, d) : vzip2q_s8(c, d));
    return (int8x16_t)(quarter % 2 ? vzip2q_s16(ab, cd) : vzip1q_s16(ab, cd));
}

#endif
