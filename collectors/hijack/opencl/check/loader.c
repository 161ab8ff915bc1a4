/* A library of its own, hooked into the loader, since one that knows no layers passes over ours without a word. */
#include "hook.h"

const struct optap_hooked_runtime optap_hooked_runtime = {OPTAP_RUNTIME_OPENCL, 0};

OPTAP_HOOK_FAMILY(create_queue, "clCreateCommandQueue clCreateCommandQueueWithProperties", OPTAP_UNREPORTED,
                  (void *context, void *device, uintptr_t properties, int *status),
                  (context, device, properties, status)) {
    if (!optap_find_original("optap_opencl_flush"))
        optap_warn_unrecorded("OpenCL is not recorded: its loader has not loaded optap's layer, as ocl-icd 2.3 and "
                              "later do at the first call");
}
