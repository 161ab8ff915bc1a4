/* CANN's libms_tools_ext.so, which makes functions of mstx's inline ones: each goes to the injected tool. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

#define SLOTS 6

int messages;
static void *functions[3][SLOTS], **tables[3][SLOTS];

static int get_table(int module, void ****table, unsigned *size) {
    if (module < 1 || module > 2) return 1;
    for (int slot = 0; slot < SLOTS; slot++) tables[module][slot] = &functions[module][slot];
    *table = tables[module];
    *size = SLOTS;
    return 0;
}

static void inject(void) {
    void *tool = dlopen(getenv("MSTX_INJECTION_PATH"), RTLD_LAZY);
    ((int (*)(void *))dlsym(tool, "InitInjectionMstx"))(get_table);
}

#define FORWARD(result, name, module, slot, is_message, parameters, arguments) \
    result name parameters {                                                   \
        static pthread_once_t once = PTHREAD_ONCE_INIT;                        \
        pthread_once(&once, inject);                                           \
        __atomic_fetch_add(&messages, is_message, __ATOMIC_RELAXED);           \
        return ((result(*) parameters)functions[module][slot])arguments;       \
    }

FORWARD(void, mstxMarkA, 1, 1, 1, (const char *text, void *stream), (text, stream))
FORWARD(uint64_t, mstxRangeStartA, 1, 2, 1, (const char *text, void *stream), (text, stream))
FORWARD(void, mstxRangeEnd, 1, 3, 0, (uint64_t id), (id))
FORWARD(void *, mstxDomainCreateA, 2, 1, 0, (const char *name), (name))
FORWARD(void, mstxDomainMarkA, 2, 3, 1, (void *domain, const char *text, void *stream), (domain, text, stream))
FORWARD(uint64_t, mstxDomainRangeStartA, 2, 4, 1, (void *domain, const char *text, void *stream), (domain, text, stream))
FORWARD(void, mstxDomainRangeEnd, 2, 5, 0, (void *domain, uint64_t id), (domain, id))
