#pragma once

#include "farcall/core/value.h"
#include "farcall/python/objects.h"

// A Python object that the runtime holds as it is, for an RRef. Both need the GIL.
namespace farcall::detail::py {

Value live_value(nb::handle object);

// The object in a value that live_value() made.
nb::object live_object(const ForeignObject& foreign);

}  // namespace farcall::detail::py
