/* Offers this library to rocprofiler-sdk as a tool, at the moment HIP looks for tools.
 *
 * ROCP_TOOL_LIBRARIES would be simpler, but HIP aborts the program if that names a tool and there is no SDK, as
 * in many PyTorch wheels. Only the process itself knows which ROCm it got. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "sdk.h"

#define REGISTER_TABLE "rocprofiler_register_library_api_table"

static bool offered, stood_down;
static char reason[512];

bool hip_tool_is_offered(void) { return __atomic_load_n(&offered, __ATOMIC_RELAXED) && !hip_tracer_is_on(); }

void hip_sdk_stands_down(const char *format, ...) {
    if (format && !__atomic_load_n(&stood_down, __ATOMIC_ACQUIRE)) {
        va_list values;
        va_start(values, format);
        vsnprintf(reason, sizeof reason, format, values);
        va_end(values);
    }
    __atomic_store_n(&stood_down, true, __ATOMIC_RELEASE);
}

static void *loaded_sdk(void) { return optap_find_original("rocprofiler_create_context"); }

bool hip_device_times_are_wanted(void) {
    static int answer = -1;
    if (__atomic_load_n(&answer, __ATOMIC_RELAXED) < 0) {
        const char *choice = getenv("OPTAP_ROCPROFILER");
        __atomic_store_n(&answer, !(choice && strcmp(choice, "0") == 0), __ATOMIC_RELAXED);
    }
    return __atomic_load_n(&answer, __ATOMIC_RELAXED);
}

static bool sdk_is_wanted(void) {
    return getenv("OPTAP_RINGS") && hip_device_times_are_wanted() && !hip_tracer_is_on();
}

/* Only the SDK beside librocprofiler-register will do: one from another ROCm would bring a second runtime. */
static bool find_sdk(char path[static PATH_MAX]) {
    Dl_info found;
    void *registrar = optap_find_original(REGISTER_TABLE);
    const char *slash = registrar && dladdr(registrar, &found) ? strrchr(found.dli_fname, '/') : NULL;
    if (!slash) return false;
    static const char *const endings[] = {"", ".1", ".0"}; /* the first comes only with the development package */
    for (size_t i = 0; i < sizeof endings / sizeof *endings; i++) {
        snprintf(path, PATH_MAX, "%.*s/librocprofiler-sdk.so%s", (int)(slash - found.dli_fname), found.dli_fname,
                 endings[i]);
        if (access(path, R_OK) == 0) return true;
    }
    return false;
}

/* HIP and the SDK look for each other, and for tools, among the global symbols. */
static bool make_global(const char *path) {
    if (dlopen(path, RTLD_LAZY | RTLD_GLOBAL)) return true;
    hip_sdk_stands_down("rocprofiler-sdk did not load: %s", dlerror());
    return false;
}

static bool make_global_at(void *address) {
    Dl_info found;
    return dladdr(address, &found) && make_global(found.dli_fname);
}

static void offer_tool(void) {
    /* OpenCL on ROCm comes here too, and has a tap of its own. */
    if (!sdk_is_wanted() || !optap_find_original("hipMalloc")) return;
    if (__atomic_exchange_n(&offered, true, __ATOMIC_RELAXED)) return;
    char path[PATH_MAX];
    void *loaded = loaded_sdk();
    if (loaded ? make_global_at(loaded) : find_sdk(path) && make_global(path)) make_global_at((void *)offer_tool);
}

#define OFFER (OPTAP_UNREPORTED | OPTAP_EVEN_NESTED | OPTAP_TRANSPARENT)

OPTAP_HOOK_FAMILY(register_table, REGISTER_TABLE, OFFER,
                  (const char *name, void *import, uint32_t version, void **tables, uint64_t count, void *id),
                  (name, import, version, tables, count, id)) {
    offer_tool();
}

/* Another tool, such as torch.profiler's, may start the SDK before HIP does. It may take no tools after that. */
OPTAP_HOOK_FAMILY(force_configure, "rocprofiler_force_configure", OFFER, (void *configure), (configure)) {
    offer_tool();
}

void hip_explain_enqueue_times(void) {
    static uint32_t explained_in;
    uint32_t generation = optap_generation();
    if (__atomic_load_n(&explained_in, __ATOMIC_RELAXED) == generation) return;
    __atomic_store_n(&explained_in, generation, __ATOMIC_RELAXED);
    char path[PATH_MAX];
    if (__atomic_load_n(&stood_down, __ATOMIC_ACQUIRE)) {
        if (*reason) optap_warn("HIP kernels have enqueue times only, since %s", reason);
    } else if (sdk_is_wanted() && (loaded_sdk() || find_sdk(path))) {
        optap_warn("HIP kernels have enqueue times only, since optap joins rocprofiler-sdk only as HIP starts; "
                   "for device times, start the program with `optap run`");
    }
}
