#pragma once

#include <string>

#include "farcall/core/fd.h"
#include "farcall/core/time.h"

namespace farcall::detail::jit {

// Locks the byte of `file` that a digest chooses, until the file is closed or its process dies. So
// one file holds many locks. False, with errno set, if that fails or `deadline` comes first.
bool lock_byte(const Fd& file, const std::string& digest, Deadline deadline);

}  // namespace farcall::detail::jit
