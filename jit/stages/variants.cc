#include "farcall/jit/stages/variants.h"

#include <fmt/core.h>

#include "farcall/core/log.h"
#include "farcall/jit/codegen/compile_job.h"
#include "farcall/jit/fork_safe_mutex.h"
#include "farcall/jit/stages/fused_executable.h"
#include "farcall/jit/stages/stage_check.h"

namespace farcall::detail::jit {
namespace {

std::vector<StageRequest> plan_stages(const Interpreter& interpreter, const List& inputs) {
  const Graph& graph = interpreter.graph();
  Fusion fusion = fuse(graph, inputs);
  if (fusion.kernels.empty()) return {};
  auto finish = [&graph, plan = std::move(fusion.plan), check = StageCheck(interpreter, inputs)](
                    const Bytes& job, const Bytes& answer) {
    auto executable =
        std::make_unique<const FusedExecutable>(graph, plan, open_answer(job, answer));
    check.verify(*executable);
    return executable;
  };
  return {{1, encode_job({this_machine(), std::move(fusion.kernels)}), std::move(finish)}};
}

}  // namespace

const Variant* Variants::find(const List& inputs) const {
  for (const Variant& variant : all()) {
    if (std::equal(inputs.begin(), inputs.end(), variant.types.begin(),
                   [](const Value& input, Type type) { return type_of(input) == type; })) {
      return &variant;
    }
  }
  return nullptr;
}

const Variant* Variants::add(const List& inputs) {
  if (overflowed_) return nullptr;
  Variant variant{.progression =
                      std::make_shared<Progression>(name_, plan_stages(interpreter_, inputs))};
  for (const Value& input : inputs) variant.types.push_back(type_of(input));
  {
    const std::lock_guard lock(ForkSafeMutex<Variants>::get());
    if (const Variant* added_meanwhile = find(inputs)) return added_meanwhile;
    if (const size_t index = count_; index < kMaxVariants) {
      variants_[index] = std::move(variant);
      count_.store(index + 1, std::memory_order_release);
      return &variants_[index];
    }
  }
  if (!overflowed_.exchange(true)) {
    log_warning(
        fmt::format("script '{}' has met {} sets of argument types, and interprets any others. "
                    "Pass it fewer combinations of dtypes.",
                    name_, kMaxVariants));
  }
  return nullptr;
}

}  // namespace farcall::detail::jit
