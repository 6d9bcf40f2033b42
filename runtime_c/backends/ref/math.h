/* The libm functions that kernels need, since bare metal has no libm. Each is within 4 ULP, with
 * or without fused multiply-adds. Most float versions round the double result. */
#ifndef NB_REF_MATH_H
#define NB_REF_MATH_H

#include <stdbool.h>
#include <stdint.h>

#define NB_INFINITY __builtin_inff()
#define NB_NAN __builtin_nanf("")

#define NB_PI 3.141592653589793
/* The high part has 32 bits, so that its product with an exponent is exact. */
#define NB_LN2_HIGH 0x1.62e42feep-1
#define NB_LN2_LOW 0x1.a39ef35793c76p-33

#define NB_DEFINE_BITS(name, float_type, bits_type)                                                \
    static inline bits_type nb_bits_##name(float_type x) {                                         \
        return (union { float_type value; bits_type bits; }){.value = x}.bits;                     \
    }                                                                                              \
    static inline float_type nb_from_bits_##name(bits_type bits) {                                 \
        return (union { float_type value; bits_type bits; }){.bits = bits}.value;                  \
    }                                                                                              \
    static inline float_type nb_abs_##name(float_type x) {                                         \
        return nb_from_bits_##name(nb_bits_##name(x) << 1 >> 1);                                   \
    }                                                                                              \
    static inline float_type nb_min_##name(float_type a, float_type b) {                           \
        return a < b || a != a ? a : b;                                                            \
    }                                                                                              \
    static inline float_type nb_max_##name(float_type a, float_type b) {                           \
        return a > b || a != a ? a : b;                                                            \
    }

NB_DEFINE_BITS(f32, float, uint32_t)
NB_DEFINE_BITS(f64, double, uint64_t)

static inline double nb_copysign(double magnitude, double x) {
    return nb_bits_f64(x) >> 63 ? -nb_abs_f64(magnitude) : nb_abs_f64(magnitude);
}

/* Returns 2^k, for k in [-1022, 1023]. */
static inline double nb_exp2_int(int k) { return nb_from_bits_f64((uint64_t)(k + 1023) << 52); }

/* Doubles from 2^52 up are integers, so adding 2^52 rounds half to even. */
static inline double nb_round_f64(double x) {
    const double magnitude = nb_abs_f64(x);
    return magnitude < 0x1p52 ? nb_copysign((magnitude + 0x1p52) - 0x1p52, x) : x;
}

static inline double nb_floor_f64(double x) {
    const double nearest = nb_round_f64(x);
    return nearest > x ? nearest - 1 : nearest;
}

static inline double nb_ceil_f64(double x) { return -nb_floor_f64(-x); }

/* The built-in calls libm for a negative number, to set errno. */
static inline double nb_sqrt_f64(double x) {
#if defined(__aarch64__)
    __asm__("fsqrt %d0, %d0" : "+w"(x));
#elif defined(__x86_64__)
    __asm__("sqrtsd %0, %0" : "+x"(x));
#else
    x = __builtin_sqrt(x);
#endif
    return x;
}

/* Long division in binary, in which every subtraction is exact. */
static inline double nb_rem_f64(double x, double y) {
    const double divisor = nb_abs_f64(y);
    double remainder = nb_abs_f64(x), step = divisor;
    if (!(remainder < NB_INFINITY && divisor > 0)) return NB_NAN;
    if (remainder < divisor) return x;
    while (step + step <= remainder) step += step;
    for (; step >= divisor; step /= 2) {
        if (remainder >= step) remainder -= step;
    }
    return nb_copysign(remainder, x);
}

/* A double-double: the unevaluated sum of two doubles, accurate to about 75 bits here. */
typedef struct {
    double high, low;
} nb_pair;

static inline nb_pair nb_two_sum(double a, double b) {
    const double sum = a + b, rounded_b = sum - a;
    return (nb_pair){sum, (a - (sum - rounded_b)) + (b - rounded_b)};
}

/* The product of the leading 26 bits of each factor is exact. */
static inline nb_pair nb_multiply_pairs(nb_pair a, nb_pair b) {
    const double a_head = nb_from_bits_f64(nb_bits_f64(a.high) >> 27 << 27);
    const double b_head = nb_from_bits_f64(nb_bits_f64(b.high) >> 27 << 27);
    const double a_tail = (a.high - a_head) + a.low, b_tail = (b.high - b_head) + b.low;
    return nb_two_sum(a_head * b_head, a_head * b_tail + a_tail * b.high);
}

/* e^r - 1 - r by its Taylor series, for |r| up to ln(2) / 2. */
static inline double nb_exp_tail(double r) {
    static const double inverse_factorials[] = {
        1.0 / 6227020800, 1.0 / 479001600, 1.0 / 39916800, 1.0 / 3628800, 1.0 / 362880, 1.0 / 40320,
        1.0 / 5040,       1.0 / 720,       1.0 / 120,      1.0 / 24,      1.0 / 6,      1.0 / 2,
    };
    double sum = 0;
    for (int n = 0; n < 12; ++n) sum = sum * r + inverse_factorials[n];
    return sum * r * r;
}

/* e^x = 2^k e^r. A result that is exactly representable is exact, which pow relies on. */
static inline double nb_exp_pair(nb_pair x) {
    if (!(nb_abs_f64(x.high) < 750)) return x.high < 0 ? 0 : x.high * NB_INFINITY;
    const int k = (int)nb_round_f64(x.high * 1.4426950408889634);
    const nb_pair r = nb_two_sum(x.high - k * NB_LN2_HIGH, x.low - k * NB_LN2_LOW);
    const nb_pair linear = nb_two_sum(1, r.high);
    const double tail = linear.low + r.low * linear.high + nb_exp_tail(r.high);
    return (linear.high + tail) * nb_exp2_int(k / 2) * nb_exp2_int(k - k / 2);
}

static inline double nb_exp_f64(double x) { return nb_exp_pair((nb_pair){x, 0}); }

static inline double nb_expm1_f64(double x) {
    if (x == 0) return x;
    return nb_abs_f64(x) < 0.34 ? x + nb_exp_tail(x) : nb_exp_f64(x) - 1;
}

/* 1 / first + z / (first + 2) + z^2 / (first + 4) + ... up to the divisor `last`. */
static inline double nb_sum_odd_series(double z, int first, int last) {
    double sum = 0;
    for (int n = last; n >= first; n -= 2) sum = sum * z + 1.0 / n;
    return sum;
}

/* For x = 2^k m, with m near 1: ln(x) = k ln(2) + 2 atanh(s), where s = (m - 1) / (m + 1).
 * x is positive and finite. */
static inline nb_pair nb_log_pair(double x) {
    const int prescale = x < 0x1p-1022 ? 54 : 0;
    const uint64_t bits = nb_bits_f64(x * nb_exp2_int(prescale));
    const int shift = (int)((bits + nb_bits_f64(1) - nb_bits_f64(0.7071)) >> 52) - 1023;
    const double m = nb_from_bits_f64(bits - ((uint64_t)shift << 52)), k = shift - prescale;

    const nb_pair divisor = nb_two_sum(m, 1);
    nb_pair s = {(m - 1) / divisor.high, 0};
    const nb_pair product = nb_multiply_pairs(s, divisor);
    s.low = (((m - 1) - product.high) - product.low) / divisor.high;

    const nb_pair z = nb_multiply_pairs(s, s);
    const double small_terms =
        0x1.5555555555555p-55 + 2 * z.high * nb_sum_odd_series(z.high, 5, 25);
    const nb_pair tail =
        nb_multiply_pairs(nb_multiply_pairs(z, s), nb_two_sum(2.0 / 3, small_terms));
    const nb_pair head = nb_two_sum(k * NB_LN2_HIGH, 2 * s.high);
    const nb_pair sum = nb_two_sum(head.high, tail.high);
    return nb_two_sum(sum.high, sum.low + head.low + tail.low + 2 * s.low + k * NB_LN2_LOW);
}

static inline double nb_log_f64(double x) {
    if (x > 0 && x < NB_INFINITY) return nb_log_pair(x).high;
    return x == 0 ? -NB_INFINITY : x < 0 ? NB_NAN : x;
}

/* The second term compensates for the rounding error of 1 + x. */
static inline double nb_log1p_f64(double x) {
    if (!(x > -1 && x < 0x1p60)) return nb_log_f64(1 + x);
    const nb_pair sum = nb_two_sum(1, x);
    return sum.high == 1 ? x : nb_log_f64(sum.high) + sum.low / sum.high;
}

static inline double nb_pow_f64(double x, double y) {
    if (y == 0 || x == 1) return 1;
    if (x != x || y != y) return NB_NAN;
    if (y == 2) return x * x;
    const bool is_integer = nb_round_f64(y) == y;
    const bool is_odd = is_integer && nb_round_f64(y / 2) != y / 2;
    const double base = nb_abs_f64(x);
    double magnitude = 1;
    if (base == 0 || base == NB_INFINITY || (base != 1 && nb_abs_f64(y) > 0x1p64)) {
        magnitude = (base > 1) == (y > 0) ? NB_INFINITY : 0;
    } else if (x < 0 && !is_integer) {
        return NB_NAN;
    } else if (base != 1) {
        magnitude = nb_exp_pair(nb_multiply_pairs(nb_log_pair(base), (nb_pair){y, 0}));
    }
    return is_odd ? nb_copysign(magnitude, x) : magnitude;
}

static inline double nb_tanh_f64(double x) {
    const double expm1_2x = nb_expm1_f64(2 * nb_min_f64(nb_abs_f64(x), 20));
    return nb_copysign(expm1_2x / (expm1_2x + 2), x);
}

static inline double nb_sigmoid_f64(double x) {
    const double exp_minus_x = nb_exp_f64(-nb_abs_f64(x));
    return (x < 0 ? exp_minus_x : 1) / (1 + exp_minus_x);
}

/* The Taylor series near zero, and beyond it the even part of Laplace's continued fraction. */
static inline double nb_erf_f64(double x) {
    const double magnitude = nb_min_f64(nb_abs_f64(x), 6), z = magnitude * magnitude;
    const double two_over_sqrt_pi = 1.1283791670955126;
    if (magnitude < 1.25) {
        double sum = 0;
        for (int n = 7 + (int)(12 * magnitude); n > 0; --n)
            sum = (1.0 / (2 * n + 1) + sum) * (-z / n);
        return x * two_over_sqrt_pi * (1 + sum);
    }
    if (x != x) return x;
    double fraction = 0;
    for (int n = 4 + (int)(95 / z); n > 0; --n) {
        fraction = 2 * n * (2 * n - 1) / (2 * z + (4 * n + 1) - fraction);
    }
    const double complement =
        two_over_sqrt_pi * magnitude * nb_exp_f64(-z) / (2 * z + 1 - fraction);
    return nb_copysign(1 - complement, x);
}

/* Payne-Hanek reduction of a finite x above pi / 4: x = quadrant * pi / 2 + the result, with the
 * quadrant modulo 4. Only 192 bits of 2 / pi matter: earlier bits add multiples of 2 pi, and
 * later ones are negligible. */
static inline double nb_reduce_angle(double x, unsigned *quadrant) {
    static const uint32_t two_over_pi[] = {
        0x00000000, 0x00000000, 0xa2f9836e, 0x4e441529, 0xfc2757d1, 0xf534ddc0, 0xdb629599,
        0x3c439041, 0xfe5163ab, 0xdebbc561, 0xb7246e3a, 0x424dd2e0, 0x06492eea, 0x09d1921c,
        0xfe1deb1c, 0xb129a73e, 0xe88235f5, 0x2ebb4484, 0xe99c7026, 0xb45f7e41, 0x3991d639,
        0x835339f4, 0x9c845f8b, 0xbdf9283b, 0x1ff897ff, 0xde05980f, 0xef2f118b, 0x5a0a6d1f,
        0x6d367ecf, 0x27cb09b7, 0x4f463f66, 0x9e5fea2d, 0x7527bac7, 0xebe5f17b, 0x3d0739f7,
        0x8a5292ea, 0x6bfb5fb1, 0x1f8d5d08, 0x56033046,
    };
    const uint64_t bits = nb_bits_f64(x);
    const uint64_t low = bits & 0xffffffff, high = (bits >> 32 & 0xfffff) | 0x100000;
    const int first = (int)(bits >> 52) - 1013;
    uint32_t product[6];
    uint64_t carry = 0;
    for (int i = 5; i >= 0; --i) {
        const uint32_t *words = two_over_pi + first / 32 + i;
        const uint64_t digit = ((uint64_t)words[0] << 32 | words[1]) << first % 32 >> 32;
        const uint64_t sum = digit * low + (carry & 0xffffffff);
        product[i] = (uint32_t)sum;
        carry = (sum >> 32) + (carry >> 32) + digit * high;
    }
    const bool rounds_up = product[0] >> 29 & 1;
    double fraction = 0;
    for (int i = 5; i >= 0; --i) {
        const uint32_t digit = rounds_up ? ~product[i] : product[i];
        fraction = fraction * 0x1p-32 + (i ? digit : digit & 0x3fffffff);
    }
    *quadrant = (product[0] >> 30) + rounds_up;
    return (rounds_up ? -fraction : fraction) * (0x1p-31 * NB_PI);
}

/* sin(|x| + quadrant * pi / 2), by the Taylor series of the sine or the cosine. */
static inline double nb_sin_quadrant(double x, unsigned quadrant) {
    double angle = nb_abs_f64(x), sum = 0;
    unsigned reduced_quadrant = 0;
    if (!(angle < NB_INFINITY)) return NB_NAN;
    if (angle > NB_PI / 4) angle = nb_reduce_angle(angle, &reduced_quadrant);
    const bool is_cosine = (quadrant + reduced_quadrant) & 1;
    for (int n = 17 - is_cosine; n > 1; n -= 2) sum = (1 + sum) * (-angle * angle / (n * (n - 1)));
    const double value = is_cosine ? 1 + sum : angle + angle * sum;
    return (quadrant + reduced_quadrant) & 2 ? -value : value;
}

static inline double nb_sin_f64(double x) { return nb_copysign(1, x) * nb_sin_quadrant(x, 0); }
static inline double nb_cos_f64(double x) { return nb_sin_quadrant(x, 1); }

/* The Taylor series, for the angle from the nearest multiple of pi / 4. */
static inline double nb_atan_f64(double x) {
    const double magnitude = nb_abs_f64(x);
    const int octant = (magnitude > 0.4142) + (magnitude > 2.4142);
    const double t = octant == 0   ? magnitude
                     : octant == 1 ? (magnitude - 1) / (magnitude + 1)
                                   : -1 / magnitude;
    const double angle = t - t * t * t * nb_sum_odd_series(-t * t, 3, 41);
    return nb_copysign(octant * (NB_PI / 4) + angle, x);
}

#define NB_DEFINE_FLOAT(name)                                                                      \
    static inline float nb_##name##_f32(float x) { return (float)nb_##name##_f64(x); }

NB_DEFINE_FLOAT(round)
NB_DEFINE_FLOAT(floor)
NB_DEFINE_FLOAT(ceil)
NB_DEFINE_FLOAT(sqrt)
NB_DEFINE_FLOAT(expm1)
NB_DEFINE_FLOAT(log)
NB_DEFINE_FLOAT(log1p)
NB_DEFINE_FLOAT(sin)
NB_DEFINE_FLOAT(cos)
NB_DEFINE_FLOAT(atan)

/* The float activations use shorter approximations, which are accurate to about 33 bits. */
static inline double nb_exp_fast(double x) {
    if (!(nb_abs_f64(x) < 700)) return nb_exp_f64(x);
    const double k = (x * 1.4426950408889634 + 0x1.8p52) - 0x1.8p52, r = x - k * 0.6931471805599453;
    const double z = r * r;
    const double even = 1 + z * (1.0 / 2 + z * (1.0 / 24 + z * (1.0 / 720 + z * (1.0 / 40320))));
    const double odd = 1 + z * (1.0 / 6 + z * (1.0 / 120 + z * (1.0 / 5040 + z * (1.0 / 362880))));
    return (even + r * odd) * nb_exp2_int((int)k);
}

static inline float nb_exp_f32(float x) { return (float)nb_exp_fast(x); }
static inline float nb_sigmoid_f32(float x) { return (float)(1 / (1 + nb_exp_fast(-x))); }

static inline float nb_tanh_f32(float x) {
    if (nb_abs_f32(x) < 0x1p-13f) return x;
    return (float)(1 - 2 / (nb_exp_fast(2.0 * x) + 1));
}

/* erf(x) / x, interpolated at Chebyshev nodes as a polynomial in x^2 / 8 - 1. */
static inline float nb_erf_f32(float x) {
    static const double coefficients[] = {
        -3.556683659554e-05, 9.725666895974e-05, -7.775873527862e-05, 1.587694816408e-04,
        -6.622198561672e-04, 1.437216183149e-03, -2.542220845635e-03, 4.747638954439e-03,
        -8.622341589285e-03, 1.439709210144e-02, -2.246919985275e-02, 3.304775021287e-02,
        -4.576578774408e-02, 5.988890356280e-02, -7.472781256863e-02, 9.020883714435e-02,
        -1.077104441442e-01, 1.316751216646e-01, -1.765762332933e-01, 3.535309956195e-01,
    };
    if (nb_abs_f32(x) >= 4) return x < 0 ? -1 : 1;
    const double t = (double)x * x / 8 - 1;
    double odd = 0, even = 0;
    for (int n = 0; n < 20; n += 2) {
        odd = odd * (t * t) + coefficients[n];
        even = even * (t * t) + coefficients[n + 1];
    }
    return (float)(x * (even + t * odd));
}

static inline float nb_rem_f32(float x, float y) { return (float)nb_rem_f64(x, y); }
static inline float nb_pow_f32(float x, float y) { return (float)nb_pow_f64(x, y); }

#endif
