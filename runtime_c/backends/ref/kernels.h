/* The functions that the kernels of the ref backend call. */
#ifndef NB_REF_KERNELS_H
#define NB_REF_KERNELS_H

#include "ref/compact.h"
#include "ref/random.h"
#include "ref/scalar.h"
#include "ref/sort.h"
#include "ref/suppress.h"

#endif
