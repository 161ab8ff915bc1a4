/* Hooks on selecting a device or context, and on giving one up. */
#include <stdlib.h>
#include <string.h>

#include "tasks.h"

#define LIMIT_SIMT_WARP_STACK_SIZE 1
#define SANITIZER_WARP_STACK_BYTES 0x8000

struct context {
    struct span handle;
    int32_t device;
};

static void *contexts; /* kept only above the simulated runtime, which knows every device as 0 */

static void remember_context(const void *handle) {
    if (!runtime_is_simulated()) return;
    HOLD(tables_lock);
    struct context *context = add_span(&contexts, handle, 0, sizeof *context);
    if (context) context->device = optap_current_device();
}

/* Instrumented SIMT kernels overflow the default stack, which is sized when the device is opened. */
static int enlarge_warp_stack(int32_t device) {
    static uint64_t enlarged;
    if (!getenv("OPTAP_SANITIZE") || device < 0 || device >= MAX_DEVICES) return 0;
    uint64_t bit = 1ull << device;
    if (__atomic_load_n(&enlarged, __ATOMIC_ACQUIRE) & bit) return 0;
    struct soc soc = read_soc();
    if (!strstr(soc.name, "Ascend950") && !strstr(soc.name, "Ascend910_95")) return 0;
    int status = set_device_limit(id_for_runtime(device), LIMIT_SIMT_WARP_STACK_SIZE, SANITIZER_WARP_STACK_BYTES);
    if (status == 0) __atomic_fetch_or(&enlarged, bit, __ATOMIC_RELEASE);
    return status;
}

/* Returns the status of setting the sanitizer's limit. */
static int before_selecting(int32_t device) {
    keep_runtime_loaded(); /* here, so that no launch waits for the loader's lock */
    start_mspti(); /* first, so that it sees the device open */
    return enlarge_warp_stack(device);
}

static void after_selecting(int32_t device, int limit_status) {
    has_selected = true;
    optap_set_current_device(device);
    optap_device selected = publish_device(device);
    if (runtime_is_simulated()) remember_context(read_context());
    if (runtime_is_simulated() && getenv("OPTAP_SANITIZE")) take_simulated_reports(selected);
    if (limit_status)
        optap_warn("the SIMT warp stack of Ascend device %d could not be enlarged (error %d), so instrumented "
                   "kernels may overflow it", device, limit_status);
}

OPTAP_HOOK_FAMILY(set_device, "rtSetDevice rtSetDeviceEx rtsSetDevice" ACL(aclrtSetDevice), 0, (int32_t device),
                  (device)) {
    int limit_status = before_selecting(device);
    if (OPTAP_FORWARD(id_for_runtime(device)) == 0) after_selecting(device, limit_status);
}

OPTAP_HOOK_FAMILY(create_rt_context, "rtCtxCreate rtCtxCreateEx", 0, (void **context, uint32_t flags, int32_t device),
                  (context, flags, device)) {
    int limit_status = before_selecting(device);
    if (OPTAP_FORWARD(context, flags, id_for_runtime(device)) == 0) after_selecting(device, limit_status);
}

OPTAP_HOOK_FAMILY(create_acl_context, ACL(aclrtCreateContext), 0, (void **context, int32_t device), (context, device)) {
    int limit_status = before_selecting(device);
    if (OPTAP_FORWARD(context, id_for_runtime(device)) == 0) after_selecting(device, limit_status);
}

OPTAP_HOOK_FAMILY(select_context, "rtCtxSetCurrent" ACL(aclrtSetCurrentContext), 0, (void *handle), (handle)) {
    if (OPTAP_FORWARD(handle) != 0) return;
    int32_t device;
    {
        HOLD(tables_lock);
        const struct context *context = span_at(&contexts, handle);
        device = context ? context->device : -1;
    }
    if (device >= 0 || read_device(&device) == 0) after_selecting(device, 0);
}

/* Simulated devices share one default context, which stands for the device of whoever last asked for it. */
OPTAP_HOOK_FAMILY(get_context, "rtCtxGetCurrent" ACL(aclrtGetCurrentContext), 0, (void **handle), (handle)) {
    if (OPTAP_FORWARD(handle) == 0 && handle) remember_context(*handle);
}

OPTAP_HOOK_FAMILY(get_device, "rtGetDevice rtsGetDevice rtCtxGetDevice" ACL(aclrtGetDevice), 0, (int32_t *device),
                  (device)) {
    if (OPTAP_FORWARD(device) == 0 && has_selected && runtime_is_simulated()) *device = optap_current_device();
}

OPTAP_HOOK_FAMILY(about_device, "rtDeviceSetLimit rtGetDeviceInfo rtsDeviceGetInfo" ACL(aclrtGetDeviceInfo), 0,
                  (int32_t device, word a, word b, word c), (device, a, b, c)) {
    OPTAP_FORWARD(id_for_runtime(device), a, b, c);
}

/* Timing events die with their context, so they are read and given back first. */

OPTAP_HOOK_FAMILY(reset_device,
                  "rtDeviceReset rtDeviceResetEx rtDeviceResetForce rtsResetDevice rtsDeviceResetForce"
                  ACL(aclrtResetDevice) ACL(aclrtResetDeviceForce), 0, (int32_t device), (device)) {
    close_events((struct selection){ON_DEVICE, .device = OPTAP_DEVICE(OPTAP_RUNTIME_ASCEND, device)});
    await_mspti();
    OPTAP_FORWARD(id_for_runtime(device));
}

OPTAP_HOOK_FAMILY(destroy_context, "rtCtxDestroy rtCtxDestroyEx" ACL(aclrtDestroyContext), 0, (void *handle),
                  (handle)) {
    close_events((struct selection){IN_CONTEXT, .handle = handle});
    if (OPTAP_FORWARD(handle) != 0) return;
    HOLD(tables_lock);
    remove_span(&contexts, span_at(&contexts, handle));
}

OPTAP_HOOK_FAMILY(finalize, ACL(aclFinalize), 0, (), ()) {
    close_events((struct selection){.scope = EVERYWHERE});
    await_mspti();
}
