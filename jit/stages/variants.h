#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "farcall/jit/stages/stage_requests.h"

namespace farcall::detail::jit {

inline constexpr size_t kMaxVariants = 8;  // That begin at one place in a script.

// Kernels that are compiled together. It serves every fusion that needs only these, and agrees with
// what they have built in. Usable from any thread.
struct Variant {
  uint32_t place = 0;
  Device device;
  std::vector<Kernel> kernels;
  std::vector<Fixed> fixed;  // For each kernel.
  std::shared_ptr<Progression> progression;

  // Asks for stage 1, and for stage 2 once calls of that much work have made it hot.
  void note_call(int64_t elements) const;
  void request_all() const;

  mutable std::atomic<int64_t> heat{0};
};

// The variants of one script, which are only ever added. The first is built for the very sizes,
// strides and constants of its call. A later one leaves open whichever of those has been seen to
// change. Usable from any thread, and in a forked child.
class Variants {
 public:
  struct Match {
    const Variant* variant = nullptr;  // Null, with a warning the first time, if there was no room.
    std::vector<size_t> kernels;       // For each of the fusion's, its place in the variant.
  };

  explicit Variants(std::string name) : name_(std::move(name)) {}

  std::vector<const Variant*> all() const;
  size_t count_at(uint32_t place) const;

  // A variant that serves `fusion`, which has kernels. It is added if there is none.
  Match serve(const Fusion& fusion, uint32_t place, Device device);

 private:
  void warn_of_overflow();

  const std::string name_;
  std::vector<std::unique_ptr<const Variant>>
      variants_;  // Guarded by a mutex that all scripts share.
  std::atomic<bool> has_warned_{false};
};

}  // namespace farcall::detail::jit
