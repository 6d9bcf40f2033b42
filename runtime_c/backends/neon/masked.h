/* Vector loads and stores of a run-time number of elements. `count` may be negative, or exceed the
 * lane count. No element at or past `count` is accessed. A loaded lane past `count` is zero, or a
 * copy of an earlier lane. */
#ifndef NB_NEON_MASKED_H
#define NB_NEON_MASKED_H

#include "neon/load_store.h"

/* Sets the first `byte_count` bytes, where -128 <= `byte_count` < 128. */
NB_INLINE uint8x16_t nb_vmake_byte_mask(ptrdiff_t byte_count) {
    const int8x16_t index = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return vcltq_s8(index, vdupq_n_s8((int8_t)byte_count));
}

/* Parts are inserted and extracted at lane 0, because a lane index must be a constant. */
#define NB_PREPEND_PART(vector, type)                                                              \
    if (bytes & sizeof(type)) {                                                                    \
        type part;                                                                                 \
        __builtin_memcpy(&part, src + (bytes & -(2 * sizeof part)), sizeof part);                  \
        vector lanes = (vector)vextq_u8(value, value, 16 - sizeof part);                           \
        lanes[0] = part;                                                                           \
        value = (uint8x16_t)lanes;                                                                 \
    }

/* `bytes` is less than 16. */
NB_INLINE uint8x16_t nb_vload_masked_bytes(const uint8_t *src, size_t bytes) {
    uint8x16_t value = vdupq_n_u8(0);
    NB_PREPEND_PART(uint8x16_t, uint8_t)
    NB_PREPEND_PART(uint16x8_t, uint16_t)
    NB_PREPEND_PART(uint32x4_t, uint32_t)
    NB_PREPEND_PART(uint64x2_t, uint64_t)
    return value;
}

#define NB_EXTRACT_PART(vector, type)                                                              \
    if (bytes & sizeof(type)) {                                                                    \
        const type part = ((vector)value)[0];                                                      \
        __builtin_memcpy(dst + (bytes & -(2 * sizeof part)), &part, sizeof part);                  \
        value = vextq_u8(value, value, sizeof part);                                               \
    }

/* `bytes` is less than 16. */
NB_INLINE void nb_vstore_masked_bytes(uint8_t *dst, uint8x16_t value, size_t bytes) {
    NB_EXTRACT_PART(float64x2_t, double)
    NB_EXTRACT_PART(float32x4_t, float)
    NB_EXTRACT_PART(uint16x8_t, uint16_t)
    NB_EXTRACT_PART(uint8x16_t, uint8_t)
}

#define NB_DEFINE_MASKED(suffix, vector, scalar)                                                   \
    NB_INLINE vector nb_vload_masked_##suffix(const scalar *src, ptrdiff_t count) {                \
        if (count <= 0)                                                                            \
            return (vector){0};                                                                    \
        if ((size_t)count * sizeof *src >= 16)                                                     \
            return vld1q_##suffix(src);                                                            \
        if (sizeof *src == 4) /* up to three elements need no branch */                            \
            return (vector){src[0], src[count >> 1], src[count - 1], src[0]};                      \
        return (vector)nb_vload_masked_bytes((const uint8_t *)src, (size_t)count * sizeof *src);   \
    }                                                                                              \
    NB_INLINE void nb_vstore_masked_##suffix(scalar *dst, vector value, ptrdiff_t count) {         \
        if (count <= 0)                                                                            \
            return;                                                                                \
        if ((size_t)count * sizeof *dst >= 16) {                                                   \
            vst1q_##suffix(dst, value);                                                            \
        } else if (sizeof *dst == 4) { /* a later store overwrites a lane past `count` */          \
            dst[count - 1] = value[2];                                                             \
            dst[count >> 1] = value[1];                                                            \
            dst[0] = value[0];                                                                     \
        } else {                                                                                   \
            nb_vstore_masked_bytes((uint8_t *)dst, (uint8x16_t)value, (size_t)count * sizeof *dst);\
        }                                                                                          \
    }                                                                                              \
    NB_INLINE vector nb_vgather_masked_##suffix(const scalar *src, ptrdiff_t count,                \
                                                ptrdiff_t stride) {                                \
        vector value = {0};                                                                        \
        NB_UNROLL for (int lane = 0; lane < (int)(16 / sizeof *src); ++lane) {                     \
            if (lane >= count)                                                                     \
                break;                                                                             \
            value[lane] = src[lane * stride];                                                      \
        }                                                                                          \
        return value;                                                                              \
    }                                                                                              \
    NB_INLINE void nb_vscatter_masked_##suffix(scalar *dst, vector value, ptrdiff_t count,         \
                                               ptrdiff_t stride) {                                 \
        NB_UNROLL for (int lane = 0; lane < (int)(16 / sizeof *dst); ++lane) {                     \
            if (lane >= count)                                                                     \
                break;                                                                             \
            dst[lane * stride] = value[lane];                                                      \
        }                                                                                          \
    }                                                                                              \
    /* Keeps the first `count` lanes of `value`, and takes the others from `fill`. */              \
    NB_INLINE vector nb_vblend_masked_##suffix(vector value, ptrdiff_t count, vector fill) {       \
        const uint8x16_t mask = nb_vmake_byte_mask(count * (ptrdiff_t)sizeof(scalar));             \
        return (vector)vbslq_u8(mask, (uint8x16_t)value, (uint8x16_t)fill);                        \
    }

NB_DEFINE_MASKED(f32, float32x4_t, float)
NB_DEFINE_MASKED(f16, float16x8_t, float16_t)
NB_DEFINE_MASKED(s32, int32x4_t, int32_t)
NB_DEFINE_MASKED(s8, int8x16_t, int8_t)
NB_DEFINE_MASKED(u8, uint8x16_t, uint8_t)

#endif
