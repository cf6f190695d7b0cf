#include "farcall/agent/agents.h"

#include <fmt/core.h>

#include "farcall/agent/link/socket_wire.h"
#include "farcall/agent/linked_agent.h"
#include "farcall/agent/net/group_network.h"
#include "farcall/agent/net/local_socket.h"
#include "farcall/agent/rendezvous/rendezvous.h"

namespace farcall::detail {
namespace {

class PairNetwork final : public Network {
 public:
  PairNetwork(Fd socket, PairEnd end) : socket_(std::move(socket)), end_(end) {}

  void start(LinkMaker make_serving_link) override {
    if (end_ == PairEnd::kServer) open(make_serving_link(0));
  }

  void open(std::shared_ptr<Link> link) override {
    link->connect(make_socket_wire(std::move(socket_)), nullptr);
  }

  void close() override { socket_.reset(); }

 private:
  Fd socket_;
  const PairEnd end_;
};

std::unordered_map<int, DeviceMap> maps_by_rank(const GroupSettings& settings,
                                                const std::vector<WorkerInfo>& members) {
  std::unordered_map<int, DeviceMap> maps;
  for (const auto& entry : settings.device_maps) {
    const auto member = std::find_if(members.begin(), members.end(), [&](const WorkerInfo& each) {
      return each.name == entry.first;
    });
    if (member == members.end()) {
      throw Error(ErrorKind::kInvalidArgument,
                  fmt::format("there is a device map for '{}', but the group has no worker of that "
                              "name. Correct the name, or remove the map.",
                              entry.first));
    }
    maps[member->id] = entry.second;
  }
  return maps;
}

}  // namespace

std::shared_ptr<Agent> join_group(const GroupSettings& settings) {
  const Secret secret = Secret::load();
  Rendezvous rendezvous(settings.init_method, settings.rank, settings.world_size, secret,
                        deadline_after(settings.join_timeout));
  const uint64_t incarnation = random_u64();
  Fd tcp_listener = listen_on(rendezvous.listen_host(), 0);
  Fd local_listener = settings.shared_memory ? listen_locally(incarnation) : Fd();
  std::vector<Member> members =
      rendezvous.join({settings.name,
                       settings.rank,
                       incarnation,
                       {rendezvous.advertised_host(), local_port(tcp_listener)}});

  LinkedAgent::Settings agent{.own_rank = settings.rank,
                              .heartbeat_limit = settings.heartbeat_limit};
  for (const Member& member : members) agent.members.push_back({member.name, member.rank});
  agent.device_maps = maps_by_rank(settings, agent.members);

  const auto context = std::make_shared<LinkContext>(settings.max_running_handlers);
  auto network = make_group_network(context->loop, {{secret, std::move(members), settings.rank},
                                                    std::move(tcp_listener),
                                                    std::move(local_listener),
                                                    settings.multi_lane});
  return std::make_shared<LinkedAgent>(context, std::move(network), std::move(agent));
}

std::shared_ptr<Agent> join_pair(Fd socket, PairEnd end, const std::string& server_name,
                                 int max_running_handlers) {
  return std::make_shared<LinkedAgent>(
      std::make_shared<LinkContext>(max_running_handlers),
      std::make_shared<PairNetwork>(std::move(socket), end),
      LinkedAgent::Settings{.members = {{"parent", 0}, {server_name, 1}},
                            .own_rank = end == PairEnd::kCaller ? 0 : 1});
}

}  // namespace farcall::detail
