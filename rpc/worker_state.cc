#include "farcall/rpc/worker_state.h"

#include <fmt/core.h>

#include "farcall/core/blocking.h"
#include "farcall/core/future_state.h"

namespace farcall::detail {
namespace {

// An RRef's id is its maker's rank above this many bits of count.
constexpr int kRRefCountBits = 44;

std::string describe(const std::vector<WorkerInfo>& members) {
  constexpr size_t kMaxListed = 8;
  std::string text;
  for (size_t i = 0; i < std::min(members.size(), kMaxListed); ++i) {
    text += fmt::format("{}'{}'", i == 0 ? "" : ", ", members[i].name);
  }
  if (members.size() > kMaxListed) text += fmt::format(" and {} more", members.size() - kMaxListed);
  return text;
}

}  // namespace

std::shared_ptr<WorkerState> WorkerState::make(std::shared_ptr<Agent> agent, Duration rpc_timeout) {
  return {new WorkerState(std::move(agent), rpc_timeout), [](WorkerState* state) {
            if (!state->inherited()) delete state;
          }};
}

WorkerState::WorkerState(std::shared_ptr<Agent> agent, Duration rpc_timeout)
    : agent_(std::move(agent)), rpc_timeout_(rpc_timeout), group_shutdown_(agent_) {
  for (const WorkerInfo& each : agent_->members()) ranks_.emplace(each.name, each.id);
}

const WorkerInfo& WorkerState::member(std::string_view name) const {
  const auto found = ranks_.find(name);
  if (found != ranks_.end()) return agent_->members()[found->second];
  throw Error(ErrorKind::kInvalidArgument,
              fmt::format("unknown worker '{}'. The group's workers are {}.", name,
                          describe(agent_->members())));
}

const WorkerInfo& WorkerState::member(int rank) const {
  const std::vector<WorkerInfo>& members = agent_->members();
  if (rank >= 0 && rank < std::ssize(members)) return members[rank];
  throw Error(ErrorKind::kInvalidArgument,
              fmt::format("unknown worker of rank {}. The group's ranks are 0 to {}.", rank,
                          members.size() - 1));
}

void WorkerState::start() {
  Services services;
  group_shutdown_.add_services(services);
  services[kFetchService] = make_builtin(
      kFetchService, std::function([owned = owned_](RRefId id) { return owned->fetch(id); }));
  services[kReleaseService] = make_builtin(
      kReleaseService, std::function([owned = owned_](RRefId id) { owned->release(id); }));
  agent_->start(make_request_callback(agent_->self().name, std::move(services), owned_));
}

void WorkerState::require_usable() const {
  if (inherited()) {
    throw Error(
        ErrorKind::kInvalidArgument,
        fmt::format("worker '{}' belongs to the process that this one was forked from. Make "
                    "the call there, or join a group with init_rpc() here.",
                    agent_->self().name));
  }
  if (closed_) {
    throw Error(ErrorKind::kInvalidArgument,
                fmt::format("worker '{}' has shut down. Make the call before shutdown(), or call "
                            "init_rpc() again.",
                            agent_->self().name));
  }
}

Future WorkerState::call(int rank, const Target& target, Arguments args, const CallOptions& options,
                         std::optional<RRefId> keep_as) {
  require_usable();
  const Duration timeout = options.timeout.value_or(rpc_timeout_);
  if (timeout < Duration::zero()) {
    throw Error(ErrorKind::kInvalidArgument, "a time-out cannot be negative. Zero means none.");
  }
  const ScriptAt place{rank, target.script().get()};
  const bool with_source = target.script() && !has_script(place);
  Future reply = agent_->call(
      rank, encode_request(target, args, options.kwargs, keep_as, with_source), {timeout});
  if (with_source) note_script_on_success(place, reply);
  return reply;
}

bool WorkerState::has_script(const ScriptAt& place) {
  const std::lock_guard lock(scripts_mutex_);
  return scripts_sent_.contains(place);
}

// Only success proves that the callee has read the source: a call may be dropped or overtaken.
void WorkerState::note_script_on_success(const ScriptAt& place, const Future& call) {
  call.add_callback([self = shared_from_this(), place](const Future& done) {
    if (done.state()->peek_error()) return;
    const std::lock_guard lock(self->scripts_mutex_);
    self->scripts_sent_.insert(place);
  });
}

RRefId WorkerState::new_rref_id() {
  return (static_cast<RRefId>(agent_->self().id) << kRRefCountBits) + ++rrefs_made_;
}

void WorkerState::shutdown(const ShutdownOptions& options) {
  if (inherited() || closed_) return;
  if (options.graceful && ThreadDuty::any()) {
    throw Error(ErrorKind::kInvalidArgument,
                "a graceful shutdown inside a handler or a callback would wait for itself. Call "
                "shutdown() from the main thread.");
  }
  try {
    if (options.graceful) group_shutdown_.wait(deadline_after(options.timeout));
  } catch (...) {
    close();
    throw;
  }
  close();
}

void WorkerState::close() {
  closed_ = true;
  agent_->close();
  owned_->close();
}

}  // namespace farcall::detail
