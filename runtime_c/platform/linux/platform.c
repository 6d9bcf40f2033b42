/* Linux, on glibc and musl alike: it uses no type whose size differs between the two. */
#define _GNU_SOURCE
#include "platform.h"

#include <pthread.h>
#include <signal.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "nbuild_cpu.h"

enum { FUTEX_WAIT_PRIVATE = 128, FUTEX_WAKE_PRIVATE = 129 };

uint32_t nb_platform_cpu_features(void)
{
    uint32_t features = 0;
#ifdef __aarch64__
    /* Bits 0 to 63 are AT_HWCAP, and 64 on are AT_HWCAP2: see Linux's asm/hwcap.h. */
    static const struct {
        uint16_t feature, bit;
    } hwcap_bits[] = {
        {NB_CPU_FP16, 10},     {NB_CPU_RDM, 12},       {NB_CPU_FCMA, 14},
        {NB_CPU_SHA3, 17},     {NB_CPU_DOTPROD, 20},   {NB_CPU_SVE, 22},
        {NB_CPU_FP16FML, 23},  {NB_CPU_SVE2, 64 + 1},  {NB_CPU_I8MM, 64 + 13},
        {NB_CPU_BF16, 64 + 14},
    };
    const unsigned long hwcaps[] = {getauxval(AT_HWCAP), getauxval(AT_HWCAP2)};
    for (size_t i = 0; i < sizeof hwcap_bits / sizeof *hwcap_bits; i++)
        if (hwcaps[hwcap_bits[i].bit / 64] >> hwcap_bits[i].bit % 64 & 1)
            features |= hwcap_bits[i].feature;
#endif
    return features;
}

static uint32_t fork_depth;

static void increment_fork_depth(void)
{
    fork_depth++;
}

static void register_fork_handler(void)
{
    pthread_atfork(NULL, NULL, increment_fork_depth);
}

uint32_t nb_platform_get_fork_depth(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_fork_handler);
    return fork_depth;
}

bool nb_platform_start(uintptr_t *thread, void *(*entry)(void *), void *argument)
{
    /* A new thread inherits the mask, so no signal is delivered to a worker. */
    sigset_t all_signals, previous_mask;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &previous_mask);
    pthread_t handle;
    bool is_started = pthread_create(&handle, NULL, entry, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &previous_mask, NULL);
    if (is_started)
        *thread = (uintptr_t)handle;
    return is_started;
}

void nb_platform_join(uintptr_t thread)
{
    pthread_join((pthread_t)thread, NULL);
}

void nb_platform_wait(uint32_t *word, uint32_t value)
{
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, NULL);
}

void nb_platform_wake(uint32_t *word)
{
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, 1);
}
