#include "farcall/jit/stages/segments.h"

#include <fmt/core.h>

#include <algorithm>

#include "farcall/core/error.h"
#include "farcall/core/log.h"
#include "farcall/jit/stages/plan_table.h"

namespace farcall::detail::jit {
namespace {

constexpr size_t kToTheEnd = SIZE_MAX;

// Unrolled loops make a variant for each number of turns.
constexpr size_t kVariantsWithUnrolling = 3;

// Planning costs about as much as interpreting this many elements. Once plans are pushing each
// other out, one that is for less work is followed by some misses that are just interpreted.
constexpr int64_t kElementsWorthAPlan = 1 << 18;
constexpr int kMissesToSkip = 15;

}  // namespace

class Segments::State {
 public:
  State(std::string name, const Program& program)
      : variants(name), name_(std::move(name)), program_(program) {}

  // Null if the rest of the call is to be interpreted.
  std::shared_ptr<const Plan> plan_for(const Frame& frame, const Snapshot& snapshot,
                                       List& numbers) {
    if (auto plan = plans_.find(snapshot, numbers)) return plan;
    if (misses_to_skip_ > 0 && misses_to_skip_-- > 0) return nullptr;
    std::shared_ptr<const Plan> plan = make_plan(frame, snapshot);
    if (!plan) return nullptr;
    if (plans_.add(snapshot, plan) && plan->elements() < kElementsWorthAPlan)
      misses_to_skip_ = kMissesToSkip;
    return plan->segment().holds_for(snapshot.leaves, numbers) ? plan : nullptr;
  }

  Variants variants;

 private:
  std::shared_ptr<const Plan> make_plan(const Frame& frame, const Snapshot& snapshot) {
    const bool unrolls = variants.count_at(frame.place) < kVariantsWithUnrolling;
    try {
      auto traced = trace_segment(program_, frame, snapshot.leaves,
                                  unrolls ? Unrolling::kManyTurns : Unrolling::kOneTurn);
      return traced ? std::make_shared<const Plan>(*std::move(traced), frame.place, variants)
                    : nullptr;
    } catch (const Error& error) {
      // As where there is no driver for a device. The interpreter will say so, if it matters.
      log_debug(fmt::format("script '{}' is interpreted: {}", name_, error.what()));
      return nullptr;
    }
  }

  const std::string name_;
  const Program& program_;
  PlanTable plans_;
  std::atomic<int> misses_to_skip_{0};
};

Segments::Segments(std::string name, const Program& program)
    : state_(std::make_unique<State>(std::move(name), program)) {}

Segments::~Segments() = default;

Accelerator::Advance Segments::advance(Frame& frame) {
  Snapshot snapshot;
  List numbers;
  const std::shared_ptr<const Plan> plan =
      take_snapshot(frame, snapshot) ? state_->plan_for(frame, snapshot, numbers) : nullptr;
  if (!plan) return {0, kToTheEnd};

  const Segment& segment = plan->segment();
  const size_t after = segment.ends_for_data ? 1 : 0;
  if (const Variant* variant = plan->variant()) {
    variant->note_call(plan->elements());
    const auto [stage, executable] = variant->progression->best();
    if (auto registers =
            executable ? plan->run(*executable, snapshot.leaves, numbers) : std::nullopt) {
      frame.place = segment.outcome.place;
      frame.registers = *std::move(registers);
      return {stage, after};
    }
  }
  return {plan->has_kernels() ? std::optional(0) : std::nullopt, segment.instructions + after};
}

void Segments::count(ScriptStats& stats) const {
  for (const Variant* variant : state_->variants.all()) {
    ++stats.variants;
    stats.compile_jobs += variant->progression->jobs_sent();
    stats.cache_hits += variant->progression->cache_hits();
    stats.failed_jobs += variant->progression->jobs_failed();
  }
}

bool Segments::wait_until_compiled(Deadline deadline) {
  if (current_compiler() == nullptr) return true;
  const std::vector<const Variant*> variants = state_->variants.all();
  for (const Variant* variant : variants) variant->request_all();
  return std::ranges::all_of(
      variants, [&](const Variant* variant) { return variant->progression->wait(deadline); });
}

}  // namespace farcall::detail::jit
