/* For a bundle with run-time shapes, this replaces the program's nb_close. It prints "dims:" and
 * then the latest value of each symbol. */
#include "dynamic.h"

#if __STDC_HOSTED__
#include <stdio.h>
#define PRINT_TEXT(text) fputs(text, stdout)
#define PRINT_NUMBER(number) printf("%td", number)
#else
#include "baremetal/console.h"
#define PRINT_TEXT nb_print
#define PRINT_NUMBER(number) nb_print_number((uint64_t)(number), 10, 1)
#endif

nb_status nb_observed_close(nb_session *session)
{
    const nb_dynamic *dynamic = session->model->program->dynamic;
    const nb_dynamic_state *state = (const void *)(session->bases[NB_BASE_ARENA] + dynamic->offset);
    PRINT_TEXT("dims:");
    for (size_t i = 0; i < dynamic->dim_count; i++) {
        PRINT_TEXT(" ");
        PRINT_NUMBER(state->dims[i]);
    }
    PRINT_TEXT("\n");
    return nb_close(session);
}
