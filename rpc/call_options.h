#pragma once

#include <optional>

#include "farcall/core/time.h"
#include "farcall/core/value.h"

namespace farcall {

struct CallOptions {
  std::optional<Duration> timeout;  // Zero for none. If absent, the worker's rpc_timeout.
  Dict kwargs;

  // For remote() only: how many calls through the RRef may run at once. With 1 it is an actor,
  // which also runs each caller's calls in the order made. If absent, there is no limit.
  std::optional<int> max_concurrency;
};

}  // namespace farcall
