#include "farcall/python/targets.h"

#include <nanobind/stl/string.h>

#include "farcall/jit/language/syntax.h"
#include "farcall/jit/ops/operators.h"
#include "farcall/jit/script_function.h"
#include "farcall/python/bindings.h"
#include "farcall/python/gil.h"
#include "farcall/python/import_path.h"
#include "farcall/python/local_call.h"
#include "farcall/python/timeouts.h"
#include "farcall/python/to_python.h"
#include "farcall/python/torch.h"
#include "farcall/rpc/call_label.h"

namespace farcall::detail::py {
namespace {

// An operator, a builtin or a script.
struct NativeTarget {
  std::shared_ptr<const Target> target;

  jit::ScriptFunction& script() const { return *target->script(); }
};

// A script's attribute: the Python function that computes the same in torch.
constexpr const char* kInTorch = "_in_torch";

PyTypeObject* native_target_type = nullptr;

[[noreturn]] void throw_wrong_type(const std::string& rule, nb::handle given) {
  const std::string text = rule + ", but got " + nb::inst_name(given).c_str();
  throw nb::type_error(text.c_str());
}

// Whether a script must run on its callee as the Python function that it was made from.
bool needs_torch(const Arguments& arguments) {
  return arguments.has_unusual_tensor ||
         (arguments.flavor == TensorFlavor::kTorchRequiringGrad && gradients_are_on());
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
  return {std::make_shared<const Target>(
              TargetKind::kPython, std::string(kPickledCall).append(utf8(label_of(function)))),
          {.args = {to_pickle(nb::make_tuple(function, args, kwargs))}}};
}

nb::object run_script(nb::handle self, const nb::args& args, const nb::kwargs& kwargs) {
  jit::ScriptFunction& script = nb::cast<const NativeTarget&>(self).script();
  if (nb::object result = run_script_here(script, args, kwargs)) return result;
  return apply(nb::getattr(self, kInTorch), args, kwargs);
}

struct NativeScript : NativeTarget {};

jit::ScriptSource::ByName<Value> by_name(nb::handle dict) {
  jit::ScriptSource::ByName<Value> values;
  for (const auto& [key, value] : readable_arguments(nb::tuple(), dict).kwargs) {
    values[key.as_string()] = value;
  }
  return values;
}

// From a farcall._script_source.Source.
jit::ScriptSource to_source(nb::handle given) {
  jit::ScriptSource source{.text = nb::cast<std::string>(given.attr("text")),
                           .file = nb::cast<std::string>(given.attr("file")),
                           .first_line = nb::cast<int>(given.attr("first_line")),
                           .globals = by_name(given.attr("globals")),
                           .defaults = by_name(given.attr("defaults"))};
  if (!given.attr("dynamic").is_none()) source.dynamic = nb::cast<bool>(given.attr("dynamic"));
  for (const auto& [name, full_name] : by_name(given.attr("names"))) {
    source.names[name] = full_name.as_string();
  }
  for (const auto [name, callee] : nb::cast<nb::dict>(given.attr("scripts"))) {
    const auto& script = nb::cast<const NativeScript&>(callee).target->script();
    source.scripts[std::string(utf8(name))] = {script, &script->source()};
  }
  return source;
}

void define_script(NativeScript* self, nb::handle given) {
  const jit::ScriptSource source = to_source(given);
  auto script = without_gil([&] { return jit::ScriptFunction::define(source); });
  new (self) NativeScript{{std::make_shared<const Target>(std::move(script))}};
}

nb::list script_attributes(const NativeScript& self) {
  nb::list names;
  for (const std::string& name : self.script().attributes()) names.append(to_str(name));
  return names;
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
  const Deadline deadline = deadline_after(to_wait_limit(timeout));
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

nb::str label_of(nb::handle function) {
  const nb::object name = nb::getattr(function, "__qualname__", nb::handle());
  return name ? nb::str(name) : nb::inst_name(function);
}

void relabel(Request& request, std::string_view label) {
  if (request.target->kind() != TargetKind::kPython) return;
  request.target = std::make_shared<const Target>(
      TargetKind::kPython, (request.target->name() + kLabelMark).append(label));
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
    return python_request(nb::getattr(function, kInTorch), tuple, keywords);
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
      .def("_attributes", script_attributes)
      .def("_fetches", [](const NativeScript& self) { return self.script().fetches(); })
      .def("stats", script_stats, "Counts of variants, calls by stage and compile jobs.")
      .def("wait_until_compiled", wait_until_compiled, nb::arg("timeout") = 0.0,
           "Waits for the kernels of the inputs seen so far. False on a time-out; 0 means none.");

  module.def("check_script_syntax",
             [](nb::handle given) { jit::parse_function(to_source(given)); });
  module.def("run_builtin", [](const std::string& name, const nb::tuple& args) {
    return run_builtin_here(name, args);
  });
  module.def("operator_names", [] {
    nb::list names;
    for (const std::string_view name : jit::operator_names()) names.append(to_str(name));
    return names;
  });
}

}  // namespace farcall::detail::py
