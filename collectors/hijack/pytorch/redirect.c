/* Changes where libraries' calls of a function lead, in their link tables. */
#define _GNU_SOURCE
#include "redirect.h"

#include <pthread.h>
#include <string.h>

#include "../interpose/tables.h"

/* A table is unsealed while it is changed, and a child would inherit the loader's lock held. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void release_lock(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void handle_fork(void) { pthread_atfork(take_lock, release_lock, release_lock); }

struct redirection {
    const char *symbol;
    uintptr_t target, spared;
    int count;
};

static void redirect_reference(const loaded_object *object, uintptr_t *place, const char *name, void *state) {
    struct redirection *redirection = state;
    if (strcmp(name, redirection->symbol) == 0)
        redirection->count += *place == redirection->target || optap_overwrite(object, place, redirection->target);
}

static int redirect_library(loaded_object *object, size_t size, void *state) {
    (void)size;
    const struct redirection *redirection = state;
    if (!segment_at(object, PT_LOAD, redirection->spared)) optap_visit_references(object, redirect_reference, state);
    return 0;
}

int optap_redirect(const char *symbol, void *target, void *spared) {
    struct redirection redirection = {symbol, (uintptr_t)target, (uintptr_t)spared, 0};
    take_lock();
    dl_iterate_phdr(redirect_library, &redirection);
    release_lock();
    return redirection.count;
}
