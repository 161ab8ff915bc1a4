/* How the stand-in HIP tells the stand-in SDK what its devices do. The real ones meet in the HSA runtime. */
#include <stdbool.h>

#include "sdk_abi.h"

/* Agents are not in HIP's order: a CPU, a GPU that is hidden from HIP, then device 1, then device 0. */
#define CPU_AGENT 70
#define AGENT_OF(device) (73 - (device))
#define PCI_BUS_OF(device) (0x40 + (device))

struct tracer {
    void (*symbol)(uint64_t kernel, const char *name, bool loaded);
    void (*dispatch)(int device, uint64_t kernel, hip_dim3 work_items, hip_dim3 block);
    void (*copy)(uint32_t operation, uint64_t to_agent, uint64_t from_agent, uint64_t bytes);
};

int rocprofiler_register_library_api_table(const char *name, void *import, uint32_t version, void **tables,
                                           uint64_t count, void *id);

/* ---- HIP's tracer callback: hip_api_trace_data_t and activity_record_t ---- */

struct api_call {
    uint64_t correlation_id;
    char rest_of_api_data[1512];
    uint64_t phase_enter_timestamp, phase_data;
    void (*phase_enter)(uint32_t operation, struct api_call *call);
    void (*phase_exit)(uint32_t operation, struct api_call *call);
    bool enabled;
};

struct activity {
    uint32_t domain, kind, op;
    uint64_t correlation_id, begin_ns, end_ns;
    int device_id;
    uint64_t queue_id;
    union {
        size_t bytes;
        const char *kernel_name;
    };
};

enum { COMMAND_KERNEL = 0x11F0, COMMAND_READ = 0x11F3, COMMAND_WRITE, COMMAND_COPY, COMMAND_FILL = 0x1207 };

void enter_api(struct api_call *call);
void leave_api(struct api_call *call);
void make_command(uint32_t kind, int device, uint64_t duration_ns, size_t bytes, const char *kernel);
void finish_commands(void);

#define API_CALL                                                     \
    struct api_call api_call __attribute__((cleanup(leave_api))); \
    enter_api(&api_call)
