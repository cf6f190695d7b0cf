#pragma once

#include <unordered_map>

#include "farcall/agent/link/calling_link.h"
#include "farcall/agent/link/serving_link.h"
#include "farcall/agent/net/network.h"

namespace farcall::detail {

// The real Agent: a calling link to each member, opened on first use, and a serving link for each
// that has called. A calling link is never replaced, so a peer's loss is final. Make it with
// std::make_shared.
class LinkedAgent final : public Agent, public std::enable_shared_from_this<LinkedAgent> {
 public:
  struct Settings {
    std::vector<WorkerInfo> members;
    int own_rank = 0;
    std::unordered_map<int, DeviceMap> device_maps;  // By rank.
    Duration heartbeat_limit = std::chrono::seconds(60);
  };

  LinkedAgent(std::shared_ptr<LinkContext> context, std::shared_ptr<Network> network,
              Settings settings);

  const WorkerInfo& self() const override { return settings_.members[settings_.own_rank]; }
  const std::vector<WorkerInfo>& members() const override { return settings_.members; }
  void start(RequestCallback callback, std::shared_ptr<Lending> lending) override;
  Future call(int rank, Message request, const CallSettings& settings) override;
  void post_handler(Task task) override;
  void post_after(Duration delay, Task task) override;
  std::optional<uint64_t> calls_if_quiet() const override;
  size_t pending_calls() const override;
  Traffic traffic() const override;
  void close() override;

 private:
  CallingLink& open_calling_link(int rank);
  std::shared_ptr<Link> make_serving_link(int rank);
  std::vector<std::shared_ptr<Link>> all_links() const;
  void keep_house();
  Error closed_error() const;

  const std::shared_ptr<LinkContext> context_;
  const std::shared_ptr<Network> network_;
  const Settings settings_;
  std::vector<std::atomic<CallingLink*>> link_by_rank_;  // So that a call takes no lock here.

  mutable std::mutex mutex_;  // Guards all below. No link is used under it.
  std::vector<std::shared_ptr<CallingLink>> calling_links_;
  std::unordered_map<ServingLink*, std::shared_ptr<ServingLink>> serving_links_;
  bool closed_ = false;
};

}  // namespace farcall::detail
