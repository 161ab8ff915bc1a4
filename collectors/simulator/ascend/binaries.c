/* Binaries, and the kernels in them. An image that is not ELF is a placeholder, which holds any kernel asked for. */
#include "binaries.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "image.h"
#include "include/acl/acl.h"

struct stub {
    struct span address;
    struct function *function;
    struct stub *next; /* in its binary */
};

struct binary {
    struct image *image;
    uint32_t magic;
    struct function *functions;
    struct stub *stubs;
    struct binary *next;
};

static struct binary *binaries;
static void *stubs;

/* Needs no context: compilers register their kernels from static constructors. */
static rtError_t add_binary(struct image *image, uint32_t magic, rtBinHandle *handle) {
    LOCKED;
    bool valid = handle && engine_of_magic(magic) != OPTAP_ENGINE_UNKNOWN;
    struct binary *binary = valid ? create_handle(BINARY, sizeof *binary) : NULL;
    if (!binary) {
        free_image(image);
        return valid ? ACL_ERROR_RT_MEMORY_ALLOCATION : ACL_ERROR_RT_PARAM_INVALID;
    }
    *binary = (struct binary){.image = image, .magic = magic, .next = binaries};
    *handle = binaries = binary;
    return RT_ERROR_NONE;
}

rtError_t rtDevBinaryRegister(const rtDevBinary_t *given, rtBinHandle *handle) {
    if (!given || !given->data || !given->length) return ACL_ERROR_RT_PARAM_INVALID;
    return add_binary(read_image(given->data, given->length), given->magic, handle);
}

rtError_t rtRegisterAllKernel(const rtDevBinary_t *given, rtBinHandle *handle)
    __attribute__((alias("rtDevBinaryRegister")));

static uint32_t magic_or_default(const void *options) {
    uint32_t magic = magic_of_options(options);
    return magic ? magic : RT_DEV_BINARY_MAGIC_ELF;
}

rtError_t rtsBinaryLoadFromData(const void *data, uint64_t bytes, const void *options, rtBinHandle *handle) {
    if (!data || !bytes) return ACL_ERROR_RT_PARAM_INVALID;
    return add_binary(read_image(data, bytes), magic_or_default(options), handle);
}

rtError_t rtsBinaryLoadFromFile(const char *path, const void *options, rtBinHandle *handle) {
    if (!path) return ACL_ERROR_RT_PARAM_INVALID;
    struct image *image;
    if (!read_image_file(path, &image)) return ACL_ERROR_RT_FILE_OPEN;
    return add_binary(image, magic_or_default(options), handle);
}

rtError_t rtBinaryUnLoad(rtBinHandle handle) {
    LOCKED;
    struct binary *binary = find_handle(BINARY, handle), **link = &binaries;
    if (!binary) return ACL_ERROR_RT_INVALID_HANDLE;
    while (*link != binary) link = &(*link)->next;
    *link = binary->next;
    for (struct stub *stub = binary->stubs, *next; stub; stub = next) {
        next = stub->next;
        remove_span(&stubs, stub);
    }
    for (struct function *function = binary->functions, *next; function; function = next) {
        next = function->next;
        if (function->arguments) destroy_handle(function->arguments);
        destroy_handle(function);
    }
    free_image(binary->image);
    destroy_handle(binary);
    return RT_ERROR_NONE;
}

rtError_t rtDevBinaryUnRegister(rtBinHandle handle) __attribute__((alias("rtBinaryUnLoad")));

/* ---- Kernels ---- */

static struct function *function_named(struct binary *binary, const char *name) {
    struct function *function = binary->functions;
    while (function && strcmp(function->name, name) != 0) function = function->next;
    if (function || !(function = create_handle(FUNCTION, sizeof *function + strlen(name) + 1))) return function;
    function->next = binary->functions;
    function->magic = binary->magic;
    const char *symbol = binary->image ? kernel_of_name(binary->image, name) : NULL;
    function->mixed = is_mixed_kernel(symbol ? symbol : name);
    strcpy(function->name, name);
    return binary->functions = function;
}

struct function *function_of_stub(const void *address) {
    const struct stub *stub = span_at(&stubs, address);
    return stub ? stub->function : NULL;
}

struct function *function_of_key(rtBinHandle handle, uint64_t tiling_key) {
    struct binary *binary = find_handle(BINARY, handle);
    if (!binary) return NULL;
    char made_up[32];
    snprintf(made_up, sizeof made_up, "kernel_%" PRIu64, tiling_key);
    const char *name = binary->image ? kernel_of_key(binary->image, tiling_key) : made_up;
    return name ? function_named(binary, name) : NULL;
}

rtError_t rtFunctionRegister(rtBinHandle handle, const void *address, const char *name, const void *info,
                             uint32_t mode) {
    (void)info, (void)mode;
    if (!address || !name) return ACL_ERROR_RT_PARAM_INVALID;
    LOCKED;
    struct binary *binary = find_handle(BINARY, handle);
    if (!binary) return ACL_ERROR_RT_INVALID_HANDLE;
    if (function_of_stub(address)) return RT_ERROR_NONE;
    struct function *function = function_named(binary, name);
    struct stub *stub = function ? add_span(&stubs, address, 0, sizeof *stub) : NULL;
    if (!stub) return ACL_ERROR_RT_MEMORY_ALLOCATION;
    stub->function = function;
    stub->next = binary->stubs;
    binary->stubs = stub;
    return RT_ERROR_NONE;
}

rtError_t rtGetFunctionByName(const char *name, void **address) {
    LOCKED;
    for (const struct binary *binary = binaries; binary && name && address; binary = binary->next)
        for (const struct stub *stub = binary->stubs; stub; stub = stub->next)
            if (strcmp(stub->function->name, name) == 0) {
                *address = (void *)stub->address.start;
                return RT_ERROR_NONE;
            }
    return ACL_ERROR_RT_PARAM_INVALID;
}

rtError_t rtsFuncGetByName(rtBinHandle handle, const char *name, rtFuncHandle *function) {
    LOCKED;
    struct binary *binary = find_handle(BINARY, handle);
    if (!binary) return ACL_ERROR_RT_INVALID_HANDLE;
    if (!name || !function || (binary->image && !kernel_of_name(binary->image, name)))
        return ACL_ERROR_RT_PARAM_INVALID;
    return (*function = function_named(binary, name)) ? RT_ERROR_NONE : ACL_ERROR_RT_MEMORY_ALLOCATION;
}

rtError_t rtsFuncGetByEntry(rtBinHandle handle, uint64_t tiling_key, rtFuncHandle *function) {
    LOCKED;
    if (!find_handle(BINARY, handle)) return ACL_ERROR_RT_INVALID_HANDLE;
    return function && (*function = function_of_key(handle, tiling_key)) ? RT_ERROR_NONE : ACL_ERROR_RT_PARAM_INVALID;
}

rtError_t rtsFuncGetName(rtFuncHandle handle, uint32_t room, char *name) {
    LOCKED;
    const struct function *function = find_handle(FUNCTION, handle);
    if (!function) return ACL_ERROR_RT_INVALID_HANDLE;
    if (!name || room <= strlen(function->name)) return ACL_ERROR_RT_PARAM_INVALID;
    strcpy(name, function->name);
    return RT_ERROR_NONE;
}

rtError_t rtFunctionGetAttribute(rtFuncHandle handle, int attribute, int64_t *value) {
    LOCKED;
    const struct function *function = find_handle(FUNCTION, handle);
    if (!function) return ACL_ERROR_RT_INVALID_HANDLE;
    if (!value) return ACL_ERROR_RT_PARAM_INVALID;
    if (attribute != ACL_FUNC_ATTR_KERNEL_TYPE) return ACL_ERROR_RT_FEATURE_NOT_SUPPORT;
    switch (function->magic) {
    case RT_DEV_BINARY_MAGIC_ELF_AICUBE: *value = KERNEL_TYPE_CUBE; break;
    case RT_DEV_BINARY_MAGIC_ELF_AIVEC: *value = KERNEL_TYPE_VECTOR; break;
    case RT_DEV_BINARY_MAGIC_ELF_AICPU: *value = KERNEL_TYPE_AI_CPU; break;
    default: *value = function->mixed ? KERNEL_TYPE_MIXED : KERNEL_TYPE_AI_CORE;
    }
    return RT_ERROR_NONE;
}

/* ---- Argument lists ----
 * The interface has no call that frees one, so each kernel keeps one and starts it afresh. */

rtError_t rtsKernelArgsInit(rtFuncHandle handle, rtArgsHandle *list) {
    LOCKED;
    struct function *function = find_handle(FUNCTION, handle);
    if (!function) return ACL_ERROR_RT_INVALID_HANDLE;
    if (!list) return ACL_ERROR_RT_PARAM_INVALID;
    if (!function->arguments && !(function->arguments = create_handle(ARGUMENTS, sizeof *function->arguments)))
        return ACL_ERROR_RT_MEMORY_ALLOCATION;
    function->arguments->bytes = 0;
    *list = function->arguments;
    return RT_ERROR_NONE;
}

rtError_t rtsKernelArgsAppend(rtArgsHandle handle, void *value, size_t bytes, void **parameter) {
    LOCKED;
    struct arguments *list = find_handle(ARGUMENTS, handle);
    if (!list) return ACL_ERROR_RT_INVALID_HANDLE;
    size_t at = (list->bytes + 7) / 8 * 8;
    if (!value || !parameter || bytes > sizeof list->values - at) return ACL_ERROR_RT_PARAM_INVALID;
    *parameter = memcpy(list->values + at, value, bytes);
    list->bytes = at + bytes;
    return RT_ERROR_NONE;
}

rtError_t rtsKernelArgsFinalize(rtArgsHandle handle) {
    LOCKED;
    return find_handle(ARGUMENTS, handle) ? RT_ERROR_NONE : ACL_ERROR_RT_INVALID_HANDLE;
}
