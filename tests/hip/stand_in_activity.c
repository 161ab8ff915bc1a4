/* How the stand-in HIP uses its tracer callback, after clr's hip_prof_api.h, activity.cpp and command.cpp.
 * A command is timed only if it was wanted when it was made. It is reported once something waits for its batch,
 * from another thread, and only if dispatches are wanted then. HIP_LOST_TASK names one that never is.
 * With HIP_HUNG no wait returns. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "stand_in.h"

#define BATCH 1000

static int (*callback)(uint32_t domain, uint32_t operation, void *data);
static __thread uint64_t correlation_id;
static __thread int depth;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct activity batch[BATCH];
static int waiting, timed;

void hipRegisterTracerCallback(int (*function)(uint32_t, uint32_t, void *)) {
    __atomic_store_n(&callback, function, __ATOMIC_RELAXED);
}

#ifdef ROCM_5
#define VERSION "50731921"
#else
#define VERSION "60342134"
#endif

int hipRuntimeGetVersion(int *version) { return !(*version = atoi(getenv("HIP_VERSION") ?: VERSION)); }
int timed_commands(void) { return timed; }

static bool tell(uint32_t domain, uint32_t operation, void *data) {
    int (*function)(uint32_t, uint32_t, void *) = __atomic_load_n(&callback, __ATOMIC_RELAXED);
    return function && function(domain, operation, data) == 0;
}

void enter_api(struct api_call *call) {
    memset(call, 0xAA, sizeof *call); /* as the stack was left */
    if (!(call->enabled = !depth++ && tell(3, 107, call))) return;
    correlation_id = call->correlation_id;
    if (call->phase_enter) call->phase_enter(107, call);
}

void leave_api(struct api_call *call) {
    depth--;
    if (!call->enabled) return;
    if (call->phase_exit) call->phase_exit(107, call);
    correlation_id = 0;
}

static void *report_batch(void *unused) {
    for (int i = 0; i < waiting; i++)
        if (tell(2, 0, NULL)) tell(2, batch[i].op, &batch[i]);
    waiting = 0;
    return NULL;
}

void finish_commands(void) {
    pthread_t handler;
    while (getenv("HIP_HUNG")) pause();
    pthread_mutex_lock(&lock);
    if (waiting && pthread_create(&handler, NULL, report_batch, NULL) == 0) pthread_join(handler, NULL);
    pthread_mutex_unlock(&lock);
}

void make_command(uint32_t kind, int device, uint64_t duration_ns, size_t bytes, const char *kernel) {
    uint32_t op = kind == COMMAND_KERNEL ? 0 : 1;
    if (!tell(2, op, NULL)) return;
    tell(2, op, (void *)1); /* CommitRecord, of the newest releases */
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    uint64_t start_ns = now.tv_sec * 1000000000ull + now.tv_nsec;
    struct activity record = {2, kind, op, correlation_id, start_ns, start_ns + duration_ns, 2 + device, 0, {bytes}};
    if (kernel) record.kernel_name = kernel;
    pthread_mutex_lock(&lock);
    if (++timed != atoi(getenv("HIP_LOST_TASK") ?: "0")) batch[waiting++] = record;
    if (waiting == BATCH) report_batch(NULL);
    pthread_mutex_unlock(&lock);
}
