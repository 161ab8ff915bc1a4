/* How a backend's own code gives the PyTorch probe its allocator's statistics. */
#ifndef OPTAP_ALLOCATOR_LEVELS_H
#define OPTAP_ALLOCATOR_LEVELS_H

#include <stdint.h>

struct optap_allocator_levels {
    int64_t bytes, peak_bytes, reserved_bytes;
};

/* False until the allocator has been set up. */
typedef bool optap_level_reader(int device, struct optap_allocator_levels *levels);

#endif
