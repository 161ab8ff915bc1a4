/* The one simulated device, and its contexts. */
#include <string.h>

#include "include/acl/acl.h"
#include "state.h"

static struct context *primary; /* the context that setting the device selects */
static unsigned primary_users;

static rtError_t check_device(int32_t device) {
    if (!*model()->name) return ACL_ERROR_RT_NO_DEVICE;
    return device == 0 ? RT_ERROR_NONE : ACL_ERROR_RT_INVALID_DEVICEID;
}

static struct context *create_context(void) {
    struct context *context = create_handle(CONTEXT, sizeof *context);
    if (!context || (context->default_stream = create_stream(context))) return context;
    destroy_handle(context);
    return NULL;
}

/* Returns when its work ends. */
static int64_t destroy_context(struct context *context) {
    int64_t idle_at_ns = context_idle_at(context);
    for (struct stream *stream = context->streams, *next; stream; stream = next) {
        next = stream->next;
        destroy_handle(stream);
    }
    if (selected_context == context) selected_context = NULL;
    destroy_handle(context);
    return idle_at_ns;
}

rtError_t rtGetDeviceCount(int32_t *count) {
    if (!count) return ACL_ERROR_RT_PARAM_INVALID;
    *count = check_device(0) == RT_ERROR_NONE;
    return check_device(0);
}

rtError_t rtGetSocVersion(char *name, uint32_t room) {
    if (!name || room <= strlen(model()->name)) return ACL_ERROR_RT_PARAM_INVALID;
    strcpy(name, model()->name);
    return check_device(0);
}

rtError_t rtGetAiCoreCount(uint32_t *count) {
    if (!count) return ACL_ERROR_RT_PARAM_INVALID;
    *count = (uint32_t)model()->cores;
    return check_device(0);
}

rtError_t rtsDeviceGetInfo(uint32_t device, int attribute, int64_t *value) {
    if (!value) return ACL_ERROR_RT_PARAM_INVALID;
    switch (attribute) {
    case ACL_DEV_ATTR_AICORE_CORE_NUM:
    case ACL_DEV_ATTR_CUBE_CORE_NUM: *value = model()->cores; break;
    case ACL_DEV_ATTR_VECTOR_CORE_NUM: *value = model()->vector_cores; break;
    case ACL_DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE: *value = (int64_t)model()->memory_bytes; break;
    default: return ACL_ERROR_RT_FEATURE_NOT_SUPPORT;
    }
    return check_device((int32_t)device);
}

static rtError_t set_device(int32_t device) {
    if (check_device(device)) return check_device(device);
    LOCKED;
    if (!primary && !(primary = create_context())) return ACL_ERROR_RT_MEMORY_ALLOCATION;
    primary_users++;
    selected_context = primary;
    return RT_ERROR_NONE;
}

rtError_t rtSetDevice(int32_t device) { return set_device(device); }
rtError_t rtSetDeviceEx(int32_t device) { return set_device(device); }

rtError_t rtGetDevice(int32_t *device) {
    if (!device) return ACL_ERROR_RT_PARAM_INVALID;
    LOCKED;
    if (!current_context()) return ACL_ERROR_RT_CONTEXT_NULL;
    *device = 0;
    return RT_ERROR_NONE;
}

static rtError_t reset_device(int32_t device, bool force) {
    if (check_device(device)) return check_device(device);
    int64_t idle_at_ns = 0;
    {
        LOCKED;
        if (primary && (force || --primary_users == 0)) {
            idle_at_ns = destroy_context(primary);
            primary = NULL;
            primary_users = 0;
        }
    }
    wait_until(idle_at_ns, -1);
    return RT_ERROR_NONE;
}

rtError_t rtDeviceReset(int32_t device) { return reset_device(device, false); }
rtError_t rtDeviceResetForce(int32_t device) { return reset_device(device, true); }

/* No device code runs, so a limit has nothing to act on. */
rtError_t rtDeviceSetLimit(int32_t device, rtLimitType_t limit, uint32_t value) {
    (void)value;
    return (unsigned)limit > RT_LIMIT_TYPE_STACK_SIZE ? ACL_ERROR_RT_PARAM_INVALID : check_device(device);
}

static rtError_t synchronize_device(int32_t timeout_ms) {
    if (!await_values(NULL, true, timeout_ms)) return ACL_ERROR_RT_STREAM_SYNC_TIMEOUT;
    int64_t idle_at_ns;
    {
        LOCKED;
        if (!current_context()) return ACL_ERROR_RT_CONTEXT_NULL;
        idle_at_ns = context_idle_at(selected_context);
    }
    return wait_until(idle_at_ns, timeout_ms) ? RT_ERROR_NONE : ACL_ERROR_RT_STREAM_SYNC_TIMEOUT;
}

rtError_t rtDeviceSynchronize(void) { return synchronize_device(-1); }
rtError_t rtDeviceSynchronizeWithTimeout(int32_t timeout_ms) { return synchronize_device(timeout_ms); }

rtError_t rtCtxCreateEx(rtContext_t *handle, uint32_t flags, int32_t device) {
    (void)flags;
    if (!handle) return ACL_ERROR_RT_PARAM_INVALID;
    if (check_device(device)) return check_device(device);
    LOCKED;
    struct context *context = create_context();
    if (!context) return ACL_ERROR_RT_MEMORY_ALLOCATION;
    *handle = selected_context = context;
    return RT_ERROR_NONE;
}

rtError_t rtCtxDestroyEx(rtContext_t handle) {
    int64_t idle_at_ns;
    {
        LOCKED;
        if (!find_handle(CONTEXT, handle)) return ACL_ERROR_RT_CONTEXT_NULL;
        if (handle == primary) return ACL_ERROR_RT_PARAM_INVALID;
        idle_at_ns = destroy_context(handle);
    }
    wait_until(idle_at_ns, -1);
    return RT_ERROR_NONE;
}

rtError_t rtCtxCreate(rtContext_t *handle, uint32_t flags, int32_t device) __attribute__((alias("rtCtxCreateEx")));
rtError_t rtCtxDestroy(rtContext_t handle) __attribute__((alias("rtCtxDestroyEx")));

rtError_t rtCtxSetCurrent(rtContext_t handle) {
    LOCKED;
    if (!find_handle(CONTEXT, handle)) return ACL_ERROR_RT_CONTEXT_NULL;
    selected_context = handle;
    return RT_ERROR_NONE;
}

rtError_t rtCtxGetCurrent(rtContext_t *handle) {
    if (!handle) return ACL_ERROR_RT_PARAM_INVALID;
    LOCKED;
    return (*handle = current_context()) ? RT_ERROR_NONE : ACL_ERROR_RT_CONTEXT_NULL;
}
