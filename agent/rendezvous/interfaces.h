#pragma once

#include <string>

// This host's own numeric addresses. Usable from any thread.
namespace farcall::detail {

// The address of the interface that FARCALL_SOCKET_IFNAME or else TP_SOCKET_IFNAME names, IPv4 if
// it has both. Empty if none is named. Throws if it is unknown, down, or has no address.
std::string named_interface_host();

// A guess at the address by which other hosts reach this one; loopback if there is no network.
std::string outward_host();

}  // namespace farcall::detail
