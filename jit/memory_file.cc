#include "farcall/jit/memory_file.h"

#include <sys/mman.h>
#include <unistd.h>

#include <array>

#include "farcall/core/error.h"

namespace farcall::detail::jit {

MemoryFile::MemoryFile(std::string_view contents)
    : fd_(memfd_create("farcall-kernel", MFD_CLOEXEC)) {
  if (!fd_) throw errno_error("making a file in memory");
  for (size_t done = 0; done < contents.size();) {
    const ssize_t count = pwrite(fd(), contents.data() + done, contents.size() - done, done);
    if (count < 0) throw errno_error("writing a file in memory");
    done += count;
  }
}

std::string MemoryFile::read() const {
  std::string contents;
  std::array<char, 16384> chunk;
  while (const ssize_t count = pread(fd(), chunk.data(), chunk.size(), contents.size())) {
    if (count < 0) throw errno_error("reading a file in memory");
    contents.append(chunk.data(), count);
  }
  return contents;
}

}  // namespace farcall::detail::jit
