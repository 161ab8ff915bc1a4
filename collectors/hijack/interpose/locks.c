#include "locks.h"

pthread_mutex_t tables_lock = PTHREAD_MUTEX_INITIALIZER;
__thread int mutexes_held;

pthread_mutex_t *lock_mutex(pthread_mutex_t *mutex) {
    mutexes_held++;
    pthread_mutex_lock(mutex);
    return mutex;
}

void unlock_mutex(pthread_mutex_t **mutex) {
    pthread_mutex_unlock(*mutex);
    mutexes_held--;
}

static void take_lock(void) { pthread_mutex_lock(&tables_lock); }
static void drop_lock(void) { pthread_mutex_unlock(&tables_lock); }

__attribute__((constructor)) static void keep_across_fork(void) { pthread_atfork(take_lock, drop_lock, drop_lock); }
