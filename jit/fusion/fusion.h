#pragma once

#include <vector>

#include "farcall/jit/language/graph.h"

namespace farcall::detail::jit {

// One pass over memory: elementwise operators, from typed inputs to a tuple of equally sized
// outputs.
struct Kernel {
  Graph body;
  std::vector<Type> input_types;
};

// How a graph runs as kernels, for one set of argument types and any sizes. The ids are the
// graph's.
struct FusionPlan {
  struct Launch {
    std::vector<NodeId> inputs;
    std::vector<NodeId> outputs;
  };

  // For x += y, whose x must be as large as x + y: the tensors that those two are computed from.
  struct SizeGuard {
    std::vector<NodeId> target;
    std::vector<NodeId> result;
  };

  std::vector<Type> types;  // For each node.
  std::vector<SizeGuard> guards;
  std::vector<NodeId> before;  // Constants and arithmetic on numbers, which are interpreted.
  std::vector<Launch> launches;
  std::vector<NodeId> after;  // Tuples.
};

struct Fusion {
  FusionPlan plan;
  std::vector<Kernel> kernels;  // For each launch. None if no operator gives a tensor.
};

// `inputs` are those of a call that the interpreter has answered. Nothing of them is kept.
Fusion fuse(const Graph& graph, const List& inputs);

}  // namespace farcall::detail::jit
