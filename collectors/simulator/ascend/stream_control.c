/* A stream's settings, its listeners, and its waits for a value in device memory. */
#include <string.h>

#include "control.h"
#include "optap.h"

#define LEAST_PRIORITY 7
#define MOST_LISTENERS 16
#define POLL_NS 100000

/* ---- Settings ---- */

aclError read_default_stream(aclrtStream *handle) {
    if (!handle) return ACL_ERROR_INVALID_PARAM;
    LOCKED;
    return find_stream(NULL, (struct stream **)handle);
}

aclError read_priority_range(int32_t *least, int32_t *greatest) {
    if (least) *least = LEAST_PRIORITY;
    if (greatest) *greatest = 0;
    return ACL_SUCCESS;
}

aclError read_stream_priority(aclrtStream handle, uint32_t *priority) {
    struct stream stream;
    aclError error = priority ? copy_stream(handle, &stream) : ACL_ERROR_INVALID_PARAM;
    if (error) return error;
    *priority = stream.priority < 0 ? 0 : stream.priority > LEAST_PRIORITY ? LEAST_PRIORITY : stream.priority;
    return ACL_SUCCESS;
}

aclError read_stream_flags(aclrtStream handle, uint32_t *flags) {
    struct stream stream;
    aclError error = flags ? copy_stream(handle, &stream) : ACL_ERROR_INVALID_PARAM;
    if (!error) *flags = stream.flags;
    return error;
}

/* ---- Listeners ---- */

static struct listener {
    char *name;
    aclrtStreamStateCallback callback;
    void *data;
} listeners[MOST_LISTENERS];

/* With no callback, the one of that name is removed. */
aclError listen_to_streams(const char *name, aclrtStreamStateCallback callback, void *data) {
    if (!name) return ACL_ERROR_INVALID_PARAM;
    LOCKED;
    struct listener *place = NULL;
    for (struct listener *each = listeners; each < listeners + MOST_LISTENERS; each++)
        if (each->name ? strcmp(each->name, name) == 0 : !place) place = each;
    if (!place) return callback ? ACL_ERROR_RT_MEMORY_ALLOCATION : ACL_SUCCESS;
    free(place->name);
    *place = (struct listener){callback ? strdup(name) : NULL, callback, data};
    return ACL_SUCCESS;
}

void announce_stream(rtStream_t stream, bool created) {
    struct listener told[MOST_LISTENERS];
    {
        LOCKED;
        memcpy(told, listeners, sizeof told);
    }
    aclrtStreamState state = created ? ACL_RT_STREAM_STATE_CREATE_POST : ACL_RT_STREAM_STATE_DESTROY_PRE;
    for (size_t i = 0; i < MOST_LISTENERS; i++)
        if (told[i].callback) told[i].callback(stream, state, told[i].data);
}

/* ---- Values. An unmet wait holds up whoever synchronizes with its stream. ---- */

static struct value_wait {
    struct value_wait *next;
    struct stream *stream;
    int32_t stream_id; /* a later stream may have the same address */
    const void *address;
    uint64_t value;
    uint32_t comparison;
} *waits;

static bool is_met(const struct value_wait *wait) {
    uint64_t found;
    if (bytes_from((uintptr_t)wait->address) < sizeof found) return true; /* it has been freed */
    memcpy(&found, wait->address, sizeof found);
    switch (wait->comparison) {
    case ACL_STREAM_WAIT_VALUE_GEQ: return (int64_t)(found - wait->value) >= 0;
    case ACL_STREAM_WAIT_VALUE_EQ: return found == wait->value;
    case ACL_STREAM_WAIT_VALUE_AND: return found & wait->value;
    default: return ~(found | wait->value);
    }
}

/* Ends those of `aborted`, and those that are met, whose streams go on from `moment_ns`. */
static void end_waits(const struct stream *aborted, int64_t moment_ns) {
    for (struct value_wait **link = &waits, *wait; (wait = *link);) {
        bool lives = find_handle(STREAM, wait->stream) && wait->stream->id == wait->stream_id;
        if (lives && wait->stream != aborted && !is_met(wait)) {
            link = &wait->next;
            continue;
        }
        if (lives && wait->stream->idle_at_ns < moment_ns) wait->stream->idle_at_ns = moment_ns;
        *link = wait->next;
        free(wait);
    }
}

static bool is_held_up(rtStream_t handle, bool whole_context) {
    LOCKED;
    struct stream *stream;
    if (!waits || find_stream(handle, &stream)) return false;
    end_waits(NULL, optap_now());
    for (const struct value_wait *wait = waits; wait; wait = wait->next)
        if (whole_context ? wait->stream->context == stream->context : wait->stream == stream) return true;
    return false;
}

bool await_values(rtStream_t handle, bool whole_context, int32_t timeout_ms) {
    for (int64_t began_ns = optap_now(); is_held_up(handle, whole_context); wait_until(optap_now() + POLL_NS, -1))
        if (timeout_ms >= 0 && optap_now() - began_ns >= (int64_t)timeout_ms * 1000000) return false;
    return true;
}

static aclError find_value(const void *address, aclrtStream handle, struct stream **stream) {
    return find_stream(handle, stream) ?: bytes_from((uintptr_t)address) < 8 ? ACL_ERROR_RT_PARAM_INVALID : ACL_SUCCESS;
}

aclError write_value(void *address, uint64_t value, aclrtStream handle) {
    LOCKED;
    struct stream *stream;
    aclError error = find_value(address, handle, &stream);
    if (error) return error;
    memcpy(address, &value, sizeof value);
    report_written((uintptr_t)address, sizeof value);
    end_waits(NULL, schedule(stream, 0));
    return ACL_SUCCESS;
}

aclError wait_for_value(void *address, uint64_t value, uint32_t comparison, aclrtStream handle) {
    LOCKED;
    struct stream *stream;
    aclError error = find_value(address, handle, &stream);
    if (error || comparison > ACL_STREAM_WAIT_VALUE_NOR) return error ?: ACL_ERROR_RT_PARAM_INVALID;
    struct value_wait *wait = malloc(sizeof *wait);
    if (!wait) return ACL_ERROR_RT_MEMORY_ALLOCATION;
    *wait = (struct value_wait){waits, stream, stream->id, address, value, comparison};
    waits = wait;
    end_waits(NULL, optap_now());
    return ACL_SUCCESS;
}

/* Its tasks have already taken effect, so only their time is cut short. */
aclError abort_stream(aclrtStream handle) {
    LOCKED;
    struct stream *stream;
    aclError error = find_stream(handle, &stream);
    if (error) return error;
    end_waits(stream, optap_now());
    stream->idle_at_ns = 0;
    return ACL_SUCCESS;
}
