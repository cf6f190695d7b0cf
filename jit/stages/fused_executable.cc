#include "farcall/jit/stages/fused_executable.h"

#include "farcall/jit/codegen/c_generator.h"
#include "farcall/jit/language/interpreter.h"

namespace farcall::detail::jit {
namespace {

std::optional<Dims> broadcast_sizes(const std::vector<NodeId>& ids, const List& values) {
  Dims sizes;
  for (const NodeId id : ids) {
    if (values[id].kind() != Value::Kind::kTensor) continue;
    if (!broadcast_into(sizes, values[id].as_tensor().sizes())) return std::nullopt;
  }
  return sizes;
}

}  // namespace

FusedExecutable::FusedExecutable(const Graph& graph, FusionPlan plan, std::string_view library)
    : graph_(graph), plan_(std::move(plan)), library_(library) {
  for (size_t i = 0; i < plan_.launches.size(); ++i) {
    kernels_.push_back(reinterpret_cast<BlockFunction>(library_.symbol(kernel_symbol(i))));
  }
}

std::optional<Value> FusedExecutable::run(const List& inputs) const {
  for (const FusionPlan::SizeGuard& guard : plan_.guards) {
    if (broadcast_sizes(guard.target, inputs) != broadcast_sizes(guard.result, inputs))
      return std::nullopt;
  }
  List values = make_frame(graph_, inputs);
  if (!compute_numbers(values)) return std::nullopt;
  for (size_t i = 0; i < kernels_.size(); ++i) {
    if (!launch(i, values)) return std::nullopt;
  }
  for (const NodeId id : plan_.after) values[id] = evaluate(graph_.nodes[id], values);
  return std::move(values[graph_.result]);
}

bool FusedExecutable::compute_numbers(List& values) const {
  try {
    for (const NodeId id : plan_.before) {
      values[id] = evaluate(graph_.nodes[id], values);
      if (type_of(values[id]) != plan_.types[id]) return false;
    }
    return true;
  } catch (const Error&) {
    return false;
  }
}

bool FusedExecutable::launch(size_t index, List& values) const {
  const auto& [inputs, outputs] = plan_.launches[index];
  const std::optional<Dims> sizes = broadcast_sizes(inputs, values);
  if (!sizes) return false;
  std::vector<LoopOperand> operands;
  operands.reserve(inputs.size() + outputs.size());
  for (const NodeId id : inputs) {
    const Type type = plan_.types[id];
    operands.push_back({&values[id], type.dtype, type.dtype, type.kind != Type::Kind::kTensor});
  }
  for (const NodeId id : outputs) {
    values[id] = allocate_output(*sizes, plan_.types[id].dtype, {operands.data(), inputs.size()});
    operands.push_back({&values[id], plan_.types[id].dtype});
  }
  return run_loop(kernels_[index], operands, inputs.size());
}

}  // namespace farcall::detail::jit
