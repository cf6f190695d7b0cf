#pragma once

#include <vector>

#include "farcall/jit/language/source_error.h"
#include "farcall/jit/ops/typing.h"

// What a script computes, in static single assignment form. It has no types: one graph serves every
// kind of argument.
namespace farcall::detail::jit {

// A node's place in its graph, which also names the one value that it makes.
using NodeId = uint32_t;

struct Node {
  enum class Kind : uint8_t { kInput, kConstant, kOperator, kTuple };  // Part of hashes and jobs.

  Kind kind = Kind::kInput;
  std::vector<NodeId> operands;  // Earlier nodes.
  Value constant;
  const Operator* op = nullptr;
  Usage usage = Usage::kTorch;
  Offset offset = 0;  // Only for messages.
};

struct Graph {
  std::vector<Node> nodes;  // The inputs come first.
  size_t input_count = 0;
  NodeId result = 0;

  NodeId add(Node node) {
    nodes.push_back(std::move(node));
    return static_cast<NodeId>(nodes.size() - 1);
  }
};

// Keeps the inputs, and whatever the result depends on.
Graph without_dead_nodes(const Graph& graph);

// Everything but the offsets, ready for encode_value().
Value to_value(const Graph& graph);

// Throws unless `value` is a well-formed graph.
Graph graph_from_value(const Value& value);

}  // namespace farcall::detail::jit
