#include "farcall/python/targets.h"

#include <nanobind/stl/string.h>

#include "farcall/jit/ops/operators.h"
#include "farcall/jit/ops/type.h"
#include "farcall/jit/script_function.h"
#include "farcall/python/bindings.h"
#include "farcall/python/gil.h"
#include "farcall/python/import_path.h"
#include "farcall/python/to_python.h"
#include "farcall/python/torch.h"

namespace farcall::detail::py {
namespace {

// An operator, a builtin or a script.
struct NativeTarget {
  std::shared_ptr<const Target> target;

  jit::ScriptFunction& script() const { return *target->script(); }
};

PyTypeObject* native_target_type = nullptr;

[[noreturn]] void throw_wrong_type(const std::string& rule, nb::handle given) {
  const std::string text = rule + ", but got " + nb::inst_name(given).c_str();
  throw nb::type_error(text.c_str());
}

bool operators_take(const Value& value) {
  if (value.kind() == Value::Kind::kList || value.kind() == Value::Kind::kTuple) {
    return std::all_of(value.items().begin(), value.items().end(), operators_take);
  }
  return value.kind() != Value::Kind::kTensor || jit::type_of(value).is_tensor();
}

// Whether a script must run as the Python function that it was made from.
bool needs_torch(const Arguments& arguments) {
  if (arguments.has_opaque_tensor) return true;
  if (arguments.flavor < TensorFlavor::kTorch) return false;
  if (arguments.flavor == TensorFlavor::kTorchRequiringGrad && gradients_are_on()) return true;
  return !std::all_of(arguments.args.begin(), arguments.args.end(), operators_take) ||
         !std::all_of(arguments.kwargs.begin(), arguments.kwargs.end(),
                      [](const auto& entry) { return operators_take(entry.second); });
}

Request python_request(nb::handle function, nb::handle args, nb::handle kwargs) {
  if (PyCallable_Check(function.ptr()) == 0) {
    throw_wrong_type("func must be a callable, an operator, a builtin or a script", function);
  }
  if (std::shared_ptr<const Target> target = target_by_name(function)) {
    if (std::optional<Arguments> arguments = plain_arguments(args, kwargs)) {
      return {std::move(target), std::move(*arguments)};
    }
  }
  const nb::object name = nb::getattr(function, "__qualname__", nb::handle());
  const nb::str label = name ? nb::str(name) : nb::inst_name(function);
  return {std::make_shared<const Target>(TargetKind::kPython,
                                         std::string(kPickledCall).append(utf8(label))),
          {.args = {to_pickle(nb::make_tuple(function, args, kwargs))}}};
}

nb::object run_script(nb::handle self, const nb::args& args, const nb::kwargs& kwargs) {
  const Arguments arguments = readable_arguments(args, kwargs);
  if (needs_torch(arguments)) {
    return checked(vectorcall(nb::getattr(self, "__wrapped__").ptr(),
                              PySequence_Fast_ITEMS(args.ptr()), args.size(), kwargs.ptr()));
  }
  jit::ScriptFunction& script = nb::cast<const NativeTarget&>(self).script();
  return ToPython(arguments.flavor)(
      without_gil([&] { return script.call(arguments.args, arguments.kwargs).wait(); }));
}

struct NativeScript : NativeTarget {};

void define_script(NativeScript* self, std::string text, std::string file, int first_line,
                   const nb::dict& globals) {
  const jit::ScriptSource source{std::move(text), std::move(file), first_line,
                                 readable_arguments(nb::tuple(), globals).kwargs};
  auto script = without_gil([&] { return jit::ScriptFunction::define(source); });
  new (self) NativeScript{{std::make_shared<const Target>(std::move(script))}};
}

nb::dict script_stats(const NativeScript& self) {
  const jit::ScriptStats stats = without_gil([&] { return self.script().stats(); });
  nb::list calls_by_stage;
  for (const uint64_t calls : stats.calls_by_stage) calls_by_stage.append(calls);
  nb::dict result;
  result["variants"] = stats.variants;
  result["stage"] = stats.stage;
  result["calls_by_stage"] = calls_by_stage;
  result["compile_jobs"] = stats.compile_jobs;
  result["cache_hits"] = stats.cache_hits;
  result["failed_jobs"] = stats.failed_jobs;
  return result;
}

bool wait_until_compiled(const NativeScript& self, double timeout) {
  const Deadline deadline = deadline_after(to_timeout(timeout).value_or(Duration::zero()));
  return without_gil([&] { return self.script().wait_until_compiled(deadline); });
}

}  // namespace

nb::object as_tuple(nb::handle args) {
  if (args.is_none()) return nb::tuple();
  if (PyTuple_Check(args.ptr())) return nb::borrow(args);
  if (PyList_Check(args.ptr())) return checked(PyList_AsTuple(args.ptr()));
  throw_wrong_type("args must be a tuple or a list, as in args=(x,)", args);
}

nb::object as_keywords(nb::handle kwargs) {
  if (kwargs.is_none()) return nb::none();
  if (!PyDict_Check(kwargs.ptr()) && !nb::hasattr(kwargs, "keys")) {
    throw_wrong_type("kwargs must be a dict", kwargs);
  }
  nb::object dict =
      PyDict_CheckExact(kwargs.ptr()) ? nb::borrow(kwargs) : nb::dict().type()(kwargs);
  if (PyArg_ValidateKeywordArguments(dict.ptr()) == 0) throw nb::python_error();
  return dict;
}

Request make_request(nb::handle function, nb::handle args, nb::handle kwargs) {
  const nb::object tuple = as_tuple(args);
  const nb::object keywords = as_keywords(kwargs);
  if (PyObject_TypeCheck(function.ptr(), native_target_type) == 0) {
    return python_request(function, tuple, keywords);
  }
  Request request{nb::cast<const NativeTarget&>(function).target,
                  readable_arguments(tuple, keywords)};
  if (request.target->kind() == TargetKind::kScript && needs_torch(request.arguments)) {
    return python_request(nb::getattr(function, "__wrapped__"), tuple, keywords);
  }
  return request;
}

void bind_targets(nb::module_& module) {
  nb::class_<NativeTarget> target(module, "Target");
  native_target_type = reinterpret_cast<PyTypeObject*>(target.ptr());
  target.def("__init__", [](NativeTarget* self, bool is_operator, std::string name) {
    new (self) NativeTarget{std::make_shared<const Target>(is_operator ? op(std::move(name))
                                                                       : builtin(std::move(name)))};
  });

  nb::class_<NativeScript, NativeTarget>(module, "Script")
      .def("__init__", define_script)
      .def("__call__", run_script)
      .def("stats", script_stats, "Counts of variants, calls by stage and compile jobs.")
      .def("wait_until_compiled", wait_until_compiled, nb::arg("timeout") = 0.0,
           "Waits for the kernels of the inputs seen so far. False on a time-out; 0 means none.");

  module.def("operator_names", [] {
    nb::list names;
    for (const std::string_view name : jit::operator_names()) names.append(to_str(name));
    return names;
  });
}

}  // namespace farcall::detail::py
