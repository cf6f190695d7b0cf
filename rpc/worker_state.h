#pragma once

#include <mutex>
#include <set>
#include <unordered_map>

#include "farcall/core/process.h"
#include "farcall/rpc/group_shutdown.h"
#include "farcall/rpc/worker.h"

namespace farcall::detail {

inline constexpr const char* kFetchService = "farcall.fetch";
inline constexpr const char* kReleaseService = "farcall.release";

// What a Worker and its RRefs share. Usable from any thread.
class WorkerState : public std::enable_shared_from_this<WorkerState> {
 public:
  // A forked child leaks it, since what it owns belongs to the parent's threads.
  static std::shared_ptr<WorkerState> make(std::shared_ptr<Agent> agent, Duration rpc_timeout);

  Agent& agent() const { return *agent_; }
  OwnedValues& owned() const { return *owned_; }
  Duration rpc_timeout() const { return rpc_timeout_; }
  bool has_shut_down() const { return closed_; }
  bool inherited() const { return generation_ != fork_generation(); }

  // Each throws if the group has no such member.
  const WorkerInfo& member(std::string_view name) const;
  const WorkerInfo& member(int rank) const;

  void start();

  // Throws after shutdown, and in a forked child.
  void require_usable() const;

  Future call(int rank, const Target& target, Arguments args, const CallOptions& options,
              std::optional<RRefId> keep_as = std::nullopt);

  // Unique in the group.
  RRefId new_rref_id();

  void shutdown(const ShutdownOptions& options);

 private:
  using ScriptAt = std::pair<int, const jit::ScriptFunction*>;

  WorkerState(std::shared_ptr<Agent> agent, Duration rpc_timeout);
  bool has_script(const ScriptAt& place);
  void note_script_on_success(const ScriptAt& place, const Future& call);
  void close();

  const std::shared_ptr<Agent> agent_;
  const Duration rpc_timeout_;
  const uint32_t generation_ = fork_generation();
  const std::shared_ptr<OwnedValues> owned_ = std::make_shared<OwnedValues>();
  std::unordered_map<std::string_view, int> ranks_;  // Constant once made.
  GroupShutdown group_shutdown_;
  std::atomic<uint64_t> rrefs_made_{0};
  std::atomic<bool> closed_{false};

  std::mutex scripts_mutex_;  // Guards scripts_sent_.
  std::set<ScriptAt> scripts_sent_;
};

}  // namespace farcall::detail
