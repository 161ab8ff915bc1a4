/* What the files of the Ascend hooks share. */
#pragma once

#include "../spans.h"
#include "../work.h"
#include "locks.h"
#include "runtime.h"

/* A public AscendCL function and its Impl, which has the same parameters. */
#define ACL(name) " " #name " " #name "Impl "

/* Passed on unread. Both ABIs keep six integer arguments in registers, so a hook may name more of these
 * than some of its symbols have. */
typedef uintptr_t word;

/* ---- current_device.c ---- */

#define MAX_DEVICES 64

extern __thread bool has_selected; /* whether a hook saw this thread select a device */

int32_t id_for_runtime(int32_t device);
optap_device publish_device(int32_t ordinal);

/* The device that this thread works on, with its summary published. */
optap_device this_device(void);

/* ---- kernels.c ---- */

struct kernel {
    optap_text name;
    enum optap_engine engine;
};

struct kernel kernel_by_stub(const void *stub);
struct kernel kernel_by_key(const void *binary, uint64_t tiling_key);
struct kernel kernel_by_function(void *function);
