/* Prints the bytes of stack that opening, running and closing the model `first` touch. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "first.h"

enum { FILL_BYTE = 0xA5 };

static _Alignas(64) unsigned char arena[FIRST_ARENA_BYTES], stack[1 << 20];
static _Alignas(8) unsigned char x[FIRST_INPUT_0_BYTES], y[FIRST_OUTPUT_0_BYTES];

static void run_model(void)
{
    static nb_session session;
    if (nb_open(&session, &first_model, arena, sizeof arena, NULL) ||
        nb_run(&session, (const void *[]){x}, (void *[]){y}) || nb_close(&session))
        exit(1);
}

int main(void)
{
    static ucontext_t caller, callee;
    getcontext(&callee);
    callee.uc_stack =
        (stack_t){.ss_sp = memset(stack, FILL_BYTE, sizeof stack), .ss_size = sizeof stack};
    callee.uc_link = &caller;
    makecontext(&callee, run_model, 0);
    swapcontext(&caller, &callee);
    size_t untouched = 0;
    while (stack[untouched] == FILL_BYTE)
        untouched++;
    printf("%zu\n", sizeof stack - untouched);
    return 0;
}
