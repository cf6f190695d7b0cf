#include "farcall/python/recorder.h"

namespace farcall::detail::py {
namespace {

PyObject* variable = nullptr;

nb::object variable_value() {
  PyObject* value = nullptr;
  PyContextVar_Get(variable, nullptr, &value);
  return checked(value);
}

}  // namespace

nb::object current_recorder() {
  nb::object recorder = variable_value();
  return recorder.is_none() ? nb::object() : recorder;
}

RecorderScope::RecorderScope(nb::handle recorder) {
  if (!variable_value().is(recorder)) token_ = checked(PyContextVar_Set(variable, recorder.ptr()));
}

RecorderScope::~RecorderScope() {
  if (token_ && PyContextVar_Reset(variable, token_.ptr()) != 0) PyErr_WriteUnraisable(variable);
}

void bind_recorder(nb::module_& module) {
  variable = checked(PyContextVar_New("call_recorder", Py_None)).release().ptr();
  module.attr("call_recorder") = nb::handle(variable);
}

}  // namespace farcall::detail::py
