#include "farcall/python/timeouts.h"

#include <string>

#include "farcall/core/error.h"
#include "farcall/python/objects.h"

namespace farcall::detail::py {

std::optional<Duration> to_timeout(double seconds) {
  if (seconds == -1) return std::nullopt;
  if (seconds >= detail::seconds(Duration::max()) / 2) return Duration::zero();
  // Rounded up, lest a tiny time-out become none.
  if (seconds >= 0) return std::chrono::ceil<Duration>(std::chrono::duration<double>(seconds));
  throw Error(ErrorKind::kInvalidArgument,
              "a timeout is a number of seconds, 0 for none or -1 for the default, but got " +
                  std::string(nb::repr(nb::float_(seconds)).c_str()));
}

Duration to_wait_limit(double seconds) { return to_timeout(seconds).value_or(Duration::zero()); }

}  // namespace farcall::detail::py
