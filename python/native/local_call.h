#pragma once

#include "farcall/jit/script_function.h"
#include "farcall/python/objects.h"

// Runs C++ in this process on Python's own tensors, on torch's current streams. Both need the GIL,
// and give it up meanwhile. `args` is a tuple, and `kwargs` a dict or None.
namespace farcall::detail::py {

// Null, with nothing done, if only torch can give the right result.
nb::object run_script_here(jit::ScriptFunction& script, nb::handle args, nb::handle kwargs);

nb::object run_builtin_here(const std::string& name, nb::handle args);

}  // namespace farcall::detail::py
