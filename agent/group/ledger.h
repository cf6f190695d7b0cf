#pragma once

#include <optional>

#include "farcall/agent/group/note.h"
#include "farcall/agent/net/member_table.h"

namespace farcall::detail {

// The changes to one worker's MemberTable. Members are only ever added at the end and removed, so
// views may be merged in any order. For one thread.
class Ledger {
 public:
  struct Events {
    std::function<void(int serial, const Member&)> joined;
    std::function<void(int serial, Fate)> gone;
  };

  Ledger(MemberTable& table, Events events) : table_(table), events_(std::move(events)) {}

  const MemberTable& table() const { return table_; }

  // Of the live members, of whom there must be one.
  int oldest_serial() const { return table_.live.begin()->first; }
  const Member& oldest_member() const { return table_.live.begin()->second; }

  // With the records of the members from that serial on.
  View view(int newcomers_from) const;

  // It never takes another's word that this worker is gone.
  void merge(const View& view);

  int enrol(const Member& member);
  void bury(int serial, Fate fate);  // Nothing if it is gone already.
  void bury_all_others(Fate fate);

  // The live member that has the same name or rank.
  std::optional<int> rival_of(const Member& member) const;

  // Those that are gone, and for whom others may still keep things. In order.
  std::vector<int> unforgotten() const;
  void forget() { fates_.clear(); }

 private:
  void add(int serial, const Member& member);

  MemberTable& table_;
  const Events events_;
  std::map<int, Fate> fates_;
};

}  // namespace farcall::detail
