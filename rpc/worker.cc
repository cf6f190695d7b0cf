#include "farcall/rpc/worker.h"

#include "farcall/rpc/rref_handle.h"
#include "farcall/rpc/worker_state.h"

namespace farcall {

Worker::Worker(std::shared_ptr<detail::Agent> agent, Duration rpc_timeout)
    : state_(detail::WorkerState::make(std::move(agent), rpc_timeout)) {}

Worker::~Worker() { shutdown({.graceful = false}); }

void Worker::start() { state_->start(); }

const WorkerInfo& Worker::info() const { return state_->agent().self(); }

const WorkerInfo& Worker::info(WorkerName worker) const {
  return std::visit([&](auto key) -> const WorkerInfo& { return state_->member(key); },
                    worker.value_);
}

const std::vector<WorkerInfo>& Worker::members() const { return state_->agent().members(); }

Future Worker::rpc_async(WorkerName to, const Target& target, Arguments args,
                         const CallOptions& options) const {
  return state_->call(info(to).id, target, args, options);
}

RRef Worker::remote(WorkerName to, const Target& target, Arguments args,
                    const CallOptions& options) const {
  const int owner = info(to).id;
  const detail::RRefId id = state_->new_rref_id();
  Future created = state_->call(owner, target, args, options, id);
  return RRef(std::make_shared<detail::RRefHandle>(state_, owner, id, std::move(created)));
}

// Through a pointer of its own: whoever sees the effects may drop this worker before it returns.
void Worker::shutdown(const ShutdownOptions& options) {
  std::shared_ptr(state_)->shutdown(options);
}

bool Worker::has_shut_down() const { return state_->has_shut_down(); }
Duration Worker::rpc_timeout() const { return state_->rpc_timeout(); }
detail::Traffic Worker::traffic() const { return state_->agent().traffic(); }
size_t Worker::pending_calls() const { return state_->agent().pending_calls(); }
size_t Worker::owned_values() const { return state_->owned().size(); }

}  // namespace farcall
