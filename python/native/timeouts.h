#pragma once

#include <optional>

#include "farcall/core/time.h"

// Python's time-outs are in seconds, with 0 for none and -1 for the default. Both need the GIL.
namespace farcall::detail::py {

// Nothing for the default.
std::optional<Duration> to_timeout(double seconds);

// For a wait whose default is to have no time-out.
Duration to_wait_limit(double seconds);

}  // namespace farcall::detail::py
