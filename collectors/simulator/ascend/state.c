/* The device's model, the lock, and the set of live handles. */
#include "state.h"

#include <locale.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "optap.h"

struct handle {
    struct span address;
    enum handle_type type;
};

static struct model loaded;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *handles;

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void drop_lock(void) { pthread_mutex_unlock(&lock); }

/* runtime.py writes the variable. */
static void load_model(void) {
    pthread_atfork(take_lock, drop_lock, drop_lock);
    const char *text = getenv("OPTAP_ASCEND_MODEL");
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0), programs = uselocale(plain);
    struct model read = {.booted_ns = optap_now()};
    if (text && sscanf(text, "%63s %d %d %d %lf %lf %lf %lf %lf %lf", read.name, &read.cores, &read.vector_cores,
                       &read.max_events, &read.memory_bytes, &read.flops_rate, &read.memory_rate, &read.host_rate,
                       &read.launch_ns, &read.dsa_rate) == 10)
        loaded = read;
    uselocale(programs);
    if (plain) freelocale(plain);
}

const struct model *model(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_model);
    return &loaded;
}

int lock_state(void) {
    model();
    take_lock();
    return 0;
}

void unlock_state(int *unused) {
    (void)unused;
    drop_lock();
}

void *create_handle(enum handle_type type, size_t bytes) {
    void *address = calloc(1, bytes);
    struct handle *handle = address ? add_span(&handles, address, 0, sizeof *handle) : NULL;
    if (!handle) {
        free(address);
        return NULL;
    }
    handle->type = type;
    return address;
}

void *find_handle(enum handle_type type, const void *address) {
    const struct handle *handle = span_at(&handles, address);
    return handle && handle->type == type ? (void *)address : NULL;
}

void destroy_handle(void *address) {
    remove_span(&handles, span_at(&handles, address));
    free(address);
}
