#pragma once

#include <map>
#include <string>

#include "farcall/rpc/agent.h"
#include "farcall/rpc/builtin.h"
#include "farcall/rpc/owned_values.h"

namespace farcall::detail {

// One worker's own builtins, whose names start with kReservedPrefix.
using Services = std::map<std::string, Builtin, std::less<>>;

// The one path of every call: a runner for its kind of target gives a future, and the delivery
// either replies with that or keeps it in `owned`. Every failure is a failed future.
RequestCallback make_request_callback(std::string worker_name, Services services,
                                      std::shared_ptr<OwnedValues> owned);

}  // namespace farcall::detail
