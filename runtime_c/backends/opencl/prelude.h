/* The OpenCL C that precedes a model's kernels. `n` is a vector's width, or empty for a scalar. */
#ifndef NB_OPENCL_PRELUDE_H
#define NB_OPENCL_PRELUDE_H

static const char prelude[] =
    "#define NB_INFINITY INFINITY\n"
    "#define NB_NAN NAN\n"
    "#define NB_UNROLL _Pragma(\"unroll\")\n"

    /* A device without half arithmetic still stores halves, and multiplies them as floats. */
    "#ifdef NB_HAS_HALF\n"
    "#pragma OPENCL EXTENSION cl_khr_fp16 : enable\n"
    "#define NB_HALF(n) half##n\n"
    "#define NB_LOAD_HALF(n) vload##n\n"
    "#define NB_HALF_OVERFLOWED(n, x) nb_any##n(!isfinite(convert_float##n(x)))\n"
    "#else\n"
    "#define NB_HALF(n) float##n\n"
    "#define NB_LOAD_HALF(n) vload_half##n\n"
    "#define NB_HALF_OVERFLOWED(n, x) 0\n"
    "#endif\n"

    /* Division may be off by 2.5 ULP. One Newton step makes ties and integer quotients exact. */
    "#ifdef NB_HAS_EXACT_DIVISION\n"
    "#define nb_divide(a, b) (a / b)\n"
    "#else\n"
    "#define nb_residual(a, b) fma(-(a / b), b, a)\n"
    "#define nb_divide(a, b) \\\n"
    "    (isnormal(nb_residual(a, b)) ? a / b + nb_residual(a, b) / b : a / b)\n"
    "#endif\n"

    "#define NB_HELPERS(n) \\\n"
    /* `any` tests sign bits, and a true scalar comparison is 1. */
    "int nb_any##n(int##n condition) { return any(condition << 31); } \\\n"
    "int nb_overflows_half##n(float##n x) { \\\n"
    "    return nb_any##n(isgreaterequal(fabs(x), (float##n)(65520.0f)) & isfinite(x)); \\\n"
    "} \\\n"
    "float##n nb_nan_to_zero##n(float##n x) { return x == x ? x : (float##n)(0.0f); } \\\n"
    "float##n nb_round_half##n(float##n x) { \\\n"
    "    ushort##n bits; \\\n"
    "    vstore_half##n##_rte(x, 0, (half *)&bits); \\\n"
    "    return vload_half##n(0, (half *)&bits); \\\n"
    "} \\\n"
    "float##n nb_load_bfloat##n(ushort##n bits) { \\\n"
    "    return as_float##n(convert_uint##n(bits) << 16); \\\n"
    "} \\\n"
    "ushort##n nb_store_bfloat##n(float##n x) { \\\n"
    "    const uint##n bits = as_uint##n(x); \\\n"
    "    const uint##n even = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16; \\\n"
    "    return convert_ushort##n(x == x ? even : (uint##n)(0x7fc0u)); \\\n"
    "}\n"
    "NB_HELPERS() NB_HELPERS(2) NB_HELPERS(4) NB_HELPERS(8)\n";

#endif
