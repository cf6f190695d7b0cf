#pragma once

#include <future>
#include <list>

#include "farcall/agent/group/membership.h"
#include "farcall/agent/group/search.h"
#include "farcall/agent/group/switchboard.h"
#include "farcall/agent/rendezvous/store_keeper.h"

namespace farcall::detail {

// Runs a worker's Membership on its loop, and keeps its Directory. For one thread at a time, which
// is not the loop's; it must outlive that. Every wait but the last calls check_interrupt().
class Group final : private Household, private Lines::Listener {
 public:
  // Called on the loop. The last two are as Household's.
  struct Agent {
    std::function<void(int serial)> on_gone;
    std::function<bool(const std::vector<int>&)> is_clear_of;
    std::function<void(const std::vector<int>&)> forget;
  };

  Group(const LinkContext& context, std::shared_ptr<GroupNetwork> network, Heartbeat heartbeat);

  // Each returns once this worker is in the group. They throw kTimeout at `deadline`, and what
  // Household::on_entry() is given.
  void enter_fixed_group(Deadline deadline);
  void enter_dynamic_group(const std::optional<Member>& hub, Deadline deadline);  // Or founds it.

  // Before the second of those. Throws kTimeout at `deadline`.
  Search::Result search(std::vector<Member> contacts, Deadline deadline);

  // After either. The keeper is set to work when this worker is one of the oldest.
  const std::shared_ptr<Directory>& directory() const { return directory_; }
  void hold(std::shared_ptr<StoreKeeper> keeper);
  void serve(Agent agent);

  // From any thread.
  GroupNetwork& network() const { return *network_; }
  void disband();

  // Tells the group, and waits a moment for that.
  void leave();

  // Once the loop has stopped.
  void close();

 private:
  void make_directory(Directory::Size size);
  void begin_heartbeats();
  void start_keeper_if_senior();
  Lines::Listener& listener_of(LineId line);

  void on_entry(const std::optional<Error>& failure) override;
  void on_exit() override;
  void on_joined(int serial, const Member& member) override;
  void on_gone(int serial, Fate fate) override;
  bool is_clear_of(const std::vector<int>& gone) override;
  void forget(const std::vector<int>& gone) override;
  void on_note(LineId line, int dialler, const Note& note) override;
  void on_end(LineId line, Fate fate, const Error& reason) override;

  const std::shared_ptr<EventLoop> loop_;
  const std::shared_ptr<Executor> callbacks_;
  const std::shared_ptr<GroupNetwork> network_;
  const Heartbeat heartbeat_;
  std::promise<void> entry_;
  std::promise<void> exit_;

  // These belong to the loop. The directory is set before entry_.
  Switchboard switchboard_;
  Membership membership_;
  std::list<Search> searches_;
  std::shared_ptr<Directory> directory_;
  std::shared_ptr<StoreKeeper> keeper_;
  std::optional<Agent> agent_;
  bool is_fixed_ = false;
  bool has_heartbeats_ = false;
  bool has_warned_ = false;
};

}  // namespace farcall::detail
