/* What a device binary says about its kernels. Shared with the simulated runtime. */
#pragma once

#include "optap.h"

/* The values of a function's kernel-type attribute. */
enum { KERNEL_TYPE_AI_CORE, KERNEL_TYPE_CUBE, KERNEL_TYPE_VECTOR, KERNEL_TYPE_MIXED, KERNEL_TYPE_AI_CPU = 100 };

/* The kernel names of an ELF image, copied, since its owner may free it once it is registered. */
struct image;

/* NULL for anything but a well-formed ELF image with kernels in it. */
struct image *read_image(const void *data, uint64_t bytes);
bool read_image_file(const char *path, struct image **image); /* false if it cannot be read */
void free_image(struct image *image);

/* The symbol, or NULL. A mixed kernel has two, and goes by its cube half's. */
const char *kernel_of_key(const struct image *image, uint64_t tiling_key);
const char *kernel_of_name(const struct image *image, const char *name);
bool is_mixed_kernel(const char *symbol);

enum optap_engine engine_of_magic(uint32_t magic);
uint32_t magic_of_options(const void *load_options); /* zero if they name none */
