#pragma once

#include "farcall/core/device_backend.h"

namespace farcall::detail {

// The backend for CUDA, which is never destroyed. Getting it does nothing: the driver is loaded on
// first use, and without one there are no devices and every use of one throws.
//
// It works in each device's primary context, as torch and the CUDA runtime do, and leaves the
// calling thread's context as it was. Every method but current_device() initialises the driver,
// after which a forked child cannot use CUDA and gets an error that says so.
DeviceBackend& cuda_backend();

}  // namespace farcall::detail
