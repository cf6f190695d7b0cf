#pragma once

#include <cstdint>

#include "farcall/core/fd.h"

// A worker's name in the kernel's abstract socket namespace. Reaching it is the proof that two
// workers can share memory. Sockets are non-blocking, and empty if that fails for any reason.
namespace farcall::detail {

Fd listen_locally(uint64_t incarnation);
Fd connect_locally(uint64_t incarnation);

}  // namespace farcall::detail
