/* Finds NVIDIA's libraries at run time, preferring those the program has loaded itself. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "probe.h"

struct nvidia nvidia;
_Atomic bool subscribed;

static const char *const SONAMES[] = {"libcupti.so.13", "libcupti.so.12", "libcupti.so.11.8", "libcupti.so"};

/* From the folder of libcudart: a toolkit's two layouts, and the wheels of CUDA 11 and 12. */
static const char *const BESIDE_THE_RUNTIME[] = {"", "../extras/CUPTI/lib64/", "../../../extras/CUPTI/lib64/",
                                                 "../../cuda_cupti/lib/"};

#define RESOLVE(name, parameters) complete &= (*(void **)&nvidia.name = dlsym(library, #name)) != NULL;

struct search {
    callback_function *callback;
    bool must_share;
    int result; /* of the last CUPTI that could be loaded; zero if there was none */
    char holder[128];
};

const char *describe_result(int result) {
    const char *text = NULL;
    return nvidia.cuptiGetResultString(result, &text) == RESULT_SUCCESS && text ? text : "an unknown error";
}

static int subscribe(struct search *search, void *library) {
    nvidia.shared = false;
    if (!(search->must_share && nvidia.can_share)) {
        int result = nvidia.cuptiSubscribe(&nvidia.subscriber, search->callback, NULL);
        if (result != RESULT_MULTIPLE_SUBSCRIBERS) return result;
    }
    /* This one joins a holder that shares, and otherwise names it. */
    int (*subscribe_by_name)(void **, callback_function *, void *, struct subscriber_parameters *);
    if (!(*(void **)&subscribe_by_name = dlsym(library, "cuptiSubscribe_v2"))) return RESULT_MULTIPLE_SUBSCRIBERS;
    struct subscriber_parameters parameters = {
        nvidia.can_share ? sizeof parameters : offsetof(struct subscriber_parameters, shares),
        "optap", search->holder, sizeof search->holder, nvidia.can_share};
    int result = subscribe_by_name(&nvidia.subscriber, search->callback, NULL, &parameters);
    nvidia.shared = result == RESULT_SUCCESS && nvidia.can_share;
    return result;
}

/* Returns whether the search is over. */
static bool try_library(struct search *search, const char *path, int flags) {
    void *library = dlopen(path, RTLD_LAZY | flags);
    if (!library) return false;
    struct nvidia previous = nvidia;
    bool complete = true;
    CUPTI_FUNCTIONS(RESOLVE)
    if (!complete) {
        nvidia = previous;
        return false;
    }
    SHARING_FUNCTIONS(RESOLVE)
    nvidia.can_share = complete;
    if (nvidia.cuptiGetVersion(&nvidia.version) != RESULT_SUCCESS) nvidia.version = 0;
    search->result = subscribe(search, library);
    /* After any other error, such as a CUPTI newer than the driver, an older one may still work. */
    return search->result == RESULT_SUCCESS || search->result == RESULT_MULTIPLE_SUBSCRIBERS;
}

static bool try_folder(struct search *search, const char *folder, int length, const char *below) {
    for (size_t i = 0; i < COUNT(SONAMES); i++) {
        char path[PATH_MAX];
        int written = snprintf(path, sizeof path, "%.*s%s%s%s", length, folder, length ? "/" : "", below, SONAMES[i]);
        if (written < (int)sizeof path && try_library(search, path, 0)) return true;
    }
    return false;
}

static bool try_beside(struct search *search, const char *file, const char *below) {
    const char *slash = strrchr(file, '/');
    return slash && try_folder(search, file, (int)(slash - file), below);
}

struct loaded {
    const char *name; /* how it begins: a wheel may have added a hash */
    char path[PATH_MAX];
};

static int find_loaded(struct dl_phdr_info *object, size_t size, void *state) {
    (void)size;
    struct loaded *wanted = state;
    const char *slash = strrchr(object->dlpi_name, '/');
    if (!slash || strncmp(slash + 1, wanted->name, strlen(wanted->name)) != 0) return 0;
    snprintf(wanted->path, sizeof wanted->path, "%s", object->dlpi_name);
    return 1;
}

/* The program's conda environment need not be optap's, nor be activated. */
static bool try_prefixes(struct search *search) {
    char program[PATH_MAX] = "";
    if (readlink("/proc/self/exe", program, sizeof program - 1) > 0 && try_beside(search, program, "../lib/")) return true;
    const char *prefix = getenv("CONDA_PREFIX");
    return prefix && *prefix && try_folder(search, prefix, (int)strlen(prefix), "lib/");
}

static bool search_everywhere(struct search *search) {
    const char *chosen = getenv("OPTAP_CUPTI");
    if (chosen && *chosen) return try_library(search, chosen, 0);
    struct loaded cupti = {.name = "libcupti"}, runtime = {.name = "libcudart"};
    if (dl_iterate_phdr(find_loaded, &cupti) && try_library(search, cupti.path, RTLD_NOLOAD)) return true;
    if (dl_iterate_phdr(find_loaded, &runtime))
        for (size_t i = 0; i < COUNT(BESIDE_THE_RUNTIME); i++)
            if (try_beside(search, runtime.path, BESIDE_THE_RUNTIME[i])) return true;
    if (try_folder(search, "", 0, "") || try_prefixes(search)) return true;
    for (const char *folders = getenv("OPTAP_CUPTI_FOLDERS"); folders && *folders; folders += *folders == ':') {
        int length = (int)strcspn(folders, ":");
        if (try_folder(search, folders, length, "")) return true;
        folders += length;
    }
    return false;
}

/* For the program's release of CUDA or, if its runtime is static, the driver's. */
static const char *suitable_wheel(void) {
    struct loaded runtime = {.name = "libcudart"};
    int version = 0;
    nvidia.cuDriverGetVersion(&version);
    const char *ending = dl_iterate_phdr(find_loaded, &runtime) ? strstr(strrchr(runtime.path, '/'), ".so.") : NULL;
    int major = ending ? atoi(ending + 4) : version / 1000;
    return major == 11 ? "nvidia-cuda-cupti-cu11" : major == 12 ? "nvidia-cuda-cupti-cu12" : "nvidia-cuda-cupti";
}

static bool find_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    bool complete = library != NULL;
    if (library) {
        DRIVER_FUNCTIONS(RESOLVE)
    }
    return complete;
}

bool subscribe_to_cupti(callback_function *callback, bool must_share) {
    struct search search = {.callback = callback, .must_share = must_share};
    if (!find_driver()) {
        optap_warn_unrecorded("CUDA is not recorded: libcuda.so.1 is missing or older than CUDA 11.8");
    } else if (search_everywhere(&search) && search.result == RESULT_SUCCESS) {
        return true;
    } else if (search.result == RESULT_MULTIPLE_SUBSCRIBERS) {
        optap_warn_unrecorded("CUDA is not recorded: another profiler or debugger holds CUPTI (%.127s), and "
                              "does not share it",
                              *search.holder ? search.holder : "torch.profiler, Nsight or cuda-gdb");
    } else if (search.result) {
        optap_warn_unrecorded("CUDA is not recorded: CUPTI answered %s; pip install %s beside optap, or set "
                              "OPTAP_CUPTI to a libcupti that suits this driver",
                              describe_result(search.result), suitable_wheel());
    } else {
        optap_warn_unrecorded("CUDA is not recorded: libcupti was not found; pip install %s beside optap, or set "
                              "OPTAP_CUPTI to its path",
                              suitable_wheel());
    }
    return false;
}

/* CUPTI now finalizes itself, and any further call would start it again. */
void note_fatal_error(const struct state_event *error) {
    subscribed = false;
    optap_warn_unrecorded("CUDA is not recorded from where CUPTI stopped with the fatal error %s%s%.400s",
                          describe_result(error->result), error->message ? ": " : "", error->message ?: "");
}
