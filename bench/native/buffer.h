#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <span>

#include "sampling.h"

namespace bench {

// Memory that has been touched, and that lives as long as the process. Like farcall's, it is
// aligned and asks for huge pages: with malloc's memory, a socket moved 1 MiB over three times more
// slowly.
inline std::span<unsigned char> make_buffer(size_t bytes, unsigned char fill) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(data != MAP_FAILED, "mmap");
  madvise(data, bytes, MADV_HUGEPAGE);
  const std::span buffer(static_cast<unsigned char*>(data), bytes);
  std::fill(buffer.begin(), buffer.end(), fill);
  return buffer;
}

}  // namespace bench
