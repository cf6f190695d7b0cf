#include "farcall/jit/language/graph.h"

namespace farcall::detail::jit {
namespace {

void require(bool condition) {
  if (!condition) throw Error(ErrorKind::kInvalidArgument, "a graph is malformed");
}

// A number from 0 up to, but not including, `limit`.
size_t index_below(const Value& value, size_t limit) {
  require(value.as_int() >= 0 && static_cast<size_t>(value.as_int()) < limit);
  return value.as_int();
}

Node node_from_value(const Value& value, size_t id) {
  const List& fields = value.items();
  require(fields.size() == 4);
  Node node;
  node.kind = static_cast<Node::Kind>(index_below(fields[0], size_t(Node::Kind::kTuple) + 1));
  for (const Value& operand : fields[1].items()) node.operands.push_back(index_below(operand, id));
  node.usage = static_cast<Usage>(index_below(fields[3], size_t(Usage::kInPlace) + 1));
  if (node.kind == Node::Kind::kOperator) {
    node.op = find_form(fields[2].as_string());
    require(node.op != nullptr && node.op->operand_count == node.operands.size());
  } else {
    node.constant = fields[2];
    require(node.kind == Node::Kind::kTuple || node.operands.empty());
  }
  return node;
}

}  // namespace

Graph without_dead_nodes(const Graph& graph) {
  std::vector<bool> live(graph.nodes.size());
  live[graph.result] = true;
  for (size_t id = graph.nodes.size(); id-- > 0;) {
    if (!live[id]) continue;
    for (const NodeId operand : graph.nodes[id].operands) live[operand] = true;
  }
  Graph pruned{.input_count = graph.input_count};
  std::vector<NodeId> new_ids(graph.nodes.size());
  for (size_t id = 0; id < graph.nodes.size(); ++id) {
    if (!live[id] && id >= graph.input_count) continue;
    Node node = graph.nodes[id];
    for (NodeId& operand : node.operands) operand = new_ids[operand];
    new_ids[id] = pruned.add(std::move(node));
  }
  pruned.result = new_ids[graph.result];
  return pruned;
}

Value to_value(const Graph& graph) {
  List nodes;
  for (const Node& node : graph.nodes) {
    nodes.emplace_back(List{
        static_cast<int>(node.kind), List(node.operands.begin(), node.operands.end()),
        node.op != nullptr ? Value(node.op->schema) : node.constant, static_cast<int>(node.usage)});
  }
  return List{std::move(nodes), graph.result};
}

Graph graph_from_value(const Value& value) {
  require(value.items().size() == 2);
  Graph graph;
  for (const Value& item : value.items()[0].items()) {
    const NodeId id = graph.add(node_from_value(item, graph.nodes.size()));
    if (graph.nodes[id].kind == Node::Kind::kInput) require(id == graph.input_count++);
  }
  graph.result = index_below(value.items()[1], graph.nodes.size());
  return graph;
}

}  // namespace farcall::detail::jit
