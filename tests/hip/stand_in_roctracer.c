/* Stands in for roctracer as torch.profiler uses it: it registers with HIP once, through a pointer that it keeps,
 * numbers the calls itself, and is then only stopped and started. It prints what it gets. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "stand_in.h"

static void (*register_callback)(void *);
static bool wants_calls, wants_tasks;
static uint64_t calls;

static void leave(uint32_t operation, struct api_call *call) { printf("call %lu\n", call->correlation_id); }

static int callback(uint32_t domain, uint32_t operation, void *data) {
    if (!(domain == 3 ? wants_calls : wants_tasks)) return -1;
    if (domain == 3) {
        *(struct api_call *)data = (struct api_call){.correlation_id = ++calls, .phase_exit = leave};
    } else if (data > (void *)1) {
        struct activity *task = data;
        printf("task %lu %s\n", task->correlation_id, operation ? "copy" : task->kernel_name);
    }
    return 0;
}

void trace(bool with_calls, bool with_tasks) {
    wants_calls = with_calls;
    wants_tasks = with_tasks;
    fflush(stdout);
}

void engage(bool on) {
    if (!register_callback)
        register_callback = dlsym(dlopen(getenv("HIP_LIBRARY"), RTLD_LAZY), "hipRegisterTracerCallback");
    register_callback(on ? callback : NULL);
}
