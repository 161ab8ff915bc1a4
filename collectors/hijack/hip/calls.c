/* Calls that give the device no work, but in which a program can spend its time. */
#include "hip.h"

OPTAP_HOOK_FAMILY(without_parameters, "hipDeviceSynchronize hipCtxSynchronize hipDeviceReset", 0, (), ()) {}

OPTAP_HOOK_FAMILY(on_one_object,
                  "hipStreamSynchronize hipStreamSynchronize_spt hipEventSynchronize hipEventCreate hipEventDestroy "
                  "hipModuleUnload hipHostUnregister hipGraphExecDestroy",
                  0, (void *object), (object)) {}

OPTAP_HOOK_FAMILY(on_two_objects, "hipEventRecord hipEventRecord_spt hipModuleLoad hipModuleLoadData hipGraphUpload",
                  0, (void *first, void *second), (first, second)) {}

OPTAP_HOOK_FAMILY(on_event_and_stream, "hipStreamWaitEvent hipStreamWaitEvent_spt hipEventRecordWithFlags", 0,
                  (void *first, void *second, unsigned flags), (first, second, flags)) {}

OPTAP_HOOK(hipInit, (unsigned flags), (flags)) {}
OPTAP_HOOK(hipEventCreateWithFlags, (void **event, unsigned flags), (event, flags)) {}
OPTAP_HOOK(hipEventElapsedTime, (float *milliseconds, void *start, void *stop), (milliseconds, start, stop)) {}
OPTAP_HOOK(hipHostRegister, (void *address, size_t size, unsigned flags), (address, size, flags)) {}
OPTAP_HOOK(hipMemPrefetchAsync, (const void *address, size_t size, int device, void *stream),
           (address, size, device, stream)) {}
HIP_HOOK(hipLaunchHostFunc, (void *stream, void *function, void *data), (stream, function, data)) {}
OPTAP_HOOK(hipModuleLoadDataEx, (void **module, const void *image, unsigned count, void *options, void **values),
           (module, image, count, options, values)) {}
OPTAP_HOOK(hipGraphInstantiate, (void **executable, void *graph, void **bad_node, char *log, size_t log_size),
           (executable, graph, bad_node, log, log_size)) {}
OPTAP_HOOK(hipGraphInstantiateWithFlags, (void **executable, void *graph, unsigned long long flags),
           (executable, graph, flags)) {}

/* These need not go through the symbol table to find a function. */
OPTAP_HOOK_FAMILY(hipGetProcAddress, "hipGetProcAddress", OPTAP_UNREPORTED,
                  (const char *symbol, void **function, int version, uint64_t flags, int *outcome),
                  (symbol, function, version, flags, outcome)) {
    if (OPTAP_FORWARD(symbol, function, version, flags, outcome) == 0) *function = optap_hooked_address(*function);
}

OPTAP_HOOK_FAMILY(hipGetDriverEntryPoint, "hipGetDriverEntryPoint hipGetDriverEntryPoint_spt", OPTAP_UNREPORTED,
                  (const char *symbol, void **function, unsigned long long flags, int *outcome),
                  (symbol, function, flags, outcome)) {
    if (OPTAP_FORWARD(symbol, function, flags, outcome) == 0) *function = optap_hooked_address(*function);
}
