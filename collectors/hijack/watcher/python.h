/* The few parts of CPython that the watcher uses. They are looked up, so one build serves every version. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

#include "watcher.h"

typedef struct py_object py_object;
typedef py_object *module_maker(void);

struct builtin_module {
    const char *name;
    module_maker *make;
};

struct method {
    const char *name;
    py_object *(*call)(py_object *self, py_object *const *arguments, ssize_t count);
    int flags;
    const char *doc;
};

/* PyCMethod_New came in 3.9, so an older Python is left alone. */
#define PYTHON_FUNCTIONS(each)                                                             \
    each(const char *, Py_GetVersion, void)                                                \
    each(void, Py_IncRef, py_object *)                                                     \
    each(void, Py_DecRef, py_object *)                                                     \
    each(py_object *, Py_BuildValue, const char *, ...)                                    \
    each(void *, PyInterpreterState_Get, void)                                             \
    each(void *, PyInterpreterState_Main, void)                                            \
    each(void, PyErr_Clear, void)                                                          \
    each(void, PyErr_WriteUnraisable, py_object *)                                         \
    each(py_object *, PyObject_GetAttrString, py_object *, const char *)                   \
    each(int, PyObject_SetAttrString, py_object *, const char *, py_object *)              \
    each(py_object *, PyObject_CallFunctionObjArgs, py_object *, ...)                      \
    each(py_object *, PyCMethod_New, struct method *, py_object *, py_object *, py_object *)\
    each(py_object *, PyCFunction_GetSelf, py_object *)                                    \
    each(py_object *, PyModule_New, const char *)                                          \
    each(int, PyModule_ExecDef, py_object *, py_object *)                                  \
    each(py_object *, PyList_New, ssize_t)                                                 \
    each(ssize_t, PyList_Size, py_object *)                                                \
    each(py_object *, PyList_GetItem, py_object *, ssize_t)                                \
    each(int, PyList_Append, py_object *, py_object *)                                     \
    each(int, PySequence_DelItem, py_object *, ssize_t)                                    \
    each(py_object *, PyDict_GetItemString, py_object *, const char *)                     \
    each(long, PyLong_AsLong, py_object *)                                                 \
    each(int, PyUnicode_CompareWithASCIIString, py_object *, const char *)

#define PYTHON_VARIABLES(each)                         \
    each(void, _PyRuntime, )                           \
    each(struct builtin_module *, PyImport_Inittab, )  \
    each(py_object, PyBaseObject_Type, )               \
    each(py_object, PyCFunction_Type, )

#define AS_FUNCTION(result, name, ...) result (*name)(__VA_ARGS__);
#define AS_VARIABLE(type, name, ...) type *name;

extern struct python {
    PYTHON_FUNCTIONS(AS_FUNCTION)
    PYTHON_VARIABLES(AS_VARIABLE)
    void (*PyErr_FormatUnraisable)(const char *, ...); /* from 3.13 */
    uint8_t version[3];
} python;

/* ---- The file that a Python process shares with the collector. hijack/python/processes.py reads it. ---- */

struct collection {
    int64_t start_ns, duration_ns, collected;
    int32_t tid, generation;
};

/* Its mapping holds an flock, as a ring's does. It is no ring, since a ring shows that a process uses a runtime. */
struct python_file {
    int32_t pid, rank;
    uint8_t version[4];
    uint32_t capacity;
    uint64_t runtime_address;
    uint64_t head, dropped; /* only one collection runs at a time, so there is one writer */
    uint64_t tail;          /* the collector's */
    struct collection collections[];
};

/* ---- python.c ---- */

extern struct python_file *python_file; /* NULL unless this process has announced itself */

struct builtin_module *builtin_module(const char *name);

/* ---- collections.c ---- */

/* Before the interpreter starts. */
void prepare_to_hide_callback(void);

/* These need the GIL. */
void time_collections(void);
bool stop_timing_collections(void); /* false if the program has removed the callback */
