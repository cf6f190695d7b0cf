#include "farcall/jit/codegen/memory_file.h"

#include <sys/mman.h>

#include "farcall/core/error.h"
#include "farcall/jit/files/whole_file.h"

namespace farcall::detail::jit {

MemoryFile::MemoryFile(std::string_view contents)
    : fd_(memfd_create("farcall-kernel", MFD_CLOEXEC)) {
  if (!fd_) throw errno_error("making a file in memory");
  write_whole_file(fd_, contents);
}

std::string MemoryFile::read() const { return read_whole_file(fd_); }

}  // namespace farcall::detail::jit
