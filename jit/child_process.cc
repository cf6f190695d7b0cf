#include "farcall/jit/child_process.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <thread>

#include "farcall/core/error.h"
#include "farcall/core/fd.h"
#include "farcall/core/spawn.h"

namespace farcall::detail::jit {
namespace {

constexpr std::chrono::milliseconds kPollInterval{2};

// A pipe that never carries data. The child holds one end, and when ours closes, however this
// process ends, the kernel signals the child's whole group. PR_SET_PDEATHSIG would reach neither
// through posix_spawn nor to grandchildren.
class Lifeline {
 public:
  Lifeline() {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) throw errno_error("making a pipe");
    theirs_ = Fd(ends[0]);
    ours_ = Fd(ends[1]);
  }

  int childs_end() const { return theirs_.get(); }

  void attach(pid_t group) {
    fcntl(theirs_.get(), F_SETOWN, -group);
    fcntl(theirs_.get(), F_SETSIG, SIGTERM);  // On which a compiler removes its temporary files.
    fcntl(theirs_.get(), F_SETFL, O_ASYNC);
    theirs_.reset();
  }

 private:
  Fd theirs_;
  Fd ours_;
};

}  // namespace

std::optional<bool> run_child(const std::vector<std::string>& command, ChildFiles files,
                              Deadline deadline) {
  Lifeline lifeline;
  const pid_t child = spawn(command, {{files.input, STDIN_FILENO},
                                      {files.messages, STDOUT_FILENO},
                                      {files.messages, STDERR_FILENO},
                                      {files.extra, files.extra},
                                      {lifeline.childs_end(), lifeline.childs_end()}});
  lifeline.attach(child);
  // Where the program ignores SIGCHLD, waitpid fails once the child has ended, and the status is
  // lost. That counts as success, and the caller judges by the output.
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (Clock::now() >= deadline) {
      kill(-child, SIGKILL);
      while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
      return std::nullopt;
    }
    std::this_thread::sleep_for(kPollInterval);
  }
  return status == 0;
}

}  // namespace farcall::detail::jit
