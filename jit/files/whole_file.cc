#include "farcall/jit/files/whole_file.h"

#include <unistd.h>

#include <array>

#include "farcall/core/error.h"

namespace farcall::detail::jit {

std::string read_whole_file(const Fd& file) {
  std::string contents;
  std::array<char, 16384> chunk;
  while (const ssize_t count = pread(file.get(), chunk.data(), chunk.size(), contents.size())) {
    if (count < 0) throw errno_error("reading a file");
    contents.append(chunk.data(), count);
  }
  return contents;
}

void write_whole_file(const Fd& file, std::string_view contents) {
  for (size_t done = 0; done < contents.size();) {
    const ssize_t count = pwrite(file.get(), contents.data() + done, contents.size() - done, done);
    if (count < 0) throw errno_error("writing a file");
    done += count;
  }
}

}  // namespace farcall::detail::jit
