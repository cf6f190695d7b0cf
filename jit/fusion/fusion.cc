#include "farcall/jit/fusion/fusion.h"

#include <map>
#include <set>

#include "farcall/jit/language/interpreter.h"

namespace farcall::detail::jit {
namespace {

class Fuser {
 public:
  explicit Fuser(const Graph& graph)
      : graph_(graph), fused_(graph.nodes.size()), sources_(graph.nodes.size()) {}

  Fusion run(const List& inputs) {
    List values = make_frame(graph_, inputs);
    for (NodeId id = 0; id < graph_.nodes.size(); ++id) plan_.types.push_back(place(id, values));
    std::vector<Kernel> kernels;
    for (const auto& [sources, outputs] : outputs_by_sources()) {
      plan_.launches.push_back({.outputs = {outputs.begin(), outputs.end()}});
      kernels.push_back(extract(plan_.launches.back()));
    }
    return {std::move(plan_), std::move(kernels)};
  }

 private:
  using Ids = std::set<NodeId>;

  // Decides when a node runs, and returns its type. Numbers are computed rather than inferred,
  // since the type of 2 ** n depends on n.
  Type place(NodeId id, List& values) {
    const Node& node = graph_.nodes[id];
    if (node.kind == Node::Kind::kInput) {
      if (type_of(values[id]).kind == Type::Kind::kTensor) sources_[id] = {id};
      return type_of(values[id]);
    }
    if (node.kind == Node::Kind::kTuple) {
      plan_.after.push_back(id);
      return {};
    }
    std::vector<Type> operands;
    for (const NodeId operand : node.operands) {
      operands.push_back(plan_.types[operand]);
      sources_[id].insert(sources_[operand].begin(), sources_[operand].end());
    }
    if (node.kind == Node::Kind::kConstant || gives_number(node.usage, operands)) {
      plan_.before.push_back(id);
      values[id] = evaluate(node, values);
      return type_of(values[id]);
    }
    fused_[id] = true;
    const Ids& target = sources_[node.operands[0]];
    if (node.usage == Usage::kInPlace && operands[0].is_tensor() && target != sources_[id]) {
      plan_.guards.push_back(
          {{target.begin(), target.end()}, {sources_[id].begin(), sources_[id].end()}});
    }
    return infer_typing(*node.op, node.usage, operands).result;
  }

  // Outputs that come from the same tensors have the same sizes in every call, so they can share a
  // kernel.
  std::map<Ids, Ids> outputs_by_sources() const {
    std::map<Ids, Ids> groups;
    const auto add = [&](NodeId id) {
      if (fused_[id]) groups[sources_[id]].insert(id);
    };
    add(graph_.result);
    for (const NodeId tuple : plan_.after) {
      for (const NodeId item : graph_.nodes[tuple].operands) add(item);
    }
    return groups;
  }

  // Copies out what the launch's outputs need, and fills in its inputs.
  Kernel extract(FusionPlan::Launch& launch) const {
    Ids needed(launch.outputs.begin(), launch.outputs.end());
    for (NodeId id = graph_.nodes.size(); id-- > 0;) {
      if (!fused_[id] || !needed.contains(id)) continue;
      needed.insert(graph_.nodes[id].operands.begin(), graph_.nodes[id].operands.end());
    }
    Kernel kernel;
    std::map<NodeId, NodeId> inner_ids;
    // In the order of use, so that the output is laid out like the tensor that the interpreter
    // would have followed.
    for (const NodeId id : needed) {
      if (!fused_[id]) continue;
      for (const NodeId operand : graph_.nodes[id].operands) {
        const bool is_inner =
            fused_[operand] || graph_.nodes[operand].kind == Node::Kind::kConstant;
        if (is_inner || inner_ids.contains(operand)) continue;
        inner_ids[operand] = kernel.body.add({Node::Kind::kInput});
        kernel.input_types.push_back(plan_.types[operand]);
        launch.inputs.push_back(operand);
      }
    }
    kernel.body.input_count = launch.inputs.size();
    const auto copy = [&](Node node) {
      for (NodeId& operand : node.operands) operand = inner_ids[operand];
      return kernel.body.add(std::move(node));
    };
    for (const NodeId id : needed) {
      if (!inner_ids.contains(id)) inner_ids[id] = copy(graph_.nodes[id]);
    }
    kernel.body.result = copy({Node::Kind::kTuple, launch.outputs});
    return kernel;
  }

  const Graph& graph_;
  FusionPlan plan_;
  std::vector<bool> fused_;
  std::vector<Ids> sources_;  // For each node, the inputs that give it its sizes.
};

}  // namespace

Fusion fuse(const Graph& graph, const List& inputs) { return Fuser(graph).run(inputs); }

}  // namespace farcall::detail::jit
