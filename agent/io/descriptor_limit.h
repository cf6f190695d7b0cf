#pragma once

#include <sys/resource.h>

#include <algorithm>

namespace farcall::detail {

// A worker needs two descriptors for each peer, and up to ten with lanes, so the usual soft limit
// of 1,024 would end a group at a few hundred. This raises it as far as the hard limit allows, but
// not without bound, since some programs that a child may run visit every possible descriptor.
inline void raise_descriptor_limit() {
  constexpr rlim_t kWanted = 65536;
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= kWanted) return;
  limit.rlim_cur = std::min(kWanted, limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace farcall::detail
