/* An instrumented program has no self-test. NB_MODEL is defined on the command line. */
#include "selftest.h"

extern const nb_model NB_MODEL;

const nb_bundle nb_this_bundle = {.model = &NB_MODEL};
