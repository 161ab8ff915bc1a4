/* Kernel names, by host stub, by module function and by the SDK's kernel id. */
#define _GNU_SOURCE
#include <string.h>

#include "../demangle.h"
#include "../spans.h"
#include "hip.h"

/* A kernel's records can arrive after its code is unloaded, so this many names outlive their code. */
#define LINGERING_NAMES 4096

struct named {
    struct span key;
    char name[];
};

static void *stubs, *functions, *sdk_kernels;
static optap_demangler *demangler;

/* Now, while the loader's lock is ours anyway. */
__attribute__((constructor)) static void find_demangler(void) { demangler = optap_find_demangler(); }

optap_text hip_name_of_symbol(const char *symbol) {
    return optap_intern_demangled(demangler, symbol && *symbol ? symbol : OPTAP_UNNAMED_KERNEL);
}

static void remember(void **table, const void *key, const char *name) {
    if (!name) return;
    size_t length = strlen(name);
    if (length > 3 && strcmp(name + length - 3, ".kd") == 0) length -= 3; /* the symbol of a kernel's descriptor */
    HOLD(tables_lock);
    struct named *entry = add_span(table, key, 0, sizeof *entry + length + 1);
    if (entry) memcpy(entry->name, name, length);
}

static optap_text recall(void **table, const void *key) {
    HOLD(tables_lock);
    const struct named *entry = span_at(table, key);
    return entry ? hip_name_of_symbol(entry->name) : 0;
}

optap_text hip_name_of_stub(const void *stub, void *stream) {
    optap_text text = recall(&stubs, stub);
    if (text) return text;
    const char *(*ask)(const void *, void *) =
        OPTAP_ORIGINAL(const char *, hipKernelNameRefByPtr, (const void *, void *));
    return hip_name_of_symbol(ask ? ask(stub, stream) : NULL);
}

/* HIP is asked first, since it reuses the handles of unloaded modules and has other ways to make them. */
optap_text hip_name_of_function(void *function) {
    const char *(*ask)(void *) = OPTAP_ORIGINAL(const char *, hipKernelNameRef, (void *));
    const char *name = ask ? ask(function) : NULL;
    optap_text text = name ? 0 : recall(&functions, function);
    return text ? text : hip_name_of_symbol(name);
}

optap_text hip_name_of_sdk_kernel(uint64_t kernel) {
    optap_text text = recall(&sdk_kernels, (void *)kernel);
    return text ? text : hip_name_of_symbol(NULL);
}

void hip_sdk_kernel_loaded(uint64_t kernel, const char *name) { remember(&sdk_kernels, (void *)kernel, name); }

void hip_sdk_kernel_unloaded(uint64_t kernel) {
    static uint64_t lingering[LINGERING_NAMES], unloads;
    HOLD(tables_lock);
    uint64_t *oldest = &lingering[unloads++ % LINGERING_NAMES];
    if (*oldest) remove_span(&sdk_kernels, span_at(&sdk_kernels, (void *)*oldest));
    *oldest = kernel;
}

/* Static constructors call this for every kernel of a library, used or not. */
OPTAP_HOOK_FAMILY(register_function, "__hipRegisterFunction", OPTAP_UNREPORTED | OPTAP_EVEN_NESTED,
                  (void **modules, const void *stub, char *symbol, const char *name, unsigned thread_limit,
                   void *thread_id, void *block_id, void *block, void *grid, int *warp_size),
                  (modules, stub, symbol, name, thread_limit, thread_id, block_id, block, grid, warp_size)) {
    remember(&stubs, stub, name);
}

OPTAP_HOOK(hipModuleGetFunction, (void **function, void *module, const char *name), (function, module, name)) {
    if (OPTAP_FORWARD(function, module, name) == 0) remember(&functions, *function, name);
}
