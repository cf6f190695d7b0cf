#pragma once

#include <cstdint>
#include <string>

namespace farcall::detail {

// Where a group meets: in a file if `path` is not empty, and otherwise at a TCP store.
struct StoreLocation {
  std::string path;
  std::string host;  // A name or a number.
  uint16_t port = 0;
};

// Reads "env://", "tcp://HOST:PORT" or "file://PATH", and ignores a query. Throws kInvalidArgument.
StoreLocation parse_init_method(const std::string& init_method);

}  // namespace farcall::detail
