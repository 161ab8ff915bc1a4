/* Compiles only if cupti_abi.h agrees with NVIDIA's headers, for every record version they declare. */
#include <cupti.h>

#include "cupti_abi.h"

#define EQUAL(ours, theirs) _Static_assert((int)(ours) == (int)(theirs), #ours);
#define FIELD(ours, our_field, theirs, their_field) EQUAL(offsetof(struct ours, our_field), offsetof(theirs, their_field))

#define QUEUED(ours, T)                                                                          \
    FIELD(ours, start, T, start) FIELD(ours, end, T, end) FIELD(ours, device, T, deviceId) \
    FIELD(ours, context, T, contextId) FIELD(ours, stream, T, streamId)
#define KERNEL(T)                                                                                               \
    QUEUED(kernel_activity, T) FIELD(kernel_activity, grid, T, gridX) FIELD(kernel_activity, block, T, blockX)  \
    FIELD(kernel_activity, correlation, T, correlationId) FIELD(kernel_activity, name, T, name)                 \
    FIELD(kernel_activity, registers, T, registersPerThread) FIELD(kernel_activity, graph, T, graphId)          \
    FIELD(kernel_activity, static_shared_bytes, T, staticSharedMemory) FIELD(kernel_activity, graph_node, T, graphNodeId) \
    FIELD(kernel_activity, dynamic_shared_bytes, T, dynamicSharedMemory)
#define TRANSFER(T, part)                                                                                     \
    QUEUED(transfer_activity, T) FIELD(transfer_activity, bytes, T, bytes)                                    \
    FIELD(transfer_activity, part.correlation, T, correlationId) FIELD(transfer_activity, part.graph, T, graphId) \
    FIELD(transfer_activity, part.graph_node, T, graphNodeId)
#define COPY(T)                                                                                  \
    TRANSFER(T, local) FIELD(transfer_activity, copy_kind, T, copyKind)                          \
    FIELD(transfer_activity, source_kind, T, srcKind) FIELD(transfer_activity, destination_kind, T, dstKind)
#define PEER_COPY(T) \
    TRANSFER(T, peer) FIELD(transfer_activity, peer.source, T, srcDeviceId) FIELD(transfer_activity, peer.destination, T, dstDeviceId)
#define OVERHEAD(T) \
    FIELD(overhead_activity, overhead_kind, T, overheadKind) FIELD(overhead_activity, start, T, start) FIELD(overhead_activity, end, T, end)
#define OVERHEAD_KIND(ours, theirs) EQUAL(OVERHEAD_##ours, CUPTI_ACTIVITY_OVERHEAD_##theirs)
#define PLACE(call, parameter, place) EQUAL(8 * (place - 1), offsetof(call##_params, parameter))
#define MEMORY(T)                                                                                               \
    FIELD(memory_activity, operation, T, memoryOperationType) FIELD(memory_activity, memory_kind, T, memoryKind) \
    FIELD(memory_activity, correlation, T, correlationId) FIELD(memory_activity, address, T, address)            \
    FIELD(memory_activity, bytes, T, bytes) FIELD(memory_activity, timestamp, T, timestamp)                      \
    FIELD(memory_activity, device, T, deviceId)

KERNEL(CUpti_ActivityKernel8) COPY(CUpti_ActivityMemcpy5) PEER_COPY(CUpti_ActivityMemcpyPtoP4)
TRANSFER(CUpti_ActivityMemset4, local) MEMORY(CUpti_ActivityMemory3) OVERHEAD(CUpti_ActivityOverhead)
OVERHEAD_KIND(COMPILER, DRIVER_COMPILER) OVERHEAD_KIND(FLUSH, CUPTI_BUFFER_FLUSH)
OVERHEAD_KIND(INSTRUMENTATION, CUPTI_INSTRUMENTATION) OVERHEAD_KIND(RESOURCE, CUPTI_RESOURCE)

#if CUPTI_API_VERSION >= 22
KERNEL(CUpti_ActivityKernel9) OVERHEAD(CUpti_ActivityOverhead3)
FIELD(overhead_activity, correlation, CUpti_ActivityOverhead3, correlationId) FIELD(overhead_activity, details, CUpti_ActivityOverhead3, overheadData)
OVERHEAD_KIND(MODULE_LOADING, RUNTIME_TRIGGERED_MODULE_LOADING) OVERHEAD_KIND(FUNCTION_LOADING, LAZY_FUNCTION_LOADING)
OVERHEAD_KIND(QUEUE_FULL, COMMAND_BUFFER_FULL)
EQUAL(DOMAIN_STATE, CUPTI_CB_DOMAIN_STATE) EQUAL(STATE_FATAL_ERROR, CUPTI_CBID_STATE_FATAL_ERROR)
FIELD(state_event, result, CUpti_StateData, notification.result) FIELD(state_event, message, CUpti_StateData, notification.message)
#endif
#if CUPTI_API_VERSION >= 26
COPY(CUpti_ActivityMemcpy6) MEMORY(CUpti_ActivityMemory4)
OVERHEAD_KIND(BUFFER_REQUEST, ACTIVITY_BUFFER_REQUEST) OVERHEAD_KIND(UNIFIED_MEMORY, UVM_ACTIVITY_INIT)
#endif
#if CUPTI_API_VERSION >= 130000
KERNEL(CUpti_ActivityKernel10) PLACE(cuCtxRecordEvent, hEvent, 2) PLACE(cuCtxSynchronize_v2, ctx, 1)
FIELD(subscriber_parameters, holder, CUpti_SubscriberParams, oldSubscriberName)
FIELD(subscriber_parameters, holder_size, CUpti_SubscriberParams, oldSubscriberSize)
#endif
#if CUPTI_API_VERSION >= 130300
KERNEL(CUpti_ActivityKernel11) KERNEL(CUpti_ActivityKernel12)
FIELD(subscriber_parameters, shares, CUpti_SubscriberParams, allowMultipleSubscribers)
EQUAL(sizeof(struct subscriber_parameters), CUpti_SubscriberParams_STRUCT_SIZE)
#endif
#if CUPTI_API_VERSION >= 130500
KERNEL(CUpti_ActivityKernel13) COPY(CUpti_ActivityMemcpy7) TRANSFER(CUpti_ActivityMemset5, local) PEER_COPY(CUpti_ActivityMemcpyPtoP5)
#endif

PLACE(cudaEventRecord_v3020, event, 1) PLACE(cudaEventRecord_v3020, stream, 2) PLACE(cuEventRecordWithFlags, hStream, 2)
PLACE(cudaStreamWaitEvent_v3020, stream, 1) PLACE(cudaStreamWaitEvent_v3020, event, 2) PLACE(cuStreamWaitEvent, hEvent, 2)

FIELD(api_call, function, CUpti_CallbackData, functionName) FIELD(api_call, result, CUpti_CallbackData, functionReturnValue)
FIELD(api_call, context, CUpti_CallbackData, context) FIELD(api_call, correlation, CUpti_CallbackData, correlationId)
FIELD(api_call, parameters, CUpti_CallbackData, functionParams)
FIELD(resource_event, context, CUpti_ResourceData, context) FIELD(resource_event, graph, CUpti_ResourceData, resourceDescriptor)
FIELD(graph_event, node, CUpti_GraphData, node) FIELD(graph_event, original_node, CUpti_GraphData, originalNode)

EQUAL(RESOURCE_GRAPH_NODE_CLONED, CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED)
EQUAL(KIND_OVERHEAD, CUPTI_ACTIVITY_KIND_OVERHEAD) EQUAL(MEMORY_PAGEABLE, CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE)
EQUAL(RESULT_MULTIPLE_SUBSCRIBERS, CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED)
EQUAL(DOMAIN_DRIVER, CUPTI_CB_DOMAIN_DRIVER_API) EQUAL(DOMAIN_RUNTIME, CUPTI_CB_DOMAIN_RUNTIME_API)
EQUAL(DOMAIN_RESOURCE, CUPTI_CB_DOMAIN_RESOURCE) EQUAL(SITE_ENTER, CUPTI_API_ENTER)
EQUAL(RESOURCE_CONTEXT_CREATED, CUPTI_CBID_RESOURCE_CONTEXT_CREATED)
EQUAL(RESOURCE_CONTEXT_DESTROYING, CUPTI_CBID_RESOURCE_CONTEXT_DESTROY_STARTING)
EQUAL(RESOURCE_GRAPH_NODE_CREATED, CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED)
EQUAL(KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMCPY) EQUAL(KIND_MEMSET, CUPTI_ACTIVITY_KIND_MEMSET)
EQUAL(KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)
EQUAL(KIND_PEER_MEMCPY, CUPTI_ACTIVITY_KIND_MEMCPY2) EQUAL(KIND_MEMORY, CUPTI_ACTIVITY_KIND_MEMORY2)
EQUAL(COPY_HTOD, CUPTI_ACTIVITY_MEMCPY_KIND_HTOD) EQUAL(COPY_DTOD, CUPTI_ACTIVITY_MEMCPY_KIND_DTOD)
EQUAL(COPY_PTOP, CUPTI_ACTIVITY_MEMCPY_KIND_PTOP)
EQUAL(MEMORY_PINNED, CUPTI_ACTIVITY_MEMORY_KIND_PINNED) EQUAL(MEMORY_MANAGED, CUPTI_ACTIVITY_MEMORY_KIND_MANAGED)
EQUAL(OPERATION_ALLOCATION, CUPTI_ACTIVITY_MEMORY_OPERATION_TYPE_ALLOCATION)
EQUAL(FLUSH_FORCED, CUPTI_ACTIVITY_FLAG_FLUSH_FORCED)
_Static_assert((int)CUPTI_DRIVER_TRACE_CBID_SIZE <= MAX_CALLBACK_ID && (int)CUPTI_RUNTIME_TRACE_CBID_SIZE <= MAX_CALLBACK_ID, "ids");
