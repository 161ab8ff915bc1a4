/* Gives torch_npu every aclnn operator that it asks for, and records collectives for the collector to cost. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

#include "../../../hijack/interpose/tables.h"
#include "optap.h"

#define COLLECTIVE_STREAM (1 << 20) /* clear of the runtime's own */

static void *launch_uncomputed;

/* Its caller has set the workspace's size to zero, so whatever the operator's arguments are, they go unread. */
static int succeed(void) { return 0; }

static void *find_symbol(void *library, const char *name) {
    if (strncmp(name, "aclnn", 5)) return dlsym(library, name);
    void *found = dlsym(library, name);
    if (found) return found;
    dlerror();
    bool launches = !strstr(name, "WorkspaceSize") && strcmp(name, "aclnnInit") && strcmp(name, "aclnnFinalize");
    return launches ? launch_uncomputed : (void *)succeed;
}

static void redirect_reference(const loaded_object *object, uintptr_t *place, const char *name, void *count) {
    if (strcmp(name, "dlsym") == 0) *(int *)count += optap_overwrite(object, place, (uintptr_t)find_symbol);
}

static int redirect_library(loaded_object *object, size_t size, void *count) {
    (void)size;
    if (strstr(object->dlpi_name, "/libtorch_npu.so")) optap_visit_references(object, redirect_reference, count);
    return 0;
}

OPTAP_EXPORT bool optap_npu_supply_operators(void *launch) {
    int count = 0;
    launch_uncomputed = launch;
    dl_iterate_phdr(redirect_library, &count);
    return count > 0;
}

OPTAP_EXPORT optap_scope *optap_npu_begin_collective(void) {
    return optap_begin_call(optap_intern_string("aclrtLaunchKernel"));
}

/* As the simulated GPU records one: with no duration, and with its group's ranks in place of its class. */
OPTAP_EXPORT void optap_npu_end_collective(optap_scope *call, const char *name, const char *ranks) {
    if (!call) return;
    optap_record_kernel(&(struct optap_kernel_record){
        .origin = optap_current_origin(call),
        .start_ns = optap_now(),
        .stream = COLLECTIVE_STREAM,
        .name = optap_intern_string(name),
        .op_type = optap_intern_string(ranks),
        .device = OPTAP_DEVICE(OPTAP_RUNTIME_ASCEND, 0),
        .engine = OPTAP_ENGINE_LINK,
        .timing = OPTAP_TIMING_SIMULATED,
        .communication = true,
    });
    optap_end_call(call, 0);
}
