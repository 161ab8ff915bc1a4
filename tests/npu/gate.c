/* A kernel that keeps the thread which launches it, until the test lets it go. */
#include <semaphore.h>

#include "include/optap_simulator.h"

static sem_t arrived, released;

__attribute__((constructor)) static void set_up(void) {
    sem_init(&arrived, 0, 0);
    sem_init(&released, 0, 0);
}

optapSimCost stop_at_gate(const void *args, uint32_t blocks) {
    (void)args, (void)blocks;
    sem_post(&arrived);
    while (sem_wait(&released) != 0) continue;
    return (optapSimCost){0, 0};
}

void await_arrival(void) {
    while (sem_wait(&arrived) != 0) continue;
}

void release(void) { sem_post(&released); }
