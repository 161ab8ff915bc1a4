/* Hooks on copies and fills. */
#include "allocations.h"
#include "tasks.h"

#define ACL_BETWEEN_DEVICES 7 /* beyond the first four, the two families number the kinds of copy differently */

static enum optap_direction direction_by_address(const void *to, const void *from) {
    bool to_device = is_device_memory(to), from_device = is_device_memory(from);
    /* Memory that no hook saw allocated, such as another process's, may be a device's all the same. */
    return to_device || from_device ? optap_direction_between(from_device, to_device) : OPTAP_DIRECTION_UNKNOWN;
}

static enum optap_direction direction_of(const struct optap_call *call, int kind, const void *to, const void *from) {
    enum optap_direction stated = optap_direction_of_kind((uint32_t)kind);
    if (stated != OPTAP_DIRECTION_UNKNOWN) return stated;
    bool is_acl = call->name[0] == 'a';
    return is_acl && kind == ACL_BETWEEN_DEVICES ? OPTAP_DIRECTION_PEER_TO_PEER : direction_by_address(to, from);
}

#define TRANSFER_HOOK(id, symbols, parameters, arguments, way, size, stream, ends) \
    OPTAP_HOOK_FAMILY(id, symbols, 0, parameters, arguments) {                     \
        struct task task = transfer_task(way, size);                               \
        optap_note_copy(&call->memory, task.work.transfer.direction, ends);        \
        begin_task(&task, stream);                                                 \
        OPTAP_FORWARD arguments;                                                   \
        end_task(&task, call);                                                     \
    }

#define BYTES OPTAP_END(to, bytes), OPTAP_END(from, bytes)
#define ROWS OPTAP_ROWS(to, to_pitch, width, height), OPTAP_ROWS(from, pitch, width, height)
#define FILLED(size) OPTAP_END(to, size), OPTAP_NO_END

TRANSFER_HOOK(copy, "rtMemcpy rtMemcpyEx" ACL(aclrtMemcpy),
              (void *to, uint64_t room, const void *from, uint64_t bytes, int kind), (to, room, from, bytes, kind),
              direction_of(call, kind, to, from), bytes, NO_STREAM, BYTES)

TRANSFER_HOOK(copy_async,
              "rtMemcpyAsync rtMemcpyAsyncWithoutCheckKind" ACL(aclrtMemcpyAsync) ACL(aclrtMemcpyAsyncWithCondition),
              (void *to, uint64_t room, const void *from, uint64_t bytes, int kind, void *stream),
              (to, room, from, bytes, kind, stream), direction_of(call, kind, to, from), bytes, stream, BYTES)

TRANSFER_HOOK(copy_async_configured, "rtMemcpyAsyncEx rtMemcpyAsyncWithCfg rtMemcpyAsyncWithCfgV2",
              (void *to, uint64_t room, const void *from, uint64_t bytes, int kind, void *stream, word config),
              (to, room, from, bytes, kind, stream, config), direction_of(call, kind, to, from), bytes, stream, BYTES)

TRANSFER_HOOK(copy_rows, "rtMemcpy2d" ACL(aclrtMemcpy2d),
              (void *to, word to_pitch, const void *from, word pitch, uint64_t width, uint64_t height, int kind),
              (to, to_pitch, from, pitch, width, height, kind), direction_of(call, kind, to, from), width * height,
              NO_STREAM, ROWS)

TRANSFER_HOOK(copy_rows_async, "rtMemcpy2dAsync" ACL(aclrtMemcpy2dAsync),
              (void *to, word to_pitch, const void *from, word pitch, uint64_t width, uint64_t height, int kind,
               void *stream),
              (to, to_pitch, from, pitch, width, height, kind, stream), direction_of(call, kind, to, from),
              width * height, stream, ROWS)

TRANSFER_HOOK(fill, "rtMemset" ACL(aclrtMemset), (void *to, word room, uint32_t value, uint64_t bytes),
              (to, room, value, bytes), OPTAP_DIRECTION_FILL, bytes, NO_STREAM, FILLED(bytes))

TRANSFER_HOOK(fill_async, "rtMemsetAsync" ACL(aclrtMemsetAsync),
              (void *to, word room, uint32_t value, uint64_t bytes, void *stream), (to, room, value, bytes, stream),
              OPTAP_DIRECTION_FILL, bytes, stream, FILLED(bytes))

TRANSFER_HOOK(fill_words, ACL(aclrtMemsetD32), (void *to, word room, uint32_t value, uint64_t words),
              (to, room, value, words), OPTAP_DIRECTION_FILL, words * 4, NO_STREAM, FILLED(words * 4))

TRANSFER_HOOK(fill_words_async, ACL(aclrtMemsetD32Async),
              (void *to, word room, uint32_t value, uint64_t words, void *stream), (to, room, value, words, stream),
              OPTAP_DIRECTION_FILL, words * 4, stream, FILLED(words * 4))

/* A batch is timed as a whole, so it is one row. Its arrays are read only once the runtime has accepted them. */
static void describe_batch(struct optap_transfer_record *batch, void **to, void **from, size_t *sizes, size_t count) {
    for (size_t i = 0; i < count; i++) {
        enum optap_direction direction = direction_by_address(to[i], from[i]);
        batch->direction = i == 0 || direction == batch->direction ? direction : OPTAP_DIRECTION_UNKNOWN;
        batch->bytes += (int64_t)sizes[i];
    }
}

static void note_batch(struct optap_call *call, void **to, void **from, const size_t *sizes, size_t count) {
    for (size_t i = 0; to && from && sizes && i < count && optap_checks_host_memory(); i++)
        optap_note_copy(&call->memory, OPTAP_DIRECTION_UNKNOWN, OPTAP_END(to[i], sizes[i]),
                        OPTAP_END(from[i], sizes[i]));
}

#define BATCH_HOOK(id, symbols, last_parameters, last_arguments, stream)                                          \
    OPTAP_HOOK_FAMILY(id, symbols, 0,                                                                             \
                      (void **to, word rooms, void **from, size_t *sizes, size_t count, word a, word b,           \
                       word c OPTAP_AFTER_COMMA last_parameters),                                                 \
                      (to, rooms, from, sizes, count, a, b, c OPTAP_AFTER_COMMA last_arguments)) {                \
        struct task task = transfer_task(OPTAP_DIRECTION_UNKNOWN, 0);                                             \
        note_batch(call, to, from, sizes, count);                                                                 \
        begin_task(&task, stream);                                                                                \
        if (OPTAP_FORWARD(to, rooms, from, sizes, count, a, b, c OPTAP_AFTER_COMMA last_arguments) == 0)          \
            describe_batch(&task.work.transfer, to, from, sizes, count);                                          \
        end_task(&task, call);                                                                                    \
    }

BATCH_HOOK(batch, ACL(aclrtMemcpyBatch), (size_t *failed), (failed), NO_STREAM)
BATCH_HOOK(batch_v2, ACL(aclrtMemcpyBatchV2), (), (), NO_STREAM)
BATCH_HOOK(batch_async, ACL(aclrtMemcpyBatchAsync), (size_t *failed, void *stream), (failed, stream), stream)
BATCH_HOOK(batch_async_v2, ACL(aclrtMemcpyBatchAsyncV2), (void *stream), (stream), stream)
