#pragma once

#include <string>

#include "farcall/rpc/owned_values.h"
#include "farcall/rpc/services.h"

namespace farcall::detail {

class WorkerState;

// The one path of every call: a runner for its kind of target gives a future, and the delivery
// either replies with that or keeps it in `owned`. Every failure is a failed future.
RequestCallback make_request_callback(const std::shared_ptr<WorkerState>& worker,
                                      Services services);

}  // namespace farcall::detail
