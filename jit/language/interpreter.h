#pragma once

#include <vector>

#include "farcall/jit/language/graph.h"

namespace farcall::detail::jit {

// Stage 0: runs a graph one operator at a time. Usable from any thread.
class Interpreter {
 public:
  // Both must outlive it.
  Interpreter(const Graph& graph, const ScriptSource& source);

  const Graph& graph() const { return graph_; }

  // Takes a value for each input. Throws kScript, showing the line, if they do not fit an operator.
  Value run(const List& inputs) const;

 private:
  const Graph& graph_;
  const ScriptSource& source_;
  std::vector<NodeId> last_use_;  // For each node, the last that reads it.
};

// The value of a node other than an input, given `values` by NodeId. Throws kInvalidArgument.
Value evaluate(const Node& node, const List& values);

// Room for every node's value, with the inputs in place.
List make_frame(const Graph& graph, const List& inputs);

}  // namespace farcall::detail::jit
