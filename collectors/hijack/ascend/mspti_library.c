/* Finds and loads libmspti.so, and keeps its destructors from harming the program or losing records. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "background.h"
#include "mspti.h"
#include "tables.h"

static bool is_in(const char *folder, size_t length, const char *below, char *path) {
    return length && snprintf(path, PATH_MAX, "%.*s%s/libmspti.so", (int)length, folder, below) < PATH_MAX &&
           access(path, R_OK) == 0;
}

static bool find_library(char *path) {
    for (const char *folders = getenv("LD_LIBRARY_PATH") ?: ""; *folders; folders += *folders == ':') {
        size_t length = strcspn(folders, ":");
        if (is_in(folders, length, "", path)) return true;
        folders += length;
    }
    const char *home = getenv("ASCEND_HOME_PATH") ?: "";
    return is_in(home, strlen(home), "/lib64", path) || is_in(home, strlen(home), "/tools/mspti/lib64", path);
}

/* Early releases learn of a device only by wrapping aclrtSetDevice, and take over CANN's profiling for good as they
 * load, so they are told apart unloaded. The change that ended this made msPTI read LD_PRELOAD, for its other uses. */
static bool works_without_preloading(const char *path) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    size_t bytes = (size_t)lseek(file, 0, SEEK_END);
    void *image = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, file, 0);
    close(file);
    if (image == MAP_FAILED) return false;
    bool found = memmem(image, bytes, "LD_PRELOAD", strlen("LD_PRELOAD"));
    munmap(image, bytes);
    return found;
}

bool load_mspti(void) {
    void *subscribe = optap_find_original("msptiSubscribe");
    char path[PATH_MAX];
    if (subscribe) {
        optap_keep_loaded(subscribe);
        return true;
    }
    /* Without that function of libprofapi.so, msPTI's constructor throws, which ends the program. */
    if (!optap_find_original("MsprofRegisterProfileCallback") || !find_library(path)) return false;
    if (!works_without_preloading(path)) {
        optap_warn("this release of msPTI works only when preloaded, so Ascend kernels are timed by events; for the "
                   "device's own times, set LD_PRELOAD=%s", path);
        return false;
    }
    if (dlopen(path, RTLD_LAZY | RTLD_NODELETE)) return true;
    /* Reading the error also keeps the program from finding it. */
    optap_warn("msPTI could not be loaded, so Ascend kernels are timed by events: %s", dlerror());
    return false;
}

/* ---- Destructors ----
 * msPTI makes its static objects at first use, some of them after any exit handler of ours has been registered. */

int __cxa_atexit(void (*destroy)(void *), void *object, void *library);

struct destructor {
    void (*destroy)(void *);
    void *object;
};

static bool (*permit)(void);

static void destroy_if_permitted(void *entry) {
    struct destructor destructor = *(struct destructor *)entry;
    free(entry);
    if (permit()) destructor.destroy(destructor.object);
}

static int register_destructor(void (*destroy)(void *), void *object, void *library) {
    struct destructor *destructor = malloc(sizeof *destructor);
    if (!destructor) return __cxa_atexit(destroy, object, library);
    *destructor = (struct destructor){destroy, object};
    return __cxa_atexit(destroy_if_permitted, destructor, library);
}

static void redirect_reference(const loaded_object *object, uintptr_t *place, const char *name, void *state) {
    if (strcmp(name, "__cxa_atexit") == 0) optap_overwrite(object, place, (uintptr_t)register_destructor);
}

static int redirect_library(loaded_object *object, size_t size, void *state) {
    if (is_library(object, "libmspti.so*")) optap_visit_references(object, redirect_reference, NULL);
    return 0;
}

void guard_mspti_destructors(bool (*may_destroy)(void)) {
    permit = may_destroy;
    dl_iterate_phdr(redirect_library, NULL);
}
