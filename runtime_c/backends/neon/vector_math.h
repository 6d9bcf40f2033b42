/* Transcendental functions. The relative error is at most 1e-6 unless a comment states otherwise.
 * NaN propagates. The polynomials are minimax fits.
 *
 * Each function works in place on `count` vectors, at most four. It interleaves their instructions,
 * which hides the latency of each. */
#ifndef NB_NEON_VECTOR_MATH_H
#define NB_NEON_VECTOR_MATH_H

#include "neon/load_store.h"

#ifndef NB_INFINITY
#define NB_INFINITY __builtin_inff()
#define NB_NAN __builtin_nanf("")
#endif

#define NB_FOR_EACH NB_UNROLL for (int i = 0; i < count; ++i)
#define NB_SPLAT(value) vdupq_n_f32(value)
#define NB_LANES(value) {value, value, value, value}
#define NB_POLYNOMIAL(result, x, coefficients)                                                     \
    nb_vpolynomial(result, x, count, coefficients, sizeof coefficients / sizeof *coefficients)

#define NB_LOG2_E 1.44269504f
#define NB_LN_2 0.693147182f
/* Adding it to a small float x leaves the biased exponent of 2^round(x) in the low bits. */
#define NB_EXP_MAGIC_BIAS (0x1.8p23f + 127.0f)

/* The coefficients are in descending order. Evaluating them in pairs halves the latency. */
NB_INLINE void nb_vpolynomial(float32x4_t *result, const float32x4_t *x, int count,
                              const float32x4_t *coefficients, int term_count) {
    float32x4_t square[4];
    NB_FOR_EACH square[i] = vmulq_f32(x[i], x[i]);
    NB_FOR_EACH result[i] = coefficients[0];
    NB_UNROLL for (int term = term_count % 2; term < term_count; term += 2) {
        const float32x4_t slope = NB_VOLATILE_LOAD(f32, coefficients + term);
        NB_FOR_EACH {
            const float32x4_t pair =
                vfmaq_f32(NB_VOLATILE_LOAD(f32, coefficients + term + 1), slope, x[i]);
            result[i] = term ? vfmaq_f32(pair, result[i], square[i]) : pair;
        }
    }
}

/* For `x` far from zero, or infinite. Two Newton steps are faster than a division on every core. */
NB_INLINE void nb_vreciprocal(float32x4_t *x, int count) {
    float32x4_t estimate[4], step[4];
    NB_FOR_EACH estimate[i] = vrecpeq_f32(x[i]);
    NB_FOR_EACH step[i] = vrecpsq_f32(estimate[i], x[i]);
    NB_FOR_EACH estimate[i] = vmulq_f32(estimate[i], step[i]);
    NB_FOR_EACH step[i] = vrecpsq_f32(estimate[i], x[i]);
    NB_FOR_EACH x[i] = vmulq_f32(estimate[i], step[i]);
}

/* Splits `t` into an integer n from -127 to 128 and a remainder, which replaces `t`. 2^-127 is
 * flushed to zero. */
NB_INLINE void nb_vexp2_reduce(float32x4_t *t, float32x4_t *two_to_n, int count) {
    NB_FOR_EACH two_to_n[i] = vaddq_f32(t[i], NB_SPLAT(NB_EXP_MAGIC_BIAS));
    NB_FOR_EACH t[i] = vsubq_f32(t[i], vsubq_f32(two_to_n[i], NB_SPLAT(NB_EXP_MAGIC_BIAS)));
    NB_FOR_EACH two_to_n[i] = (float32x4_t)vshlq_n_s32((int32x4_t)two_to_n[i], 23);
}

/* 2^r for |r| <= 1/2. Without its last term, it is (2^r - 1) / r. */
static const float32x4_t nb_exp2_coefficients[] NB_UNUSED = {
    NB_LANES(0.0013333538f), NB_LANES(0.009666245f), NB_LANES(0.055505004f),
    NB_LANES(0.24022351f),   NB_LANES(0.6931471f),   NB_LANES(1.0f),
};

/* 2^t - 1, for t from -127 to 0. */
NB_INLINE void nb_vexp2m1(float32x4_t *t, int count) {
    float32x4_t scale[4], p[4];
    nb_vexp2_reduce(t, scale, count);
    nb_vpolynomial(p, t, count, nb_exp2_coefficients, 5);
    NB_FOR_EACH t[i] = vmulq_f32(t[i], scale[i]);
    NB_FOR_EACH t[i] = vfmaq_f32(vsubq_f32(scale[i], NB_SPLAT(1.0f)), t[i], p[i]);
}

/* 2^t, for t <= 0. Subnormal results are flushed to zero. */
NB_INLINE void nb_vexp2_nonpositive(float32x4_t *t, int count) {
    float32x4_t scale[4], p[4];
    NB_FOR_EACH t[i] = vmaxq_f32(t[i], NB_SPLAT(-127.0f));
    nb_vexp2_reduce(t, scale, count);
    NB_POLYNOMIAL(p, t, nb_exp2_coefficients);
    NB_FOR_EACH t[i] = vmulq_f32(scale[i], p[i]);
}

/* exp(x), for x <= 0. The relative error grows by 1e-7 * |x|. */
NB_INLINE void nb_vexp_nonpositive(float32x4_t *x, int count) {
    NB_FOR_EACH x[i] = vmulq_n_f32(x[i], NB_LOG2_E);
    nb_vexp2_nonpositive(x, count);
}

/* exp(x) or exp(x) - 1. The factor 2^n is applied in two halves, to cover the full float range. */
NB_INLINE void nb_vexp_or_expm1(float32x4_t *x, int count, int is_expm1) {
    const int32x4_t one_bits = (int32x4_t)NB_SPLAT(1.0f);
    float32x4_t n[4], p[4];
    NB_FOR_EACH x[i] =
        vminq_f32(vmaxq_f32(x[i], NB_SPLAT(is_expm1 ? -20.0f : -104.0f)), NB_SPLAT(89.0f));
    NB_FOR_EACH n[i] = vfmaq_f32(NB_SPLAT(NB_EXP_MAGIC_BIAS), x[i], NB_SPLAT(NB_LOG2_E));
    NB_FOR_EACH x[i] =
        vfmsq_f32(x[i], vsubq_f32(n[i], NB_SPLAT(NB_EXP_MAGIC_BIAS)), NB_SPLAT(NB_LN_2));
    NB_FOR_EACH x[i] = vmulq_n_f32(x[i], NB_LOG2_E);
    nb_vpolynomial(p, x, count, nb_exp2_coefficients, 5);
    NB_FOR_EACH {
        const int32x4_t exponent =
            vsubq_s32((int32x4_t)n[i], (int32x4_t)NB_SPLAT(NB_EXP_MAGIC_BIAS));
        const int32x4_t half_exponent = vshlq_n_s32(vshrq_n_s32(exponent, 1), 23);
        const float32x4_t scale =
            (float32x4_t)vsubq_s32(vshlq_n_s32((int32x4_t)n[i], 23), half_exponent);
        const float32x4_t base =
            is_expm1 ? vsubq_f32(scale, (float32x4_t)vsubq_s32(one_bits, half_exponent)) : scale;
        const float32x4_t sum = vfmaq_f32(base, scale, vmulq_f32(p[i], x[i]));
        x[i] = vmulq_f32(sum, (float32x4_t)vaddq_s32(one_bits, half_exponent));
    }
}

NB_INLINE void nb_vexp(float32x4_t *x, int count) { nb_vexp_or_expm1(x, count, 0); }
NB_INLINE void nb_vexpm1(float32x4_t *x, int count) { nb_vexp_or_expm1(x, count, 1); }

/* The relative error grows by 1e-7 * |x|. The divisor saturates at exactly 1 and infinity. */
NB_INLINE void nb_vsigmoid(float32x4_t *x, int count) {
    float32x4_t scale[4], p[4];
    NB_FOR_EACH x[i] = vmulq_n_f32(x[i], -NB_LOG2_E);
    NB_FOR_EACH x[i] = vminq_f32(vmaxq_f32(x[i], NB_SPLAT(-127.0f)), NB_SPLAT(128.0f));
    nb_vexp2_reduce(x, scale, count);
    NB_POLYNOMIAL(p, x, nb_exp2_coefficients);
    NB_FOR_EACH x[i] = vfmaq_f32(NB_VOLATILE_LOAD(f32, nb_exp2_coefficients + 5), scale[i], p[i]);
    nb_vreciprocal(x, count);
}

NB_INLINE float32x4_t nb_vcopysign(float32x4_t magnitude, float32x4_t sign) {
    return vbslq_f32(vdupq_n_u32(0x80000000u), sign, magnitude);
}

NB_INLINE void nb_vtanh(float32x4_t *x, int count) {
    float32x4_t t[4], divisor[4];
    NB_FOR_EACH t[i] = vmulq_n_f32(vminq_f32(vabsq_f32(x[i]), NB_SPLAT(10.0f)), -2 * NB_LOG2_E);
    nb_vexp2m1(t, count);
    NB_FOR_EACH divisor[i] = vaddq_f32(t[i], NB_SPLAT(2.0f));
    nb_vreciprocal(divisor, count);
    NB_FOR_EACH x[i] = nb_vcopysign(vmulq_f32(t[i], divisor[i]), x[i]);
}

/* erf(a) = 1 - 2^(a * P(a)), to within 2e-6. P is also fitted to 1 - erf(a), the tail of GELU. */
NB_INLINE void nb_verf(float32x4_t *x, int count) {
    static const float32x4_t coefficients[] = {
        NB_LANES(0.00016341782f), NB_LANES(-0.0036560998f), NB_LANES(0.03065376f),
        NB_LANES(-0.14935198f),   NB_LANES(-0.9183125f),    NB_LANES(-1.6279097f),
    };
    float32x4_t a[4], t[4];
    NB_FOR_EACH a[i] = vminq_f32(vabsq_f32(x[i]), NB_SPLAT(3.95f));
    NB_POLYNOMIAL(t, a, coefficients);
    NB_FOR_EACH t[i] = vmulq_f32(t[i], a[i]);
    nb_vexp2m1(t, count);
    NB_FOR_EACH x[i] = nb_vcopysign(t[i], x[i]);
}

/* (1 + erf(x)) / 2, the factor of GELU, with an absolute error of at most 4e-7. It saturates at
 * exactly 0 and 1. */
NB_INLINE void nb_vnormal_cdf(float32x4_t *x, int count) {
    static const float32x4_t coefficients[] = {
        NB_LANES(-0.002995774f), NB_LANES(0.029796757f), NB_LANES(-0.14893663f),
        NB_LANES(-0.91837656f),  NB_LANES(-1.6279082f),  NB_LANES(-1.0f),
    };
    float32x4_t a[4], tail[4];
    NB_FOR_EACH a[i] = vabsq_f32(x[i]);
    NB_POLYNOMIAL(tail, a, coefficients);
    nb_vexp2_nonpositive(tail, count);
    NB_FOR_EACH x[i] = vbslq_f32(vcltzq_f32(x[i]), tail[i], vsubq_f32(NB_SPLAT(1.0f), tail[i]));
}

NB_INLINE void nb_vlog(float32x4_t *x, int count) {
    /* (log(1 + r) - r) / r^2 for |r| <= 1/3 */
    static const float32x4_t coefficients[] = {
        NB_LANES(0.14026351f),  NB_LANES(-0.15388541f), NB_LANES(0.13995808f),
        NB_LANES(-0.16415961f), NB_LANES(0.20011169f),  NB_LANES(-0.2500782f),
        NB_LANES(0.33333197f),  NB_LANES(-0.49999937f),
    };
    float32x4_t n[4], r[4], p[4];
    NB_FOR_EACH {
        const uint32x4_t is_subnormal = vcltq_f32(x[i], NB_SPLAT(0x1p-126f));
        const int32x4_t bits = (int32x4_t)vbslq_f32(is_subnormal, vmulq_n_f32(x[i], 0x1p23f), x[i]);
        const uint32x4_t shifted = vsubq_u32((uint32x4_t)bits, (uint32x4_t)NB_SPLAT(2.0f / 3));
        const int32x4_t exponent = vshrq_n_s32((int32x4_t)shifted, 23);
        const uint32x4_t mantissa =
            vsubq_u32((uint32x4_t)bits, vshlq_n_u32((uint32x4_t)exponent, 23));
        r[i] = vsubq_f32((float32x4_t)mantissa, NB_SPLAT(1.0f));
        n[i] =
            vcvtq_f32_s32(vsubq_s32(exponent, vandq_s32((int32x4_t)is_subnormal, vdupq_n_s32(23))));
    }
    NB_POLYNOMIAL(p, r, coefficients);
    NB_FOR_EACH p[i] = vfmaq_n_f32(vfmaq_f32(r[i], vmulq_f32(r[i], r[i]), p[i]), n[i], NB_LN_2);
    NB_FOR_EACH {
        const float32x4_t special =
            vbslq_f32(vceqzq_f32(x[i]), NB_SPLAT(-NB_INFINITY), NB_SPLAT(NB_NAN));
        const float32x4_t positive = vbslq_f32(vceqq_f32(x[i], NB_SPLAT(NB_INFINITY)), x[i], p[i]);
        x[i] = vbslq_f32(vcgtzq_f32(x[i]), positive, special);
    }
}

/* The second term corrects the rounding error of 1 + x. */
NB_INLINE void nb_vlog1p(float32x4_t *x, int count) {
    float32x4_t log[4], slope[4], error[4];
    NB_FOR_EACH log[i] = slope[i] = vaddq_f32(x[i], NB_SPLAT(1.0f));
    NB_FOR_EACH error[i] = vsubq_f32(x[i], vsubq_f32(log[i], NB_SPLAT(1.0f)));
    nb_vlog(log, count);
    nb_vreciprocal(slope, count);
    NB_FOR_EACH {
        const uint32x4_t is_small = vcaltq_f32(x[i], NB_SPLAT(1.0f));
        x[i] = vbslq_f32(is_small, vfmaq_f32(log[i], error[i], slope[i]), log[i]);
    }
}

#endif
