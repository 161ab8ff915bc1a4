/* Runtime and driver calls, recorded from CUPTI's callbacks. Unlike its activity records, these run on
 * the calling thread: they can see the open op, and a call that hangs is visible while it does. */
#include <errno.h>
#include <string.h>

#include "probe.h"

enum role { IGNORED, RECORDED, HAS_RECORDS, MAY_START_WORK, LAUNCHES_KERNEL };

/* Frameworks make several of these for each op, and none of them does any work or waits. */
static const char *const BOOKKEEPING[] = {
    "GetDevice",      "DeviceGet",     "LastError",     "GetError",    "CallConfiguration", "ChannelDesc",
    "CtxGet",         "CtxSetCurrent", "CtxPush",       "CtxPop",      "PrimaryCtxGetState", "GetAttribute",
    "IsCapturing",    "CaptureInfo",   "ProcAddress",   "EntryPoint",  "GetVersion",        "Occupancy",
    "StreamGet",      "KernelGet",     "FuncGet",       "GetFuncBySymbol", "SetDevice",     "__cudaRegister",
    "__cudaGetKernel", "GetExportTable", NULL};
static const char *const KERNEL_LAUNCHES[] = {"LaunchKernel", "LaunchCooperativeKernel", NULL};
static const char *const OTHER_WORK[] = {"GraphLaunch", "cudaMemcpy", "cuMemcpy", "cudaMemset", "cuMemset", NULL};
/* CUPTI reports allocations, and the loading of kernels, under the id of their call. */
static const char *const WITH_RECORDS[] = {"alloc", "Alloc", "Free", "cuMem", "Array", "Load", "GetFunction", NULL};

static uint8_t roles[2][MAX_CALLBACK_ID]; /* by domain, less one */

static uint32_t enablings; /* a thread's count of nested calls starts afresh at each */
static int recorded_calls_open;

static __thread struct {
    int depth; /* a runtime call makes driver calls, which are not reported again */
    uint32_t enabling;
    bool recorded;
    optap_scope *scope;
    uint32_t correlation;
    bool awaited;
    bool captured;
    void *context;
} outermost;

static bool contains_any(const char *name, const char *const *words) {
    for (; *words; words++)
        if (strstr(name, *words)) return true;
    return false;
}

static enum role role_of(const char *name) {
    if (contains_any(name, BOOKKEEPING)) return IGNORED;
    if (contains_any(name, KERNEL_LAUNCHES)) return LAUNCHES_KERNEL;
    if (contains_any(name, OTHER_WORK)) return MAY_START_WORK;
    return contains_any(name, WITH_RECORDS) ? HAS_RECORDS : RECORDED;
}

void follow_resources(void) {
    static const uint32_t IDS[] = {RESOURCE_CONTEXT_CREATED, RESOURCE_CONTEXT_DESTROYING, RESOURCE_GRAPH_NODE_CREATED,
                                   RESOURCE_GRAPH_NODE_CLONED};
    for (size_t i = 0; i < COUNT(IDS); i++) nvidia.cuptiEnableCallback(1, nvidia.subscriber, DOMAIN_RESOURCE, IDS[i]);
    if (nvidia.version >= VERSION_12_4) nvidia.cuptiEnableCallback(1, nvidia.subscriber, DOMAIN_STATE, STATE_FATAL_ERROR);
}

void enable_callbacks(void) {
    forget_events(); /* they may have been recorded again since */
    __atomic_fetch_add(&enablings, 1, __ATOMIC_SEQ_CST);
    for (int domain = DOMAIN_DRIVER; domain <= DOMAIN_RUNTIME; domain++) {
        for (uint32_t id = 1; id < MAX_CALLBACK_ID; id++) {
            const char *name = NULL;
            if (nvidia.cuptiGetCallbackName(domain, id, &name) != RESULT_SUCCESS || !name) continue;
            roles[domain - 1][id] = (uint8_t)role_of(name);
            learn_sync_function(domain, id, name);
            learn_memory_function(domain, id, name);
            if (roles[domain - 1][id] != IGNORED) nvidia.cuptiEnableCallback(1, nvidia.subscriber, domain, id);
        }
    }
}

bool try_to_disable_callbacks(void) {
    if (__atomic_load_n(&recorded_calls_open, __ATOMIC_SEQ_CST)) return false;
    for (int domain = DOMAIN_DRIVER; domain <= DOMAIN_RUNTIME; domain++)
        for (uint32_t id = 1; id < MAX_CALLBACK_ID; id++)
            if (roles[domain - 1][id] != IGNORED) nvidia.cuptiEnableCallback(0, nvidia.subscriber, domain, id);
    return true;
}

static void follow_context(void *context) {
    if (!context || context == outermost.context) return;
    outermost.context = context;
    note_context(context);
}

/* A thread's count of nested calls, and its context, may be from before CUPTI was last off. */
static void catch_up(void) {
    uint32_t enabling = __atomic_load_n(&enablings, __ATOMIC_RELAXED);
    if (outermost.enabling == enabling) return;
    outermost.enabling = enabling;
    /* The probe stopped during this thread's last call, and that must not hold off every later pause. */
    if (outermost.recorded) __atomic_fetch_sub(&recorded_calls_open, 1, __ATOMIC_RELAXED);
    outermost.recorded = false;
    outermost.depth = 0;
    outermost.context = NULL;
}

void wait_for_devices(void) {
    if (is_capturing()) return; /* waiting would invalidate the program's capture */
    catch_up();
    outermost.depth++; /* these calls are ours, not the program's */
    synchronize_contexts();
    outermost.depth--;
}

static void enter(const struct api_call *call, enum role role) {
    if (outermost.depth++ == 0) {
        follow_context(call->context);
        /* Counted before asking, so that a pause cannot fall between the two unnoticed. */
        __atomic_fetch_add(&recorded_calls_open, 1, __ATOMIC_SEQ_CST);
        if (!(outermost.recorded = optap_recording())) __atomic_fetch_sub(&recorded_calls_open, 1, __ATOMIC_RELAXED);
        outermost.scope = outermost.recorded ? optap_begin_call(optap_intern_string(call->function)) : NULL;
        outermost.correlation = 0;
        outermost.awaited = outermost.captured = false;
    }
    if (!outermost.recorded || role < HAS_RECORDS || call->correlation == outermost.correlation) return;
    struct optap_origin origin = optap_current_origin(outermost.scope);
    enum debt debt = role >= MAY_START_WORK ? debt_of(role == LAUNCHES_KERNEL) : OWES_NOTHING;
    /* The innermost call that starts work is the one whose id the work carries. */
    if (outermost.awaited && debt) claim_origin(outermost.correlation);
    if (!outermost.awaited || debt) outermost.correlation = call->correlation;
    outermost.awaited |= debt != OWES_NOTHING;
    if (debt) note_launching_thread();
    remember_origin(call->correlation, &origin, debt);
}

static void end_call(int status, int64_t end_ns) {
    optap_end_call_at(outermost.scope, status, end_ns);
    outermost.recorded = false;
    __atomic_fetch_sub(&recorded_calls_open, 1, __ATOMIC_RELEASE);
}

static void leave_outermost(int domain, uint32_t id, const struct api_call *call) {
    int status = status_of(call);
    int64_t end_ns = optap_now();
    if (!status) follow_context(call->context);
    note_sync_exit(domain, id, call, outermost.scope, end_ns);
    if (!outermost.recorded) return;
    if (outermost.captured && roles[domain - 1][id] == LAUNCHES_KERNEL) note_captured_launch();
    /* A launch that failed, or only added a node to a graph, owes nothing. */
    if (outermost.awaited && (status || outermost.captured)) claim_origin(outermost.correlation);
    end_call(status, end_ns);
}

static void on_call(int domain, uint32_t id, const struct api_call *call) {
    if (call->site == SITE_ENTER) {
        if (!outermost.depth) note_memory_entry(domain, id, call);
        if (!outermost.depth) note_sync_entry(domain, id, call);
        enter(call, roles[domain - 1][id]);
        return;
    }
    if (outermost.depth == 1) leave_outermost(domain, id, call);
    /* At depth zero this is the call during which CUDA started, and its entry was not seen. */
    if (outermost.depth) outermost.depth--;
    if (!outermost.depth) note_memory_exit(domain, id, call, outermost.captured);
}

static void on_resource(uint32_t id, const struct resource_event *event) {
    if (id == RESOURCE_CONTEXT_CREATED) note_new_context(event->context);
    if (id == RESOURCE_CONTEXT_DESTROYING) forget_context(event->context);
    if (id == RESOURCE_GRAPH_NODE_CLONED && event->graph) note_cloned_node(event->graph->node, event->graph->original_node);
    if (id != RESOURCE_GRAPH_NODE_CREATED) return;
    outermost.captured = true;
    /* Instantiating a graph creates nodes too, but those are clones. */
    if (outermost.recorded && outermost.awaited && event->graph) note_captured_node(event->graph->node);
}

void on_callback(void *user, int domain, uint32_t id, const void *data) {
    (void)user;
    int program_errno = errno;
    catch_up();
    if ((domain == DOMAIN_DRIVER || domain == DOMAIN_RUNTIME) && id < MAX_CALLBACK_ID) {
        on_call(domain, id, data);
    } else if (domain == DOMAIN_RESOURCE) {
        on_resource(id, data);
    } else if (domain == DOMAIN_STATE && id == STATE_FATAL_ERROR) {
        note_fatal_error(data);
        if (outermost.recorded) end_call(-1, optap_now()); /* or it would pass for a call that hangs */
        outermost.scope = NULL;
    }
    errno = program_errno;
}
