#pragma once

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <exception>
#include <functional>
#include <utility>

#include "sampling.h"

namespace bench {

// A forked process, which is killed when this object or its parent goes. Make it before any thread.
class Child {
 public:
  explicit Child(const std::function<void()>& body) : pid_(fork()) {
    require(pid_ >= 0, "fork");
    if (pid_ > 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    try {
      body();
      _exit(0);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "%s\n", error.what());
      _exit(1);
    }
  }

  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  ~Child() {
    if (pid_ == 0) return;
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }

  // Waits for its end. Throws if it failed.
  void join() {
    int status = -1;
    waitpid(std::exchange(pid_, 0), &status, 0);
    require(status == 0, "the other process");
  }

 private:
  pid_t pid_;
};

}  // namespace bench
