#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "farcall/core/fd.h"
#include "tests/fuzz/target.h"

namespace farcall::fuzz {

// A file in memory, so that a run neither waits for a disk nor leaves anything on it.
class ScratchFile {
 public:
  explicit ScratchFile(std::string_view contents) : file_(memfd_create("fuzz", MFD_CLOEXEC)) {
    require(write(file_.get(), contents.data(), contents.size()) == std::ssize(contents),
            "a scratch file can be written");
  }

  std::string path() const { return "/proc/self/fd/" + std::to_string(file_.get()); }
  size_t size() const { return lseek(file_.get(), 0, SEEK_END); }

 private:
  detail::Fd file_;
};

}  // namespace farcall::fuzz
