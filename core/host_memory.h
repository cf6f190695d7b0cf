#pragma once

#include <memory>

#include "farcall/core/storage.h"

namespace farcall::detail {

// Private, uninitialised memory, aligned to 64 bytes. Large blocks are reused, since faulting in
// fresh pages costs several times more than filling them. Throws if there is none.
std::shared_ptr<Storage> allocate_host(size_t bytes);

// Gives back to the system the blocks that have lain unused since the call before this one.
void trim_host_memory();

}  // namespace farcall::detail
