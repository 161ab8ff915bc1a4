/* Device memory, which is host memory that costs nothing until it is touched, and copies and fills. */
#include <string.h>
#include <sys/mman.h>

#include "state.h"

#define MOST_BUFFERS_PER_KERNEL 64
#define LARGE_BYTES (128 << 10)

static void *device_allocations, *host_allocations;
static uint64_t device_bytes;
static bool computes = true;

void optapSimStopComputing(void) { computes = false; }
int optapSimComputes(void) { return computes; }

uint64_t bytes_from(uintptr_t address) {
    const struct span *allocation = span_at(&device_allocations, (void *)address);
    return allocation ? allocation->start + allocation->bytes - address : 0;
}

uint64_t touch_bytes_behind_pointers(const void *args, size_t args_bytes) {
    uintptr_t seen[MOST_BUFFERS_PER_KERNEL], word;
    size_t count = 0;
    uint64_t total = 0;
    for (size_t at = 0; args && at + sizeof word <= args_bytes && count < MOST_BUFFERS_PER_KERNEL; at += sizeof word) {
        memcpy(&word, (const char *)args + at, sizeof word);
        uint64_t bytes = bytes_from(word);
        for (size_t i = 0; i < count; i++)
            if (seen[i] == word) bytes = 0;
        if (bytes) seen[count++] = word;
        report_written(word, bytes);
        total += bytes;
    }
    return total;
}

static rtError_t allocate(void **tree, void **memory, uint64_t asked_bytes, uint64_t bytes) {
    if (!memory || !bytes) return ACL_ERROR_RT_PARAM_INVALID;
    LOCKED;
    if (!current_context()) return ACL_ERROR_RT_CONTEXT_NULL;
    bool on_device = tree == &device_allocations;
    if (on_device && computes && bytes > (uint64_t)model()->memory_bytes - device_bytes)
        return ACL_ERROR_RT_MEMORY_ALLOCATION;
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return ACL_ERROR_RT_MEMORY_ALLOCATION;
    if (!add_span(tree, start, bytes, sizeof(struct span))) {
        munmap(start, bytes);
        return ACL_ERROR_RT_MEMORY_ALLOCATION;
    }
    if (on_device) {
        device_bytes += bytes;
        report_allocated((uintptr_t)start, asked_bytes);
    }
    *memory = start;
    return RT_ERROR_NONE;
}

static rtError_t release(void **tree, void *memory) {
    LOCKED;
    struct span *allocation = span_at(tree, memory);
    if (!allocation || allocation->start != (uintptr_t)memory) return ACL_ERROR_RT_PARAM_INVALID;
    if (tree == &device_allocations) {
        device_bytes -= allocation->bytes;
        report_freed(allocation->start);
    }
    munmap(memory, allocation->bytes);
    remove_span(tree, allocation);
    return RT_ERROR_NONE;
}

rtError_t allocate_on_device(void **memory, uint64_t asked_bytes, uint64_t padded_bytes) {
    return allocate(&device_allocations, memory, asked_bytes, padded_bytes);
}

rtError_t rtMalloc(void **memory, uint64_t bytes, uint32_t type, uint16_t module) {
    (void)type, (void)module;
    return allocate_on_device(memory, bytes, bytes);
}

rtError_t rtMallocHost(void **memory, uint64_t bytes, uint16_t module) {
    (void)module;
    return allocate(&host_allocations, memory, bytes, bytes);
}

rtError_t rtFree(void *memory) { return release(&device_allocations, memory); }
rtError_t rtFreeHost(void *memory) { return release(&host_allocations, memory); }

rtError_t rtMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    if (!free_bytes || !total_bytes) return ACL_ERROR_RT_PARAM_INVALID;
    LOCKED;
    *total_bytes = (size_t)model()->memory_bytes;
    *free_bytes = *total_bytes > device_bytes ? *total_bytes - device_bytes : 0;
    return current_context() ? RT_ERROR_NONE : ACL_ERROR_RT_CONTEXT_NULL;
}

/* ---- Copies and fills ---- */

struct transfer {
    char *to;
    const char *from; /* NULL for a fill */
    uint64_t to_pitch, from_pitch, width, height;
    rtMemcpyKind_t kind;
    int fill;
};

/* Whether the rows lie inside one allocation if that end is the device's, or else start outside all of them. */
static bool lies_as_said(const void *start, uint64_t pitch, const struct transfer *transfer, bool on_device) {
    uint64_t room = bytes_from((uintptr_t)start);
    if (!on_device) return room == 0;
    return room >= transfer->width && (room - transfer->width) / pitch >= transfer->height - 1;
}

static rtError_t cost_transfer(const struct transfer *transfer, double *work_ns) {
    bool to_device = bytes_from((uintptr_t)transfer->to), from_device = bytes_from((uintptr_t)transfer->from);
    switch (transfer->kind) {
    case RT_MEMCPY_HOST_TO_HOST: to_device = from_device = false; break;
    case RT_MEMCPY_DEVICE_TO_DEVICE: to_device = from_device = true; break;
    case RT_MEMCPY_HOST_TO_DEVICE:
    case RT_MEMCPY_HOST_TO_DEVICE_EX: to_device = true, from_device = false; break;
    case RT_MEMCPY_DEVICE_TO_HOST:
    case RT_MEMCPY_DEVICE_TO_HOST_EX: to_device = false, from_device = true; break;
    case RT_MEMCPY_DEFAULT: break;
    default: return ACL_ERROR_RT_PARAM_INVALID;
    }
    if (!lies_as_said(transfer->to, transfer->to_pitch, transfer, to_device) ||
        !lies_as_said(transfer->from, transfer->from_pitch, transfer, from_device))
        return ACL_ERROR_RT_PARAM_INVALID;
    double bytes = (double)transfer->width * (double)transfer->height;
    if (!transfer->from && !to_device && !span_at(&host_allocations, transfer->to))
        return ACL_ERROR_RT_PARAM_INVALID; /* a fill reaches only memory that the runtime allocated */
    if (to_device && (from_device || !transfer->from)) *work_ns = bytes * (1 + from_device) / model()->memory_rate;
    else *work_ns = bytes / model()->host_rate;
    return RT_ERROR_NONE;
}

static void report_rows(const struct transfer *transfer) {
    uintptr_t start = (uintptr_t)transfer->to;
    if (!bytes_from(start)) return;
    if (transfer->to_pitch == transfer->width) report_written(start, transfer->width * transfer->height);
    else
        for (uint64_t row = 0; row < transfer->height; row++)
            report_written(start + row * transfer->to_pitch, transfer->width);
}

/* `stream` is NULL for a call that blocks. */
static rtError_t run_transfer(struct transfer transfer, const rtStream_t *stream) {
    if (!transfer.to || transfer.width > transfer.to_pitch || transfer.width > transfer.from_pitch)
        return ACL_ERROR_RT_PARAM_INVALID;
    if (!transfer.width) transfer.height = 0;
    int64_t end_ns;
    {
        LOCKED;
        struct stream *queue;
        double work_ns = 0;
        rtError_t error = find_stream(stream ? *stream : NULL, &queue);
        if (error || (transfer.height && (error = cost_transfer(&transfer, &work_ns)))) return error;
        end_ns = schedule(stream ? queue : NULL, work_ns);
        report_rows(&transfer);
    }
    if (!computes && transfer.width * transfer.height >= LARGE_BYTES) transfer.height = 0;
    for (uint64_t row = 0; row < transfer.height; row++) {
        char *to = transfer.to + row * transfer.to_pitch;
        if (transfer.from) memmove(to, transfer.from + row * transfer.from_pitch, transfer.width);
        else memset(to, transfer.fill, transfer.width);
    }
    if (!stream) wait_until(end_ns, -1);
    return RT_ERROR_NONE;
}

static rtError_t copy(struct transfer transfer, const rtStream_t *stream) {
    return transfer.from ? run_transfer(transfer, stream) : ACL_ERROR_RT_PARAM_INVALID;
}

rtError_t rtMemcpy(void *to, uint64_t room, const void *from, uint64_t bytes, rtMemcpyKind_t kind) {
    return copy((struct transfer){to, from, room, bytes, bytes, 1, kind, 0}, NULL);
}

rtError_t rtMemcpyAsync(void *to, uint64_t room, const void *from, uint64_t bytes, rtMemcpyKind_t kind,
                        rtStream_t stream) {
    return copy((struct transfer){to, from, room, bytes, bytes, 1, kind, 0}, &stream);
}

rtError_t rtMemcpy2d(void *to, uint64_t to_pitch, const void *from, uint64_t from_pitch, uint64_t width,
                     uint64_t height, rtMemcpyKind_t kind) {
    return copy((struct transfer){to, from, to_pitch, from_pitch, width, height, kind, 0}, NULL);
}

rtError_t rtMemcpy2dAsync(void *to, uint64_t to_pitch, const void *from, uint64_t from_pitch, uint64_t width,
                          uint64_t height, rtMemcpyKind_t kind, rtStream_t stream) {
    return copy((struct transfer){to, from, to_pitch, from_pitch, width, height, kind, 0}, &stream);
}

rtError_t rtMemset(void *to, uint64_t room, uint32_t value, uint64_t bytes) {
    return run_transfer((struct transfer){to, NULL, room, bytes, bytes, 1, RT_MEMCPY_DEFAULT, (int)value}, NULL);
}

rtError_t rtMemsetAsync(void *to, uint64_t room, uint32_t value, uint64_t bytes, rtStream_t stream) {
    return run_transfer((struct transfer){to, NULL, room, bytes, bytes, 1, RT_MEMCPY_DEFAULT, (int)value}, &stream);
}
