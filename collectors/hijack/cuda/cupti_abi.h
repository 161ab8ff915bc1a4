/* The little of CUPTI's ABI that the probe uses, so that it builds with no CUDA toolkit. These prefixes
 * are the same in every record version from CUDA 11.8 on; a test checks them against NVIDIA's headers. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { VERSION_12_4 = 22, VERSION_12_9 = 27 };
enum { RESULT_SUCCESS = 0, RESULT_MULTIPLE_SUBSCRIBERS = 39 };
enum { DOMAIN_DRIVER = 1, DOMAIN_RUNTIME = 2, DOMAIN_RESOURCE = 3, DOMAIN_STATE = 6 };
enum { STATE_FATAL_ERROR = 1 };
enum { SITE_ENTER = 0 };
enum { MAX_CALLBACK_ID = 2048 };
enum { RESOURCE_CONTEXT_CREATED = 1, RESOURCE_CONTEXT_DESTROYING = 2 };
enum { RESOURCE_GRAPH_NODE_CREATED = 13, RESOURCE_GRAPH_NODE_CLONED = 20 };
enum { KIND_MEMCPY = 1, KIND_MEMSET = 2, KIND_CONCURRENT_KERNEL = 10, KIND_OVERHEAD = 17 };
enum { KIND_PEER_MEMCPY = 22, KIND_MEMORY = 49 };
enum { COPY_HTOD = 1, COPY_DTOH, COPY_HTOA, COPY_ATOH, COPY_ATOA, COPY_ATOD, COPY_DTOA, COPY_DTOD, COPY_HTOH, COPY_PTOP };
enum { MEMORY_PAGEABLE = 1, MEMORY_PINNED, MEMORY_DEVICE, MEMORY_ARRAY, MEMORY_MANAGED };
enum { OPERATION_ALLOCATION = 1 };
enum {
    OVERHEAD_COMPILER = 1,
    OVERHEAD_FLUSH = 1 << 16,
    OVERHEAD_INSTRUMENTATION = 2 << 16,
    OVERHEAD_RESOURCE = 3 << 16,
    OVERHEAD_MODULE_LOADING = 4 << 16,
    OVERHEAD_FUNCTION_LOADING = 5 << 16,
    OVERHEAD_QUEUE_FULL = 6 << 16,
    OVERHEAD_BUFFER_REQUEST = 7 << 16,
    OVERHEAD_UNIFIED_MEMORY = 8 << 16,
};
enum { STREAM_LEGACY = 1, STREAM_PER_THREAD = 2 };
enum { FLUSH_FORCED = 1 };
enum { ATTRIBUTE_MULTIPROCESSORS = 16, ATTRIBUTE_MAJOR = 75, ATTRIBUTE_MINOR = 76 };

struct api_call {
    int site;
    const char *function;
    const void *parameters;
    const void *result;
    const char *symbol;
    void *context;
    uint32_t context_id;
    uint64_t *correlation_data;
    uint32_t correlation;
};

struct graph_event {
    void *graph, *original_graph;
    void *node, *original_node;
};

struct resource_event {
    void *context;
    void *stream;
    const struct graph_event *graph;
};

struct state_event {
    int result;
    const char *message;
};

struct subscriber_parameters {
    size_t size;
    const char *name;
    char *holder;
    size_t holder_size;
    uint8_t shares; /* from CUDA 13.2 */
};

struct kernel_activity {
    uint32_t kind;
    uint16_t unused_cache, registers;
    uint32_t unused_partitions[2];
    uint64_t start, end, completed;
    uint32_t device, context, stream;
    uint32_t grid[3], block[3];
    uint32_t static_shared_bytes, dynamic_shared_bytes, unused_local_memory[2];
    uint32_t correlation;
    int64_t grid_id;
    const char *name;
    uint64_t unused_launch[4];
    uint64_t graph_node;
    uint32_t unused_limit, graph;
};

/* A copy or a fill. */
struct transfer_activity {
    uint32_t kind;
    uint8_t copy_kind, source_kind, destination_kind;
    uint64_t bytes, start, end;
    uint32_t device, context, stream;
    union {
        struct {
            uint32_t correlation, unused[4];
            uint64_t graph_node;
            uint32_t graph;
        } __attribute__((packed)) local;
        struct { /* in a KIND_PEER_MEMCPY */
            uint32_t source, source_context, destination, destination_context;
            uint32_t correlation, unused[2];
            uint64_t graph_node;
            uint32_t graph;
        } __attribute__((packed)) peer;
    };
};

struct overhead_activity {
    uint32_t kind, overhead_kind, unused_object[4];
    uint64_t start, end;
    uint32_t correlation; /* this and the next from CUDA 12.4 */
    void *details;        /* for the client to free */
};

struct memory_activity {
    uint32_t kind, operation, memory_kind, correlation;
    uint64_t address, bytes, timestamp, program_counter;
    uint32_t process, device;
};

typedef void callback_function(void *user, int domain, uint32_t id, const void *data);
typedef void buffer_request_function(uint8_t **buffer, size_t *size, size_t *max_records);
typedef void buffer_return_function(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t used);
typedef void shared_request_function(uint8_t **buffer, size_t *size, size_t *max_records, void *more);
typedef void shared_return_function(uint8_t *buffer, size_t size, size_t used, void *more);

/* Each returns a result code. */
#define CUPTI_FUNCTIONS(X)                                                                                \
    X(cuptiSubscribe, (void **subscriber, callback_function *, void *user))                               \
    X(cuptiUnsubscribe, (void *subscriber))                                                               \
    X(cuptiEnableCallback, (uint32_t enable, void *subscriber, int domain, uint32_t id))                  \
    X(cuptiGetCallbackName, (int domain, uint32_t id, const char **name))                                 \
    X(cuptiGetResultString, (int result, const char **text))                                              \
    X(cuptiGetDeviceId, (void *context, uint32_t *device))                                                \
    X(cuptiGetContextId, (void *context, uint32_t *id))                                                   \
    X(cuptiGetStreamIdEx, (void *context, void *stream, uint8_t per_thread, uint32_t *id))                \
    X(cuptiGetGraphNodeId, (void *node, uint64_t *id))                                                    \
    X(cuptiGetVersion, (uint32_t * version))                                                              \
    X(cuptiFinalize, (void))                                                                              \
    X(cuptiActivityRegisterTimestampCallback, (uint64_t(*clock)(void)))                                   \
    X(cuptiActivityRegisterCallbacks, (buffer_request_function *, buffer_return_function *))              \
    X(cuptiActivityEnable, (int kind))                                                                    \
    X(cuptiActivityDisable, (int kind))                                                                   \
    X(cuptiActivityGetNextRecord, (uint8_t * buffer, size_t used, void **record))                         \
    X(cuptiActivityGetNumDroppedRecords, (void *context, uint32_t stream, size_t *dropped))               \
    X(cuptiActivityFlushAll, (uint32_t flags))

/* From CUDA 13.3, for one of several subscribers. A process uses either these or their namesakes above. */
#define SHARING_FUNCTIONS(X)                                                                                    \
    X(cuptiActivityRegisterCallbacks_v2, (void *subscriber, shared_request_function *, shared_return_function *)) \
    X(cuptiActivityEnable_v2, (void *subscriber, int kind, void *configuration))                                \
    X(cuptiActivityDisable_v2, (void *subscriber, int kind, void *configuration))                               \
    X(cuptiActivityGetNextRecord_v2, (void *subscriber, uint8_t *buffer, size_t used, void **record))           \
    X(cuptiActivityGetNumDroppedRecords_v2, (void *subscriber, void *context, uint32_t stream, size_t *dropped)) \
    X(cuptiGetTimestamp_v2, (void *subscriber, uint64_t *ns))

#define DRIVER_FUNCTIONS(X)                                         \
    X(cuDriverGetVersion, (int *version))                           \
    X(cuDeviceGetCount, (int *count))                               \
    X(cuDeviceGetName, (char *name, int size, int device))          \
    X(cuDeviceGetAttribute, (int *value, int attribute, int device)) \
    X(cuDeviceTotalMem_v2, (size_t * bytes, int device))            \
    X(cuDeviceGetUuid_v2, (unsigned char *uuid, int device))        \
    X(cuCtxPushCurrent_v2, (void *context))                         \
    X(cuCtxPopCurrent_v2, (void **context))                         \
    X(cuCtxSynchronize, (void))
