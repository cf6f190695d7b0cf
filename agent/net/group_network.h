#pragma once

#include "farcall/agent/net/handshake.h"
#include "farcall/agent/net/network.h"

namespace farcall::detail {

struct GroupNetworkSettings {
  Credentials credentials;
  Fd tcp_listener;
  Fd local_listener;  // If it is empty, no link uses shared memory.
  bool multi_lane = true;
};

// Links by shared memory where trying shows that to work, and otherwise by TCP, with TensorPipe for
// large tensors. Every TCP connection arrives at the one port.
std::shared_ptr<Network> make_group_network(std::shared_ptr<EventLoop> loop,
                                            GroupNetworkSettings settings);

}  // namespace farcall::detail
