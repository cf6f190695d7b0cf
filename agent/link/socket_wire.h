#pragma once

#include <memory>

#include "farcall/agent/link/wire.h"
#include "farcall/core/fd.h"

namespace farcall::detail {

// A wire over a connected stream socket.
std::unique_ptr<Wire> make_socket_wire(Fd socket);

}  // namespace farcall::detail
