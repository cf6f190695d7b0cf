#include <nanobind/stl/string.h>

#include "farcall/python/bindings.h"
#include "farcall/python/future.h"
#include "farcall/python/gil.h"
#include "farcall/python/streams.h"
#include "farcall/python/targets.h"
#include "farcall/python/to_python.h"
#include "farcall/python/worker_name.h"
#include "farcall/runtime/runtime.h"

namespace farcall::detail::py {
namespace {

// The arguments of rpc_sync(), rpc_async() and remote(), translated so that the call can start with
// the GIL released. The Python objects must outlive it.
class OutgoingCall {
 public:
  OutgoingCall(nb::handle to, nb::handle function, nb::handle args, nb::handle kwargs,
               double timeout)
      : to_(to_worker_name(to)),
        request_(make_request(function, args, kwargs)),
        options_{to_timeout(timeout), std::move(request_.arguments.kwargs)},
        streams_(sends_device_tensor()) {}

  TensorFlavor flavor() const { return request_.arguments.flavor; }

  Future start() const {
    return farcall::rpc_async(to_, *request_.target, request_.arguments.args, options_);
  }

  RRef start_remote() const {
    return farcall::remote(to_, *request_.target, request_.arguments.args, options_);
  }

 private:
  bool sends_device_tensor() const {
    const List& args = request_.arguments.args;
    return std::any_of(args.begin(), args.end(), has_device_tensor) ||
           std::any_of(options_.kwargs.begin(), options_.kwargs.end(),
                       [](const auto& entry) { return has_device_tensor(entry.second); });
  }

  const WorkerName to_;
  Request request_;
  const CallOptions options_;
  const RuntimeOnTorchStreams streams_;
};

struct PythonRRef {
  RRef rref;
  TensorFlavor flavor;
};

Future wait_or_cancel(Future reply) {
  try {
    reply.wait_until(kNever);
  } catch (const std::exception&) {
    reply.cancel();  // After Ctrl-C nobody can reach this future.
    throw;
  }
  return reply;
}

nb::object rpc_sync(nb::handle to, nb::handle function, nb::handle args, nb::handle kwargs,
                    double timeout) {
  const OutgoingCall call(to, function, args, kwargs, timeout);
  const Future reply = without_gil([&] { return wait_or_cancel(call.start()); });
  return ToPython(call.flavor())(value_on_torch_streams(reply));
}

PythonFuture rpc_async(nb::handle to, nb::handle function, nb::handle args, nb::handle kwargs,
                       double timeout) {
  const OutgoingCall call(to, function, args, kwargs, timeout);
  return {without_gil([&] { return call.start(); }), call.flavor()};
}

PythonRRef remote(nb::handle to, nb::handle function, nb::handle args, nb::handle kwargs,
                  double timeout) {
  const OutgoingCall call(to, function, args, kwargs, timeout);
  return {without_gil([&] { return call.start_remote(); }), call.flavor()};
}

template <class Fetch>
nb::object fetch(const PythonRRef& self, Fetch get_value) {
  const RuntimeOnTorchStreams streams(true);  // Which devices the value is on is not yet known.
  return ToPython(self.flavor)(without_gil(get_value));
}

nb::object to_here(const PythonRRef& self, double seconds) {
  return fetch(self, [&, timeout = to_timeout(seconds)] { return self.rref.to_here(timeout); });
}

nb::object local_value(const PythonRRef& self) {
  return fetch(self, [&] { return self.rref.local_value(); });
}

bool confirmed_by_owner(const PythonRRef& self) {
  const Future& created = self.rref.created();
  return self.rref.is_owner() || without_gil([&] { return created.done() && !created.error(); });
}

template <class Function>
void bind_call(nb::module_& module, const char* name, Function function, const char* doc) {
  module.def(name, function, nb::arg("to").none(), nb::arg("func").none(),
             nb::arg("args") = nb::none(), nb::arg("kwargs") = nb::none(),
             nb::arg("timeout") = -1.0, doc);
}

}  // namespace

void bind_calls(nb::module_& module) {
  nb::class_<PythonRRef>(module, "RRef", nb::is_generic(), nb::is_weak_referenceable(),
                         "A result of remote(), which its owner keeps while this handle lives.")
      .def("to_here", to_here, nb::arg("timeout") = -1.0,
           "Waits for the value and returns a copy, or on the owner the value itself.")
      .def("local_value", local_value, "Waits for the value and returns it. Only on the owner.")
      .def("owner", [](const PythonRRef& self) { return self.rref.owner(); })
      .def("owner_name", [](const PythonRRef& self) { return self.rref.owner().name; })
      .def("is_owner", [](const PythonRRef& self) { return self.rref.is_owner(); })
      .def("confirmed_by_owner", confirmed_by_owner, "Whether the owner has made the value.")
      .def(
          "__repr__",
          [](const PythonRRef& self) { return "<RRef owned by '" + self.rref.owner().name + "'>"; })
      .def("__reduce__", [](nb::handle) {
        throw nb::type_error("an RRef cannot be sent or pickled. Send what its to_here() returns.");
      });

  bind_call(module, "rpc_sync", rpc_sync,
            "Runs func(*args, **kwargs) on worker `to`, and returns its result.");
  bind_call(module, "rpc_async", rpc_async,
            "Starts func(*args, **kwargs) on worker `to`, and returns a Future of its result.");
  bind_call(module, "remote", remote,
            "Starts func(*args, **kwargs) on worker `to`, which keeps the result for an RRef.");
}

}  // namespace farcall::detail::py
