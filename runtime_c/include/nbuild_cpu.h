/* The extensions of ARMv8.0 whose instructions a compiler may emit in a kernel. */
#ifndef NBUILD_CPU_H
#define NBUILD_CPU_H

enum {
    NB_CPU_DOTPROD = 1 << 0,
    NB_CPU_FP16 = 1 << 1,
    NB_CPU_RDM = 1 << 2,
    NB_CPU_FP16FML = 1 << 3,
    NB_CPU_FCMA = 1 << 4,
    NB_CPU_SHA3 = 1 << 5,
    NB_CPU_I8MM = 1 << 6,
    NB_CPU_BF16 = 1 << 7,
    NB_CPU_SVE = 1 << 8,
    NB_CPU_SVE2 = 1 << 9,
};

#define NB_CPU_NAMES \
    {"dotprod", "fp16", "rdm", "fp16fml", "fcma", "sha3", "i8mm", "bf16", "sve", "sve2"}

/* The extensions that are enabled in the including translation unit. */
enum {
    NB_CPU_COMPILED = 0
#ifdef __ARM_FEATURE_DOTPROD
    | NB_CPU_DOTPROD
#endif
#ifdef __ARM_FEATURE_FP16_VECTOR_ARITHMETIC
    | NB_CPU_FP16
#endif
#ifdef __ARM_FEATURE_QRDMX
    | NB_CPU_RDM
#endif
#ifdef __ARM_FEATURE_FP16_FML
    | NB_CPU_FP16FML
#endif
#ifdef __ARM_FEATURE_COMPLEX
    | NB_CPU_FCMA
#endif
#ifdef __ARM_FEATURE_SHA3
    | NB_CPU_SHA3
#endif
#ifdef __ARM_FEATURE_MATMUL_INT8
    | NB_CPU_I8MM
#endif
#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
    | NB_CPU_BF16
#endif
#ifdef __ARM_FEATURE_SVE
    | NB_CPU_SVE
#endif
#ifdef __ARM_FEATURE_SVE2
    | NB_CPU_SVE2
#endif
};

#endif
