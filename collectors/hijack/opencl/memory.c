/* Buffers, images, pipes and shared virtual memory (SVM): their sizes and their memory rows. */
#include "../spans.h"
#include "layer.h"

struct allocation {
    struct span span;
    optap_device device;
    uint32_t generation; /* zero if nothing was recording when it was made */
};

static void *svm_allocations;

int64_t volume(const size_t region[3]) { return (int64_t)(region[0] * region[1] * region[2]); }

int64_t image_bytes(cl_mem image, const size_t region[3]) {
    size_t pixel;
    return ASK(clGetImageInfo, image, CL_IMAGE_ELEMENT_SIZE, pixel) ? volume(region) * (int64_t)pixel : -1;
}

int64_t objects_bytes(cl_uint count, const cl_mem *objects) {
    size_t total = 0, size;
    for (cl_uint i = 0; i < count; i++, total += size)
        if (!ASK(clGetMemObjectInfo, objects[i], CL_MEM_SIZE, size)) return -1;
    return (int64_t)total;
}

static void record_event(const struct allocation *allocation, enum optap_memory_event event) {
    /* A session that did not see the allocation must not see its end. */
    if (allocation->generation != optap_generation()) return;
    optap_record_memory(&(struct optap_memory_record){
        .op = optap_current_origin(NULL).op,
        .start_ns = optap_now(),
        .address = allocation->span.start,
        .bytes = (int64_t)allocation->span.bytes,
        .device = allocation->device,
        .event = event,
    });
}

/* OpenCL allocates in a context and moves the data as needed, so the context's first device stands for it. */
static struct allocation begin_allocation(cl_context context, const void *address, size_t bytes) {
    struct allocation allocation = {.span = {(uintptr_t)address, bytes}};
    if (!optap_recording()) return allocation;
    struct device *device = first_device_of(context);
    if (!device) {
        optap_count_dropped(1);
        return allocation;
    }
    declare_device(device);
    allocation.device = device->id;
    allocation.generation = optap_generation();
    record_event(&allocation, OPTAP_MEMORY_EVENT_ALLOC);
    return allocation;
}

/* The last release may come long before this: commands and sub-buffers keep an object alive. */
static void on_destruction(cl_mem object, void *allocation) {
    (void)object;
    KEEPING_ERRNO(record_event(allocation, OPTAP_MEMORY_EVENT_FREE), free(allocation));
}

void track_object(cl_context context, cl_mem object) {
    if (!object || !optap_recording()) return;
    cl_mem storage;
    if (ASK(clGetMemObjectInfo, object, CL_MEM_ASSOCIATED_MEMOBJECT, storage) && storage) return; /* only a view */
    struct allocation *allocation = malloc(sizeof *allocation);
    if (allocation) *allocation = begin_allocation(context, object, (size_t)objects_bytes(1, &object));
    if (!allocation || next.clSetMemObjectDestructorCallback(object, on_destruction, allocation) != CL_SUCCESS) {
        optap_count_dropped(1);
        free(allocation);
    }
}

int64_t svm_bytes(const void *pointer) {
    pthread_mutex_lock(&tables_lock);
    const struct span *span = span_at(&svm_allocations, pointer);
    int64_t bytes = span ? (int64_t)span->bytes : -1;
    pthread_mutex_unlock(&tables_lock);
    return bytes;
}

/* A missing or zero size stands for the whole allocation. */
int64_t svm_ranges_bytes(cl_uint count, const void **pointers, const size_t *sizes) {
    int64_t total = 0, size;
    for (cl_uint i = 0; i < count; i++, total += size)
        if ((size = sizes && sizes[i] ? (int64_t)sizes[i] : svm_bytes(pointers[i])) < 0) return -1;
    return total;
}

static bool end_svm_within(const void *pointer, size_t bytes) {
    pthread_mutex_lock(&tables_lock);
    struct allocation *kept = span_overlapping(&svm_allocations, pointer, bytes);
    struct allocation ended = kept ? *kept : (struct allocation){0};
    remove_span(&svm_allocations, kept);
    pthread_mutex_unlock(&tables_lock);
    if (ended.span.start) record_event(&ended, OPTAP_MEMORY_EVENT_FREE);
    return ended.span.start != 0;
}

void forget_svm(cl_uint count, void **pointers) {
    for (cl_uint i = 0; pointers && i < count; i++) end_svm_within(pointers[i], 1);
}

static void track_svm(cl_context context, const void *pointer, size_t bytes) {
    while (end_svm_within(pointer, bytes)) continue; /* these went with their context */
    struct allocation allocation = begin_allocation(context, pointer, bytes);
    pthread_mutex_lock(&tables_lock);
    struct allocation *kept = add_span(&svm_allocations, pointer, bytes, sizeof *kept);
    if (kept) *kept = allocation;
    pthread_mutex_unlock(&tables_lock);
}

void *hook_clSVMAlloc(cl_context context, cl_bitfield flags, size_t size, cl_uint alignment) {
    BEGIN_CALL(clSVMAlloc, NULL);
    void *pointer = next.clSVMAlloc(context, flags, size, alignment);
    end_call(&call, pointer ? CL_SUCCESS : CL_MEM_OBJECT_ALLOCATION_FAILURE); /* it has no status of its own */
    if (!pointer || !size) return pointer;
    KEEPING_ERRNO(track_svm(context, pointer, size));
    struct optap_memory_call memory = {OPTAP_RUNTIME_OPENCL, .name = "clSVMAlloc"};
    OPTAP_NOTE(&memory, OPTAP_ACTION_ALLOCATE, OPTAP_SPACE_DEVICE, pointer, size);
    return pointer;
}

/* The row comes first, since another thread may be given the address the moment it is free. */
void hook_clSVMFree(cl_context context, void *pointer) {
    KEEPING_ERRNO(forget_svm(1, &pointer));
    struct optap_memory_call memory = {OPTAP_RUNTIME_OPENCL, .name = "clSVMFree"};
    OPTAP_NOTE(&memory, OPTAP_ACTION_FREE, OPTAP_SPACE_DEVICE, pointer);
    BEGIN_CALL(clSVMFree, NULL);
    next.clSVMFree(context, pointer);
    end_call(&call, CL_SUCCESS);
    optap_note_return(&memory, CL_SUCCESS);
}
