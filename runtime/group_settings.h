#pragma once

#include "farcall/agent/agents.h"
#include "farcall/runtime/options.h"

namespace farcall::detail {

// Checks what a user gave, and fills the gaps from the environment. Throws kInvalidArgument.
GroupSettings group_settings(const std::string& name, const Options& options);

}  // namespace farcall::detail
