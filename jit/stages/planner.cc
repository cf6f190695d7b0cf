#include "farcall/jit/stages/planner.h"

#include "farcall/jit/language/program.h"

namespace farcall::detail::jit {
namespace {

// Unrolled loops make a variant for each number of turns.
constexpr size_t kVariantsWithUnrolling = 3;

bool has_state(const Value& leaf) {
  return leaf.kind() == Value::Kind::kTensor || leaf.kind() == Value::Kind::kInt ||
         leaf.kind() == Value::Kind::kFloat;
}

}  // namespace

Planner::Planner(const Program& program)
    : program_(program), shapes_(program), variants_(program.signature.name) {}

std::shared_ptr<const Plan> Planner::plan(const Frame& frame, const Snapshot& snapshot) {
  const Unrolling unrolling = variants_.count_at(frame.place) < kVariantsWithUnrolling
                                  ? Unrolling::kManyTurns
                                  : Unrolling::kOneTurn;
  std::optional<Traced> traced = trace_segment(program_, frame, snapshot.leaves, unrolling);
  if (!traced) return nullptr;
  auto& [segment, trace] = *traced;
  if (trace.statements.empty()) return std::make_shared<const Plan>(std::move(segment));

  const Device device = trace.buffers[trace.statements[0].out().buffer].device;
  const DeviceLimits limits = platform_for(device).limits(device);
  Fusion fusion = fuse(trace, limits);
  if (fusion.kernels.empty()) return std::make_shared<const Plan>(std::move(segment));
  Variants::Match match = variants_.find(fusion, device);
  if (match.variant == nullptr && variants_.has_room(frame.place)) {
    match = add_variant({program_, frame, unrolling, limits, segment, fusion}, snapshot,
                        std::move(trace), device);
  }
  return std::make_shared<const Plan>(std::move(segment), std::move(fusion), match);
}

Variants::Match Planner::add_variant(const Specimen& specimen, const Snapshot& snapshot,
                                     Trace trace, Device device) {
  const std::optional<bool> dynamic = program_.sources[0]->dynamic;
  const uint32_t place = specimen.frame.place;
  const std::vector<std::string> names = leaf_names(program_, specimen.frame);
  // Numbers that a script makes on its way, such as counters, are sure to change.
  const auto is_learned = [&](size_t leaf) {
    return has_state(*snapshot.leaves[leaf]) &&
           (place == 0 || snapshot.leaves[leaf]->kind() == Value::Kind::kTensor);
  };
  ShapeState inputs;
  for (size_t leaf = 0; leaf < names.size(); ++leaf) {
    if (is_learned(leaf))
      merge_into(inputs, {{names[leaf], InputState::of(*snapshot.leaves[leaf])}});
  }
  const ShapeState state = shapes_.learn(inputs);

  std::vector<InputState> leaves(names.size());
  for (size_t leaf = 0; leaf < names.size(); ++leaf) {
    if (!has_state(*snapshot.leaves[leaf])) {
      leaves[leaf] = InputState::of(0);
    } else if (is_learned(leaf) && dynamic != true) {
      leaves[leaf] = merged(state.at(names[leaf]), inputs.at(names[leaf]));
    }
  }
  std::vector<Fixed> fixed = static_parameters(specimen, leaves);
  if (dynamic != false) variants_.open_what_has_changed(specimen.fusion, place, fixed);
  return variants_.add(specimen.fusion, place,
                       {program_.signature.name, std::move(inputs), std::move(trace), device,
                        platform_for(device).target(device), specimen.limits, std::move(fixed)});
}

}  // namespace farcall::detail::jit
