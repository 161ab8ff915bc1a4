// Compiles only if tracer_abi.h agrees with the headers of HIP and roctracer.
#include <hip/hip_runtime.h>

#include <hip/hip_deprecated.h>
#include <hip/amd_detail/hip_prof_str.h>
#include <roctracer/ext/prof_protocol.h>

#include "tracer_abi.h"

static_assert(int(TRACER_DOMAIN_TASKS) == ACTIVITY_DOMAIN_HIP_OPS);
static_assert(int(TRACER_DOMAIN_CALLS) == ACTIVITY_DOMAIN_HIP_API);

#if HIP_VERSION >= TRACER_FIRST_VERSION && HIP_VERSION < TRACER_END_VERSION
static_assert(offsetof(tracer_call, id) == offsetof(hip_api_data_t, correlation_id));
static_assert(offsetof(tracer_call, start_ns) == sizeof(hip_api_data_t));
#endif

#define SAME(ours, theirs) static_assert(offsetof(tracer_task, ours) == offsetof(activity_record_t, theirs));
static_assert(sizeof(tracer_task) == sizeof(activity_record_t));
SAME(kind, kind)
SAME(operation, op)
SAME(call_id, correlation_id)
SAME(start_ns, begin_ns)
SAME(end_ns, end_ns)
SAME(node, device_id)
SAME(bytes, bytes)
SAME(kernel, kernel_name)
