/* Notes for the host-memory checks, from the parameters that CUPTI shows. */
#include "memory_calls.h"

#include <stdio.h>
#include <string.h>

#include "probe.h"

enum shape { ALLOCATION, PITCHED_ALLOCATION, VOLUME_ALLOCATION, ADOPTION, MAPPING, RELEASE, TRANSFER };

#define BY_KIND 0xff /* the direction is the word after the others */

struct function {
    const char *names; /* as stem_of gives them, each followed by a space */
    enum shape shape;
    uint8_t space, direction;
    /* Of a transfer: the places of its words, counted from 1, and zero for those that it lacks. */
    uint8_t to, from, to_pitch, from_pitch, width, height, element_bytes;
};

#define DEVICE .space = OPTAP_SPACE_DEVICE
#define HOST .space = OPTAP_SPACE_HOST
#define COPY(way) TRANSFER, .direction = OPTAP_DIRECTION_##way, .to = 1
#define FILL(bytes) COPY(FILL), .element_bytes = bytes

/* The driver's first versions, with no _v2, take 32-bit addresses and are left out. */
static const struct function FUNCTIONS[] = {
    {"cudaMalloc cudaMallocManaged cudaMallocAsync cudaMallocFromPoolAsync "
     "cuMemAlloc_v2 cuMemAllocManaged cuMemAllocAsync cuMemAllocFromPoolAsync ", ALLOCATION, DEVICE},
    {"cudaMallocHost cudaHostAlloc cuMemAllocHost_v2 cuMemHostAlloc ", ALLOCATION, HOST},
    {"cudaMallocPitch cuMemAllocPitch_v2 ", PITCHED_ALLOCATION, DEVICE},
    {"cudaMalloc3D ", VOLUME_ALLOCATION, DEVICE},
    {"cudaIpcOpenMemHandle cudaGetSymbolAddress cudaExternalMemoryGetMappedBuffer cudaMemPoolImportPointer "
     "cudaGraphicsResourceGetMappedPointer cuIpcOpenMemHandle cuIpcOpenMemHandle_v2 cuModuleGetGlobal_v2 "
     "cuLibraryGetGlobal cuExternalMemoryGetMappedBuffer cuMemPoolImportPointer cuGraphicsResourceGetMappedPointer_v2 ",
     ADOPTION, DEVICE},
    {"cuMemMap ", MAPPING, DEVICE},
    {"cudaFree cudaFreeAsync cuMemFree_v2 cuMemFreeAsync ", RELEASE, DEVICE},
    {"cudaFreeHost cuMemFreeHost ", RELEASE, HOST},

    {"cudaMemcpy cudaMemcpyAsync ", TRANSFER, .direction = BY_KIND, .to = 1, .from = 2, .width = 3},
    {"cudaMemcpy2D cudaMemcpy2DAsync ", TRANSFER, .direction = BY_KIND, .to = 1, .to_pitch = 2, .from = 3,
     .from_pitch = 4, .width = 5, .height = 6},
    {"cudaMemcpyPeer cudaMemcpyPeerAsync cuMemcpyPeer cuMemcpyPeerAsync ", COPY(PEER_TO_PEER), .from = 3, .width = 5},
    {"cuMemcpy cuMemcpyAsync ", COPY(UNKNOWN), .from = 2, .width = 3},
    {"cuMemcpyHtoD_v2 cuMemcpyHtoDAsync_v2 ", COPY(HOST_TO_DEVICE), .from = 2, .width = 3},
    {"cuMemcpyDtoH_v2 cuMemcpyDtoHAsync_v2 ", COPY(DEVICE_TO_HOST), .from = 2, .width = 3},
    {"cuMemcpyDtoD_v2 cuMemcpyDtoDAsync_v2 ", COPY(DEVICE_TO_DEVICE), .from = 2, .width = 3},

    {"cudaMemset cudaMemsetAsync cuMemsetD8_v2 cuMemsetD8Async ", FILL(1), .width = 3},
    {"cuMemsetD16_v2 cuMemsetD16Async ", FILL(2), .width = 3},
    {"cuMemsetD32_v2 cuMemsetD32Async ", FILL(4), .width = 3},
    {"cudaMemset2D cudaMemset2DAsync cuMemsetD2D8_v2 cuMemsetD2D8Async ", FILL(1), .to_pitch = 2,
     .width = 4, .height = 5},
    {"cuMemsetD2D16_v2 cuMemsetD2D16Async ", FILL(2), .to_pitch = 2, .width = 4, .height = 5},
    {"cuMemsetD2D32_v2 cuMemsetD2D32Async ", FILL(4), .to_pitch = 2, .width = 4, .height = 5},
};

static const struct function *functions[2][MAX_CALLBACK_ID]; /* by domain, less one; empty without --sanitize */
static __thread struct optap_memory_call current;

/* "cudaMemcpy_ptds_v7000" is "cudaMemcpy ", and "cuMemcpyHtoD_v2_ptds" is "cuMemcpyHtoD_v2 ". */
static void stem_of(const char *name, int domain, char *stem, size_t room) {
    bool second = domain == DOMAIN_DRIVER && strstr(name, "_v2");
    snprintf(stem, room, "%.*s%s ", (int)strcspn(name, "_"), name, second ? "_v2" : "");
}

void learn_memory_function(int domain, uint32_t id, const char *name) {
    char stem[128];
    functions[domain - 1][id] = NULL;
    if (!optap_checks_host_memory() || strncmp(name, "cu", 2) != 0) return;
    stem_of(name, domain, stem, sizeof stem);
    for (size_t i = 0; i < COUNT(FUNCTIONS); i++)
        if (strstr(FUNCTIONS[i].names, stem)) functions[domain - 1][id] = &FUNCTIONS[i];
}

static enum optap_direction direction_of(const struct function *function, const uint64_t *words) {
    if (function->direction != BY_KIND) return function->direction;
    uint32_t kind;
    memcpy(&kind, &words[function->height ?: function->width], sizeof kind);
    return optap_direction_of_kind(kind);
}

static void note_transfer(const struct function *function, const uint64_t *words) {
    uint64_t width = optap_add_product(0, word_at(words, function->width), function->element_bytes ?: 1);
    uint64_t height = function->height ? word_at(words, function->height) : 1;
#define END(side) \
    OPTAP_ROWS((void *)word_at(words, function->side), word_at(words, function->side##_pitch), width, height)
    optap_note_copy(&current, direction_of(function, words), END(to), function->from ? END(from) : OPTAP_NO_END);
}

void note_memory_entry(int domain, uint32_t id, const struct api_call *call) {
    const struct function *function = functions[domain - 1][id];
    if (!function || !call->parameters) return;
    current = (struct optap_memory_call){OPTAP_RUNTIME_CUDA, .name = call->function};
    if (function->shape == TRANSFER) note_transfer(function, call->parameters);
    if (function->shape == RELEASE)
        OPTAP_NOTE(&current, OPTAP_ACTION_FREE, function->space, (void *)word_at(call->parameters, 1));
}

/* Zero when unknown. */
static uint64_t bytes_allocated(enum shape shape, const uint64_t *words) {
    if (shape == PITCHED_ALLOCATION) return *(const size_t *)words[1] * words[3];
    if (shape == VOLUME_ALLOCATION) return ((const size_t *)words[0])[1] * words[2] * words[3];
    return shape == ADOPTION ? 0 : words[1];
}

/* What a graph allocates or frees comes and goes with its launches, and so is not checked. */
void note_memory_exit(int domain, uint32_t id, const struct api_call *call, bool captured) {
    const struct function *function = functions[domain - 1][id];
    const uint64_t *words = call->parameters;
    if (!function || !words) return;
    int status = status_of(call);
    optap_note_return(&current, status);
    enum shape shape = function->shape;
    if (status || !words[0] || shape == TRANSFER || (shape == RELEASE && !captured)) return;
    current = (struct optap_memory_call){OPTAP_RUNTIME_CUDA, .name = call->function}; /* CUDA may have started in it */
    const void *address = shape == MAPPING || shape == RELEASE ? (void *)words[0] : *(void *const *)words[0];
    bool checked = shape != ADOPTION && shape != MAPPING && !captured;
    OPTAP_NOTE(&current, checked ? OPTAP_ACTION_ALLOCATE : OPTAP_ACTION_ADOPT, function->space, address,
               shape == RELEASE ? 1 : bytes_allocated(shape, words));
}
