#pragma once

#include "farcall/core/value.h"

namespace farcall::detail {

class WorkerState;

// As docs/seeing.md describes them. It waits for nothing that a handler or the GIL can hold up.
Dict collect_metrics(const WorkerState& worker);

}  // namespace farcall::detail
