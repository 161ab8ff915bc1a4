/* Kernels as the simulated runtime knows them. All of this needs the lock. */
#pragma once

#include "state.h"

#define MOST_ARGUMENT_BYTES 4096

struct arguments {
    size_t bytes;
    char values[MOST_ARGUMENT_BYTES];
};

struct function {
    struct function *next; /* in its binary */
    uint32_t magic;
    bool mixed;
    struct arguments *arguments; /* made on first use */
    char name[];
};

/* NULL if there is no such kernel. */
struct function *function_of_stub(const void *stub);
struct function *function_of_key(rtBinHandle binary, uint64_t tiling_key);
