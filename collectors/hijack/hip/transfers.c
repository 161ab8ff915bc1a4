/* Copies and fills. */
#include "hip.h"

static enum optap_direction direction_of(int kind) {
    if (kind == HIP_COPY_DEVICE_TO_DEVICE_NO_CU) return OPTAP_DIRECTION_DEVICE_TO_DEVICE;
    return optap_direction_of_kind((uint32_t)kind);
}

static size_t volume(hip_extent extent) { return extent.width * extent.height * extent.depth; }

static int64_t bytes_of(const struct hip_copy_3d *copy) {
    return copy && !copy->source.array && !copy->destination.array ? (int64_t)volume(copy->extent) : -1;
}

static struct optap_end_of_copy box_at(hip_pitched_pointer pointer, hip_extent position, hip_extent extent) {
    size_t slice = pointer.pitch * pointer.height;
    size_t offset = position.width + position.height * pointer.pitch + position.depth * slice;
    uint64_t face = optap_span_of_rows(pointer.pitch, extent.width, extent.height);
    return OPTAP_ROWS((char *)pointer.address + offset, slice, face, extent.depth);
}

#define UNPACK(...) __VA_ARGS__

/* The ends of a transfer. Symbols and arrays have no address to check. */
#define TO(size) OPTAP_END(to, size)
#define FROM(size) OPTAP_END(from, size)
#define BOTH TO(size), FROM(size)
#define SIDE(side) bytes_of(copy) > 0 ? box_at(copy->side.pointer, copy->side.position, copy->extent) : OPTAP_NO_END

/* Each has an Async form, which adds a stream. The trailing arguments are its ends. */
#define TRANSFER_HOOKS(name, parameters, arguments, way, size, ...)                                             \
    HIP_WORK_HOOK(name, parameters, arguments, .is_transfer = true, .direction = way, .bytes = (int64_t)(size), \
                  .ends = {__VA_ARGS__})                                                                        \
    HIP_WORK_HOOK(name##Async, (UNPACK parameters, void *stream), (UNPACK arguments, stream), .stream = stream, \
                  .is_transfer = true, .direction = way, .bytes = (int64_t)(size), .ends = {__VA_ARGS__})

TRANSFER_HOOKS(hipMemcpy, (void *to, const void *from, size_t size, int kind), (to, from, size, kind),
               direction_of(kind), size, BOTH)
TRANSFER_HOOKS(hipMemcpyHtoD, (void *to, void *from, size_t size), (to, from, size), OPTAP_DIRECTION_HOST_TO_DEVICE,
               size, BOTH)
TRANSFER_HOOKS(hipMemcpyDtoH, (void *to, void *from, size_t size), (to, from, size), OPTAP_DIRECTION_DEVICE_TO_HOST,
               size, BOTH)
TRANSFER_HOOKS(hipMemcpyDtoD, (void *to, void *from, size_t size), (to, from, size), OPTAP_DIRECTION_DEVICE_TO_DEVICE,
               size, BOTH)
TRANSFER_HOOKS(hipMemcpyPeer, (void *to, int to_device, const void *from, int from_device, size_t size),
               (to, to_device, from, from_device, size),
               to_device == from_device ? OPTAP_DIRECTION_DEVICE_TO_DEVICE : OPTAP_DIRECTION_PEER_TO_PEER, size, BOTH)
TRANSFER_HOOKS(hipMemcpyToSymbol, (const void *symbol, const void *from, size_t size, size_t offset, int kind),
               (symbol, from, size, offset, kind), direction_of(kind), size, OPTAP_NO_END, FROM(size))
TRANSFER_HOOKS(hipMemcpyFromSymbol, (void *to, const void *symbol, size_t size, size_t offset, int kind),
               (to, symbol, size, offset, kind), direction_of(kind), size, TO(size))
TRANSFER_HOOKS(hipMemcpy2D,
               (void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width, size_t height, int kind),
               (to, to_pitch, from, from_pitch, width, height, kind), direction_of(kind), width * height,
               OPTAP_ROWS(to, to_pitch, width, height), OPTAP_ROWS(from, from_pitch, width, height))
TRANSFER_HOOKS(hipMemcpy2DToArray,
               (void *array, size_t x, size_t y, const void *from, size_t pitch, size_t width, size_t height, int kind),
               (array, x, y, from, pitch, width, height, kind), direction_of(kind), width * height,
               OPTAP_NO_END, OPTAP_ROWS(from, pitch, width, height))
TRANSFER_HOOKS(hipMemcpy2DFromArray,
               (void *to, size_t pitch, const void *array, size_t x, size_t y, size_t width, size_t height, int kind),
               (to, pitch, array, x, y, width, height, kind), direction_of(kind), width * height,
               OPTAP_ROWS(to, pitch, width, height))
TRANSFER_HOOKS(hipMemcpy3D, (const struct hip_copy_3d *copy), (copy), direction_of(copy ? copy->kind : -1),
               bytes_of(copy), SIDE(destination), SIDE(source))

HIP_WORK_HOOK(hipMemcpyWithStream, (void *to, const void *from, size_t size, int kind, void *stream),
              (to, from, size, kind, stream), .stream = stream, .is_transfer = true, .direction = direction_of(kind),
              .bytes = (int64_t)size, .ends = {BOTH})

#define FILL_HOOKS(name, parameters, arguments, size, ...) \
    TRANSFER_HOOKS(name, parameters, arguments, OPTAP_DIRECTION_FILL, size, __VA_ARGS__)

FILL_HOOKS(hipMemset, (void *to, int value, size_t size), (to, value, size), size, TO(size))
FILL_HOOKS(hipMemsetD8, (void *to, uint8_t value, size_t count), (to, value, count), count, TO(count))
FILL_HOOKS(hipMemsetD16, (void *to, uint16_t value, size_t count), (to, value, count), count * 2, TO(count * 2))
FILL_HOOKS(hipMemsetD32, (void *to, int value, size_t count), (to, value, count), count * 4, TO(count * 4))
FILL_HOOKS(hipMemset2D, (void *to, size_t pitch, int value, size_t width, size_t height),
           (to, pitch, value, width, height), width * height, OPTAP_ROWS(to, pitch, width, height))
FILL_HOOKS(hipMemset3D, (hip_pitched_pointer to, int value, hip_extent extent), (to, value, extent), volume(extent),
           box_at(to, (hip_extent){0}, extent))
