#include "farcall/jit/language/interpreter.h"

#include "farcall/jit/ops/apply.h"

namespace farcall::detail::jit {

Interpreter::Interpreter(const Graph& graph, const ScriptSource& source)
    : graph_(graph), source_(source), last_use_(graph.nodes.size()) {
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    for (const NodeId operand : graph.nodes[id].operands) last_use_[operand] = id;
  }
}

Value Interpreter::run(const List& inputs) const {
  List values = make_frame(graph_, inputs);
  for (NodeId id = graph_.input_count; id < graph_.nodes.size(); ++id) {
    const Node& node = graph_.nodes[id];
    try {
      values[id] = evaluate(node, values);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kInvalidArgument) throw;
      throw source_error(source_, node.offset, error.what());
    }
    // A long chain then needs the memory of a few tensors, not of one for each step.
    for (const NodeId operand : node.operands) {
      if (last_use_[operand] == id) values[operand] = {};
    }
  }
  return std::move(values[graph_.result]);
}

Value evaluate(const Node& node, const List& values) {
  if (node.kind == Node::Kind::kConstant) return node.constant;
  if (node.kind == Node::Kind::kTuple) {
    Tuple tuple;
    for (const NodeId item : node.operands) tuple.items.push_back(values[item]);
    return tuple;
  }
  std::array<const Value*, kMaxOperands> operands{};
  for (size_t i = 0; i < node.operands.size(); ++i) operands[i] = &values[node.operands[i]];
  return apply(*node.op, node.usage, {operands.data(), node.operands.size()});
}

List make_frame(const Graph& graph, const List& inputs) {
  List values(graph.nodes.size());
  std::copy(inputs.begin(), inputs.end(), values.begin());
  return values;
}

}  // namespace farcall::detail::jit
