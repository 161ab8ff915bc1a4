/* The threads that have launched work. While CUPTI is off, only their CPU time shows whether they may have gone on. */
#include <pthread.h>

#include "probe.h"

static _Atomic clockid_t clocks[256]; /* of the latest; zero is no thread's */
static _Atomic unsigned count;
static __thread clockid_t own_clock;

void note_launching_thread(void) {
    if (!own_clock && pthread_getcpuclockid(pthread_self(), &own_clock) == 0) clocks[count++ % COUNT(clocks)] = own_clock;
}

int64_t other_launchers_cpu_ns(void) {
    int64_t total_ns = 0;
    for (size_t i = 0; i < COUNT(clocks); i++) {
        struct timespec used;
        clockid_t clock = clocks[i];
        if (clock && clock != own_clock && clock_gettime(clock, &used) == 0)
            total_ns += (int64_t)used.tv_sec * 1000000000 + used.tv_nsec;
    }
    return total_ns;
}
