/* Reads the calling thread's Python frames, without the GIL.
 *
 * That is safe because only a thread itself changes its frames, and they keep their code and arguments alive.
 * The GIL is taken only to name a module that has not been seen before. */
#define Py_BUILD_CORE_MODULE
#include <Python.h>
#include <frameobject.h>
#if PY_VERSION_HEX >= 0x030e0000
#include <internal/pycore_interpframe.h>
#elif PY_VERSION_HEX >= 0x030b0000
#include <internal/pycore_frame.h>
#endif

#include "frames.h"
#include "labels.h"

#define MAX_NESTING 64

/* ---- What differs between versions of Python ---- */

#if PY_VERSION_HEX < 0x030b0000

typedef PyFrameObject frame_t;
static frame_t *top_frame(PyThreadState *thread) { return thread->frame; }
static frame_t *caller_of(frame_t *frame) { return frame->f_back; }
static PyCodeObject *code_of(frame_t *frame) { return frame->f_code; }
static int byte_offset_of(frame_t *frame) { return frame->f_lasti * (PY_VERSION_HEX < 0x030a0000 ? 1 : 2); }
static PyObject *self_of(frame_t *frame) { return frame->f_localsplus[0]; }

#else

typedef _PyInterpreterFrame frame_t;

static frame_t *first_complete(frame_t *frame) {
    while (frame && _PyFrame_IsIncomplete(frame)) frame = frame->previous;
    return frame;
}

static frame_t *caller_of(frame_t *frame) { return first_complete(frame->previous); }
static int byte_offset_of(frame_t *frame) { return _PyInterpreterFrame_LASTI(frame) * (int)sizeof(_Py_CODEUNIT); }

#if PY_VERSION_HEX < 0x030d0000
static frame_t *top_frame(PyThreadState *thread) { return first_complete(thread->cframe->current_frame); }
static PyCodeObject *code_of(frame_t *frame) { return frame->f_code; }
#else
static frame_t *top_frame(PyThreadState *thread) { return first_complete(thread->current_frame); }
static PyCodeObject *code_of(frame_t *frame) { return _PyFrame_GetCode(frame); }
#endif

#if PY_VERSION_HEX < 0x030e0000
static PyObject *self_of(frame_t *frame) { return frame->localsplus[0]; }
#else
static PyObject *self_of(frame_t *frame) { return PyStackRef_AsPyObjectBorrow(frame->localsplus[0]); }
#endif

#endif

/* ---- Lines ---- */

/* All under labels_lock. */
static bool reading;
static PyObject *module_call; /* the code that runs a module, with it as its first argument */
static PyObject *prefixes;    /* of (str, bool): whether files that start so are the user's. The first match counts */

static bool starts_with(PyObject *text, PyObject *prefix) {
    Py_ssize_t length = PyUnicode_GET_LENGTH(prefix);
    if (PyUnicode_GET_LENGTH(text) < length) return false;
    if (PyUnicode_KIND(text) == PyUnicode_KIND(prefix))
        return !memcmp(PyUnicode_DATA(text), PyUnicode_DATA(prefix), (size_t)length * PyUnicode_KIND(text));
    for (Py_ssize_t i = 0; i < length; i++)
        if (PyUnicode_READ_CHAR(text, i) != PyUnicode_READ_CHAR(prefix, i)) return false;
    return true;
}

enum owner { FRAMEWORK, PACKAGE, PROGRAM }; /* the first takes in generated code and the standard library */

static enum owner work_out_owner(PyObject *file) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(prefixes); i++) {
        PyObject *rule = PyTuple_GET_ITEM(prefixes, i);
        if (!starts_with(file, PyTuple_GET_ITEM(rule, 0))) continue;
        if (PyTuple_GET_ITEM(rule, 1) != Py_True) return FRAMEWORK;
        break;
    }
    static char name[MAX_LABEL_BYTES];
    append_unicode(name, 0, file);
    if (strstr(name, "/torchinductor_")) return FRAMEWORK; /* where torch.compile writes, unless told otherwise */
    return strstr(name, "/site-packages/") || strstr(name, "/dist-packages/") ? PACKAGE : PROGRAM;
}

/* Stands for a file's name without reading all of it. Another may come to have its address, but hardly its end too. */
static uint64_t key_of(PyObject *file) {
    size_t bytes = (size_t)PyUnicode_GET_LENGTH(file) * PyUnicode_KIND(file);
    uint64_t end = 0;
    if (bytes >= sizeof end) memcpy(&end, (char *)PyUnicode_DATA(file) + bytes - sizeof end, sizeof end);
    return optap_hash_step(end + bytes, (uintptr_t)file);
}

static enum owner owner_of(frame_t *frame) {
    static struct {
        uint64_t key;
        enum owner owner;
    } recent[1024];
    PyObject *file = code_of(frame)->co_filename;
    uint64_t key = key_of(file);
    __auto_type known = &recent[key % 1024];
    if (known->key != key) known->key = key, known->owner = work_out_owner(file);
    return known->owner;
}

static int line_of(frame_t *frame) {
    int line = PyCode_Addr2Line(code_of(frame), byte_offset_of(frame));
    return line > 0 ? line : code_of(frame)->co_firstlineno;
}

static const struct optap_label *line_label(frame_t *frame) {
    PyObject *file = code_of(frame)->co_filename;
    int line = line_of(frame);
    size_t bytes = (size_t)PyUnicode_GET_LENGTH(file) * PyUnicode_KIND(file);
    uint64_t hash = optap_hash_step(optap_hash_bytes(PyUnicode_DATA(file), bytes), (uint64_t)line);
    const struct optap_label *label = find_label(hash);
    if (label) return label;
    char text[MAX_LABEL_BYTES];
    append_unicode(text, (size_t)sprintf(text, "%d\n", line), file);
    return add_label(hash, text);
}

/* ---- Who allocates ---- */

static uint64_t hash_position(uint64_t hash, frame_t *frame) {
    if (!frame) return hash;
    PyCodeObject *code = code_of(frame);
    hash = optap_hash_step(hash + (uintptr_t)code, key_of(code->co_filename));
    return optap_hash_step(hash, (uint64_t)code->co_firstlineno << 32 | (uint32_t)byte_offset_of(frame));
}

static size_t append_line(char *text, size_t length, frame_t *frame) {
    char number[16];
    sprintf(number, "%d\x1f", line_of(frame));
    return append_text(text, length, number);
}

static const struct optap_label *spell_caller(frame_t *own, frame_t *package) {
    static char text[MAX_LABEL_BYTES];
    size_t length = own ? append_unicode(text, append_line(text, 0, own), code_of(own)->co_name) : append_text(text, 0, "\x1f");
    length = append_text(text, length, "\x1f");
    if (own) length = append_unicode(text, length, code_of(own)->co_filename);
    length = append_text(text, length, "\x1f");
    if (package) length = append_unicode(text, append_line(text, length, package), code_of(package)->co_filename);
    uint64_t hash = optap_hash_bytes(text, length);
    return find_label(hash) ?: add_label(hash, text);
}

/* Working out a line's number takes a pass over its function's table of lines. */
static const struct optap_label *caller_label(frame_t *own, frame_t *package) {
    static struct {
        uint64_t key;
        const struct optap_label *label;
    } recent[4096];
    uint64_t key = hash_position(hash_position(0, own), package);
    __auto_type known = &recent[key % 4096];
    if (known->key != key) known->key = key, known->label = spell_caller(own, package);
    return known->label;
}

const struct optap_label *optap_find_caller(const struct optap_label *otherwise) {
    int program_errno = errno;
    pthread_mutex_lock(&labels_lock);
    PyThreadState *thread = reading ? PyGILState_GetThisThreadState() : NULL;
    frame_t *own = thread ? top_frame(thread) : NULL, *package = NULL;
    for (enum owner owner; own && (owner = owner_of(own)) != PROGRAM; own = caller_of(own))
        if (owner == PACKAGE && !package) package = own;
    const struct optap_label *label = own || (package && !otherwise) ? caller_label(own, package) : otherwise;
    pthread_mutex_unlock(&labels_lock);
    errno = program_errno;
    return label;
}

/* ---- Modules ---- */

static PyObject *forget_module(PyObject *address, PyObject *reference) {
    (void)reference;
    pthread_mutex_lock(&labels_lock);
    PyObject *kept = remove_module(PyLong_AsVoidPtr(address));
    pthread_mutex_unlock(&labels_lock);
    Py_XDECREF(kept);
    Py_RETURN_NONE;
}

/* Its address may come to mean another module, so the name lasts only as long as it does. */
static PyObject *watch_module(PyObject *module) {
    static PyMethodDef forget = {"forget_module", forget_module, METH_O, NULL};
    PyObject *address = PyLong_FromVoidPtr(module), *callback = address ? PyCFunction_New(&forget, address) : NULL;
    PyObject *reference = callback ? PyWeakref_NewRef(module, callback) : NULL;
    Py_XDECREF(callback);
    Py_XDECREF(address);
    return reference;
}

/* Both have a part for each level, with dots between. The outermost module is in `classes` only. */
struct module_name {
    char path[MAX_LABEL_BYTES], classes[MAX_LABEL_BYTES];
};

static size_t append_class(char *classes, size_t length, PyObject *module) {
    size_t start = length ? append_text(classes, length, ".") : 0;
    size_t end = append_text(classes, start, Py_TYPE(module)->tp_name);
    for (char *letter = classes + start; *letter; letter++)
        if (*letter == '\n' || *letter == '.') *letter = '_';
    return end;
}

/* False if this walk has named it already: as in named_modules(), a shared module keeps its first path. */
static bool name_module(PyObject *module, const char *path, const char *classes, uint64_t walk) {
    PyObject *reference = watch_module(module);
    if (!reference) return false;
    pthread_mutex_lock(&labels_lock);
    struct named_module *named = find_module(module) ?: add_module(module);
    bool is_new = named && named->walk != walk;
    if (is_new) {
        static char text[2 * MAX_LABEL_BYTES];
        snprintf(text, sizeof text, "%.*s\n%s", MAX_LABEL_BYTES - 1, path, classes);
        uint64_t hash = optap_hash_bytes(text, strlen(text));
        named->label = find_label(hash) ?: add_label(hash, text);
        named->walk = walk;
        if (!named->reference) named->reference = reference, reference = NULL;
    }
    pthread_mutex_unlock(&labels_lock);
    Py_XDECREF(reference);
    return is_new;
}

/* Runs no Python code, which torch.compile might try to compile. */
static void name_children(PyObject *module, struct module_name *own, size_t length, uint64_t walk, int depth) {
    char *path = own->path, *classes = own->classes, *last_class = strrchr(classes, '.') ?: classes;
    size_t classes_length = strlen(classes);
    PyObject *attributes = depth < MAX_NESTING ? PyObject_GenericGetDict(module, NULL) : NULL;
    PyObject *children = attributes ? PyDict_GetItemString(attributes, "_modules") : NULL;
    PyObject *items = children && PyDict_Check(children) ? PyDict_Items(children) : NULL;
    for (Py_ssize_t i = 0; items && i < PyList_GET_SIZE(items); i++) {
        PyObject *item = PyList_GET_ITEM(items, i), *name = PyTuple_GET_ITEM(item, 0), *child = PyTuple_GET_ITEM(item, 1);
        if (child == Py_None || !PyUnicode_Check(name)) continue;
        size_t start = length ? append_text(path, length, ".") : 0, end = append_unicode(path, start, name);
        for (char *letter = path + start; *letter; letter++)
            if (*letter == '\n') *letter = ' ';
        /* torch.compile's wrapper adds no level, so that paths are the same with and without it. */
        bool is_wrapped = !strcmp(path + start, "_orig_mod");
        if (is_wrapped) path[end = length] = 0;
        append_class(classes, is_wrapped ? (size_t)(last_class - classes) : classes_length, child);
        if (name_module(child, end ? path : classes, classes, walk)) name_children(child, own, end, walk, depth + 1);
        PyErr_Clear();
    }
    Py_XDECREF(items);
    Py_XDECREF(attributes);
}

/* A module that no named one holds goes by its class, after the path of the module that called it, if any. */
static void name_tree(PyObject *module, const struct optap_label *caller) {
    static uint64_t walks;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    struct module_name own;
    const char *newline = caller ? strchr(caller->text, '\n') : NULL;
    if (caller) append_text(own.path, 0, caller->text);
    size_t length = append_class(own.path, caller ? (size_t)(newline - caller->text) : 0, module);
    append_class(own.classes, caller ? append_text(own.classes, 0, newline + 1) : 0, module);
    uint64_t walk = __atomic_add_fetch(&walks, 1, __ATOMIC_RELAXED);
    if (name_module(module, own.path, own.classes, walk)) name_children(module, &own, caller ? length : 0, walk, 0);
    PyErr_Restore(type, error, traceback);
    PyGILState_Release(gil);
}

/* Modules come innermost first. Python code has run on this thread since any op around it began, so taking the
 * GIL waits for nothing that the op's own return would not. */
static const struct optap_label *module_label(PyObject **modules, int count, const struct optap_label *caller) {
    const struct named_module *innermost = find_module(modules[0]);
    if (innermost && find_module(modules[count - 1])) return innermost->label;
    while (count-- && reading) {
        if (!find_module(modules[count])) {
            pthread_mutex_unlock(&labels_lock);
            name_tree(modules[count], caller);
            pthread_mutex_lock(&labels_lock);
        }
        const struct named_module *named = find_module(modules[count]);
        if (named) caller = named->label;
    }
    return caller;
}

static void read_frames(frame_t *top, struct optap_position *position, struct optap_site *site) {
    struct optap_position outer = *position;
    *position = (struct optap_position){top, byte_offset_of(top)};
    PyObject *modules[MAX_NESTING];
    int count = 0;
    bool has_line = false;
    for (frame_t *frame = top; frame && count < MAX_NESTING; frame = caller_of(frame)) {
        if (frame == outer.frame && byte_offset_of(frame) == outer.instruction) break;
        if ((PyObject *)code_of(frame) == module_call) {
            if (self_of(frame)) modules[count++] = self_of(frame);
        } else if (!has_line && (has_line = owner_of(frame) != FRAMEWORK)) {
            site->line = line_label(frame);
        }
    }
    if (count) site->module = module_label(modules, count, site->module);
}

void optap_find_site(struct optap_position *position, struct optap_site *site) {
    int program_errno = errno;
    pthread_mutex_lock(&labels_lock);
    PyThreadState *thread = reading ? PyGILState_GetThisThreadState() : NULL;
    frame_t *top = thread ? top_frame(thread) : NULL;
    if (top) read_frames(top, position, site);
    pthread_mutex_unlock(&labels_lock);
    errno = program_errno;
}

/* ---- Called from Python, with the GIL ---- */

OPTAP_EXPORT void optap_start_reading_frames(PyObject *module_call_code, PyObject *file_prefixes) {
    Py_INCREF(module_call_code);
    Py_INCREF(file_prefixes);
    pthread_mutex_lock(&labels_lock);
    module_call = module_call_code;
    prefixes = file_prefixes;
    reading = true;
    pthread_mutex_unlock(&labels_lock);
}

/* Before Python ends, when it frees the frames of threads that are still running. */
OPTAP_EXPORT void optap_stop_reading_frames(void) {
    pthread_mutex_lock(&labels_lock);
    reading = false;
    pthread_mutex_unlock(&labels_lock);
}
