#pragma once

#include "farcall/python/objects.h"

// The context variable farcall._core.call_recorder. While it holds an object, calls go through its
// rewrite() and fetches through its fetch(), which is how farcall.autograd sees them. rewrite()
// returns the function, args and kwargs to send, and None or a function that turns the reply into
// the result. All of it needs the GIL.
namespace farcall::detail::py {

// Null if there is none.
nb::object current_recorder();

// Makes `recorder`, which may be None, the current one until the end of the scope.
class RecorderScope {
 public:
  explicit RecorderScope(nb::handle recorder);
  ~RecorderScope();
  RecorderScope(const RecorderScope&) = delete;
  RecorderScope& operator=(const RecorderScope&) = delete;

 private:
  nb::object token_;
};

void bind_recorder(nb::module_& module);

}  // namespace farcall::detail::py
