/* What an OpenCL loader calls to put the layer between a program and its drivers. */
#define _GNU_SOURCE
#include "layer.h"

#include <stdlib.h>
#include <string.h>

#include "background.h"

#define SLOTS 149 /* of the dispatch table, as of OpenCL 3.0 */

static dispatch_entry hooks[SLOTS]; /* the loader passes an empty slot through */
static bool installed;
static int loaders; /* that have taken the layer and not let go of it */

static void lock_tables(void) { pthread_mutex_lock(&tables_lock); }
static void unlock_tables(void) { pthread_mutex_unlock(&tables_lock); }

static void after_fork_in_child(void) {
    forget_commands_after_fork();
    unlock_tables();
}

static bool bind_functions(cl_uint count, const dispatch_entry *below) {
    bool complete = true;
#define USED(slot, type, name, parameters)                                \
    next.name = slot < count ? (__typeof__(next.name))below[slot] : NULL; \
    complete &= next.name != NULL;
#define WATCHED(slot, type, name, parameters, ...) \
    next.name = slot < count ? (__typeof__(next.name))below[slot] : NULL;
#define FUNCTION(slot, type, name, parameters)                            \
    next.name = slot < count ? (__typeof__(next.name))below[slot] : NULL; \
    hooks[slot] = next.name ? (dispatch_entry)hook_##name : NULL;
#include "functions.h"
    /* The loader asks for the hooks only once, and a later optap.profile() block may want the checks. */
    if (optap_checks_host_memory() || getenv("OPTAP_OPENCL_IN_BLOCK")) watch_memory(hooks);
    return complete && next.clGetContextInfo && next.clGetCommandQueueInfo && next.clGetEventInfo &&
           next.clGetEventProfilingInfo && next.clGetMemObjectInfo && next.clGetImageInfo;
}

/* ocl-icd splits OPENCL_LAYERS in place, which would leave child processes with this layer alone. */
static void restore_layer_list(void) {
    const char *left = getenv("OPENCL_LAYERS"), *whole = getenv("OPTAP_OPENCL_LAYERS");
    if (left && whole && !strncmp(whole, left, strlen(left)) && whole[strlen(left)] == ':')
        setenv("OPENCL_LAYERS", whole, 1);
}

/* A process may hold several loaders, as pyopencl brings its own. The first one serves them all, since
 * every hooked function finds its driver through the object that it is given. */
static bool install(cl_uint count, const dispatch_entry *below) {
    lock_tables();
    bool first = !installed && bind_functions(count, below);
    bool usable = installed |= first;
    unlock_tables();
    if (first) {
        /* Commands are watched, and a second loader is served, even after the program has closed the first. */
        optap_keep_loaded((void *)next.clGetEventInfo);
        pthread_atfork(lock_tables, unlock_tables, after_fork_in_child);
    }
    restore_layer_list();
    return usable;
}

OPTAP_EXPORT cl_int clGetLayerInfo(cl_uint question, size_t room, void *answer, size_t *answer_size) {
    static const cl_uint version = CL_LAYER_API_VERSION_100;
    static const char name[] = "optap";
    if (question == CL_LAYER_API_VERSION) return give_answer(&version, sizeof version, room, answer, answer_size);
    if (question == CL_LAYER_NAME) return give_answer(name, sizeof name, room, answer, answer_size);
    return CL_INVALID_VALUE;
}

static cl_int start(cl_uint count, const dispatch_entry *below, cl_uint *hook_count, const dispatch_entry **table) {
    if (!below || !hook_count || !table) return CL_INVALID_VALUE;
    bool usable;
    KEEPING_ERRNO(usable = install(count, below));
    if (!usable) {
        optap_warn_unrecorded("OpenCL is not recorded: its loader lacks functions of OpenCL 1.1; install a current ocl-icd");
        return CL_INVALID_OPERATION;
    }
    __atomic_add_fetch(&loaders, 1, __ATOMIC_RELAXED);
    optap_note_loaded(OPTAP_RUNTIME_OPENCL);
    *hook_count = count < SLOTS ? count : SLOTS;
    *table = hooks;
    return CL_SUCCESS;
}

OPTAP_EXPORT cl_int clInitLayer(cl_uint count, const dispatch_entry *below, cl_uint *hook_count,
                                const dispatch_entry **table) {
    return start(count, below, hook_count, table);
}

/* Newer loaders pass over a layer that lacks this and clDeinitLayer. */
OPTAP_EXPORT cl_int clInitLayerWithProperties(cl_uint count, const dispatch_entry *below, cl_uint *hook_count,
                                              const dispatch_entry **table, const cl_properties *properties) {
    (void)properties;
    return start(count, below, hook_count, table);
}

/* The Khronos loader calls this as it is unloaded, and then may unload its drivers. Other loaders go on. */
OPTAP_EXPORT cl_int clDeinitLayer(void) {
    bool was_last = __atomic_sub_fetch(&loaders, 1, __ATOMIC_RELAXED) == 0;
    KEEPING_ERRNO(was_last ? stop_watching() : sweep_everything());
    return CL_SUCCESS;
}
