#include "farcall/rpc/worker.h"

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
  return state_->remote(info(to).id, target, args, options);
}

std::vector<Future> Worker::rpc_broadcast(const std::vector<WorkerName>& to, const Target& target,
                                          Arguments args, const CallOptions& options) const {
  return state_->broadcast(ranks_of(to), target, args, options);
}

RRef Worker::make_rref(Value value) const { return state_->make_rref(std::move(value)); }

List Worker::all_gather(const Value& value, const GatherOptions& options) const {
  std::vector<int> ranks = ranks_of(options.workers);
  if (ranks.empty()) ranks = ranks_of({members().begin(), members().end()});
  return state_->all_gather(value, std::move(ranks), options.timeout);
}

std::vector<int> Worker::ranks_of(const std::vector<WorkerName>& workers) const {
  std::vector<int> ranks;
  ranks.reserve(workers.size());
  for (const WorkerName worker : workers) ranks.push_back(info(worker).id);
  return ranks;
}

// Through a pointer of its own: whoever sees the effects may drop this worker before it returns.
void Worker::shutdown(const ShutdownOptions& options) {
  std::shared_ptr(state_)->shutdown(options);
}

bool Worker::has_shut_down() const { return state_->has_shut_down(); }
Duration Worker::rpc_timeout() const { return state_->rpc_timeout(); }
void Worker::set_rpc_timeout(Duration timeout) { state_->set_rpc_timeout(timeout); }
detail::Traffic Worker::traffic() const { return state_->agent().traffic(); }
size_t Worker::pending_calls() const { return state_->agent().pending_calls(); }
size_t Worker::owned_values() const { return state_->owned()->size(); }
size_t Worker::open_loans() const { return state_->loans().unpaid(); }

}  // namespace farcall
