/* The parts of rocprofiler-sdk's binary interface that optap uses. Each struct is the start of the SDK's,
 * and the same from ROCm 6.2 on unless noted. tests/hip/test_abi.py compares them with the SDK's headers. */
#pragma once

#include "abi.h"

enum {
    SDK_AGENT_VERSION = 1,
    SDK_CATEGORY_TRACING = 1,
    SDK_POLICY_DISCARD = 1,
    SDK_BUFFER_COPY = 10,
    SDK_BUFFER_DISPATCH = 11,
    SDK_REQUEST_COPY = 10,
    SDK_REQUEST_DISPATCH = 11,
    SDK_CALLBACK_CODE_OBJECT = 10,
    SDK_KERNEL_SYMBOL = 2,
    SDK_PHASE_LOAD = 1,
};

struct sdk_tool {
    size_t size;
    int (*initialize)(void *finalize_now, void *data);
    void (*finalize)(void *data);
    void *data;
};

struct sdk_agent {
    uint64_t size, id;
    char unused[92];
    uint32_t pci_location; /* bus << 8 | device << 3 | function */
    uint32_t pci_domain;
};

struct sdk_header {
    uint32_t category, kind;
    const void *record;
};

struct sdk_span {
    uint64_t size;
    uint32_t kind, operation;
    uint64_t correlation, ticket; /* the ticket is the external correlation id */
    uint64_t thread, start_ns, end_ns;
};

struct sdk_dispatch {
    struct sdk_span span;
    uint64_t info_size, agent, queue, kernel, dispatch;
    uint32_t private_bytes, group_bytes;
    hip_dim3 block, work_items;
};

/* Its operation is 1 host to host, 2 host to device, 3 device to host or 4 device to device. */
struct sdk_copy {
    struct sdk_span span;
    uint64_t destination_agent, source_agent, bytes;
};

struct sdk_kernel_symbol {
    uint64_t size, kernel, code_object;
    const char *name;
};

struct sdk_event {
    uint32_t kind, operation, phase;
    const void *payload;
};

/* rocprofiler_callback_tracing_record_t, passed by value. Later versions put `ancestor` before the event. */
struct sdk_callback {
    uint64_t context, thread, correlation, ticket;
    union {
        struct sdk_event early;
        struct {
            uint64_t ancestor;
            struct sdk_event event;
        } late;
    };
};

typedef void sdk_buffer_callback(uint64_t context, uint64_t buffer, struct sdk_header **headers, size_t count,
                                 void *data, uint64_t dropped);
typedef void sdk_event_callback(struct sdk_callback record, void *event_data, void *data);
typedef int sdk_ticket_callback(uint64_t thread, uint64_t context, uint32_t kind, uint32_t operation,
                                uint64_t correlation, uint64_t *ticket, void *data);
typedef int sdk_agents_callback(uint32_t version, const struct sdk_agent **agents, size_t count, void *data);
