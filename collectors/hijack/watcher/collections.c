/* Times Python's garbage collections, by a C function in the interpreter's list of callbacks.
 *
 * Where the watcher is there from the start, the program gets another list as `gc.callbacks`, and this function calls
 * what is in it. So the program neither sees the function nor removes it. */
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "python.h"

#define NEWEST_MINOR_VERSION 14 /* for which the layouts here have been checked */
#define FAST_CALL 0x80          /* METH_FASTCALL */
#define EXECUTION_SLOT 2        /* Py_mod_exec */

/* These follow the header that every object has, whose size depends on the build. */
struct type_object {
    ssize_t size;
    const char *name;
    ssize_t basic_size, item_size;
    void *destroy;
    ssize_t vectorcall_offset;
};

struct module_definition {
    void *base[3], *name, *doc, *size, *methods;
    struct slot {
        int kind;
        int (*run)(py_object *module);
    } *slots;
};

static module_maker *make_gc;
static int (*fill_gc)(py_object *module);
static py_object *callback; /* a hidden one belongs to the interpreter alone, and is freed with it */

static bool is_known_version(void) { return python.version[0] == 3 && python.version[1] <= NEWEST_MINOR_VERSION; }

/* In 3.9 the maker returns the module itself. */
static bool makes_definition(void) { return python.version[1] > 9; }

static long take_number(py_object *number) {
    long value = number ? python.PyLong_AsLong(number) : -1;
    python.Py_DecRef(number);
    return value;
}

static void *after_header(py_object *any) {
    long bytes = take_number(python.PyObject_GetAttrString(python.PyBaseObject_Type, "__basicsize__"));
    return bytes > 0 ? (char *)any + bytes : NULL;
}

/* ---- At each collection ---- */

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static long detail(py_object *details, const char *key) {
    py_object *value = python.PyDict_GetItemString(details, key);
    return value ? python.PyLong_AsLong(value) : 0;
}

static void record(int64_t start_ns, py_object *details) {
    struct python_file *file = python_file;
    if (!file || !start_ns) return;
    if (file->head - __atomic_load_n(&file->tail, __ATOMIC_ACQUIRE) >= file->capacity) {
        file->dropped++;
        return;
    }
    file->collections[file->head & (file->capacity - 1)] = (struct collection){
        start_ns, now() - start_ns, detail(details, "collected"), (int32_t)syscall(SYS_gettid),
        (int32_t)detail(details, "generation")};
    __atomic_store_n(&file->head, file->head + 1, __ATOMIC_RELEASE);
}

/* As the interpreter would have. The list may change meanwhile. */
static void call_each(py_object *list, py_object *phase, py_object *details) {
    for (ssize_t i = 0; list && i < python.PyList_Size(list); i++) {
        py_object *each = python.PyList_GetItem(list, i);
        python.Py_IncRef(each);
        py_object *result = python.PyObject_CallFunctionObjArgs(each, phase, details, NULL);
        if (!result && python.version[1] < 14) python.PyErr_WriteUnraisable(each);
        else if (!result) python.PyErr_FormatUnraisable("Exception ignored while calling GC callback %R", each);
        python.Py_DecRef(result);
        python.Py_DecRef(each);
    }
}

static py_object *on_collection(py_object *programs_list, py_object *const *arguments, ssize_t count) {
    static int64_t start_ns;
    if (count == 2) {
        bool starts = python.PyUnicode_CompareWithASCIIString(arguments[0], "start") == 0;
        if (starts) start_ns = now();
        call_each(programs_list, arguments[0], arguments[1]);
        if (!starts) record(start_ns, arguments[1]);
        if (!starts) start_ns = 0;
    }
    return python.Py_BuildValue("");
}

/* The usual way into a C function counts towards the recursion limit, and at the limit it would print an error. */
static py_object *call_directly(py_object *function, py_object *const *arguments, size_t count, py_object *keywords) {
    (void)keywords;
    return on_collection(python.PyCFunction_GetSelf(function), arguments, (ssize_t)(count << 1 >> 1));
}

/* ---- Putting the callback in ---- */

/* From a module of its own, since an import would show in sys.modules. */
static py_object *interpreters_list(void) {
    struct builtin_module *gc = builtin_module("gc");
    py_object *made = gc && is_known_version() ? (make_gc ?: gc->make)() : NULL, *module = made;
    if (made && makes_definition() && (module = python.PyModule_New("gc"))) {
        if (fill_gc) fill_gc(module);
        else python.PyModule_ExecDef(module, made);
    }
    py_object *list = module ? python.PyObject_GetAttrString(module, "callbacks") : NULL;
    python.Py_DecRef(module);
    return list;
}

static ssize_t place_in(py_object *list) {
    ssize_t place = list ? python.PyList_Size(list) : 0;
    while (--place >= 0 && python.PyList_GetItem(list, place) != callback) continue;
    return place;
}

void time_collections(void) {
    static struct method method = {"optap_time_collection", on_collection, FAST_CALL, NULL};
    py_object *list = interpreters_list();
    struct type_object *type = list && place_in(list) < 0 ? after_header(python.PyCFunction_Type) : NULL;
    py_object *programs_list = type && make_gc ? python.PyList_New(0) : NULL;
    if (type && (callback = python.PyCMethod_New(&method, programs_list, NULL, NULL))) {
        *(__typeof__(&call_directly) *)((char *)callback + type->vectorcall_offset) = call_directly;
        python.PyList_Append(list, callback);
        if (programs_list) python.Py_DecRef(callback);
    }
    python.Py_DecRef(programs_list);
    python.Py_DecRef(list);
    python.PyErr_Clear();
}

bool stop_timing_collections(void) {
    if (make_gc || !callback) return true;
    py_object *list = interpreters_list();
    ssize_t place = place_in(list);
    if (place >= 0) python.PySequence_DelItem(list, place);
    python.Py_DecRef(list);
    python.Py_DecRef(callback);
    callback = NULL;
    python.PyErr_Clear();
    return place >= 0;
}

/* ---- Hiding it ---- */

static void swap_lists(py_object *module) {
    py_object *list = python.PyObject_GetAttrString(module, "callbacks");
    py_object *programs_list = place_in(list) >= 0 ? python.PyCFunction_GetSelf(callback) : NULL;
    if (programs_list) python.PyObject_SetAttrString(module, "callbacks", programs_list);
    python.Py_DecRef(list);
    python.PyErr_Clear();
}

static int fill_gc_and_swap(py_object *module) {
    int status = fill_gc(module);
    if (status == 0) swap_lists(module);
    return status;
}

static py_object *make_gc_and_swap(void) {
    py_object *made = make_gc();
    if (!made || !callback || fill_gc) return made;
    struct module_definition *definition = makes_definition() ? after_header(made) : NULL;
    if (!makes_definition()) swap_lists(made);
    for (struct slot *slot = definition ? definition->slots : NULL; slot && slot->kind && !fill_gc; slot++) {
        if (slot->kind != EXECUTION_SLOT) continue;
        fill_gc = slot->run;
        slot->run = fill_gc_and_swap;
    }
    return made;
}

void prepare_to_hide_callback(void) {
    struct builtin_module *gc = builtin_module("gc");
    if (!gc) return;
    make_gc = gc->make;
    gc->make = make_gc_and_swap;
}
