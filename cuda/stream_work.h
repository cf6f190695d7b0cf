#pragma once

#include <functional>
#include <memory>

#include "farcall/core/storage.h"
#include "farcall/core/time.h"

// What computing on a stream needs beyond DeviceBackend. Usable from any thread. Each throws if the
// device has failed.
namespace farcall::detail::cuda {

// As DeviceBackend::allocate(), but the stream's later work can reuse the memory as soon as it is
// dropped. So a loop that runs ahead of the device needs no more than one turn's worth.
std::shared_ptr<Storage> allocate_in_order(Stream stream, size_t bytes);

// Waits for the work given to `stream` so far, and for no other. Calls check_interrupt().
void wait_for(Stream stream);

// How long the device takes over what `enqueue` gives to `stream`. It waits for that.
Duration time_on(Stream stream, const std::function<void()>& enqueue);

}  // namespace farcall::detail::cuda
