/* How a backend's own code gives the PyTorch probe its allocator's statistics, blocks and failures. */
#ifndef OPTAP_ALLOCATOR_LEVELS_H
#define OPTAP_ALLOCATOR_LEVELS_H

#include <stdint.h>

struct optap_allocator_levels {
    int64_t bytes, peak_bytes, reserved_bytes;
};

/* False until the allocator has been set up. */
typedef bool optap_level_reader(int device, struct optap_allocator_levels *levels);

/* `change` is the block's size, negative for a free. */
typedef void optap_block_listener(int device, const void *block, int64_t change);
typedef void optap_failure_listener(int device, int64_t bytes, const struct optap_allocator_levels *levels);

#endif
