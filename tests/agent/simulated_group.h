#pragma once

#include <deque>
#include <map>
#include <random>
#include <set>

#include "farcall/agent/group/membership.h"

namespace farcall::test {

// Real Memberships on lines with no sockets, where things happen one at a time in an order drawn
// from a seed. A line keeps its order, and a death loses what has not yet been written.
class SimulatedGroup {
 public:
  class Node final : public detail::Lines, public detail::Household {
   public:
    Node(SimulatedGroup& group, detail::MemberTable members)
        : table(std::move(members)), membership(table, *this, *this), group_(group) {}

    bool is_running() const { return has_entered && !is_dead; }

    detail::MemberTable table;
    detail::Membership membership;
    bool has_entered = false;
    bool is_dead = false;
    bool is_leaving = false;
    int side = 0;  // Lines between sides fall silent.
    std::optional<Error> failure;
    std::map<int, detail::Fate> gone;
    std::set<int> cleared;
    std::set<int> forgotten;

   private:
    detail::LineId dial(const detail::Member& member, Patience patience) override;
    void send(detail::LineId line, const detail::Note& note) override;
    void hang_up(detail::LineId line) override;
    void hang_up_on(int dialler) override;
    void post_after(Duration delay, detail::Task task) override;
    void on_entry(const std::optional<Error>& error) override;
    void on_exit() override;
    void on_joined(int, const detail::Member&) override {}
    void on_gone(int serial, detail::Fate fate) override { gone.emplace(serial, fate); }
    bool is_clear_of(const std::vector<int>& serials) override;
    void forget(const std::vector<int>& serials) override;

    SimulatedGroup& group_;
  };

  explicit SimulatedGroup(uint64_t seed) : random_(seed) {}

  void start_fixed(int size);
  Node& found(const std::string& name, int rank);
  Node& apply(const std::string& name, int rank, const Node& contact);
  void kill(Node& node);

  std::vector<Node*> running();
  size_t pick(size_t count) { return random_() % count; }

  // Makes one thing happen. False if there is nothing left.
  bool step();
  void settle();

  std::deque<Node> nodes;

 private:
  // One end of a line. The other has the id with the lowest bit flipped, and the dialler's is even.
  struct End {
    Node* node = nullptr;
    int dialler = detail::kNoSerial;
    bool is_open = true;
    bool is_greeted = false;
    std::deque<std::string> arriving;
  };

  Node& add(const std::string& name, int rank);
  bool advance(detail::LineId line);
  bool greet(End& caller, End& callee);

  std::mt19937_64 random_;
  std::map<detail::LineId, End> ends_;
  std::vector<std::pair<Node*, detail::Task>> tasks_;
};

}  // namespace farcall::test
