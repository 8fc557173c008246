// An extension module's entry point. Ops are called through torch's dispatcher, never through here.
// It uses only Python's limited API, so one build loads in Python 3.10 and every later version.
#define Py_LIMITED_API 0x030a0000
#include <Python.h>

#include <exception>

#include "common/binding.h"
#include "common/device.h"

namespace {

using torch::stable::detail::StableLibrary;

// Not freed at exit, when the dispatcher may already be gone.
StableLibrary* library = nullptr;

PyObject* unregister_kernels() {
  delete library;
  library = nullptr;
  Py_RETURN_NONE;
}

PyObject* register_kernels() {
  Py_DECREF(unregister_kernels());
  library =
      new StableLibrary(StableLibrary::Kind::IMPL, "fastdet", fastdet::device::dispatch_key(), __FILE__, __LINE__);
  for (const auto& [name, boxed] : fastdet::kernels()) library->impl(name, boxed);
  Py_RETURN_NONE;
}

PyObject* build_info() {
  const auto entries = fastdet::device::build_info();
  PyObject* info = PyDict_New();
  if (!info) return nullptr;
  for (const auto& [key, text] : entries) {
    PyObject* value = PyUnicode_FromString(text.c_str());
    const bool stored = value && PyDict_SetItemString(info, key.c_str(), value) == 0;
    Py_XDECREF(value);
    if (!stored) {
      Py_DECREF(info);
      return nullptr;
    }
  }
  return info;
}

// Calls a function that takes no arguments, and turns a C++ exception into a RuntimeError.
template <PyObject* (*function)()>
PyObject* call(PyObject*, PyObject*) {
  try {
    return function();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
}

PyMethodDef methods[] = {
    {"register_kernels", call<register_kernels>, METH_NOARGS, "Hands this module's kernels to torch's dispatcher."},
    {"unregister_kernels", call<unregister_kernels>, METH_NOARGS, "Takes them back, so another build can be used."},
    {"build_info", call<build_info>, METH_NOARGS, "Returns what this module was compiled for."},
    {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", nullptr, 0, methods};

}  // namespace

// Compiled once. The linker gives it each module's name.
PyMODINIT_FUNC PyInit__kernels() { return PyModuleDef_Init(&definition); }
