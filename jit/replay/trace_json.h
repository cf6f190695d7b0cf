#pragma once

#include "farcall/jit/fusion/trace.h"

namespace farcall::detail::jit {

Value to_json_value(const Trace& trace);

// Throws kInvalidArgument unless it is a trace that the tracer could have made.
Trace trace_from_json(const Value& json, Device device);

}  // namespace farcall::detail::jit
