/* What optap's simulated Ascend runtime has beyond CANN. Provisional. */
#pragma once

#include <stdint.h>

#include "optap_api.h"

OPTAP_BEGIN_API

/* What a launch costs: operations on the matrix unit, and bytes read and written in device memory. */
typedef struct {
    double flops, bytes;
} optapSimCost;

/* Does a whole launch's work on the host, where device pointers are valid. `args` are the launch's. */
typedef optapSimCost (*optapSimKernel)(const void *args, uint32_t blocks);

/* Gives the kernel of that name a body, since device code cannot run here. Returns 0 or a CANN error code. */
int optapSimDefineKernel(const char *name, optapSimKernel body);

/* When this thread's latest kernel, copy or fill runs, in CLOCK_MONOTONIC nanoseconds. */
void optapSimLastTask(int64_t *start_ns, int64_t *duration_ns);

/* From now on large copies and fills move nothing, operators leave large tensors alone, and memory never runs out. */
void optapSimStopComputing(void);
int optapSimComputes(void);

/* For an operator: leaves a text for this thread's next aclGetRecentErrMsg, and returns `code`. */
int optapSimFail(int code, const char *format, ...) __attribute__((format(printf, 2, 3)));

OPTAP_END_API
