/* The callback through which HIP itself reports device work, and on which roctracer is built.
 * tests/hip/test_abi.py compares this with the headers of HIP and roctracer. */
#pragma once

#include "abi.h"

/* The versions of HIP for which struct tracer_call is known, as hipRuntimeGetVersion gives them: 6.0 to 7.2. */
#define TRACER_FIRST_VERSION 60000000
#define TRACER_END_VERSION 70300000

enum {
    TRACER_DOMAIN_TASKS = 2,
    TRACER_DOMAIN_CALLS = 3,
    TRACER_DISPATCH = 0,
    TRACER_COPY = 1,
};

/* A task's kind is an OpenCL command type. HIP calls a copy with pinned memory one between buffers. */
enum {
    TRACER_READ = 0x11F3,
    TRACER_WRITE = 0x11F4,
    TRACER_READ_RECT = 0x1201,
    TRACER_WRITE_RECT = 0x1202,
    TRACER_FILL = 0x1207,
};

/* Zero is yes. In the domain of calls, `data` is a tracer_call. In that of tasks it is NULL to ask whether they are
 * wanted, TRACER_PROMISE to announce one, or else a tracer_task. */
typedef int tracer_callback(uint32_t domain, uint32_t operation, void *data);
#define TRACER_PROMISE ((void *)1)

/* Comes uninitialized. After a yes HIP calls both functions, unless they are NULL. */
struct tracer_call {
    uint64_t id;
    char arguments[1512];
    uint64_t start_ns, shared;
    void *on_enter, *on_exit;
};

struct tracer_task {
    uint32_t domain, kind, operation;
    uint64_t call_id, start_ns, end_ns;
    int32_t node; /* the kernel driver's number for the device */
    uint64_t queue;
    union {
        size_t bytes;
        const char *kernel;
    };
};
