/* Hooks on the functions of a runtime's shared libraries. Build them with `interpose` in install.py.
 *
 *     const struct optap_hooked_runtime optap_hooked_runtime = {OPTAP_RUNTIME_HIP, .missing_status = 801};
 *
 *     OPTAP_HOOK(hipSetDevice, (int device), (device)) {
 *         ...                                    before: may change the arguments
 *         if (OPTAP_FORWARD(device) != 0) return;
 *         optap_set_current_device(device);      after
 *     }
 *
 * A body sees its parameters and `call`. If it does not forward, the original is called after it with
 * the program's arguments, so `{}` only reports the call. The program always gets the original's result,
 * which is an integer, a pointer or nothing, and its errno. Bodies run whether or not anything records,
 * and on any thread. A hook applies to each library that exports a matching function, each with its own
 * original. It is no symbol itself, so a function that the runtime lacks stays absent. */
#pragma once

#include "memory_calls.h"

/* Each hook library defines this once. */
extern const struct optap_hooked_runtime {
    enum optap_runtime runtime;
    int missing_status; /* the runtime's own error code for a function that is not there */
} optap_hooked_runtime;

/* By default a call is a row of `runtime_calls`, and a call made inside it, or by its body, goes straight
 * to its original, with no body and no row. */
enum optap_hook_flags {
    OPTAP_UNREPORTED = 1,  /* no row */
    OPTAP_EVEN_NESTED = 2, /* the body also runs inside another hooked call, with call->nested set and no row */
    OPTAP_TRANSPARENT = 4, /* calls made inside this one do not count as nested */
};

struct optap_call {
    const char *name;    /* the symbol that was called; the body may rename the row, by a literal, before forwarding */
    const char *library; /* the path of the library that exports it */
    bool nested;
    bool recording;           /* optap_recording() as the call began */
    intptr_t result;          /* set by OPTAP_FORWARD, as are the times if recording */
    int64_t start_ns, end_ns; /* around the original alone */
    struct optap_memory_call memory; /* for OPTAP_NOTE; forwarding notes the return */

    /* Private. */
    void *original;
    optap_scope *scope;
    int program_errno;
    bool has_body, wants_row, encloses, forwarded;
};

#define OPTAP_HOOK(name, parameters, arguments) OPTAP_HOOK_FAMILY(name, #name, 0, parameters, arguments)

/* One hook for all `symbols` that share a signature. They are patterns separated by spaces, in which
 * `*` matches anything and a leading `!` excludes: "aclnn* !*GetWorkspaceSize". No symbol may match two hooks. */
#define OPTAP_HOOK_FAMILY(id, symbols, flags, parameters, arguments)                                              \
    typedef intptr_t id##_function parameters;                                                                    \
    static void id##_body(struct optap_call *, id##_function *OPTAP_AFTER_COMMA parameters);                      \
    static intptr_t id##_entry parameters {                                                                       \
        struct optap_call state __attribute__((cleanup(optap_leave_hook))), *call = &state;                       \
        optap_enter_hook(call);                                                                                   \
        id##_function *original = (id##_function *)call->original;                                                \
        if (call->has_body) id##_body(call, original OPTAP_AFTER_COMMA arguments);                                \
        if (!call->forwarded) OPTAP_FORWARD arguments;                                                            \
        return call->result;                                                                                      \
    }                                                                                                             \
    OPTAP_LIST_HOOK(id, symbols, flags, id##_entry);                                                              \
    static void id##_body(struct optap_call *call, id##_function *original OPTAP_AFTER_COMMA parameters)

/* Has `function` called in place of `name`, with nothing recorded. It finds the original with OPTAP_ORIGINAL. */
#define OPTAP_REPLACE(name, function) OPTAP_LIST_HOOK(name, #name, OPTAP_UNREPORTED, function)

/* In a body, at most once: calls the original, and gives its result as a status. Write no parameters as `()`. */
#define OPTAP_FORWARD(...)        \
    (optap_before_original(call), \
     optap_after_original(call, original ? original(__VA_ARGS__) : optap_hooked_runtime.missing_status))

/* What device work asked for by this call should carry. Works before and after forwarding. */
struct optap_origin optap_call_origin(struct optap_call *call);

/* The device this thread last selected; zero at first. */
int32_t optap_current_device(void);
void optap_set_current_device(int32_t ordinal);

/* A function of the runtime's loaded libraries, never its hook, or NULL. Searches them each time. */
void *optap_find_original(const char *name);

/* The same, remembered where it is used: OPTAP_ORIGINAL(const char *, aclrtGetSocName, (void)). */
#define OPTAP_ORIGINAL(result, name, parameters)                         \
    ({                                                                   \
        static struct optap_remembered remembered;                       \
        (result(*) parameters) optap_recall_original(&remembered, #name); \
    })

/* Calls one that returns a status, or gives missing_status: OPTAP_CALL_ORIGINAL(hipGetDevice, (int *), &device). */
#define OPTAP_CALL_ORIGINAL(name, parameters, ...)                               \
    ({                                                                           \
        int(*found_##name) parameters = OPTAP_ORIGINAL(int, name, parameters);   \
        found_##name ? found_##name(__VA_ARGS__) : optap_hooked_runtime.missing_status; \
    })

/* Between these, this thread's calls count as nested: for using the runtime from outside a body. */
void optap_begin_own_calls(void);
void optap_end_own_calls(void);

/* For a runtime that hands out its own function pointers: the hooked form of one, or else the same one. */
void *optap_hooked_address(void *function);

/* ---- What the macros are made of ---- */

/* GNU C drops the comma when nothing follows. GCC 7, which CANN supports, lacks the standard way. */
#define OPTAP_AFTER_COMMA(...) , ##__VA_ARGS__

#define OPTAP_LIST_HOOK(id, symbols, flags, entry)                              \
    static const struct optap_hook id##_hook = {symbols, flags, (void *)entry}; \
    static const struct optap_hook *id##_listed __attribute__((used, section("optap_hooks"))) = &id##_hook

struct optap_hook {
    const char *symbols;
    unsigned flags;
    void *entry;
};

struct optap_remembered {
    void *function;
    unsigned version;
};

void optap_enter_hook(struct optap_call *call);
void optap_leave_hook(struct optap_call *call);
void optap_before_original(struct optap_call *call);
int optap_after_original(struct optap_call *call, intptr_t result);
void *optap_recall_original(struct optap_remembered *remembered, const char *name);

/* Most bodies look at few of their parameters. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
