/* The hooks' own calls into the runtime. Each uses the rt* function, or the aclrt* one where that is missing,
 * and returns its status. Make them from a hook's body, or else after optap_begin_own_calls. */
#pragma once

#include "hook.h"

#define RT_ERROR_RESERVED 0x99
#define RT_ERROR_NO_EVENT_RESOURCE 207007

enum device_attribute { ATTRIBUTE_AI_CORES = 101, ATTRIBUTE_MEMORY_BYTES = 301 };

bool runtime_is_simulated(void);
void read_simulated_times(int64_t *start_ns, int64_t *duration_ns); /* of this thread's latest task */
void take_simulated_reports(optap_device device); /* has this thread's kernels heard by the sanitizer */

struct soc {
    char name[64]; /* empty if the runtime does not say */
};

struct soc read_soc(void);
int64_t read_attribute(int32_t device, enum device_attribute attribute); /* zero if unknown */
int read_device(int32_t *device);
int set_device_limit(int32_t device, int limit, uint32_t value);

void *read_context(void); /* NULL if unknown */
int set_context(void *context);

int64_t read_stream_id(void *stream);
bool is_capturing(void *stream);

int create_timing_event(void **event);
int destroy_event(void *event);
int record_event(void *event, void *stream);
int query_event(void *event, int *complete);
int read_elapsed_ms(float *ms, void *start, void *end);
int read_timestamp_us(void *event, uint64_t *us);

int read_function_name(void *function, uint32_t room, char *name);
int read_kernel_type(void *function, int64_t *type);
