/* Gets optap's Python code into a program as it imports torch. Unlike PYTHONPATH, this way cannot be seen, replaced
 * or switched off by -I. BOOT is the file to run. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "hook.h"

#define FILE_INPUT 257 /* Py_file_input */

/* Looked up, so that one build serves every Python. */
#define PYTHON(result, name, ...) ((result(*)(__VA_ARGS__))dlsym(RTLD_DEFAULT, #name))

const struct optap_hooked_runtime optap_hooked_runtime = {OPTAP_RUNTIME_HOST, 0};

/* False with an exception set, which can only be the program's own, such as KeyboardInterrupt. */
static bool run_boot(void) {
    FILE *file = fopen(BOOT, "re");
    if (!file) {
        optap_warn_unrecorded("PyTorch ops are not recorded: %s: %m", BOOT);
        return true;
    }
    void *globals = PYTHON(void *, Py_BuildValue, const char *, ...)(
        "{sssN}", "__name__", "__optap_boot__", "__file__", PYTHON(void *, PyUnicode_DecodeFSDefault, const char *)(BOOT));
    void *result = globals ? PYTHON(void *, PyRun_FileExFlags, FILE *, const char *, int, void *, void *, int, void *)(
                                 file, BOOT, FILE_INPUT, globals, globals, 0, NULL)
                           : NULL;
    fclose(file);
    PYTHON(void, Py_DecRef, void *)(globals);
    PYTHON(void, Py_DecRef, void *)(result);
    return result != NULL;
}

/* Makes torch._C. It is called with the GIL held, on whichever thread imports torch. */
static void *make_module(void) {
    void *module = OPTAP_ORIGINAL(void *, initModule, (void))();
    return module && optap_attached() && !run_boot() ? NULL : module;
}

OPTAP_REPLACE(initModule, make_module);

__attribute__((constructor)) static void note_use_without_python(void) {
    int (*is_running)(void) = PYTHON(int, Py_IsInitialized, void);
    if (!is_running) dlerror();
    if (is_running && is_running()) return;
    if (strcmp(program_invocation_short_name, "torch_shm_manager") == 0) return; /* links it, and runs no op */
    optap_warn_unrecorded("PyTorch ops are not recorded: optap found no Python that imports torch in this process");
}
