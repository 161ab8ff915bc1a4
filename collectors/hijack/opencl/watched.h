/* The functions of functions.h that ask something of memory, each given to BY_RESULT or BY_ERROR. */

#define HOOK_BODIES
#define FUNCTION(...)
#define WATCHED(slot, type, name, parameters, by, ...) by(slot, type, name, parameters, __VA_ARGS__)
/* Without the further column GNU C drops its comma, and FUNCTION moves up to third place. */
#define THIRD(first, second, third, ...) third
#define CALL(slot, name, parameters, after, ...) \
    THIRD(_, ##__VA_ARGS__, BY_RESULT, FUNCTION, _)(slot, cl_int, name, parameters, __VA_ARGS__)
#define CREATE(slot, type, name, parameters, after, ...) \
    THIRD(_, ##__VA_ARGS__, BY_ERROR, FUNCTION, _)(slot, type, name, parameters, __VA_ARGS__)
#define COMMAND(slot, name, parameters, blocks, describe, ...) BY_RESULT(slot, cl_int, name, parameters, __VA_ARGS__)
#define MAP(slot, name, parameters, describe, ...) BY_ERROR(slot, void *, name, parameters, __VA_ARGS__)
#include "functions.h"

#undef BY_RESULT
#undef BY_ERROR
