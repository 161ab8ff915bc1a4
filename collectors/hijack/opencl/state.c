/* What every hook uses: the functions below the layer, the lock, and the call in progress. */
#include <string.h>

#include "layer.h"

struct functions next;
pthread_mutex_t tables_lock = PTHREAD_MUTEX_INITIALIZER;
__thread struct call *current_call;

cl_int give_answer(const void *value, size_t size, size_t room, void *answer, size_t *answer_size) {
    if (answer && room < size) return CL_INVALID_VALUE;
    if (answer) memcpy(answer, value, size);
    if (answer_size) *answer_size = size;
    return CL_SUCCESS;
}
