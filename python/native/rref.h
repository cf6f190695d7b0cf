#pragma once

#include "farcall/python/objects.h"
#include "farcall/rpc/rref.h"

namespace farcall::detail::py {

// farcall.RRef.
struct PythonRRef {
  RRef rref;
  TensorFlavor flavor = TensorFlavor::kNative;  // For tensors that C++ made.
};

// Null unless `object` is one. Needs the GIL.
const PythonRRef* as_python_rref(nb::handle object);

}  // namespace farcall::detail::py
