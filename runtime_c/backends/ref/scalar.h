/* The helpers of the scalar C dialect. None has undefined behavior for any argument. */
#ifndef NB_REF_SCALAR_H
#define NB_REF_SCALAR_H

#include "ref/math.h"

/* Arithmetic wraps, division by zero gives zero, and a shift by the width or more shifts out all
 * bits. `wide_type` is unsigned, and too large to be promoted to int. */
#define NB_DEFINE_INTEGER(name, type, wide_type, min_value, max_value)                             \
    static inline bool nb_eq_##name(type a, type b) { return a == b; }                             \
    static inline bool nb_lt_##name(type a, type b) { return a < b; }                              \
    static inline bool nb_le_##name(type a, type b) { return a <= b; }                             \
    static inline type nb_min_##name(type a, type b) { return a < b ? a : b; }                     \
    static inline type nb_max_##name(type a, type b) { return a > b ? a : b; }                     \
    static inline type nb_not_##name(type a) { return (type)~a; }                                  \
    static inline type nb_and_##name(type a, type b) { return a & b; }                             \
    static inline type nb_or_##name(type a, type b) { return a | b; }                              \
    static inline type nb_xor_##name(type a, type b) { return a ^ b; }                             \
    static inline type nb_add_##name(type a, type b) {                                             \
        return (type)((wide_type)a + (wide_type)b);                                                \
    }                                                                                              \
    static inline type nb_sub_##name(type a, type b) {                                             \
        return (type)((wide_type)a - (wide_type)b);                                                \
    }                                                                                              \
    static inline type nb_mul_##name(type a, type b) {                                             \
        return (type)((wide_type)a * (wide_type)b);                                                \
    }                                                                                              \
    static inline type nb_neg_##name(type a) { return nb_sub_##name(0, a); }                       \
    static inline type nb_abs_##name(type a) { return a > 0 ? a : nb_neg_##name(a); }              \
    static inline bool nb_is_minus_one_##name(type a) { return min_value < 0 && a == (type)-1; }   \
    static inline type nb_div_##name(type a, type b) {                                             \
        return b == 0 ? 0 : nb_is_minus_one_##name(b) ? nb_neg_##name(a) : (type)(a / b);          \
    }                                                                                              \
    static inline type nb_rem_##name(type a, type b) {                                             \
        return b == 0 || nb_is_minus_one_##name(b) ? 0 : (type)(a % b);                            \
    }                                                                                              \
    static inline type nb_shl_##name(type a, type b) {                                             \
        return (wide_type)b < 8 * sizeof a ? (type)((wide_type)a << b) : 0;                        \
    }                                                                                              \
    static inline type nb_shr_##name(type a, type b) {                                             \
        return (wide_type)b < 8 * sizeof a ? (type)(a >> b) : nb_neg_##name(nb_lt_##name(a, 0));   \
    }                                                                                              \
    static inline type nb_pow_##name(type a, type b) {                                             \
        if (nb_lt_##name(b, 0)) return nb_abs_##name(a) != 1 ? 0 : b & 1 ? a : 1;                  \
        type result = 1;                                                                           \
        for (; b; b /= 2, a = nb_mul_##name(a, a)) {                                               \
            if (b & 1) result = nb_mul_##name(result, a);                                          \
        }                                                                                          \
        return result;                                                                             \
    }                                                                                              \
    static inline type nb_saturate_##name(double x) {                                              \
        return x != x                   ? 0                                                        \
               : x <= (double)min_value ? min_value                                                \
               : x >= (double)max_value ? max_value                                                \
                                        : (type)x;                                                 \
    }

NB_DEFINE_INTEGER(i8, int8_t, uint32_t, INT8_MIN, INT8_MAX)
NB_DEFINE_INTEGER(i16, int16_t, uint32_t, INT16_MIN, INT16_MAX)
NB_DEFINE_INTEGER(i32, int32_t, uint32_t, INT32_MIN, INT32_MAX)
NB_DEFINE_INTEGER(i64, int64_t, uint64_t, INT64_MIN, INT64_MAX)
NB_DEFINE_INTEGER(u8, uint8_t, uint32_t, 0, UINT8_MAX)
NB_DEFINE_INTEGER(u16, uint16_t, uint32_t, 0, UINT16_MAX)
NB_DEFINE_INTEGER(u32, uint32_t, uint32_t, 0, UINT32_MAX)
NB_DEFINE_INTEGER(u64, uint64_t, uint64_t, 0, UINT64_MAX)

/* Returns the quantized value before saturation. NaN maps to the zero point. */
static inline double nb_quantize(double scaled, double zero_point) {
    return scaled != scaled ? zero_point : nb_round_f64(scaled) + zero_point;
}

/* `bits >> count`, rounded half to even. */
static inline uint32_t nb_shift_right_to_even(uint32_t bits, int count) {
    return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

static inline float nb_load_bf16(uint16_t bits) { return nb_from_bits_f32((uint32_t)bits << 16); }

static inline uint16_t nb_store_bf16(float x) {
    return x != x ? 0x7fc0 : (uint16_t)nb_shift_right_to_even(nb_bits_f32(x), 16);
}

/* float32 has an exponent bias that is 112 larger, and 13 more mantissa bits. */
static inline float nb_load_f16(uint16_t bits) {
    const uint32_t magnitude = bits & 0x7fffu;
    const uint32_t rebias = magnitude >= 0x7c00 ? 224u << 23 : 112u << 23;
    const float value =
        magnitude < 0x400 ? magnitude * 0x1p-24f : nb_from_bits_f32((magnitude << 13) + rebias);
    return bits & 0x8000 ? -value : value;
}

/* Whether `x` is finite and rounds to an fp16 infinity. */
static inline bool nb_overflows_f16(float x) {
    return nb_abs_f32(x) >= 65520 && nb_abs_f32(x) < NB_INFINITY;
}

static inline uint16_t nb_store_f16(float x) {
    const float magnitude = nb_abs_f32(x);
    const uint32_t bits = x != x               ? 0x7e00
                          : magnitude >= 65520 ? 0x7c00
                          : magnitude < 0x1p-14f
                              ? (uint32_t)nb_round_f32(magnitude * 0x1p24f)
                              : nb_shift_right_to_even(nb_bits_f32(magnitude) - (112u << 23), 13);
    return (uint16_t)(bits | (nb_bits_f32(x) >> 16 & 0x8000));
}

#endif
