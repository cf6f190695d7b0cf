#pragma once

#include <deque>
#include <mutex>
#include <unordered_map>

#include "farcall/core/executor.h"
#include "farcall/core/future.h"
#include "farcall/jit/codegen/kernel_cache.h"
#include "farcall/rpc/call.h"

namespace farcall::detail {

// Lets compiling give way to other work. On Linux this holds for the calling thread, and for the
// threads and programs that it starts.
void lower_priority();

// A compile worker's jobs: waiting, running, and lately done. Usable from any thread; make it with
// std::make_shared.
class CompileQueue : public std::enable_shared_from_this<CompileQueue> {
 public:
  explicit CompileQueue(jit::KernelCache cache);
  ~CompileQueue();

  // A future of the answer. A job whose askers have all given up by its turn is not run.
  Future submit(const Bytes& job, Call asker);

 private:
  struct Entry {
    Promise answer;
    std::vector<Call> askers;  // Until it starts.
    bool has_started = false;
  };

  void run(const std::string& name, const Bytes& job);
  std::optional<Promise> start(const std::string& name);
  void remember(const std::string& name, size_t bytes);

  const jit::KernelCache cache_;
  const std::shared_ptr<Executor> threads_;

  std::mutex mutex_;                                     // Guards all below.
  std::unordered_map<std::string, Entry> entries_;       // By the job's digest.
  std::deque<std::pair<std::string, size_t>> answered_;  // With their sizes, the oldest first.
  size_t answered_bytes_ = 0;
};

}  // namespace farcall::detail
