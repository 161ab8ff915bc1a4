// Wraps a kernel that torch.compile generated in a built-in Python function, which adds no frame and no bytecode.
#pragma once

#include "optap.h"

// Of Python's stable ABI, so that the probe needs no Python headers.
extern "C" {
[[gnu::weak]] void* PyCFunction_NewEx(void* method, void* self, void* module);
[[gnu::weak]] void* PyObject_Call(void* callable, void* arguments, void* keywords);
[[gnu::weak]] void* PyTuple_GetItem(void* tuple, ptrdiff_t index);
[[gnu::weak]] char* PyBytes_AsString(void* bytes);
}

namespace optap {

// A Python tuple of the kernel, its name as bytes, and its line as in optap_site.
class GeneratedKernel {
  public:
    explicit GeneratedKernel(void* tuple) : tuple_(tuple) {}

    void* call(void* arguments, void* keywords) const { return PyObject_Call(PyTuple_GetItem(tuple_, 0), arguments, keywords); }
    char* name() const { return PyBytes_AsString(PyTuple_GetItem(tuple_, 1)); }
    char* line() const { return PyBytes_AsString(PyTuple_GetItem(tuple_, 2)); }

    template <void* (*run)(void* tuple, void* arguments, void* keywords)>
    void* wrap() const {
        static struct {
            const char* name = "kernel";
            decltype(run) function = run;
            int flags = 3;  // METH_VARARGS | METH_KEYWORDS
            const char* doc = nullptr;
        } method;
        return PyCFunction_NewEx(&method, tuple_, nullptr);
    }

  private:
    void* tuple_;
};

}  // namespace optap
