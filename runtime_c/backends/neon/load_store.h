/* Partial and strided vector loads and stores. Counts are constants, so each call folds to a few
 * instructions. masked.h has those with run-time counts. */
#ifndef NB_NEON_LOAD_STORE_H
#define NB_NEON_LOAD_STORE_H

#include <arm_neon.h>
#include <stddef.h>

#define NB_INLINE static inline __attribute__((always_inline, unused))
#define NB_UNUSED __attribute__((unused))
#define NB_NO_UNROLL _Pragma("GCC unroll 1")
#define NB_UNROLL _Pragma("GCC unroll 16")

/* A load that the compiler cannot replace with a register copy. A copy occupies an arithmetic
 * pipe, and a load does not. */
#define NB_VOLATILE_LOAD(suffix, address) (*(const volatile nb_unaligned_##suffix *)(address))

/* Forces `value` to be computed at this point. Otherwise the compiler reassociates integer sums or
 * sinks them to their use, and spills registers. */
#define NB_MATERIALIZE(value) __asm__ volatile("" : "+w"(value))

#define NB_LOAD_PART(vector, type)                                                                 \
    if (bytes & sizeof(type)) {                                                                    \
        type part;                                                                                 \
        vector lanes = (vector)value;                                                              \
        __builtin_memcpy(&part, src + offset, sizeof part);                                        \
        lanes[offset / sizeof part] = part;                                                        \
        value = (uint8x16_t)lanes;                                                                 \
        offset += sizeof part;                                                                     \
    }

/* Loads fewer than 16 bytes, and zeroes the remaining lanes. */
NB_INLINE uint8x16_t nb_vload_bytes(const uint8_t *src, size_t bytes) {
    uint8x16_t value = vdupq_n_u8(0);
    size_t offset = 0;
    NB_LOAD_PART(uint64x2_t, uint64_t)
    NB_LOAD_PART(uint32x4_t, uint32_t)
    NB_LOAD_PART(uint16x8_t, uint16_t)
    NB_LOAD_PART(uint8x16_t, uint8_t)
    return value;
}

#define NB_STORE_PART(vector, type)                                                                \
    if (bytes & sizeof(type)) {                                                                    \
        const type part = ((vector)value)[offset / sizeof part];                                   \
        __builtin_memcpy(dst + offset, &part, sizeof part);                                        \
        offset += sizeof part;                                                                     \
    }

NB_INLINE void nb_vstore_bytes(uint8_t *dst, uint8x16_t value, size_t bytes) {
    size_t offset = 0;
    NB_STORE_PART(float64x2_t, double)
    NB_STORE_PART(float32x4_t, float)
    NB_STORE_PART(uint16x8_t, uint16_t)
    NB_STORE_PART(uint8x16_t, uint8_t)
}

/* Loads a full vector of `size`-byte elements with a stride of 2 to 4. The last load is moved back
 * so that it ends at the last element. */
NB_INLINE uint8x16_t nb_vload_strided(const uint8_t *src, int size, int stride) {
    const int overlap = (stride - 1) * size, last_start = 16 * (stride - 1);
    uint8x16_t index = {0};
    NB_UNROLL for (int lane = 0; lane < 16; ++lane) {
        const int byte = lane / size * size * stride + lane % size;
        index[lane] = (uint8_t)(byte < last_start ? byte : byte + overlap);
    }
    const uint8x16_t first = vld1q_u8(src), last = vld1q_u8(src + last_start - overlap);
    if (stride == 2)
        return vqtbl2q_u8((uint8x16x2_t){{first, last}}, index);
    if (stride == 3)
        return vqtbl3q_u8((uint8x16x3_t){{first, vld1q_u8(src + 16), last}}, index);
    return vqtbl4q_u8((uint8x16x4_t){{first, vld1q_u8(src + 16), vld1q_u8(src + 32), last}}, index);
}

#define NB_DEFINE_LOAD_STORE(suffix, vector, scalar)                                               \
    typedef vector nb_unaligned_##suffix __attribute__((aligned(1), may_alias));                   \
    NB_INLINE vector nb_vload_partial_##suffix(const scalar *src, int count) {                     \
        return (vector)nb_vload_bytes((const uint8_t *)src, (size_t)count * sizeof *src);          \
    }                                                                                              \
    NB_INLINE void nb_vstore_partial_##suffix(scalar *dst, vector value, int count) {              \
        nb_vstore_bytes((uint8_t *)dst, (uint8x16_t)value, (size_t)count * sizeof *dst);           \
    }                                                                                              \
    NB_INLINE vector nb_vgather_##suffix(const scalar *src, int count, ptrdiff_t stride) {         \
        if (__builtin_constant_p(stride) && count * sizeof *src == 16 && stride >= 2 &&            \
            stride <= (count > 4 ? 4 : 2))                                                         \
            return (vector)nb_vload_strided((const uint8_t *)src, sizeof *src, (int)stride);       \
        vector value = {src[0]};                                                                   \
        NB_UNROLL for (int lane = 1; lane < count; ++lane) value[lane] = src[lane * stride];       \
        return value;                                                                              \
    }                                                                                              \
    NB_INLINE void nb_vscatter_##suffix(scalar *dst, vector value, int count, ptrdiff_t stride) {  \
        NB_UNROLL for (int lane = 0; lane < count; ++lane) dst[lane * stride] = value[lane];       \
    }                                                                                              \
    /* Keeps the first `count` lanes of `value`, and takes the others from `fill`. */              \
    NB_INLINE vector nb_vmask_tail_##suffix(vector value, int count, vector fill) {                \
        NB_UNROLL for (int lane = 0; lane < count; ++lane) fill[lane] = value[lane];               \
        return fill;                                                                               \
    }

NB_DEFINE_LOAD_STORE(f32, float32x4_t, float)
NB_DEFINE_LOAD_STORE(f16, float16x8_t, float16_t)
NB_DEFINE_LOAD_STORE(s32, int32x4_t, int32_t)
NB_DEFINE_LOAD_STORE(s16, int16x8_t, int16_t)
NB_DEFINE_LOAD_STORE(s8, int8x16_t, int8_t)
NB_DEFINE_LOAD_STORE(u8, uint8x16_t, uint8_t)

NB_INLINE float32x4x4_t nb_vtranspose(float32x4_t a, float32x4_t b, float32x4_t c, float32x4_t d) {
    const float64x2_t even_ab = (float64x2_t)vtrn1q_f32(a, b);
    const float64x2_t even_cd = (float64x2_t)vtrn1q_f32(c, d);
    const float64x2_t odd_ab = (float64x2_t)vtrn2q_f32(a, b);
    const float64x2_t odd_cd = (float64x2_t)vtrn2q_f32(c, d);
    const float32x4x4_t columns = {{
        (float32x4_t)vtrn1q_f64(even_ab, even_cd),
        (float32x4_t)vtrn1q_f64(odd_ab, odd_cd),
        (float32x4_t)vtrn2q_f64(even_ab, even_cd),
        (float32x4_t)vtrn2q_f64(odd_ab, odd_cd),
    }};
    return columns;
}

#endif
