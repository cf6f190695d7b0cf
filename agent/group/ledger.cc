#include "farcall/agent/group/ledger.h"

namespace farcall::detail {

View Ledger::view(int newcomers_from) const {
  View view{.next_serial = table_.next_serial,
            .newcomers = {table_.live.lower_bound(newcomers_from), table_.live.end()},
            .fates = fates_};
  for (const auto& [serial, member] : table_.live) {
    if (view.live.empty() || view.live.back().second != serial)
      view.live.emplace_back(serial, serial);
    ++view.live.back().second;
  }
  return view;
}

// The dead go first, since a newcomer may have the name of one.
void Ledger::merge(const View& view) {
  for (auto next = table_.live.begin(); next != table_.live.end();) {
    const int serial = next++->first;
    if (serial >= view.next_serial || view.is_live(serial)) continue;
    const auto fate = view.fates.find(serial);
    bury(serial, fate != view.fates.end() ? fate->second : Fate::kExited);
  }
  for (const auto& [serial, member] : view.newcomers) {
    if (serial >= table_.next_serial) add(serial, member);
  }
  table_.next_serial = std::max(table_.next_serial, view.next_serial);
}

int Ledger::enrol(const Member& member) {
  const int serial = table_.next_serial;
  add(serial, member);
  return serial;
}

void Ledger::bury(int serial, Fate fate) {
  if (serial == table_.own_serial || table_.live.erase(serial) == 0) return;
  fates_.emplace(serial, fate == Fate::kEstranged ? Fate::kSilent : fate);  // As others see it.
  events_.gone(serial, fate);
}

void Ledger::bury_all_others(Fate fate) {
  for (auto next = table_.live.begin(); next != table_.live.end();) bury(next++->first, fate);
}

std::optional<int> Ledger::rival_of(const Member& member) const {
  for (const auto& [serial, other] : table_.live) {
    if (other.rank == member.rank || other.name == member.name) return serial;
  }
  return std::nullopt;
}

std::vector<int> Ledger::unforgotten() const {
  std::vector<int> serials;
  serials.reserve(fates_.size());
  for (const auto& [serial, fate] : fates_) serials.push_back(serial);
  return serials;
}

void Ledger::add(int serial, const Member& member) {
  if (member.incarnation == table_.self.incarnation) table_.own_serial = serial;
  table_.live.emplace(serial, member);
  table_.next_serial = serial + 1;
  events_.joined(serial, member);
}

}  // namespace farcall::detail
