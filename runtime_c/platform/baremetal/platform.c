/* One core at EL1 or above, with no operating system and so no threads. */
#include "platform.h"

#include "nbuild_cpu.h"

/* SVE is not reported: it traps unless the startup code has enabled it. */
uint32_t nb_platform_cpu_features(void)
{
    uint64_t isar0, isar1, pfr0;
    __asm__ volatile("mrs %0, id_aa64isar0_el1" : "=r"(isar0));
    __asm__ volatile("mrs %0, id_aa64isar1_el1" : "=r"(isar1));
    __asm__ volatile("mrs %0, id_aa64pfr0_el1" : "=r"(pfr0));
    return (isar0 >> 28 & 15 ? NB_CPU_RDM : 0) | (isar0 >> 32 & 15 ? NB_CPU_SHA3 : 0) |
           (isar0 >> 44 & 15 ? NB_CPU_DOTPROD : 0) | (isar0 >> 48 & 15 ? NB_CPU_FP16FML : 0) |
           (isar1 >> 16 & 15 ? NB_CPU_FCMA : 0) | (isar1 >> 44 & 15 ? NB_CPU_BF16 : 0) |
           (isar1 >> 52 & 15 ? NB_CPU_I8MM : 0) | ((pfr0 >> 20 & 15) == 1 ? NB_CPU_FP16 : 0);
}

uint32_t nb_platform_get_fork_depth(void)
{
    return 0;
}

bool nb_platform_start(uintptr_t *thread, void *(*entry)(void *), void *argument)
{
    (void)thread, (void)entry, (void)argument;
    return false;
}

void nb_platform_join(uintptr_t thread)
{
    (void)thread;
}

/* Returning early is allowed, which makes the runtime's locks spin. */
void nb_platform_wait(uint32_t *word, uint32_t value)
{
    (void)word, (void)value;
}

void nb_platform_wake(uint32_t *word)
{
    (void)word;
}
