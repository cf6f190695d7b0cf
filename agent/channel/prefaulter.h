#pragma once

#include <atomic>

#include "farcall/agent/channel/transfer.h"
#include "farcall/core/executor.h"

namespace farcall::detail {

// Touches the fresh memory of a large transfer on another thread, a little ahead of its bytes. One
// fault can take milliseconds in a virtual machine, and would hold up every call on the link.
class Prefaulter : public std::enable_shared_from_this<Prefaulter> {
 public:
  // Whether that is worth another thread: the memory is large, and has not been used before.
  static bool is_needed(const std::vector<Tensor>& into);

  // It leaves the last `spared_bytes` alone. `wake` runs on the executor whenever more is ready.
  Prefaulter(Transfer memory, size_t spared_bytes, std::shared_ptr<Executor> executor, Task wake)
      : untouched_(std::move(memory)),
        spared_bytes_(spared_bytes),
        executor_(std::move(executor)),
        wake_(std::move(wake)) {}

  // Whether the first `bytes` may be written, which they must not be until then.
  bool is_ready(size_t bytes);

 private:
  void post_if_behind();
  void touch_more();

  Transfer untouched_;  // For the one task.
  const size_t spared_bytes_;
  const std::shared_ptr<Executor> executor_;
  const Task wake_;
  std::atomic<size_t> wanted_bytes_{0};
  std::atomic<size_t> ready_bytes_{0};
  std::atomic<bool> has_task_{false};
};

}  // namespace farcall::detail
