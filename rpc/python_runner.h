#pragma once

#include <string_view>

#include "farcall/core/future.h"
#include "farcall/rpc/target.h"

namespace farcall::detail {

// Runs the calls whose target is a Python callable. Called from any thread, with the call's streams
// current and current_call() set.
class PythonRunner {
 public:
  virtual ~PythonRunner() = default;

  // `name` is the target's, which means nothing to the runtime. A result that is to be kept should
  // be the live object; one for a reply is best made portable at once, while the GIL is held
  // anyway. Throwing is as good as a failed future.
  virtual Future run(std::string_view name, const List& args, const Dict& kwargs,
                     Delivery delivery) = 0;

  // A Python object, live or pickled, as a script would get it for an argument. No call is set.
  virtual Value readable(const Value& object) { return object; }
};

// Serves every worker in this process, and must never be destroyed.
void set_python_runner(PythonRunner& runner);

// Null in a C++ program.
PythonRunner* python_runner();

}  // namespace farcall::detail
