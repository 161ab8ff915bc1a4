/* Locking in hooks. */
#pragma once

#include <pthread.h>

/* Guards what a hook library knows of the program's handles and addresses. A forked child finds it free. */
extern pthread_mutex_t tables_lock;

/* By this thread. Not zero in an exit handler if a signal handler has called exit from inside a hook. */
extern __thread int mutexes_held;

pthread_mutex_t *lock_mutex(pthread_mutex_t *mutex);
void unlock_mutex(pthread_mutex_t **mutex);

/* Holds the mutex to the end of the block. */
#define HOLD(mutex) pthread_mutex_t *held_##mutex __attribute__((cleanup(unlock_mutex))) = lock_mutex(&mutex)
