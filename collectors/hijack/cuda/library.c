/* Finds NVIDIA's libraries at run time, preferring those the program has loaded itself. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "probe.h"

struct nvidia nvidia;

static const char *const SONAMES[] = {"libcupti.so.13", "libcupti.so.12", "libcupti.so"};

/* From the folder of libcudart: a toolkit's two layouts, and CUDA 12's wheels. */
static const char *const BESIDE_THE_RUNTIME[] = {"", "../extras/CUPTI/lib64/", "../../../extras/CUPTI/lib64/",
                                                 "../../cuda_cupti/lib/"};

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define RESOLVE(name, parameters) complete &= (*(void **)&nvidia.name = dlsym(library, #name)) != NULL;

struct search {
    callback_function *callback;
    void *subscriber;
    int result; /* of the last CUPTI that could be loaded; zero if there was none */
    char holder[128];
};

const char *describe_result(int result) {
    const char *text = NULL;
    return nvidia.cuptiGetResultString(result, &text) == RESULT_SUCCESS && text ? text : "an unknown error";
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
    int (*subscribe_by_name)(void **, callback_function *, void *, struct subscriber_parameters *);
    *(void **)&subscribe_by_name = dlsym(library, "cuptiSubscribe_v2");
    struct subscriber_parameters names = {sizeof names, "optap", search->holder, sizeof search->holder};
    search->result = subscribe_by_name ? subscribe_by_name(&search->subscriber, search->callback, NULL, &names)
                                       : nvidia.cuptiSubscribe(&search->subscriber, search->callback, NULL);
    /* After any other error, such as a CUPTI newer than the driver, an older one may still work. */
    return search->result == RESULT_SUCCESS || search->result == RESULT_MULTIPLE_SUBSCRIBERS;
}

static bool try_folder(struct search *search, const char *folder, int length, const char *below, int flags) {
    for (size_t i = 0; i < COUNT(SONAMES); i++) {
        char path[PATH_MAX];
        int written = snprintf(path, sizeof path, "%.*s%s%s%s", length, folder, length ? "/" : "", below, SONAMES[i]);
        if (written < (int)sizeof path && try_library(search, path, flags)) return true;
    }
    return false;
}

static int find_runtime(struct dl_phdr_info *object, size_t size, void *path) {
    (void)size;
    if (!strstr(object->dlpi_name, "/libcudart.so")) return 0;
    snprintf(path, PATH_MAX, "%s", object->dlpi_name);
    return 1;
}

static bool search_everywhere(struct search *search) {
    const char *chosen = getenv("OPTAP_CUPTI");
    if (chosen && *chosen) return try_library(search, chosen, 0);
    if (try_folder(search, "", 0, "", RTLD_NOLOAD)) return true;
    char runtime[PATH_MAX];
    if (dl_iterate_phdr(find_runtime, runtime))
        for (size_t i = 0; i < COUNT(BESIDE_THE_RUNTIME); i++)
            if (try_folder(search, runtime, (int)(strrchr(runtime, '/') - runtime), BESIDE_THE_RUNTIME[i], 0))
                return true;
    if (try_folder(search, "", 0, "", 0)) return true;
    for (const char *folders = getenv("OPTAP_CUPTI_FOLDERS"); folders && *folders; folders += *folders == ':') {
        int length = (int)strcspn(folders, ":");
        if (try_folder(search, folders, length, "", 0)) return true;
        folders += length;
    }
    return false;
}

static bool find_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    bool complete = library != NULL;
    if (library) {
        DRIVER_FUNCTIONS(RESOLVE)
    }
    return complete;
}

void *subscribe_to_cupti(callback_function *callback) {
    struct search search = {.callback = callback};
    if (!find_driver()) {
        optap_warn_unrecorded("CUDA is not recorded: libcuda.so.1 is missing or older than CUDA 12");
    } else if (search_everywhere(&search) && search.result == RESULT_SUCCESS) {
        return search.subscriber;
    } else if (search.result == RESULT_MULTIPLE_SUBSCRIBERS) {
        optap_warn_unrecorded("CUDA is not recorded: another profiler or debugger holds CUPTI (%.127s), and it "
                              "admits only one",
                              *search.holder ? search.holder : "torch.profiler, Nsight or cuda-gdb");
    } else if (search.result) {
        optap_warn_unrecorded("CUDA is not recorded: CUPTI answered %s; set OPTAP_CUPTI to a libcupti that suits "
                              "this driver",
                              describe_result(search.result));
    } else {
        optap_warn_unrecorded("CUDA is not recorded: libcupti was not found; pip install nvidia-cuda-cupti beside "
                              "optap, or set OPTAP_CUPTI to its path");
    }
    return NULL;
}
