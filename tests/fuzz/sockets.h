#pragma once

#include <sys/socket.h>

#include <array>

#include "farcall/core/fd.h"
#include "tests/fuzz/target.h"

namespace farcall::fuzz {

// A connection between a fuzz target and the code that it tries. It has no address.
struct SocketPair {
  SocketPair() {
    std::array<int, 2> ends{};
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()) == 0,
            "a pair of sockets can be made");
    ours = detail::Fd(ends[0]);
    theirs = detail::Fd(ends[1]);
  }

  // An input is smaller than a socket's buffer, so neither has to wait.
  void say(std::string_view bytes) const {
    send(ours.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  }
  void say_no_more() const { shutdown(ours.get(), SHUT_WR); }

  detail::Fd ours;
  detail::Fd theirs;
};

}  // namespace farcall::fuzz
