#include "tests/agent/simulated_group.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace farcall::test {

using detail::Fate;
using detail::LineId;

LineId SimulatedGroup::Node::dial(const detail::Member& member, Patience) {
  const LineId line = group_.ends_.size() + 2;
  group_.ends_[line] = {this};
  group_.ends_[line + 1] = {&group_.nodes.at(member.incarnation), table.own_serial};
  return line;
}

void SimulatedGroup::Node::send(LineId line, const detail::Note& note) {
  if (line == 0 || !group_.ends_.at(line).is_open) return;
  group_.ends_.at(line ^ 1).arriving.push_back(encode_note(note));
}

void SimulatedGroup::Node::hang_up(LineId line) { group_.ends_.at(line).is_open = false; }

void SimulatedGroup::Node::hang_up_on(int dialler) {
  for (auto& [line, end] : group_.ends_) {
    if (end.node == this && end.is_greeted && end.dialler == dialler) end.is_open = false;
  }
}

void SimulatedGroup::Node::post_after(Duration, detail::Task task) {
  group_.tasks_.emplace_back(this, std::move(task));
}

void SimulatedGroup::Node::on_entry(const std::optional<Error>& error) {
  failure = error;
  has_entered = !error;
  if (error) return post_after({}, [this] { group_.kill(*this); });
  for (const Node& other : group_.nodes) {
    if (&other == this || !other.has_entered) continue;
    EXPECT_FALSE(other.is_running() && other.table.own_serial == table.own_serial);
    if (!other.is_running() || other.is_leaving || !table.live.contains(other.table.own_serial))
      continue;
    EXPECT_GT(other.table.next_serial, table.own_serial) << "it runs before all know of it";
  }
}

void SimulatedGroup::Node::on_exit() {
  post_after({}, [this] {
    is_dead = true;
    for (auto& [line, end] : group_.ends_) end.is_open &= end.node != this;
  });
}

bool SimulatedGroup::Node::is_clear_of(const std::vector<int>& serials) {
  if (group_.pick(2) == 0) return false;
  cleared.insert(serials.begin(), serials.end());
  return true;
}

void SimulatedGroup::Node::forget(const std::vector<int>& serials) {
  forgotten.insert(serials.begin(), serials.end());
  for (const Node* other : group_.running()) {
    if (other->is_leaving || other->side != side || !table.live.contains(other->table.own_serial))
      continue;
    for (const int serial : serials) {
      EXPECT_FALSE(other->table.live.contains(serial)) << serial << " is forgotten too soon";
      EXPECT_TRUE(!other->gone.contains(serial) || other->cleared.contains(serial));
    }
  }
}

void SimulatedGroup::start_fixed(int size) {
  std::vector<detail::Member> members;
  members.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    members.push_back({"w" + std::to_string(rank), rank, static_cast<uint64_t>(rank)});
  }
  for (int rank = 0; rank < size; ++rank) {
    nodes.emplace_back(*this, detail::MemberTable::of_fixed_group(members, rank));
  }
  for (Node& node : nodes) node.membership.enter_fixed_group();
}

SimulatedGroup::Node& SimulatedGroup::found(const std::string& name, int rank) {
  Node& node = add(name, rank);
  node.membership.found_group();
  return node;
}

SimulatedGroup::Node& SimulatedGroup::apply(const std::string& name, int rank,
                                            const Node& contact) {
  Node& node = add(name, rank);
  node.side = contact.side;
  node.membership.apply_to(contact.table.live.begin()->second);
  return node;
}

SimulatedGroup::Node& SimulatedGroup::add(const std::string& name, int rank) {
  return nodes.emplace_back(*this, detail::MemberTable{{name, rank, nodes.size()}});
}

void SimulatedGroup::kill(Node& node) {
  node.is_dead = true;
  for (auto& [line, end] : ends_) {
    if (end.node != &node) continue;
    end.is_open = false;
    auto& sent = ends_.at(line ^ 1).arriving;
    sent.resize(pick(sent.size() + 1));
  }
}

std::vector<SimulatedGroup::Node*> SimulatedGroup::running() {
  std::vector<Node*> found;
  for (Node& node : nodes) {
    if (node.is_running()) found.push_back(&node);
  }
  return found;
}

bool SimulatedGroup::step() {
  const size_t choices = ends_.size() + tasks_.size();
  for (size_t tried = 0, first = pick(choices + 1); tried < choices; ++tried) {
    const size_t choice = (first + tried) % choices;
    if (choice < ends_.size()) {
      if (advance(choice + 2)) return true;
      continue;
    }
    const auto chosen = tasks_.begin() + static_cast<ptrdiff_t>(pick(tasks_.size()));
    const auto [node, task] = std::move(*chosen);
    tasks_.erase(chosen);
    if (!node->is_dead) task();
    return true;
  }
  return false;
}

void SimulatedGroup::settle() {
  int steps = 0;
  while (step()) ASSERT_LT(++steps, 100'000) << "it never comes to rest";
}

bool SimulatedGroup::advance(LineId line) {
  End& end = ends_.at(line);
  End& far = ends_.at(line ^ 1);
  const bool is_dialler = line % 2 == 0;
  if (!end.is_open || end.node->is_dead || (!is_dialler && !end.is_greeted)) return false;
  const bool is_cut = end.node->side != far.node->side;
  if (!is_cut && is_dialler && !end.is_greeted && far.is_open) return greet(end, far);
  if (!is_cut && !end.arriving.empty()) {
    const std::string bytes = std::move(end.arriving.front());
    end.arriving.pop_front();
    end.node->membership.on_note(line, end.dialler, detail::decode_note(bytes));
    return true;
  }
  if (!is_cut && far.is_open) return false;
  end.is_open = false;
  end.node->membership.on_end(line, is_cut ? Fate::kSilent : Fate::kExited,
                              {ErrorKind::kPeerLost, "the line has ended"});
  return true;
}

bool SimulatedGroup::greet(End& caller, End& callee) {
  const detail::MemberTable& table = callee.node->table;
  if (!callee.node->is_dead && callee.dialler >= table.next_serial) return false;
  const auto known = table.live.find(callee.dialler);
  const bool is_welcome = callee.dialler == detail::kNoSerial ||
                          (known != table.live.end() && known->second == caller.node->table.self);
  caller.is_greeted = callee.is_greeted = callee.is_open = is_welcome && !callee.node->is_dead;
  return true;
}

}  // namespace farcall::test
