#pragma once

#include "farcall/jit/language/graph.h"
#include "farcall/jit/language/signature.h"

namespace farcall::detail::jit {

struct Program {
  Signature signature;
  Graph graph;  // It has an input for each parameter.
};

// Turns a script into a graph, with arithmetic on constants done and unused values dropped. Throws
// kScript.
Program lower(const ScriptSource& source);

}  // namespace farcall::detail::jit
