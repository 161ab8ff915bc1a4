/* Describes an enqueued command as a kernel or a transfer. */
#include <stdlib.h>

#include "layer.h"

/* Beyond this many open mappings, the oldest are forgotten and their unmaps have no size. */
#define MAX_MAPPINGS 4096

static struct mapping {
    cl_mem object; /* NULL for shared virtual memory */
    const void *pointer;
    int64_t written_bytes;
} mappings[MAX_MAPPINGS];
static uint64_t first_mapping, end_mapping;

/* Asking each time costs about as much as a table of kernels would, and cannot go stale. */
static optap_text kernel_name(cl_kernel kernel) {
    char name[128];
    size_t size;
    if (next.clGetKernelInfo(kernel, CL_KERNEL_FUNCTION_NAME, sizeof name, name, &size) == CL_SUCCESS && size)
        return optap_intern(name, size - 1);
    if (next.clGetKernelInfo(kernel, CL_KERNEL_FUNCTION_NAME, 0, NULL, &size) != CL_SUCCESS) return 0;
    char *long_name = malloc(size);
    bool known =
        long_name && next.clGetKernelInfo(kernel, CL_KERNEL_FUNCTION_NAME, size, long_name, NULL) == CL_SUCCESS;
    optap_text text = known ? optap_intern_string(long_name) : 0;
    free(long_name);
    return text;
}

void as_kernel(struct optap_work *work, cl_kernel kernel, cl_uint dimensions, const size_t *global,
               const size_t *local) {
    work->is_transfer = false;
    work->kernel.name = kernel ? kernel_name(kernel) : optap_intern_constant("(native kernel)");
    if (!global || !local) return; /* the driver chose the work-group size, and does not tell */
    for (cl_uint i = 0; i < 3; i++) {
        size_t items = i < dimensions ? global[i] : 1, group = i < dimensions ? local[i] : 1;
        size_t groups = group > 1 ? (items + group - 1) / group : items * group;
        work->kernel.grid[i] = groups <= UINT32_MAX ? (uint32_t)groups : 0;
        work->kernel.block[i] = (uint32_t)group;
    }
}

void as_transfer(struct optap_work *work, enum optap_direction direction, int64_t bytes) {
    work->is_transfer = true;
    work->transfer.direction = direction;
    work->transfer.bytes = bytes;
}

void as_map(struct optap_work *work, cl_mem object, const void *pointer, cl_bitfield flags, int64_t bytes) {
    as_transfer(work, OPTAP_DIRECTION_DEVICE_TO_HOST, flags & CL_MAP_WRITE_INVALIDATE_REGION ? 0 : bytes);
    pthread_mutex_lock(&tables_lock);
    if (end_mapping - first_mapping == MAX_MAPPINGS) first_mapping++;
    mappings[end_mapping++ % MAX_MAPPINGS] = (struct mapping){object, pointer, flags == CL_MAP_READ ? 0 : bytes};
    pthread_mutex_unlock(&tables_lock);
}

void as_unmap(struct optap_work *work, cl_mem object, const void *pointer) {
    as_transfer(work, OPTAP_DIRECTION_HOST_TO_DEVICE, -1);
    pthread_mutex_lock(&tables_lock);
    for (uint64_t i = end_mapping; i-- > first_mapping;) {
        struct mapping *mapping = &mappings[i % MAX_MAPPINGS];
        if (mapping->object != object || mapping->pointer != pointer) continue;
        work->transfer.bytes = mapping->written_bytes;
        *mapping = mappings[--end_mapping % MAX_MAPPINGS];
        break;
    }
    pthread_mutex_unlock(&tables_lock);
}

void as_migration(struct optap_work *work, cl_bitfield flags, int64_t bytes) {
    bool to_host = flags & CL_MIGRATE_MEM_OBJECT_HOST;
    as_transfer(work, to_host ? OPTAP_DIRECTION_DEVICE_TO_HOST : OPTAP_DIRECTION_HOST_TO_DEVICE,
                flags & CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED ? 0 : bytes);
}

void as_svm_copy(struct optap_work *work, const void *target, const void *source, int64_t bytes) {
    as_transfer(work, optap_direction_between(svm_bytes(source) >= 0, svm_bytes(target) >= 0), bytes);
}

void record_work(struct optap_work *work, const struct stream *stream, enum optap_timing timing, int64_t start_ns,
                 int64_t duration_ns) {
    optap_time_work(work, timing, start_ns, duration_ns);
    OPTAP_WORK_FIELD(work, device) = stream->device->id;
    OPTAP_WORK_FIELD(work, stream) = stream->number;
    if (!work->is_transfer) work->kernel.engine = stream->device->engine;
    optap_record_work(work);
}
