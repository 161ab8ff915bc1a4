/* A binding joins one exported function of one library to its hook, through a numbered thunk. */
#pragma once

#include "hook.h"

#define MAX_BINDINGS 8192
#define THUNK_BYTES 16

struct binding {
    const struct optap_hook *hook;
    void *original; /* NULL once its library is known to be unloaded */
    const char *name;
    const char *library;
};

extern struct binding optap_bindings[MAX_BINDINGS];
extern const char optap_thunks[MAX_BINDINGS][THUNK_BYTES] __attribute__((visibility("hidden")));

/* Called by thunk `number`, which then jumps to the result with the program's arguments intact. */
void *optap_choose_entry(uint32_t number);
