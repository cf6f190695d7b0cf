#pragma once

#include <string>
#include <string_view>

#include "farcall/core/fd.h"

namespace farcall::detail::jit {

// A file in no folder, so that nobody can swap it and no crash leaves it behind. Every function
// throws if the system refuses.
class MemoryFile {
 public:
  explicit MemoryFile(std::string_view contents = {});

  // Positioned at the start, and closed on exec.
  int fd() const { return fd_.get(); }

  std::string read() const;

 private:
  Fd fd_;
};

}  // namespace farcall::detail::jit
