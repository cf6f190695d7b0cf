#pragma once

#include <string>
#include <string_view>

#include "farcall/core/device.h"
#include "farcall/core/error.h"
#include "farcall/cuda/driver_api.h"

// The CUDA driver, loaded on first use. Usable from any thread.
namespace farcall::detail::cuda {

// Null if the driver is absent or too old. It is not initialised by this.
const DriverApi* try_load_driver();

// The devices that this process can use, and if there are none, why. The first call initialises the
// driver.
struct Availability {
  int device_count = 0;
  std::string problem;
};
const Availability& availability();

// For code that runs only once a device is known to be available.
inline const DriverApi& driver() { return *try_load_driver(); }

// "<what was tried> on cuda:0 failed: <the driver's words>", with the way out where one is known.
Error driver_error(Result result, std::string_view tried, Device device);

inline void check(Result result, std::string_view tried, Device device) {
  if (result != Result::kSuccess) throw driver_error(result, tried, device);
}

// For a use of CUDA in a child that was forked after the driver was initialised.
Error forked_error();

}  // namespace farcall::detail::cuda
