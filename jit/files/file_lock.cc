#include "farcall/jit/files/file_lock.h"

#include <fcntl.h>

#include "farcall/core/backoff.h"

namespace farcall::detail::jit {

bool lock_byte(const Fd& file, const std::string& digest, Deadline deadline) {
  struct flock byte {};
  byte.l_type = F_WRLCK;
  byte.l_start = std::stoll(digest.substr(0, 12), nullptr, 16);
  byte.l_len = 1;
  Backoff backoff(deadline);
  while (fcntl(file.get(), F_OFD_SETLK, &byte) != 0) {
    if (errno != EAGAIN || !backoff.pause()) return false;
  }
  return true;
}

}  // namespace farcall::detail::jit
