#include "farcall/rpc/request_callback.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "farcall/jit/operators.h"
#include "farcall/rpc/call.h"
#include "farcall/rpc/python_runner.h"

namespace farcall::detail {
namespace {

std::atomic<PythonRunner*> python_runner{nullptr};

Future run_operator(const Request& request) {
  if (const jit::Operator* found = jit::find_operator(request.name)) {
    return Future::ready(jit::run_operator(*found, request.args, request.kwargs));
  }
  throw Error(ErrorKind::kInvalidArgument,
              fmt::format("there is no operator '{}'. There are: {}.", request.name,
                          fmt::join(jit::operator_names(), ", ")));
}

Future run_builtin(const Request& request, const Services& services) {
  const auto service =
      request.name.starts_with(kReservedPrefix) ? services.find(request.name) : services.end();
  const Builtin& builtin = service != services.end() ? service->second : find_builtin(request.name);
  if (request.kwargs.empty()) return builtin(request.args);
  throw Error(
      ErrorKind::kInvalidArgument,
      fmt::format("builtin '{}' takes no keyword arguments. Pass them by position.", request.name));
}

Future run_script(const Request& request) {
  const auto script = request.source ? jit::ScriptFunction::define(*request.source)
                                     : jit::ScriptFunction::find(request.name);
  if (script && script->hash() == request.name) return script->call(request.args, request.kwargs);
  throw Error(ErrorKind::kScript,
              "it reads a script differently from its caller. Install the same version of farcall "
              "on both.");
}

Future run_python(const Request& request) {
  if (PythonRunner* runner = python_runner.load()) {
    return runner->run(request.name, request.args, request.kwargs,
                       request.keep_as ? Delivery::kKeep : Delivery::kReply);
  }
  throw Error(ErrorKind::kInvalidArgument,
              "it is a C++ program, and cannot run a Python callable. Call an operator, a builtin "
              "or a script function there.");
}

Future run(const Request& request, const Services& services, const std::string& worker_name) {
  try {
    switch (request.kind) {
      case TargetKind::kOperator:
        return run_operator(request);
      case TargetKind::kBuiltin:
        return run_builtin(request, services);
      case TargetKind::kScript:
        return run_script(request);
      case TargetKind::kPython:
        return run_python(request);
    }
    __builtin_unreachable();  // decode_request() has checked the kind.
  } catch (...) {
    const Error error = current_error();
    return Future::failed({error.kind(),
                           fmt::format("on worker '{}': {}", worker_name, error.what()),
                           error.cause()});
  }
}

}  // namespace

void set_python_runner(PythonRunner& runner) { python_runner = &runner; }

RequestCallback make_request_callback(std::string worker_name, Services services,
                                      std::shared_ptr<OwnedValues> owned) {
  return [worker_name = std::move(worker_name), services = std::move(services),
          owned = std::move(owned)](const std::shared_ptr<IncomingCall>& call,
                                    const Message& message) {
    const CallScope scope(call);
    const Request request = decode_request(message);
    const Future result = run(request, services, worker_name);
    return request.keep_as ? owned->keep(*request.keep_as, result) : result;
  };
}

}  // namespace farcall::detail
