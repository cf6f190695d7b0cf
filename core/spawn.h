#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace farcall::detail {

struct PassedFile {
  int ours;
  int theirs;
};

// Starts a program, found through PATH, with no shell. It leads a new process group, so Ctrl-C does
// not reach it, and it inherits no signal settings, nor any descriptor above those of `files` and
// standard error. Throws if it cannot start. Usable from any thread.
//
// `lifeline`, if given, is the reading end of a pipe, and one of `files`. When its other end
// closes, however this process ends, the kernel sends SIGTERM to the child's whole group.
pid_t spawn(const std::vector<std::string>& command, const std::vector<PassedFile>& files,
            int lifeline = -1);

}  // namespace farcall::detail
