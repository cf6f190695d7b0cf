#include "farcall/python/profiler.h"

namespace farcall::detail::py {

// Every call asks, so this reads the flag that torch keeps in Python for the purpose.
bool torch_is_profiling() {
  static const nb::handle flag = interned("_is_profiler_enabled");
  static const nb::handle module_name = interned("torch.autograd.profiler");
  static PyObject* globals = nullptr;
  if (globals == nullptr) {
    const nb::object module = imported_module(module_name);
    if (!module || !PyModule_Check(module.ptr())) return false;
    globals = nb::borrow(PyModule_GetDict(module.ptr())).release().ptr();
  }
  return PyDict_GetItem(globals, flag.ptr()) == Py_True;
}

void ProfiledRange::begin(const std::string& name) {
  static ImportedFunction record_function("torch.autograd.profiler", "record_function");
  nb::object range =
      record_function(checked(PyUnicode_DecodeUTF8(name.data(), name.size(), "replace")));
  call(range.attr("__enter__"));
  range_ = std::move(range);
}

void ProfiledRange::end() noexcept {
  try {
    call(range_.attr("__exit__"), nb::none(), nb::none(), nb::none());
  } catch (nb::python_error& error) {
    error.discard_as_unraisable(range_);
  } catch (const std::exception&) {
    PyErr_WriteUnraisable(range_.ptr());
  }
}

}  // namespace farcall::detail::py
