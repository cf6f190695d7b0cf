#include "farcall/rpc/worker_state.h"

#include <fmt/core.h>

#include <algorithm>

#include "farcall/core/blocking.h"
#include "farcall/core/future_state.h"
#include "farcall/core/layout.h"
#include "farcall/rpc/compile_service.h"
#include "farcall/rpc/profile_service.h"
#include "farcall/rpc/request_callback.h"
#include "farcall/rpc/rref_handle.h"

namespace farcall::detail {
namespace {

// An RRef's id is its maker's rank above this many bits of count, and a bit that tells every holder
// to keep its calls in order.
constexpr int kRRefCountBits = 44;
constexpr RRefId kActorBit = RRefId{1} << 62;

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
  std::shared_ptr<WorkerState> made(new WorkerState(std::move(agent), rpc_timeout),
                                    [](WorkerState* state) {
                                      if (!state->inherited()) delete state;
                                    });
  made->loans_ = std::make_shared<Loans>(made);
  return made;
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
  add_compile_service(services);
  add_profile_service(services);
  gatherings_->add_services(services);
  loans_->add_services(services);
  RRefHandle::add_services(services, *this);
  agent_->start(make_request_callback(shared_from_this(), std::move(services)), loans_);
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
                         const Handling& handling) {
  CallSettings settings = settings_for(options, handling);
  if (handling.on_value) {
    const RRefId id = args[0].as_reference()->address().id;
    if ((id & kActorBit) != 0) settings.sequence = id;
  }
  const bool with_source = lacks_script(rank, target);
  Future reply = agent_->call(
      rank, encode_request(target, args, options.kwargs, handling, with_source), settings);
  if (with_source) note_script_on_success(rank, target, reply);
  return reply;
}

RRef WorkerState::remote(int rank, const Target& target, Arguments args, const CallOptions& options,
                         Handling handling) {
  if (options.max_concurrency.value_or(1) < 1) {
    throw Error(
        ErrorKind::kInvalidArgument,
        fmt::format("max_concurrency must be at least 1, but is {}. Leave it out for no limit.",
                    *options.max_concurrency));
  }
  const RRefId id = new_rref_id(options.max_concurrency == 1);
  handling.keep_as = id;
  handling.max_concurrency = options.max_concurrency.value_or(0);
  Future created = call(rank, target, args, options, handling);
  return RRef(std::make_shared<RRefHandle>(shared_from_this(), Reference::Address{id, rank},
                                           std::move(created)));
}

std::vector<Future> WorkerState::broadcast(const std::vector<int>& ranks, const Target& target,
                                           Arguments args, const CallOptions& options) {
  const CallSettings settings = settings_for(options, {});
  const bool with_source =
      std::ranges::any_of(ranks, [&](int rank) { return lacks_script(rank, target); });
  Message request = encode_request(target, args, options.kwargs, {}, with_source);
  for (Tensor& tensor : request.tensors) {
    if (tensor.device().is_cpu()) tensor = densify(tensor);
  }
  std::vector<Future> replies;
  replies.reserve(ranks.size());
  for (const int rank : ranks) {
    replies.push_back(agent_->call(rank, request, settings));
    if (with_source) note_script_on_success(rank, target, replies.back());
  }
  return replies;
}

RRef WorkerState::make_rref(Value value) {
  require_usable();
  const Reference::Address address{new_rref_id(false), agent_->self().id};
  owned_->at(address.id)->settle(Future::ready(std::move(value)), 0);
  return RRef(std::make_shared<RRefHandle>(shared_from_this(), address, Future::ready({})));
}

List WorkerState::all_gather(const Value& own, std::vector<int> ranks,
                             std::optional<Duration> timeout) {
  require_usable();
  const std::vector<int> given = ranks;
  std::ranges::sort(ranks);
  if (std::ranges::adjacent_find(ranks) != ranks.end() ||
      !std::ranges::binary_search(ranks, agent_->self().id)) {
    throw Error(
        ErrorKind::kInvalidArgument,
        fmt::format("the workers of a barrier() or an all_gather() must each be named once, "
                    "and include its caller, '{}'",
                    agent_->self().name));
  }
  const List by_rank = gatherings_->gather(ranks, own, checked_timeout(timeout));
  List values;
  values.reserve(given.size());
  for (const int rank : given) {
    values.push_back(by_rank.at(std::ranges::lower_bound(ranks, rank) - ranks.begin()));
  }
  return values;
}

Duration WorkerState::checked_timeout(std::optional<Duration> timeout) const {
  if (!timeout || *timeout >= Duration::zero()) return timeout.value_or(rpc_timeout());
  throw Error(ErrorKind::kInvalidArgument, "a time-out cannot be negative. Zero means none.");
}

CallSettings WorkerState::settings_for(const CallOptions& options, const Handling& handling) const {
  require_usable();
  if (options.max_concurrency && !handling.keep_as) {
    throw Error(ErrorKind::kInvalidArgument,
                "max_concurrency limits the calls through an RRef, so only remote() takes it");
  }
  return {checked_timeout(options.timeout)};
}

RRefId WorkerState::new_rref_id(bool is_actor) {
  const RRefId maker = static_cast<RRefId>(agent_->self().id) << kRRefCountBits;
  return (is_actor ? kActorBit : 0) | maker | ++rrefs_made_;
}

bool WorkerState::lacks_script(int rank, const Target& target) {
  if (!target.script()) return false;
  const std::lock_guard lock(scripts_mutex_);
  return !scripts_sent_.contains({rank, target.script().get()});
}

// Only success proves that the callee has read the source: a call may be dropped or overtaken.
void WorkerState::note_script_on_success(int rank, const Target& target, const Future& call) {
  const ScriptAt place{rank, target.script().get()};
  call.add_callback([self = shared_from_this(), place](const Future& done) {
    if (done.state()->peek_error()) return;
    const std::lock_guard lock(self->scripts_mutex_);
    self->scripts_sent_.insert(place);
  });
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
  loans_->close();
  agent_->close();
  owned_->close();
  gatherings_->close();
}

}  // namespace farcall::detail
