#pragma once

#include <string_view>

#include "farcall/jit/fusion/trace.h"

namespace farcall::detail::jit {

// A rewrite that leaves a trace's results and faults as they are.
struct TracePass {
  std::string_view name;
  void (*run)(Trace& trace);
};

// In the order that they run.
std::span<const TracePass> trace_passes();

}  // namespace farcall::detail::jit
