/* Hooks on registering binaries and their kernels, which is where a launch's name and engine come from. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "image.h"
#include "probe.h"

#define MAX_NAME_BYTES 2048

struct device_binary {
    uint32_t magic, version;
    const void *data;
    uint64_t bytes;
};

/* Under its stub or its function handle. */
struct function {
    struct span handle;
    struct binary *binary; /* NULL if no hook saw it loaded */
    struct function *next, **link;
    enum optap_engine engine;
    char name[];
};

struct binary {
    struct span handle;
    struct image *image;
    uint32_t magic;
    struct function *functions;
};

static void *binaries, *functions;

/* ---- The tables, which all of these need locked ---- */

static void forget_function(struct function *function) {
    if (function->binary && (*function->link = function->next)) function->next->link = function->link;
    remove_span(&functions, function);
}

static void forget_binary(const void *handle) {
    struct binary *binary = span_at(&binaries, handle);
    if (!binary) return;
    while (binary->functions) forget_function(binary->functions);
    free_image(binary->image);
    remove_span(&binaries, binary);
}

static enum optap_engine engine_in(const struct binary *binary, const char *symbol) {
    enum optap_engine engine = engine_of_magic(binary ? binary->magic : 0);
    return engine != OPTAP_ENGINE_AI_VECTOR && is_mixed_kernel(symbol) ? OPTAP_ENGINE_MIXED : engine;
}

static void keep_function(const void *handle, struct binary *binary, const char *name, enum optap_engine engine) {
    struct function *function = span_at(&functions, handle);
    if (function) forget_function(function);
    size_t length = strnlen(name, MAX_NAME_BYTES);
    if (!(function = add_span(&functions, handle, 0, sizeof *function + length + 1))) return;
    memcpy(function->name, name, length);
    function->engine = engine;
    if (!(function->binary = binary)) return;
    if ((function->next = binary->functions)) function->next->link = &function->next;
    *(function->link = &binary->functions) = function;
}

static const char *symbol_of_key(const struct binary *binary, uint64_t tiling_key) {
    return binary && binary->image ? kernel_of_key(binary->image, tiling_key) : NULL;
}

/* ---- Lookups ---- */

static bool recall(const void *handle, struct kernel *kernel) {
    HOLD(tables_lock);
    const struct function *function = span_at(&functions, handle);
    if (function) *kernel = (struct kernel){optap_intern_string(function->name), function->engine};
    return function != NULL;
}

struct kernel kernel_by_stub(const void *stub) {
    struct kernel kernel = {0};
    if (!recall(stub, &kernel)) kernel.name = optap_intern_string(OPTAP_UNNAMED_KERNEL);
    return kernel;
}

struct kernel kernel_by_key(const void *handle, uint64_t tiling_key) {
    HOLD(tables_lock);
    const struct binary *binary = span_at(&binaries, handle);
    const char *symbol = symbol_of_key(binary, tiling_key);
    char made_up[32];
    if (!symbol) {
        snprintf(made_up, sizeof made_up, "kernel_%" PRIu64, tiling_key);
        symbol = made_up;
    }
    return (struct kernel){optap_intern_string(symbol), engine_in(binary, symbol)};
}

static enum optap_engine ask_engine(void *function) {
    int64_t type = -1;
    switch (read_kernel_type(function, &type) == 0 ? type : -1) {
    case KERNEL_TYPE_AI_CORE:
    case KERNEL_TYPE_CUBE: return OPTAP_ENGINE_AI_CORE;
    case KERNEL_TYPE_VECTOR: return OPTAP_ENGINE_AI_VECTOR;
    case KERNEL_TYPE_MIXED: return OPTAP_ENGINE_MIXED;
    case KERNEL_TYPE_AI_CPU: return OPTAP_ENGINE_AI_CPU;
    default: return OPTAP_ENGINE_UNKNOWN;
    }
}

/* The runtime's answer is not kept, since no hook would see that handle go. */
struct kernel kernel_by_function(void *function) {
    struct kernel kernel;
    if (recall(function, &kernel)) return kernel;
    char name[MAX_NAME_BYTES];
    name[0] = name[sizeof name - 1] = 0;
    if (!function || read_function_name(function, sizeof name - 1, name) != 0 || !*name)
        return kernel_by_stub(function);
    return (struct kernel){optap_intern_string(name), ask_engine(function)};
}

/* ---- Hooks ---- */

static void loaded(const void *handle, struct image *image, uint32_t magic) {
    HOLD(tables_lock);
    forget_binary(handle);
    struct binary *binary = add_span(&binaries, handle, 0, sizeof *binary);
    if (binary) binary->image = image, binary->magic = magic;
    else free_image(image);
}

/* Also when nested: what one runtime call registers, the program may launch later. */
OPTAP_HOOK_FAMILY(register_binary, "rtDevBinaryRegister rtRegisterAllKernel rtBinaryLoad" ACL(aclrtBinaryLoad),
                  OPTAP_EVEN_NESTED, (const struct device_binary *given, void **handle), (given, handle)) {
    if (OPTAP_FORWARD(given, handle) != 0 || !given || !handle) return;
    /* AscendCL's binary is opaque, so its kernels are named when they are looked up. */
    if (call->name[0] == 'a') loaded(*handle, NULL, 0);
    else loaded(*handle, read_image(given->data, given->bytes), given->magic);
}

OPTAP_HOOK_FAMILY(load_data, "rtsBinaryLoadFromData" ACL(aclrtBinaryLoadFromData), 0,
                  (const void *data, uint64_t bytes, const void *options, void **handle),
                  (data, bytes, options, handle)) {
    if (OPTAP_FORWARD(data, bytes, options, handle) == 0 && handle)
        loaded(*handle, read_image(data, bytes), magic_of_options(options));
}

OPTAP_HOOK_FAMILY(load_file, "rtsBinaryLoadFromFile" ACL(aclrtBinaryLoadFromFile), 0,
                  (const char *path, const void *options, void **handle), (path, options, handle)) {
    if (OPTAP_FORWARD(path, options, handle) != 0 || !path || !handle) return;
    struct image *image;
    read_image_file(path, &image);
    loaded(*handle, image, magic_of_options(options));
}

/* Forgotten first: afterwards another thread may already have been given the same handle. */
OPTAP_HOOK_FAMILY(unload, "rtDevBinaryUnRegister rtBinaryUnLoad rtsBinaryUnload" ACL(aclrtBinaryUnLoad),
                  OPTAP_EVEN_NESTED, (void *handle), (handle)) {
    HOLD(tables_lock);
    forget_binary(handle);
}

/* `engine` is what the runtime says, which knows more than the binary's magic. */
static void named(const void *function, const void *binary_handle, const char *name, enum optap_engine engine) {
    HOLD(tables_lock);
    struct binary *binary = span_at(&binaries, binary_handle);
    const char *symbol = binary && binary->image ? kernel_of_name(binary->image, name) : NULL;
    keep_function(function, binary, name, engine ? engine : engine_in(binary, symbol ? symbol : name));
}

OPTAP_HOOK_FAMILY(register_stub, "rtFunctionRegister", OPTAP_EVEN_NESTED,
                  (void *binary, const void *stub, const char *name, word info, word mode),
                  (binary, stub, name, info, mode)) {
    if (OPTAP_FORWARD(binary, stub, name, info, mode) == 0 && name) named(stub, binary, name, OPTAP_ENGINE_UNKNOWN);
}

OPTAP_HOOK_FAMILY(get_by_name, "rtsFuncGetByName rtBinaryGetFunctionByName" ACL(aclrtBinaryGetFunction), 0,
                  (void *binary, const char *name, void **function), (binary, name, function)) {
    if (OPTAP_FORWARD(binary, name, function) == 0 && name && function)
        named(*function, binary, name, ask_engine(*function));
}

OPTAP_HOOK_FAMILY(get_by_key, "rtsFuncGetByEntry rtBinaryGetFunction" ACL(aclrtBinaryGetFunctionByEntry), 0,
                  (void *handle, uint64_t tiling_key, void **function), (handle, tiling_key, function)) {
    if (OPTAP_FORWARD(handle, tiling_key, function) != 0 || !function) return;
    char name[MAX_NAME_BYTES] = "";
    {
        HOLD(tables_lock);
        const char *symbol = symbol_of_key(span_at(&binaries, handle), tiling_key);
        if (symbol) snprintf(name, sizeof name, "%s", symbol);
    }
    if (!*name && (read_function_name(*function, sizeof name - 1, name) != 0 || !*name))
        snprintf(name, sizeof name, "kernel_%" PRIu64, tiling_key);
    named(*function, handle, name, ask_engine(*function));
}
