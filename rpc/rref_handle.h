#pragma once

#include "farcall/rpc/worker_state.h"

namespace farcall::detail {

// What the copies of an RRef share. Its end tells the owner to release the value.
class RRefHandle {
 public:
  RRefHandle(std::shared_ptr<WorkerState> worker, int owner, RRefId id, Future created)
      : worker_(std::move(worker)), owner_(owner), id_(id), created_(std::move(created)) {}
  ~RRefHandle();
  RRefHandle(const RRefHandle&) = delete;
  RRefHandle& operator=(const RRefHandle&) = delete;

 private:
  friend class farcall::RRef;

  Value await_local(Duration timeout) const;
  Value await_fetch(Duration timeout) const;
  void await_creation(Duration timeout) const;

  const std::shared_ptr<WorkerState> worker_;
  const int owner_;
  const RRefId id_;
  const Future created_;
};

}  // namespace farcall::detail
