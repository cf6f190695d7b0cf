#pragma once

#include <deque>
#include <memory>
#include <mutex>

#include "farcall/core/executor.h"
#include "farcall/rpc/worker_info.h"

namespace farcall::detail {

// Tells one watcher of changes, one at a time and in order, so that a slow one holds up nobody
// else. What the watcher throws is logged. Usable from any thread; make it with std::make_shared.
class MemberWatch : public std::enable_shared_from_this<MemberWatch> {
 public:
  MemberWatch(MemberWatcher watcher, std::shared_ptr<Executor> executor)
      : watcher_(std::move(watcher)), executor_(std::move(executor)) {}

  // Never runs the watcher on this thread.
  void tell(const WorkerInfo& member, MemberChange change);

  // A call of the watcher that has begun goes on.
  void stop();

 private:
  void deliver();

  const MemberWatcher watcher_;
  const std::shared_ptr<Executor> executor_;

  std::mutex mutex_;  // Guards all below.
  std::deque<std::pair<WorkerInfo, MemberChange>> untold_;
  bool is_delivering_ = false;
  bool stopped_ = false;
};

}  // namespace farcall::detail
