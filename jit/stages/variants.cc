#include "farcall/jit/stages/variants.h"

#include <fmt/core.h>

#include <algorithm>

#include "farcall/core/log.h"
#include "farcall/jit/fork_safe_mutex.h"

namespace farcall::detail::jit {
namespace {

// In elements: some tenths of a second in kernels, which is about what stage 2 costs to make.
constexpr int64_t kHot = int64_t{1} << 29;
constexpr int64_t kHeatOfACall = 1 << 11;
constexpr int64_t kMaxHeatOfACall = kHot / 8;

std::mutex& variants_mutex() { return ForkSafeMutex<Variants>::get(); }

// Leaves fixed only what both agree on.
void merge(Fixed& into, const Fixed& other) {
  for (size_t i = 0; i < into.size(); ++i) {
    if (into[i] != other[i]) into[i].reset();
  }
}

// For each kernel, what all its launches have in common.
std::vector<Fixed> common_parameters(const Fusion& fusion) {
  std::vector<Fixed> common(fusion.kernels.size());
  for (const Task& task : fusion.tasks) {
    if (task.matmul) continue;
    Fixed own(task.arguments.parameters.begin(), task.arguments.parameters.end());
    for (const Arguments::Number& number : task.arguments.numbers) own[number.parameter].reset();
    if (common[task.kernel].empty()) common[task.kernel] = own;
    merge(common[task.kernel], own);
  }
  return common;
}

std::optional<size_t> find_kernel(const Variant& variant, const Kernel& kernel) {
  const auto found = std::ranges::find(variant.kernels, kernel);
  if (found == variant.kernels.end()) return std::nullopt;
  return found - variant.kernels.begin();
}

std::optional<Variants::Match> match(const Variant& variant, const Fusion& fusion,
                                     const std::vector<Fixed>& common) {
  Variants::Match found{&variant};
  for (size_t kernel = 0; kernel < fusion.kernels.size(); ++kernel) {
    const std::optional<size_t> index = find_kernel(variant, fusion.kernels[kernel]);
    if (!index ||
        !std::ranges::equal(variant.fixed[*index], common[kernel],
                            [](auto built_in, auto own) { return !built_in || built_in == own; })) {
      return std::nullopt;
    }
    found.kernels.push_back(*index);
  }
  return found;
}

}  // namespace

void Variant::note_call(int64_t elements) const {
  Compiler* compiler = current_compiler();
  if (compiler == nullptr) return;
  progression->request(1, *compiler);
  if (heat.load(std::memory_order_relaxed) >= kHot) return progression->request(2, *compiler);
  heat.fetch_add(std::min(kHeatOfACall + elements, kMaxHeatOfACall), std::memory_order_relaxed);
}

void Variant::request_all() const {
  heat = kHot;
  note_call(0);
}

std::vector<const Variant*> Variants::all() const {
  std::vector<const Variant*> all;
  const std::lock_guard lock(variants_mutex());
  all.reserve(variants_.size());
  for (const auto& variant : variants_) all.push_back(variant.get());
  return all;
}

size_t Variants::count_at(uint32_t place) const {
  return std::ranges::count(all(), place, &Variant::place);
}

Variants::Match Variants::serve(const Fusion& fusion, uint32_t place, Device device) {
  const std::vector<Fixed> common = common_parameters(fusion);
  while (true) {
    const std::vector<const Variant*> known = all();
    std::vector<Fixed> fixed = common;
    for (const Variant* variant : known) {
      if (variant->device != device) continue;
      if (auto found = match(*variant, fusion, common)) return *std::move(found);
      for (size_t kernel = 0; kernel < fixed.size(); ++kernel) {
        if (const auto index = find_kernel(*variant, fusion.kernels[kernel]))
          merge(fixed[kernel], variant->fixed[*index]);
      }
    }
    if (count_at(place) >= kMaxVariants) {
      warn_of_overflow();
      return {};
    }
    auto progression = std::make_shared<Progression>(name_, plan_stages(fusion, fixed, device));
    auto added = std::make_unique<const Variant>(place, device, fusion.kernels, std::move(fixed),
                                                 std::move(progression));
    // If another thread has added one meanwhile, that may serve.
    const std::lock_guard lock(variants_mutex());
    if (variants_.size() == known.size()) variants_.push_back(std::move(added));
  }
}

void Variants::warn_of_overflow() {
  if (has_warned_.exchange(true)) return;
  log_warning(
      fmt::format("script '{}' has been compiled {} times, and interprets any other kinds of "
                  "argument. Pass it fewer combinations of dtypes, ranks and layouts.",
                  name_, kMaxVariants));
}

}  // namespace farcall::detail::jit
